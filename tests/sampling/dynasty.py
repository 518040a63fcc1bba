"""An env with many births, which keeps its own ledger of them."""

import json
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Dynasty(ParallelEnv):
    """Ids return, parents may die as their child is born, and some parents are newborns.

    An agent sees its house, 0 or 1: that of its first ancestor, whose id is even or odd. It is paid
    1 a tick if its action is its house's number. Each finished episode adds a line to a file.
    """

    def __init__(self, size=20, ticks=50, ledger=None, world=0, strangers=0.05):
        self.metadata, self.size, self.ticks, self.strangers = {}, size, ticks, strangers
        self.path = ledger and Path(ledger, f"{world}.jsonl")
        self.view, self.moves = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
        self.sights = np.array([[0], [1]], np.float32)

    def observation_space(self, agent):
        return self.view

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.rng, self.tick, self.ledger = np.random.default_rng(seed), 0, []
        self.free = [f"cell_{n}" for n in range(self.size, 2 * self.size)]
        self.living = {}
        for number in range(self.size):
            self.bear(f"cell_{number}", None)
        self.agents = list(self.living)
        return self.observe(), {}

    def bear(self, agent, parent):
        house = self.living[parent]["house"] if parent else int(agent.split("_")[1]) % 2
        origin = parent and [parent, self.living[parent]["born"]]
        self.living[agent] = {"agent": agent, "born": self.tick, "parent": origin, "house": house}
        self.ledger.append(self.living[agent])

    def observe(self):
        return {agent: self.sights[life["house"]] for agent, life in self.living.items()}

    def step(self, actions):
        self.tick += 1
        over = self.tick == self.ticks
        rewards = {a: float(actions[a] == self.living[a]["house"]) for a in self.agents}
        dying = [] if over else [a for a in self.agents if self.rng.random() < 0.6]
        infos = {}
        for chance, which in self.rng.random((len(dying), 2)):
            candidates = list(self.living)
            parent = None if chance < self.strangers else candidates[int(which * len(candidates))]
            self.bear(child := self.free.pop(), parent)
            infos[child] = {"parent": parent}
        obs = self.observe()
        for agent in list(self.living) if over else dying:
            self.living.pop(agent)["died"] = self.tick
        self.free += dying
        self.agents = list(self.living)[::-1]  # So that a child may be listed before its parent.
        if over and self.path:
            with self.path.open("a") as file:
                print(json.dumps(self.ledger), file=file)
        return obs, rewards, {a: a in dying for a in obs}, dict.fromkeys(obs, over), infos


def house_of(agent):
    return f"house{int(agent.split('_')[1]) % 2}"
