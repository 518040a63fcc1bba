"""A matchmaker of your own, mixed with plain self-play, on Kuhn poker.

python examples/league_matchmaker.py [STEPS]
"""

import sys

import numpy as np

import marl
from marl.league import Field, Latest, Matchmaker, Mix

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000


class Curious(Matchmaker):
    """Prefers the snapshots that the learner has recently played least."""

    def weights(self, field: Field) -> np.ndarray:
        return field.snapshot / np.sqrt(1 + field.games)


with marl.League(
    "churn/kuhn-v0",
    marl.PPO.regularised(steps),
    matchmaking=Mix({Latest(): 0.7, Curious(): 0.3}),
    snapshot_every=max(steps // 10, 1),
    num_envs=256,
    steps=steps,
) as league:
    league.train()

newest = list(league.store)[-1]
for name in league.payoff.opponents(newest):
    result = league.payoff.result(newest, name)
    print(f"{newest} against {name}: {result.mean_margin:+.2f} over {result.games} games")
