"""Small dict envs for the tests of runs. Workers import this, so it needs no torch."""

import os
import signal
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

DUEL = {"red_0": 3, "red_1": 5, "blue_0": 4}
BOXES = {size: spaces.Box(-1, 1, (size,)) for size in range(2, 6)}
THREE = spaces.Discrete(3)


class Arena(ParallelEnv):
    """Each agent lives for its number of ticks, and earns its action each tick.

    `sizes` gives observation sizes other than 2. `notes` is a folder, in which each process
    lists the seeds of its resets. `actions` is a list that gets every action.
    """

    def __init__(self, lives=DUEL, sizes=None, notes=None, actions=None):
        self.lives, self.sizes, self.notes, self.actions = lives, sizes or {}, notes, actions

    def observation_space(self, agent):
        return BOXES[self.sizes.get(agent, 2)]

    def action_space(self, agent):
        return THREE

    def look(self, agents):
        shapes = {agent: self.sizes.get(agent, 2) for agent in agents}
        return {a: self.rng.uniform(-1, 1, size).astype(np.float32) for a, size in shapes.items()}

    def reset(self, seed=None, options=None):
        if self.notes:
            with Path(self.notes, f"{os.getpid()}.seeds").open("a") as file:
                file.write(f"{seed}\n")
        self.rng, self.now = np.random.default_rng(seed), 0
        self.agents = list(self.lives)
        return self.look(self.agents), {}

    def step(self, actions):
        self.now += 1
        if self.actions is not None:
            self.actions += actions.items()
        dead = {agent: self.now >= self.lives[agent] for agent in self.agents}
        self.agents = [agent for agent in dead if not dead[agent]]
        rewards = {agent: float(actions[agent]) for agent in dead}
        return self.look(dead), rewards, dead, dict.fromkeys(dead, False), {}


class Trapped(Arena):
    """Fails once, in the way that the file `trap` names, when that file appears."""

    def __init__(self, trap, **settings):
        super().__init__(**settings)
        self.trap = Path(trap)

    def step(self, actions):
        try:
            fault = self.trap.rename(self.trap.with_suffix(".sprung")).read_text()
        except FileNotFoundError:
            return super().step(actions)
        if fault == "raise":
            raise ZeroDivisionError("the trap")
        if fault == "hang":
            signal.sigwait([signal.SIGUSR2])
        os.kill(os.getpid(), signal.SIGKILL)


def set_trap(trap, fault):
    trap.with_suffix(".draft").write_text(fault)
    trap.with_suffix(".draft").rename(trap)


def noted_seeds(notes):
    return [int(seed) for file in Path(notes).glob("*.seeds") for seed in file.read_text().split()]


def noted_pids(notes):
    return {int(file.stem) for file in Path(notes).glob("*.seeds")}
