"""Tiny envs whose right results can be worked out by hand."""

import os
import signal
import time
import warnings

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Bids(ParallelEnv):
    """One tick. Each agent earns `prize` times its action, so the higher bid wins."""

    def __init__(
        self, agents=("red_0", "blue_0"), prize=1.0, wide=(), mischief="", render_mode=None
    ):
        self.possible_agents, self.prize, self.wide = list(agents), prize, wide
        self.mischief, self.render_mode, self.ticks = mischief, render_mode, 0
        self.metadata = {"render_modes": ["human"] if mischief == "blind" else ["rgb_array"]}
        self.views = Box(0, 1, (1,), np.float32), Box(0, 1, (2,), np.float32)

    def observation_space(self, agent):
        return self.views[agent in self.wide]

    def action_space(self, agent):
        return Discrete(2)

    def _observe(self):
        return {a: np.ones(self.observation_space(a).shape, np.float32) for a in self.agents}

    def reset(self, seed=None, options=None):
        if self.mischief == "slow":
            time.sleep(0.005)
        self.agents = list(self.possible_agents)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.ticks += 1
        self._misbehave()
        obs, rewards = self._observe(), {a: self.prize * int(actions[a]) for a in self.agents}
        ended = dict.fromkeys(self.agents, self.mischief != "vanish")
        self.agents = []
        return obs, rewards, ended, dict.fromkeys(obs, False), {agent: {} for agent in obs}

    def _misbehave(self):
        if self.mischief == "chatter":
            print("from Python")
            os.write(1, b"from C\n")
        elif self.mischief == "warn":
            warnings.warn("two\n  lines", stacklevel=1)
        elif self.mischief == "slow":
            time.sleep(0.005)
        elif self.mischief == "raise":
            raise ZeroDivisionError("planted")
        elif self.mischief.startswith("SIG") and self.ticks == 20:
            signal.raise_signal(signal.Signals[self.mischief])

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((10, 20, 3), (0, 0, 255) if self.agents else (255, 0, 0), np.uint8)
