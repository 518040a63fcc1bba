"""A native env in plain numpy: cells feed or divide, and die at random.

Run it:    python examples/native_env.py
Train it:  marl train examples/native_env.py:Dish
"""

import numpy as np
from gymnasium import spaces

from marl_envs import (
    ACTS,
    BORN,
    OBSERVED,
    TERMINATED,
    TRUNCATED,
    Group,
    Kind,
    NativeEnv,
    Tick,
    as_pettingzoo,
)

FEED, DIVIDE = 0, 1
SLOTS, TICKS, COST = 32, 50, 3


class Dish(NativeEnv):
    name = "dish"
    kinds = (Kind("cell", spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(2)),)

    def allocate(self, num_worlds):
        self.flags = np.zeros((num_worlds, SLOTS), np.uint8)  # 0 marks a free slot
        self.food = np.zeros((num_worlds, SLOTS), np.int64)
        self.number = np.zeros((num_worlds, SLOTS), np.int64)
        self.reward = np.zeros((num_worlds, SLOTS), np.float32)
        self.tick = np.zeros(num_worlds, np.int64)
        self.rngs = [None] * num_worlds

    def reset(self, worlds, seeds):
        for world, seed in zip(worlds, seeds, strict=True):
            self.rngs[world] = np.random.default_rng(seed)
            self.flags[world], self.reward[world], self.tick[world] = 0, 0, 0
            self.number[world] = -1
            self.add_cells(world, np.arange(4))

    def add_cells(self, world, slots):
        self.flags[world, slots] = BORN | OBSERVED | ACTS
        self.food[world, slots] = 0
        self.number[world, slots] = self.number[world].max() + 1 + np.arange(len(slots))

    def step(self, worlds, orders):
        actions = np.full(self.flags.shape, FEED)
        for order in orders:
            actions[order.world, order.slot] = order.action
        for world in worlds:
            self.tick[world] += 1
            last = self.tick[world] == TICKS
            alive, food = self.flags[world] & ACTS > 0, self.food[world]
            free = np.flatnonzero(~alive & ~last)
            parents = np.flatnonzero(alive & (actions[world] == DIVIDE) & (food == COST))
            parents = parents[: len(free)]
            food[:] = np.minimum(food + (actions[world] == FEED), COST)
            food[parents] = 0
            self.reward[world] = np.isin(np.arange(SLOTS), parents)
            dies = self.rngs[world].random(SLOTS) < 0.1
            fate = np.where(dies, TERMINATED, TRUNCATED if last else ACTS)
            self.flags[world] = alive * (OBSERVED | fate)
            self.add_cells(world, free[: len(parents)])

    def observe(self, worlds):
        row, slot = np.nonzero(self.flags[worlds])
        at = (worlds[row], slot)
        group = Group(
            kind=0,
            world=worlds[row],
            slot=slot,
            number=self.number[at],
            flags=self.flags[at],
            reward=self.reward[at],
            obs=(self.food[at][:, None] / COST).astype(np.float32),
        )
        return Tick(groups=[group], done=worlds[~(self.flags[worlds] & ACTS).any(axis=1)])


if __name__ == "__main__":
    env = as_pettingzoo(Dish())
    observations, _ = env.reset(seed=0)
    cells = set(env.agents)
    while env.agents:
        actions = {cell: DIVIDE if observations[cell][0] == 1 else FEED for cell in env.agents}
        observations, *_ = env.step(actions)
        cells.update(env.agents)
    print(f"{len(cells)} cells lived")
