"""A predator-prey env as a user would write it. savanna_bugs.py plants bugs in this text."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

MOVES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
FOUNDERS = {"prey": 8, "wolf": 3}
MOST = {"prey": 14, "wolf": 5}
SIZE, FULL, STEPS = 6, 20.0, 40


@dataclass
class Animal:
    species: str
    position: np.ndarray
    energy: float


class Savanna(ParallelEnv):
    def __init__(self):
        self.metadata = {"name": "savanna"}
        self.animals = {}
        self.counter = dict.fromkeys(FOUNDERS, 0)
        self.view = spaces.Box(-1, 1, (5,), np.float32)
        self.moves = spaces.Discrete(len(MOVES))

    def observation_space(self, agent):
        return self.view

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.steps, self.agents = 0, []
        self.animals.clear()
        self.counter.update(prey=0, wolf=0)
        self.grass = np.ones((SIZE, SIZE), bool)
        for species, count in FOUNDERS.items():
            for _ in range(count):
                self.agents.append(self.spawn(species, self.rng.integers(SIZE, size=2), 10.0))
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def count(self, species):
        return sum(animal.species == species for animal in self.animals.values())

    def spawn(self, species, position, energy):
        name = f"{species}_{self.counter[species]}"
        self.counter[species] += 1
        self.animals[name] = Animal(species, position, energy)
        return name

    def observe(self, agent):
        me = self.animals[agent]
        gaps = [o.position - me.position for o in self.animals.values() if o.species != me.species]
        nearest = min(gaps, key=lambda gap: abs(gap).sum(), default=np.zeros(2))
        return np.array([*me.position / SIZE, *nearest / SIZE, me.energy / FULL], np.float32)

    def step(self, actions):
        self.steps += 1
        rewards = dict.fromkeys(self.agents, 0.0)
        dead = set()
        for agent in self.agents:
            animal = self.animals[agent]
            animal.position += MOVES[actions[agent]]
            animal.position %= SIZE
            animal.energy -= 1
            if animal.species == "prey" and self.grass[tuple(animal.position)]:
                self.grass[tuple(animal.position)] = False
                animal.energy = min(animal.energy + 3, FULL)
        for wolf in [a for a in self.agents if a.startswith("wolf")]:
            hunter = self.animals[wolf]
            for prey in [a for a in self.agents if a.startswith("prey") and a not in dead]:
                if (self.animals[prey].position == hunter.position).all():
                    dead.add(prey)
                    hunter.energy = min(hunter.energy + 6, FULL)
                    rewards[wolf] += 1
                    break
        dead.update(a for a in self.agents if self.animals[a].energy <= 0)
        for agent in dead:
            rewards[agent] -= 1

        parents = {}
        for parent in [a for a in self.agents if a not in dead]:
            animal = self.animals[parent]
            if animal.energy >= 14 and self.count(animal.species) < MOST[animal.species]:
                animal.energy /= 2
                child = self.spawn(animal.species, animal.position.copy(), animal.energy)
                parents[child] = parent
                rewards[child] = 0.0
                rewards[parent] += 0.5
        self.grass |= self.rng.random((SIZE, SIZE)) < 0.15

        everyone = self.agents + list(parents)
        timeout = self.steps >= STEPS
        observations = {a: self.observe(a) for a in everyone}
        terminations = {a: a in dead for a in everyone}
        truncations = {a: timeout and a not in dead for a in everyone}
        infos = {a: {"parent": parents[a]} if a in parents else {} for a in everyone}
        for agent in dead:
            del self.animals[agent]
        self.agents = [] if timeout else [a for a in everyone if a not in dead]
        return observations, rewards, terminations, truncations, infos
