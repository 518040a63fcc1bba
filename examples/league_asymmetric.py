"""An asymmetric game: three chasers and one runner, with a learner and a pool for each side.

python examples/league_asymmetric.py [STEPS]
"""

import sys

import marl
from marl.league import Episode

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500_000


def caught(episode: Episode) -> dict[str, float]:
    """The chasers are paid only for a catch. They win if there was one."""
    won = episode.returns["adversary"] > 0
    return {"adversary": float(won), "agent": float(not won)}


with marl.League(
    "mpe/simple_tag-v4",
    outcome=caught,
    opponents={"agent": {"random runner": marl.Random()}},
    snapshot_every=max(steps // 10, 1),
    steps=steps,
) as league:
    league.train()

print("learners:", ", ".join(league.policies))
shares = league.equilibrium()
for name, elo in league.ratings().items():
    print(f"{name:14} Elo {elo:6.0f}   {shares.get(name, 0):4.0%} of its side's equilibrium")
