"""A game whose answers can be worked out by hand."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv


class Sticks(AECEnv):
    """Two players take 1 or 2 sticks in turn, and whoever takes the last wins.

    The mover loses by force exactly when the sticks are a multiple of 3.
    """

    def __init__(self, sticks=4, prize=1.0, slip=0.0, blind=False, declares=True):
        """With the chance `slip`, one more stick goes. The `blind` see only the move count.

        It claims perfect information either way, so that tests can refute the claim.
        """
        claims = {"perfect_information": True, "return_bounds": (-prize, prize)}
        self.metadata = {"name": "sticks", **(claims if declares else {})}
        self.possible_agents = ["player_0", "player_1"]
        self.sticks, self.prize, self.slip, self.blind = sticks, prize, slip, blind
        self.pile, self.takes = Box(0, 1, (sticks + 1,), np.float32), Discrete(2)

    def observation_space(self, agent):
        return self.pile

    def action_space(self, agent):
        return self.takes

    def reset(self, seed=None, options=None):
        self.rng, self.left, self.moves = np.random.default_rng(seed), self.sticks, 0
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return np.eye(self.sticks + 1, dtype=np.float32)[self.moves if self.blind else self.left]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.left = max(self.left - 1 - action - (self.rng.random() < self.slip), 0)
        self.moves += 1
        if not self.left:
            self.rewards = {a: self.prize if a == mover else -self.prize for a in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = self.possible_agents[self.moves % 2]
        self._accumulate_rewards()
