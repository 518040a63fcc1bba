"""An env whose infos, rewards and level can be worked out by hand."""

import random

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import marl
from tests.named import a2c


class Levels(ParallelEnv):
    """Three ticks. An agent earns its action, or in a `duel` its action less the other's.

    Its "energy" is the tick, plus 10 for blue, and its last info also has "final".
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, agents=("red_0", "blue_0"), width=2, duel=False, number=0, notes=()):
        self.possible_agents, self.width, self.duel = list(agents), width, duel
        self.number, self.level, self.resets = number, 0, []

    def observation_space(self, agent):
        return Box(-9, 9, (self.width + agent.startswith("wide"),), np.float32)

    def action_space(self, agent):
        return Discrete(3)

    def raise_level(self, by=1):
        self.level += by
        return self.number, self.level

    def levels_at_resets(self):
        return self.resets

    def fail(self):
        if self.number == 3:
            raise ZeroDivisionError("planted")

    def _observe(self):
        # Drawn from the global streams, as careless envs do.
        noise = random.random() + np.random.random()
        agents = self.possible_agents
        obs = {a: np.full(self.observation_space(a).shape, noise, np.float32) for a in agents}
        more = {"text": "3", "stats": {"level": np.array([self.level])}}
        more |= {"final": True} if self.tick == 3 else {}
        return obs, {a: {"energy": self.tick + 10 * ("blue" in a), **more} for a in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.tick = list(self.possible_agents), 0
        self.resets.append(self.level)
        return self._observe()

    def step(self, actions):
        self.tick += 1
        total = sum(actions.values())
        rewards = {a: 2 * own - total if self.duel else own for a, own in actions.items()}
        (obs, infos), ended = self._observe(), dict.fromkeys(self.agents, self.tick == 3)
        self.agents = [] if self.tick == 3 else self.agents
        return obs, rewards, ended, dict.fromkeys(ended, False), infos


def two(obs, info):
    return 2


def small(kind=None, algo=None, **options):
    """An update is one episode in each of the four worlds: 24 decisions, if both teams learn."""
    options = {"net": marl.Net(hidden=(8,)), "num_envs": 4} | options
    kind = kind or marl.Trainer  # Not a default, or each worker would import torch.
    return kind(Levels, algo or a2c(batch_size=24, lr=0.05), **options)
