"""The payoff table of skirmish's bots and random play, and the cycles in it.

Run: python benchmarks/skirmish_bots.py [--games 200] [--units 6] [--seed 0]
"""

import itertools

import numpy as np
import tyro

from marl_envs import ACTS, Orders, make_native
from marl_envs.skirmish import BOTS


def play(red, blue, seeds, units):
    """Red's result in one game per seed: 1, 0.5 or 0."""
    env = make_native("churn/skirmish-v0", units=units)
    env.allocate(len(seeds))
    running = everywhere = np.arange(len(seeds))
    env.reset(running, seeds)
    while True:
        tick = env.observe(running)
        running = np.setdiff1d(running, tick.done)
        if len(running) == 0:
            scores = env.outcome(everywhere)
            return (1 + np.sign(scores[:, 0] - scores[:, 1])) / 2
        (group,) = tick.groups
        acting = np.flatnonzero(group.flags & ACTS)
        actions = [
            (blue if group.team[entry] else red)(
                group.obs[entry], {"action_mask": group.mask[entry]}
            )
            for entry in acting
        ]
        world, slot = group.world[acting], group.slot[acting]
        env.step(running, [Orders(kind=0, world=world, slot=slot, action=np.array(actions))])


def main(games: int = 200, units: int = 6, seed: int = 0) -> None:
    """Play `games` games for each pair of players, half of them on each side."""
    rng = np.random.default_rng(seed)

    def random(obs, info):
        legal = info["action_mask"].nonzero()[0]
        return legal[int(rng.random() * len(legal))]

    players = {**BOTS, "random": random}
    wins = {}
    for one, other in itertools.combinations(players, 2):
        seeds = rng.integers(2**31, size=(2, max(1, games // 2)))
        as_red = play(players[one], players[other], seeds[0], units)
        as_blue = 1 - play(players[other], players[one], seeds[1], units)
        wins[one, other] = (as_red.mean() + as_blue.mean()) / 2
        wins[other, one] = 1 - wins[one, other]

    print(f"Win rate of the row against the column, {games} games each; a draw counts half.\n")
    print("| | " + " | ".join(players) + " |\n" + "|---" * (len(players) + 1) + "|")
    for one in players:
        row = ["" if one == other else f"{wins[one, other]:.2f}" for other in players]
        print(f"| {one} | " + " | ".join(row) + " |")
    # Three standard errors above an even match.
    clear = 0.5 + 1.5 / np.sqrt(games)
    cycles = [
        (a, b, c, a)
        for a, b, c in itertools.permutations(players, 3)
        if a == min(a, b, c) and min(wins[a, b], wins[b, c], wins[c, a]) > clear
    ]
    print(f"\nCycles in which every win rate is above {clear:.2f}:")
    print("\n".join(" beats ".join(cycle) for cycle in cycles) or "none")


if __name__ == "__main__":
    tyro.cli(main)
