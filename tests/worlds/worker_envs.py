"""Envs for workers, which would have to import pytest if these were in a test's file."""

import os
import sys
import threading

import numpy as np

from tests.worlds.envs import Colony, Counter, Script, frame


class Fragile(Script):
    """Reports on its process, and fails at its second step if its seed is 13."""

    def __init__(self, fail=None):
        super().__init__(frame("ab"), frame("bc", dead="a"), frame("bc"), frame("bc"))
        self.fail = fail

    def reset(self, *, seed):
        self.seed = seed
        about = {"pid": os.getpid(), "threads": os.environ["OMP_NUM_THREADS"]}
        about |= {"heavy": {"torch", "numba"} & set(sys.modules), "lock": threading.Lock()}
        return super().reset(seed=seed)[0], {"a": about}

    def step(self, actions):
        if self.seed == 13 and self.now == 1:
            self.fail()
        return super().step(actions)

    def state(self):
        return [self.now]


class Talkative(Colony):
    def layout(self):
        return np.arange(5_000)

    def render(self):
        return np.full((40, 40, 3), self.count, np.uint8)


class Thrifty(Counter):
    """Has one buffer for observations, which its other methods use too."""

    buffer = np.zeros((6, 2), np.float32)

    def observe(self, worlds):
        tick = super().observe(worlds)
        (group,) = tick.groups
        self.buffer[: len(group.obs)] = group.obs
        group.obs = self.buffer[: len(group.obs)]
        return tick

    def layout(self):
        self.buffer[:] = -1
        return np.arange(5_000)

    def render(self, world):
        return str(self.observe(np.array([world])).groups[0].obs)
