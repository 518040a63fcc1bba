"""A small well-behaved env with churn, in which one fault at a time can be planted."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Pond(ParallelEnv):
    """fish_1 dies at tick 3 and fish_2 is born at tick 4. There is no `possible_agents`."""

    metadata: ClassVar = {"name": "pond"}

    def __init__(self, plant=None, current=1.0):
        self.plant, self.current = plant, current
        self.resets = 0
        self.buffer = np.zeros(2, np.float32)

    def observation_space(self, agent):
        return None if self.plant == "no space" else spaces.Box(0, 1, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Text(3) if self.plant == "text actions" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(None if self.plant == "ignored seed" else seed)
        self.tick, self.resets = 0, self.resets + 1
        self.agents = [] if self.plant == "nobody" else ["fish_0", "fish_1"]
        obs = {agent: self.observe(agent) for agent in self.agents}
        return obs if self.plant == "old api" else (obs, {})

    def observe(self, agent):
        obs = self.rng.random(2, np.float32) * np.float32(self.current)
        if self.plant == "reused buffer":
            self.buffer[:] = obs
            return self.buffer
        if (agent, self.tick) != ("fish_0", 5):
            return obs
        return {
            "nan": obs * np.nan,
            "late nan": obs * (np.nan if self.resets == 3 else 1),
            "shape": obs[:1],
            "bounds": obs + 2,
            "leak": obs / self.resets,
            "float64": obs.astype(np.float64),
        }.get(self.plant, obs)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.tick += 1
        if self.plant == "raises" and self.tick == 5:
            raise ZeroDivisionError("the pond is dry")
        rewards = {agent: 1.0 for agent in self.agents if agent != "fish_1" or self.tick != 4}
        if self.tick == 4:
            names = {"return": "fish_1", "id counter": f"fish_{self.resets + 1}"}
            self.agents = ["fish_0", names.get(self.plant, "fish_2")]
        if self.tick == 5:
            planted = {"nan reward": np.nan, "vector reward": np.ones(2)}
            rewards["fish_0"] = planted.get(self.plant, 1.0)
            rewards["fish_1"] = rewards.get("fish_1", float(self.plant == "stray"))
        obs = {agent: self.observe(agent) for agent in self.agents}
        dying = ["fish_1"] if self.tick == 3 else []
        ends = {agent: agent in dying and self.plant != "silent" for agent in obs}
        cuts = dict.fromkeys(obs, self.tick == 8)
        if self.plant != "lingers":
            self.agents = [agent for agent in self.agents if agent not in dying]
        if self.tick == 8:
            self.agents = []
        bad_mask = (self.plant, self.tick) == ("mask", 5)
        return obs, rewards, ends, cuts, {"fish_0": {"action_mask": [1, 1]} if bad_mask else {}}
