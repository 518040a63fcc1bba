"""The envs and the PPO settings that every library gets, and the meter inside those envs."""

import mmap
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from churn_env import ChurnEnv
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

BATCH, MINIBATCH, EPOCHS = 8192, 2048, 4
HIDDEN = (64, 64)
LR, GAMMA, LAMBDA, CLIP = 1e-3, 0.99, 0.95, 0.2
ENTROPY_WEIGHT, MAX_GRAD_NORM = 0.01, 0.5
VALUE_WEIGHT = 0.25
"""On the squared error itself."""


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def battle():
    from magent2.environments import battle_v4

    return battle_v4.parallel_env(map_size=20, max_cycles=100)


@dataclass(frozen=True)
class Workload:
    make: Callable[[], ParallelEnv]
    unbounded: bool = False
    """Whether marl standardises its observations, so that peers should too when they learn."""
    target: float | None = None
    """A mean return per life, well above random play's."""
    open_bounds: bool = False
    """Whether its observation space is declared with no bounds, as many envs' are."""
    lives: int = 0
    """How many of the latest lives that mean spans at least, so that luck does not reach it."""


WORKLOADS = {
    "spread": Workload(spread, unbounded=True, target=-23.0, lives=1500),
    # Random play gets about -4, and never attacking -0.5.
    "battle": Workload(battle, target=-0.6, lives=300),
    "battle-unbounded": Workload(battle, unbounded=True, open_bounds=True),
    "churn-fresh": Workload(ChurnEnv),
    "churn-reused": Workload(partial(ChurnEnv, fresh_ids=False)),
}
PORTED_SPREAD = "ported-spread"
"""simple_spread as each library has compiled it: marl's twin, or JaxMARL's port."""


def read_meters(folder):
    """Decisions, finished lives and their summed return, over the envs of every process."""
    return sum((np.fromfile(path) for path in Path(folder).glob("*.meter")), np.zeros(3)).tolist()


def new_meter(folder):
    path = Path(folder, os.urandom(8).hex())
    with path.open("w+b", buffering=0) as file:
        file.write(bytes(24))
        meter = memoryview(mmap.mmap(file.fileno(), 24)).cast("d")
    path.rename(path.with_suffix(".meter"))
    return meter


class Metered(ParallelEnv):
    """Counts the decisions and returns of living agents, whatever a library pads around them.

    It also flattens observations, by a view: SuperSuit's `flatten` would hold the peers back.
    """

    metadata = {"name": "metered", "render_modes": []}  # noqa: RUF012
    render_mode = None

    def __init__(self, workload, folder):
        self._arguments = workload, folder
        self._env, self._meter = WORKLOADS[workload].make(), new_meter(folder)
        if hasattr(self._env, "possible_agents"):
            self.possible_agents = self._env.possible_agents
        self._env.reset()
        # Every workload has one pair of spaces.
        box = self._env.observation_space(self.agents[0])
        if WORKLOADS[workload].open_bounds:
            box = Box(-np.inf, np.inf, box.shape)
        self._spaces = (
            Box(box.low.ravel(), box.high.ravel()),
            self._env.action_space(self.agents[0]),
        )
        self._flat = len(box.shape) == 1
        self._scored = WORKLOADS[workload].target is not None

    def __reduce__(self):
        return Metered, self._arguments

    @property
    def agents(self):
        return self._env.agents

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def _flatten(self, observations):
        return observations if self._flat else {a: obs.ravel() for a, obs in observations.items()}

    def reset(self, seed=None, options=None):
        self._returns = defaultdict(float)
        observations, infos = self._env.reset(seed=seed, options=options)
        return self._flatten(observations), infos

    def step(self, actions):
        self._meter[0] += len(self._env.agents)
        observations, rewards, terminated, truncated, infos = self._env.step(actions)
        if self._scored:
            self._score(rewards, terminated, truncated)
        return self._flatten(observations), rewards, terminated, truncated, infos

    def _score(self, rewards, terminated, truncated):
        for agent, reward in rewards.items():
            self._returns[agent] += reward
            if terminated[agent] or truncated[agent]:
                self._meter[1] += 1
                self._meter[2] += self._returns.pop(agent)
