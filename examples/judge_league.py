"""How a skirmish league's final policy does against random play and its own early snapshots.

python examples/judge_league.py RUN
"""

import sys
from pathlib import Path

import marl
from marl.league import tournament

GAMES = 100

run = Path(sys.argv[1])
final = marl.load(run)["main"]
store = marl.PolicyStore(run / "pool")
# The very first snapshot is untrained. These are the next three, and the one a tenth of the way in.
names = list(store)
early = dict.fromkeys([*names[1:4], names[len(names) // 10]])

print(f"The final policy, over {GAMES} games each, half on either side:")
for name in ["random", *early]:
    opponent = store[name] if name in store else marl.Random()
    standings = tournament(
        "churn/skirmish-v0", {"final": final, name: opponent}, games=GAMES, num_envs=50
    )
    result = standings.payoff.result("final", name)
    print(f"  wins {result.wins / result.games:.0%} against {name}")
