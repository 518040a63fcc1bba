"""Small AEC games, written without the board kit."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle
from pettingzoo import AECEnv


class Coins(AECEnv, EzPickle):
    """Take a coin from either end of a row, and earn its worth from the other player.

    Who takes a 1 moves again. The mask is in the info, and actions count from 5.
    """

    metadata: ClassVar = {"name": "coins", "render_modes": ["ansi"]}
    possible_agents = ("ann", "bob")

    def __init__(self, row=(3, 1, 9, 2, 1, 4), dice=False, shuffled=False, render_mode=None):
        EzPickle.__init__(self, row, dice, shuffled)
        self.start, self.dice, self.shuffled = row, dice, shuffled

    def observation_space(self, agent):
        return spaces.Box(0, 9, (len(self.start),), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2, start=5)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.row = list(self.start)
        if self.shuffled:
            self.row[:3] = self.rng.permutation(self.row[:3]).tolist()
        self.agents, self.agent_selection = list(self.possible_agents), "ann"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {"action_mask": np.ones(2, np.int8)} for agent in self.agents}

    def observe(self, agent):
        return np.array(self.row + [0] * (len(self.start) - len(self.row)), np.float32)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        other = "bob" if mover == "ann" else "ann"
        coin = self.row.pop({5: 0, 6: -1}[action])
        worth = coin + self.dice * int(self.rng.integers(2))
        self._cumulative_rewards[mover] = 0
        self.rewards = {mover: worth, other: -worth}
        self._accumulate_rewards()
        self.agent_selection = mover if coin == 1 else other
        self.terminations = dict.fromkeys(self.agents, not self.row)

    def render(self):
        return f"coins: {self.row}"


def lead_after(row, end):
    """The mover's lead with best play, after taking from the left (0) or the right (1)."""
    coin, rest = (row[-1], row[:-1]) if end else (row[0], row[1:])
    later = max(lead_after(rest, 0), lead_after(rest, 1)) if rest else 0
    return coin + later if coin == 1 else coin - later
