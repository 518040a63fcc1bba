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

    metadata: ClassVar = {"name": "coins", "render_modes": ["ansi"], "perfect_information": True}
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


class Tree(AECEnv):
    """A game given as nested lists of moves. A move is (the first player's reward, what follows).

    The players take turns, and see the moves so far. The other player gets the opposite reward.
    """

    possible_agents = ("ann", "bob")

    def __init__(self, tree, **metadata):
        self.tree, self.metadata = tree, {"name": "tree", "perfect_information": True} | metadata

    def observation_space(self, agent):
        return spaces.Box(-1, 3, (12,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.moves = list(self.possible_agents), []
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.arrive(0, self.tree)

    def arrive(self, reward, node):
        self.node, self.agent_selection = node, self.agents[len(self.moves) % 2]
        self.rewards = {"ann": reward, "bob": -reward}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, not node)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {a: {"action_mask": np.int8(np.arange(4) < len(node))} for a in self.agents}

    def observe(self, agent):
        return np.float32(self.moves + [-1] * (12 - len(self.moves)))

    def step(self, action):
        if not self.node:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0
        self.moves.append(int(action))
        self.arrive(*self.node[action])


class Bluff(Tree):
    """Only the first mover sees the card, which decides who wins if the second calls."""

    def __init__(self, **metadata):
        super().__init__(None, **metadata)

    def reset(self, seed=None, options=None):
        self.card = int(np.random.default_rng(seed).choice([-1, 1]))
        self.tree = [(0, [(1, []), (2 * self.card, [])])]
        super().reset()

    def observe(self, agent):
        return np.full(12, self.card * (agent == "ann"), np.float32)


def lead_after(row, end):
    """The mover's lead with best play, after taking from the left (0) or the right (1)."""
    coin, rest = (row[-1], row[:-1]) if end else (row[0], row[1:])
    later = max(lead_after(rest, 0), lead_after(rest, 1)) if rest else 0
    return coin + later if coin == 1 else coin - later
