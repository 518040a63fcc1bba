"""A small well-behaved env with churn, in which one fault at a time can be planted."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Pond(ParallelEnv):
    """fish_1 dies at tick 3 and fish_2 is born at tick 4. There is no `possible_agents`."""

    metadata: ClassVar = {"name": "pond"}
    clock = 0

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
        if self.plant == "global":
            np.random.seed(seed)
        if self.plant == "possible":
            self.possible_agents = ["fish_0", "fish_1"]
        Pond.clock = 0
        self.agents = [] if self.plant == "nobody" else ["fish_0", "fish_1"]
        obs = {agent: self.observe(agent) for agent in self.agents}
        return obs if self.plant == "old api" else (obs, {})

    def observe(self, agent):
        obs = self.rng.random(2, np.float32) * np.float32(self.current)
        if self.plant == "shared":
            return obs * np.float32(Pond.clock / 100)
        if self.plant == "global":
            return np.random.random(2)
        if self.plant == "blank" and (agent, self.tick) == ("fish_2", 4):
            return obs * 0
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
        assert set(actions) == set(self.agents) or self.plant in ("late", "never")
        self.tick += 1
        Pond.clock += 1
        if self.plant == "raises" and self.tick == 5:
            raise ZeroDivisionError("the pond is dry")
        rewards = {agent: 1.0 for agent in self.agents if agent != "fish_1" or self.tick != 4}
        if self.plant in ("late", "never"):
            rewards = dict.fromkeys(rewards, 0.0)
        if self.tick == 4:
            names = {"return": "fish_1", "id counter": f"fish_{self.resets + 1}"}
            names |= {"duplicate": "fish_0", "frog": "frog_0"}
            self.agents = ["fish_0", names.get(self.plant, "fish_2")]
        if self.tick == 5:
            planted = {"nan reward": np.nan, "vector reward": np.ones(2)}
            rewards["fish_0"] = planted.get(self.plant, 1.0)
            rewards["fish_1"] = rewards.get("fish_1", float(self.plant == "stray"))
        obs = {agent: self.observe(agent) for agent in self.agents}
        dying = ["fish_1"] if self.tick == 3 else []
        dying += ["fish_2"] * (self.plant == "stillborn" and self.tick == 4)
        ends = {agent: agent in dying and self.plant != "silent" for agent in obs}
        cuts = dict.fromkeys(obs, self.tick == 8)
        if self.plant == "cut" and dying:
            ends, cuts = cuts, ends
        infos = self.mention_newborn(obs, ends) if self.tick >= 4 else {}
        if self.plant != "lingers":
            self.agents = [agent for agent in self.agents if agent not in dying]
        if self.tick == 8:
            self.agents = []
        if (self.plant, self.tick) == ("mask", 5):
            infos["fish_0"] = {"action_mask": [1, 1]}
        return obs, rewards, ends, cuts, infos

    def mention_newborn(self, obs, ends):
        """Plant what concerns fish_2 in these dicts, and return the infos."""
        born = self.tick == 4
        if self.plant == "never" or (born and self.plant in ("late", "unseen")):
            del obs["fish_2"]
        if born and self.plant == "unlisted":
            self.agents = ["fish_0"]
        if born and self.plant == "no flag":
            del ends["fish_2"]
        if self.plant == "ghost":
            obs["fish_1"], ends["fish_1"] = obs["fish_0"], True
        if (self.plant, self.tick) == ("id taken", 6):
            return {"fish_0": {"parent": "fish_2"}}
        parents = {"dead parent": "fish_1", "own parent": "fish_2", "two parents": ["fish_0"] * 2}
        child = {"frog": "frog_0"}.get(self.plant, "fish_2")
        named = born and (child in self.agents)
        return {child: {"parent": parents.get(self.plant, "fish_0")}} if named else {}
