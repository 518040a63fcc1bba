"""A recurrent policy that reads an info key.

Each courier is told its address once, in the info that it is born with, and must deliver there
three ticks later. Run with `python examples/recurrent_info.py [STEPS]`.
"""

import itertools
import sys

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import marl

ADDRESSES, JOURNEY, TICKS = 3, 4, 30


class Couriers(ParallelEnv):
    """One courier is born every tick. It observes only its age."""

    def observation_space(self, agent):
        return Discrete(JOURNEY + 1)

    def action_space(self, agent):
        return Discrete(ADDRESSES)

    def reset(self, seed=None, options=None):
        self.rng, self.numbers = np.random.default_rng(seed), itertools.count()
        self.age, self.address = {}, {}
        infos = self.hire()
        self.agents = list(self.age)
        return dict(self.age), infos

    def hire(self):
        number = next(self.numbers)
        if number >= TICKS:
            return {}
        agent = f"courier_{number}"
        self.age[agent], self.address[agent] = 0, self.rng.integers(ADDRESSES)
        return {agent: {"address": np.eye(ADDRESSES)[self.address[agent]]}}

    def step(self, actions):
        self.age = {agent: self.age[agent] + 1 for agent in self.agents}
        infos = self.hire()
        arrived = {agent: age == JOURNEY for agent, age in self.age.items()}
        rewards = {a: float(arrived[a] and actions[a] == self.address[a]) for a in self.agents}
        self.agents = [agent for agent in self.age if not arrived[agent]]
        return dict(self.age), rewards, arrived, dict.fromkeys(arrived, False), infos


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
for recurrent in ("gru", None):
    # The input is 0 wherever the key is absent, so only a memory can use it later.
    net = marl.Net(recurrent=recurrent, info_keys=("address",))
    algo = marl.PPO(batch_size=1024, lr=3e-3)
    with marl.Trainer(Couriers, algo, net=net, steps=steps) as trainer:
        trainer.train()
    result = marl.evaluate(Couriers, trainer.policies, episodes=16)
    print(f"recurrent={recurrent}: {result.mean_return['courier']:.0%} delivered")
