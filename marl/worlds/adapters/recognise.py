"""Which driver reads an env."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from marl.worlds import styles
from marl.worlds.adapters import drivers
from marl.worlds.adapters.turns import TurnDriver
from marl.worlds.codecs import ActionCodec
from marl.worlds.masks import MASK_NAMES, MaskReader
from marl.worlds.spaces import Spaces

_OF_ONE_AGENT = ("observation", *MASK_NAMES)


def first_reset(env: Any, seed: int) -> tuple[type[drivers.Driver], Any]:
    """Reset a new env. Returns its driver, and what `reset` returned.

    Where only a reward can tell one agent from several, the env is stepped once and reset again.
    A spare copy would not do: some simulators allow one copy per process.
    """
    style, result = styles.env_style(env), env.reset(seed=seed)
    if style == "aec":
        return TurnDriver, result
    if style == "parallel":
        return drivers.ParallelDriver if hasattr(env, "agents") else drivers.RllibDriver, result
    observation, info = drivers.unpack_reset(result)
    seen, done = drivers.declared_spaces(env)
    if isinstance(seen, list | tuple) or isinstance(done, list | tuple):
        by_id = isinstance(observation, Mapping)
        return drivers.RllibDriver if by_id else drivers.ListDriver, result
    inner = styles.unwrapped(env)
    counts = [getattr(inner, name, None) for name in ("n_agents", "num_agents")]
    several: type[drivers.Driver]
    if _holds_several(observation, seen, done):
        if style == "rllib" or isinstance(info, list | tuple) or len(observation) in counts:
            return drivers.ListDriver, result
        several = drivers.ListDriver
    elif style == "rllib" or _is_keyed_by_agent(observation, seen):
        return drivers.RllibDriver, result
    elif _has_part_per_agent(seen, done):
        several = drivers.TupleDriver if isinstance(done, spaces.Tuple) else drivers.RllibDriver
        if getattr(inner, "n_agents", None) == len(done):
            return several, result
    elif any(_has_row_per_agent(seen, done, count) for count in counts):
        several = drivers.StackDriver
    else:
        return drivers.SingleAgentDriver, result
    driver = several if _answers_each_agent(env, several) else drivers.SingleAgentDriver
    return driver, env.reset(seed=seed)


def _holds_several(observation: Any, seen: Any, done: Any) -> bool:
    """Whether this is a list of observations, where the space describes a single one."""
    if not drivers.is_sequence(observation):
        return False
    with suppress(ValueError):
        codec = Spaces(seen, done).obs
        with suppress(ValueError):
            codec.copy_rows([observation])
            return False
        return len(codec.copy_rows(list(observation))) > 0
    return False


def _is_keyed_by_agent(observation: Any, space: Any) -> bool:
    """Whether this is a dict of observations, where the space describes a single one."""
    if not isinstance(observation, Mapping) or any(key in observation for key in _OF_ONE_AGENT):
        return False
    if isinstance(space, spaces.Sequence) and space.stack:  # Stacked Dict items make a dict too.
        space = space.feature_space
    return not isinstance(space, spaces.Dict) or not any(key in observation for key in space.spaces)


def _has_part_per_agent(seen: Any, done: Any) -> bool:
    """Whether a Gymnasium env's spaces could be split among agents."""
    if isinstance(seen, spaces.Tuple) and isinstance(done, spaces.Tuple):
        return len(seen) == len(done)
    if isinstance(seen, spaces.Dict) and isinstance(done, spaces.Dict):
        return set(seen.keys()) == set(done.keys())
    return False


def _has_row_per_agent(seen: Any, done: Any, count: Any) -> bool:
    if not isinstance(count, int) or count < 2:
        return False
    return len(drivers.rows_of(done)) == count == len(drivers.rows_of(seen))


def _answers_each_agent(env: Any, driver: type[drivers.Driver]) -> bool:
    """Whether a step gives each agent its own reward. Every world tries the same step."""
    observation, info = env.reset(seed=0)
    if driver is drivers.ListDriver:
        action = drivers.joint_action(_legal_actions(env, observation, info), observation)
    else:
        space = copy.deepcopy(env.action_space)  # The env may draw from its own.
        space.seed(0)
        action = space.sample()
    if isinstance(action, dict):
        action = {key: part for key, part in action.items() if key in observation}
    try:
        _, reward, *flags = env.step(action)[:4]
    except Exception:
        if driver in (drivers.ListDriver, drivers.StackDriver):
            return False  # These are unlikely readings, and a real step will show any bug.
        raise
    answers = [reward, *flags] if driver is drivers.ListDriver else [reward]
    return isinstance(reward, Mapping) or (len(action),) in map(np.shape, answers)


def _legal_actions(env: Any, observations: Any, info: Any) -> list[Any]:
    codec, masks = ActionCodec(env.action_space), MaskReader(None, lambda *_: None, env)
    agents = drivers.numbered_agents(len(observations))
    infos = dict.fromkeys(agents, info)
    return [
        codec.filler(masks.read_final(codec, agent, obs, infos))
        for agent, obs in zip(agents, observations, strict=True)
    ]
