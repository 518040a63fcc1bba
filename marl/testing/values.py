"""Judges and fingerprints the values that an env returns."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import iterate

from marl.worlds.codecs import ObsCodec, infinite_within_bounds

Problem = tuple[str, str]
"""A kind of finding, and words that complete "the observation ..." or "the reward ..."."""

_PLAIN = str | bytes | int | float
_ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def as_numbers(value: Any) -> np.ndarray[Any, Any] | None:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # The last from a tensor with a gradient.
        return None
    return array if array.dtype.kind in "biuf" else None


def is_blank(obs: Any) -> bool:
    """Whether an observation holds nothing but zeros, its mask aside."""
    if isinstance(obs, Mapping):
        return all(is_blank(part) for key, part in obs.items() if key != "action_mask")
    if isinstance(obs, tuple):
        return all(map(is_blank, obs))
    array = as_numbers(obs)
    return array is not None and not array.any()


def reward_problem(reward: Any) -> Problem | None:
    array = as_numbers(reward)
    if array is None or array.size != 1:
        return "bad-reward", f"is {reward!r}, not one number"
    return None if np.isfinite(array).all() else ("not-finite", f"is {reward}")


def observation_problem(obs: Any, space: Space[Any]) -> Problem | None:
    """Unlike `space.contains`, this accepts lists and other dtypes, and says what is wrong."""
    if isinstance(space, _ARRAY_SPACES):
        return _array_problem(obs, space)
    parts: list[tuple[Any, Any, Space[Any]]]
    try:
        if isinstance(space, spaces.Dict):
            parts = [(key, obs[key], part) for key, part in space.spaces.items()]
        elif isinstance(space, spaces.Tuple):
            parts = list(zip(range(len(space)), obs, space.spaces, strict=True))
        elif isinstance(space, spaces.Graph):
            return _graph_problem(obs, space)
        elif isinstance(space, spaces.Sequence):
            items = iterate(space.stacked_feature_space, obs) if space.stack else obs
            parts = [(index, item, space.feature_space) for index, item in enumerate(items)]
        else:
            return None if space.contains(obs) else ("outside-space", f"is not in {space}")
    except (LookupError, TypeError, ValueError):
        return "wrong-shape", f"does not have the parts of {space}"
    for key, value, part in parts:
        if problem := observation_problem(value, part):
            return problem[0], f"[{key!r}] {problem[1]}"
    return None


def _graph_problem(obs: Any, space: Space[Any]) -> Problem | None:
    try:
        ObsCodec(space).pack([obs])
    except ValueError as error:
        return "not-finite" if "NaN" in str(error) else "wrong-shape", str(error)
    return None


def _array_problem(obs: Any, space: Any) -> Problem | None:
    array = as_numbers(obs)
    if array is None:
        return "wrong-shape", f"is not an array of numbers, but its space is {space}"
    if array.shape != space.shape and not array.size == np.prod(space.shape) == 1:
        return "wrong-shape", f"has shape {array.shape}, but its space has {space.shape}"
    if space.dtype.kind == "f":
        with np.errstate(over="ignore"):
            array = array.astype(space.dtype, copy=False)
    if (
        array.dtype.kind == "f"
        and not np.isfinite(array).all()
        and not (array.shape == space.shape and infinite_within_bounds(array, space))
    ):
        return "not-finite", "holds NaN or infinity"
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.array(0), np.array(1)
    else:
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = space.start, space.start + sizes - 1
    array = array.reshape(space.shape)
    outside = (array < low) | (array > high)
    if array.dtype.kind == "f" and space.dtype.kind != "f":
        outside |= array != np.floor(array)
    if not outside.any():
        return None
    index = tuple(int(axis) for axis in np.unravel_index(outside.argmax(), array.shape))
    least, most = (np.broadcast_to(bound, array.shape)[index] for bound in (low, high))
    place = f" at {list(index)}" if index else ""
    return "outside-space", f"has {array[index]}{place}, but {space.dtype} {least} to {most} is due"


def fingerprint(value: Any) -> str:
    """A short text that is the same for values with the same content, in any process."""
    if isinstance(value, np.generic):
        return repr(value.item())
    if value is None or isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        content = f"{value.dtype.str}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, Mapping):
        content = repr(sorted((str(key), fingerprint(value[key])) for key in value)).encode()
    elif isinstance(value, list | tuple | np.ndarray):
        parts = value.flat if isinstance(value, np.ndarray) else value
        content = repr([fingerprint(part) for part in parts]).encode()
    elif hasattr(value, "__array__") and (array := as_numbers(value)) is not None:
        return fingerprint(array)  # A tensor of torch or JAX.
    else:
        return type(value).__name__  # Its repr may hold an address, which differs between runs.
    return hashlib.sha256(content).hexdigest()[:16]
