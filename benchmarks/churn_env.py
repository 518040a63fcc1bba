"""A pure-Python parallel env that does almost nothing but churn.

About 32 agents see 16 floats and have 5 actions. Each tick 2% die, and vacancies are refilled.
"""

import random

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class ChurnEnv(ParallelEnv):
    """With `fresh_ids=False` a vacancy is refilled under the same id, as fixed-size tools need."""

    metadata = {"name": "churn", "render_modes": []}  # noqa: RUF012
    render_mode = None

    def __init__(self, agents=32, fresh_ids=True, death_rate=0.02, ticks=200):
        self.size, self.fresh_ids, self.death_rate, self.ticks = (
            agents,
            fresh_ids,
            death_rate,
            ticks,
        )
        self._spaces = Box(-1, 1, (16,), np.float32), Discrete(5)
        self._sights = list(np.random.default_rng(0).uniform(-1, 1, (997, 16)).astype(np.float32))
        self._best = [int(sight[:5].argmax()) for sight in self._sights]
        self._random = random.Random()
        self.born = 0
        if not fresh_ids:
            self.possible_agents = [f"agent_{number}" for number in range(agents)]

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def _newcomer(self, vacated):
        self.born += 1
        return f"agent_{self.born}" if self.fresh_ids else vacated

    def _observe(self, agents):
        start = self._random.randrange(997)
        self._seen = {agent: (start + place) % 997 for place, agent in enumerate(agents)}
        return {agent: self._sights[seen] for agent, seen in self._seen.items()}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._random.seed(seed)
        self._tick, self._vacated = 0, []
        self.agents = [self._newcomer(f"agent_{number}") for number in range(self.size)]
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        self._tick += 1
        over, draw = self._tick >= self.ticks, self._random.random
        rewards = {a: float(actions[a] == self._best[self._seen[a]]) for a in self.agents}
        terminated = {agent: draw() < self.death_rate for agent in self.agents}
        for agent in [] if over else map(self._newcomer, self._vacated):
            rewards[agent], terminated[agent] = 0.0, False
        self._vacated = [agent for agent, dead in terminated.items() if dead]
        self.agents = [] if over else [agent for agent, dead in terminated.items() if not dead]
        truncated = dict.fromkeys(terminated, over)
        infos = {agent: {} for agent in terminated}
        return self._observe(terminated), rewards, terminated, truncated, infos
