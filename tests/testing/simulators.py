"""Envs around a simulator that does not live on the env object."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SIMULATOR = {"position": 0, "goal": 0}
PORTS = set()


class Junction(ParallelEnv):
    """`shares` is "position", "goal" (which only a reset writes), "port" or nothing."""

    def __init__(self, shares="", port=5005, noise=0.0):
        self.metadata, self.shares, self.port, self.noise = {}, shares, port, noise
        self.own = dict(SIMULATOR)
        if shares == "port":
            if port in PORTS:
                raise OSError(f"port {port} is in use")
            PORTS.add(port)

    def close(self):
        PORTS.discard(self.port)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def home(self, key):
        return SIMULATOR if key == self.shares else self.own

    def observe(self):
        slip = np.random.default_rng().random() < self.noise
        return {"light": np.array([self.home(key)[key] + slip for key in self.own], np.float32)}

    def reset(self, seed=None, options=None):
        self.agents, self.tick = ["light"], 0
        self.home("position")["position"] = 0
        self.home("goal")["goal"] = np.random.default_rng(seed).integers(2)
        return self.observe(), {}

    def step(self, actions):
        self.tick += 1
        self.home("position")["position"] += actions["light"]
        self.agents = ["light"] * (self.tick < 10)
        return self.observe(), {"light": 0.0}, {"light": False}, {"light": not self.agents}, {}
