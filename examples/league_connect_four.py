"""A turn-based game: connect four by self-play, then a tournament of the snapshots.

python examples/league_connect_four.py [STEPS]
"""

import sys

import marl

ENV = "classic/connect_four-v3"
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500_000

with marl.League(ENV, snapshot_every=max(steps // 20, 1), steps=steps) as league:
    league.train()

# Random play comes first, so it is rated 0. The store is read a few snapshots at a time.
snapshots = list(league.store)[::5]
players = {"random": marl.Random(), "final": league.policies, "pool": (league.store, snapshots)}
standings = marl.league.tournament(ENV, players, games=min(100, steps // 200 + 2))
for name, elo in standings.ratings.items():
    print(f"{name:14} {elo:6.0f}  ({elo.low:.0f} to {elo.high:.0f})")
