"""Returns and populations in the ecosystem, for random and scripted play of each species.

Run: python benchmarks/ecosystem_bots.py [--episodes 20] [--seed 0]
"""

import itertools

import numpy as np
import tyro

from marl_envs import ACTS, BORN, TERMINATED, Orders, make_native
from marl_envs.ecosystem import BOTS

MAX_CYCLES = 300


def choose(bot, obs, mask, rng):
    if bot is None:
        return (rng.random(mask.shape) * mask).argmax(axis=1)
    rows = zip(obs, mask.tolist(), strict=True)
    return np.array([bot(seen, {"action_mask": legal}) for seen, legal in rows], np.int64)


def play(bots, episodes, rng):
    """Return per life [species], and populations [tick, episode, species], NaN after the end."""
    env = make_native("churn/ecosystem-v0", max_cycles=MAX_CYCLES)
    env.allocate(episodes)
    running = np.arange(episodes)
    env.reset(running, rng.integers(2**31, size=episodes))
    earned, lives = np.zeros(2), np.zeros(2)
    living = np.full((MAX_CYCLES + 1, episodes, 2), np.nan)
    for counts in living:
        tick = env.observe(running)
        orders = []
        for group, bot in zip(tick.groups, bots, strict=True):
            earned[group.kind] += group.reward.sum()
            lives[group.kind] += np.count_nonzero(group.flags & BORN)
            alive = group.world[group.flags & TERMINATED == 0]
            counts[running, group.kind] = np.bincount(alive, minlength=episodes)[running]
            acts = group.flags & ACTS != 0
            action = choose(bot, group.obs[acts], group.mask[acts], rng)
            world, slot = group.world[acts], group.slot[acts]
            orders.append(Orders(kind=group.kind, world=world, slot=slot, action=action))
        running = np.setdiff1d(running, tick.done)
        env.step(running, orders)
    return earned / lives, living


def main(episodes: int = 20, seed: int = 0) -> None:
    """Play `episodes` episodes for each of the four pairings."""
    rng = np.random.default_rng(seed)
    print(
        "| Prey | Predators | Prey's return | Predator's return | Prey alive | Predators alive "
        "| Episodes that last |\n" + "|---" * 7 + "|"
    )
    for bots in itertools.product((None, BOTS["prey"]), (None, BOTS["predator"])):
        returns, living = play(bots, episodes, rng)
        low, high = np.nanmin(living, axis=0).mean(axis=0), np.nanmax(living, axis=0).mean(axis=0)
        cells = [
            *("random" if bot is None else "bot" for bot in bots),
            *(f"{value:.2f}" for value in returns),
            *(f"{low[kind]:.0f} to {high[kind]:.0f}" for kind in range(2)),
            f"{(living[-1] > 0).all(axis=1).mean():.0%}",
        ]
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    tyro.cli(main)
