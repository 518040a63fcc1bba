"""Two armies whose soldiers die: magent2's battle, with an exploiter and an outcome of our own.

python examples/league_battle.py [STEPS]
"""

import sys

import marl
from marl.league import Episode

ENV, ENV_ARGS = "magent2.environments.battle_v4", {"map_size": 20, "max_cycles": 200}
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000


def survivors(episode: Episode) -> dict[str, float]:
    """Summed rewards would favour the army that died early and so paid for fewer moves.

    When one army is wiped out magent2 terminates the winners too, so go by the length of a life.
    """
    scores = dict.fromkeys(episode.returns, 0.0)
    for life in episode.lives:
        scores[life["team"]] += life["length"] == episode.ticks
    return scores


with marl.League(
    ENV,
    env_args=ENV_ARGS,
    outcome=survivors,
    opponents={"main": {"random": marl.Random()}},
    main_exploiters=1,
    snapshot_every=max(steps // 10, 1),
    num_envs=4,
    steps=steps,
) as league:
    league.train()

for name, elo in league.ratings().items():
    print(f"{name:18} {elo:6.0f}  ({elo.games} games)")
