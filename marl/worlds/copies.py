"""Copies of what an env hands out, which it may overwrite in its next call."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

_IMMUTABLE = frozenset({bool, bytes, float, int, str, type(None), np.float32, np.float64, np.int64})


def copy_value(value: Any) -> Any:
    """Like `deepcopy`, but several times faster on plain data."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return {key: copy_value(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(copy_value, value))
    try:
        return copy.deepcopy(value)
    except Exception:  # A lock or an open file in an info is no reason to stop training.
        return value


def copy_info(info: Any) -> dict[str, Any]:
    if type(info) is not dict and not isinstance(info, Mapping):
        return {}
    try:
        return {key: copy_value(value) for key, value in info.items()} if info else {}
    except RecursionError:  # It holds itself.
        return copy.deepcopy(dict(info))
