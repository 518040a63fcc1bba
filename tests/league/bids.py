"""A tiny game whose players can be told apart by their moves. Workers import it without torch."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

SIGHT = Box(0, 1, (2,), np.float32)
WIDE_SIGHT = Box(0, 1, (3,), np.float32)
BIDS = Discrete(8)


class Bids(ParallelEnv):
    """Everyone bids each tick, and is paid its bid. Higher bids win, by the default outcome."""

    metadata: ClassVar = {"name": "bids"}

    def __init__(self, agents=("red_0", "blue_0"), lengths=(1,), wide=(), late=(), log=None):
        """`wide` agents have other spaces, and `late` ones are born on the second tick."""
        self.first, self.lengths, self.wide, self.late, self.log = agents, lengths, wide, late, log

    def observation_space(self, agent):
        return WIDE_SIGHT if agent in self.wide else SIGHT

    def action_space(self, agent):
        return BIDS

    def reset(self, seed=None, options=None):
        self.agents, self.bids = list(self.first), {}
        self.left = self.lengths[seed % len(self.lengths)]
        return self.look(), {agent: {"hint": 1.0} for agent in self.agents}

    def look(self):
        return {a: np.ones(self.observation_space(a).shape, np.float32) for a in self.agents}

    def step(self, actions):
        if not self.bids:
            self.agents += self.late
        for agent, bid in actions.items():
            self.bids.setdefault(agent, []).append(bid)
        self.left -= 1
        agents, obs, over = self.agents, self.look(), self.left == 0
        if over:
            self.agents = []
            if self.log is not None:
                self.log(self.bids)
        rewards = {agent: float(actions.get(agent, 0)) for agent in agents}
        infos = {agent: {"hint": 1.0} for agent in agents}
        return obs, rewards, dict.fromkeys(agents, over), dict.fromkeys(agents, False), infos


class LowestWins(Bids):
    def outcome(self):
        return {agent.split("_")[0]: -float(sum(bids)) for agent, bids in self.bids.items()}
