"""A native env with no reward, in which following a cue only raises the chance of offspring."""

import numpy as np
from gymnasium import spaces

from marl_envs import NativeEnv
from marl_envs.native import Kind
from marl_envs.ticks import ACTS, BORN, OBSERVED, TERMINATED, TRUNCATED, Group, Tick


class Cue(NativeEnv):
    """Each tick a tenth die, whatever they did, and as many are born.

    One that just took the action of its cue is three times as likely to be the parent. With
    `shuffled`, the env names a random agent as the parent instead.
    """

    def __init__(self, cues=3, size=40, ticks=100, shuffled=False):
        self.cues, self.size, self.ticks, self.shuffled = cues, size, ticks, shuffled
        view = spaces.Box(0, 1, (cues + 1,), np.float32)  # The last value is noise.
        self.kinds = [Kind("cell", view, spaces.Discrete(cues))]

    def allocate(self, num_worlds):
        shape = num_worlds, 2 * self.size
        self.arrays = {name: np.zeros(shape, np.int64) for name in ("flags", "cue", "parent")}
        self.arrays |= {name: np.zeros(num_worlds, np.int64) for name in ("seed", "tick")}
        self.arrays["noise"] = np.zeros(shape, np.float32)
        vars(self).update(self.arrays)
        self.followed = []

    def reset(self, worlds, seeds):
        self.seed[worlds], self.tick[worlds], self.parent[worlds] = seeds, 0, -1
        self.flags[worlds] = np.repeat([BORN | ACTS | OBSERVED, 0], self.size)
        for world in worlds:
            self.draw(world)

    def draw(self, world):
        rng = np.random.default_rng([self.seed[world], self.tick[world]])
        self.cue[world] = rng.integers(self.cues, size=2 * self.size)
        self.noise[world] = rng.random(2 * self.size)
        return rng

    def step(self, worlds, orders):
        for order in orders:
            right = order.action == self.cue[order.world, order.slot]
            self.followed.append(right.mean())
            for world, slots, own in zip(
                worlds, order.slot.reshape(-1, self.size), right.reshape(-1, self.size), strict=True
            ):
                self.tick[world] += 1
                rng, flags = self.draw(world), self.flags[world]
                free = np.flatnonzero(flags & ACTS == 0)
                flags[:], last = 0, self.tick[world] == self.ticks
                flags[slots] = OBSERVED | (TRUNCATED if last else ACTS)
                dying = slots[rng.random(self.size) < 0.1 * (not last)]
                odds = np.cumsum(1 + 2 * own * (not self.shuffled))
                parents = slots[odds.searchsorted(rng.random(len(dying)) * odds[-1])]
                flags[dying], flags[free[: len(dying)]] = TERMINATED, BORN | ACTS | OBSERVED
                self.parent[world, free[: len(dying)]] = parents

    def observe(self, worlds):
        place, slot = np.nonzero(self.flags[worlds])
        at = worlds[place], slot
        obs = np.c_[np.eye(self.cues, dtype=np.float32)[self.cue[at]], self.noise[at]]
        group = Group(
            kind=0, world=at[0], slot=slot, flags=self.flags[at].astype(np.uint8), obs=obs,
            reward=np.zeros(len(slot), np.float32), parent=self.parent[at],
        )  # fmt: skip
        return Tick(groups=[group], done=worlds[self.tick[worlds] == self.ticks])

    def save(self):
        return {name: array.copy() for name, array in self.arrays.items()}

    def restore(self, saved):
        for name, array in self.arrays.items():
            array[...] = saved[name]
