"""Which driver reads an env."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.worlds import styles
from marl.worlds.adapters import drivers
from marl.worlds.adapters.turns import TurnDriver
from marl.worlds.masks import MASK_NAMES

Spare = Callable[[], AbstractContextManager[Any]]
"""Lends a copy of the env that may be reset and stepped."""
_OF_ONE_AGENT = ("observation", *MASK_NAMES)


def find_driver(env: Any, first: Any, spare: Spare) -> type[drivers.Driver]:
    """`first` is what a reset returned. Only a Gymnasium env needs it, or the spare."""
    style = styles.env_style(env)
    if style == "aec":
        return TurnDriver
    if style == "parallel" and hasattr(env, "agents"):
        return drivers.ParallelDriver
    if style != "gymnasium":
        return drivers.RllibDriver
    observation = drivers.unpack_reset(first)[0]
    if _is_keyed_by_agent(observation, env.observation_space):
        return drivers.RllibDriver
    if _has_part_per_agent(env) and _pays_each_agent(env, spare):
        by_position = isinstance(env.action_space, spaces.Tuple)
        return drivers.TupleDriver if by_position else drivers.RllibDriver
    return drivers.SingleAgentDriver


def _is_keyed_by_agent(observation: Any, space: Any) -> bool:
    """Whether this is a dict of observations, where the space describes a single one."""
    if not isinstance(observation, Mapping) or any(key in observation for key in _OF_ONE_AGENT):
        return False
    if isinstance(space, spaces.Sequence) and space.stack:  # Stacked Dict items make a dict too.
        space = space.feature_space
    return not isinstance(space, spaces.Dict) or not any(key in observation for key in space.spaces)


def _has_part_per_agent(env: Any) -> bool:
    """Whether a Gymnasium env's spaces could be split among agents. Its rewards settle it."""
    match env.observation_space, env.action_space:
        case spaces.Tuple() as seen, spaces.Tuple() as done:
            return len(seen) == len(done)
        case spaces.Dict() as seen, spaces.Dict() as done:
            return set(seen.keys()) == set(done.keys())
    return False


def _pays_each_agent(env: Any, spare: Spare) -> bool:
    if getattr(styles.unwrapped(env), "n_agents", None) == len(env.action_space):
        return True
    # Only a reward can tell. A spare env gives one without disturbing any world.
    with spare() as other:
        observation, _ = other.reset(seed=0)
        other.action_space.seed(0)
        action = other.action_space.sample()
        if isinstance(action, dict):
            action = {key: part for key, part in action.items() if key in observation}
        reward = other.step(action)[1]
    return isinstance(reward, Mapping) or np.shape(reward) == (len(env.action_space),)
