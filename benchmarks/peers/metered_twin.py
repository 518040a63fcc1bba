"""fast/simple_spread-v4 with the meter inside it."""

import numpy as np
from workloads import new_meter

from marl_envs.particles import Spread


class MeteredSpread(Spread):
    def __init__(self, folder):
        super().__init__()
        self._meter = new_meter(folder)

    def allocate(self, num_worlds):
        super().allocate(num_worlds)
        self._returns = np.zeros(num_worlds)

    def reset(self, worlds, seeds):
        super().reset(worlds, seeds)
        self._returns[worlds] = 0

    def step(self, worlds, orders):
        super().step(worlds, orders)
        agents, ended = len(self.possible_agents), worlds[self._outputs.over[worlds]]
        self._returns[worlds] += self._outputs.reward[worlds].sum(axis=1)
        self._meter[0] += agents * len(worlds)
        if len(ended):
            self._meter[1] += agents * len(ended)
            self._meter[2] += self._returns[ended].sum()
