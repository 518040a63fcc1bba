"""The variables that a user's function or class can reach."""

import sys
from collections.abc import Iterator
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from marl.settings.own_code import is_installed
from marl.settings.per_world import PerWorld

_IMMUTABLE = str | bytes | Number | Enum | PurePath | PerWorld | None
_ENV_INTERFACE = {"metadata", "possible_agents", "render_mode", "observation_space", "action_space"}


def shares_a_variable(value: Any, seen: set[int]) -> bool:
    """Whether the value holds or reads anything that the user's program could change."""
    if isinstance(value, _IMMUTABLE) or id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, tuple):
        return any(shares_a_variable(item, seen) for item in value)
    if isinstance(value, partial):
        parts = (value.func, *value.args, *value.keywords.values())
        return any(shares_a_variable(part, seen) for part in parts)
    if isinstance(value, ModuleType):
        return not _is_library(value)
    if not callable(value):
        return True
    if _is_library(sys.modules.get(getattr(value, "__module__", None) or "builtins")):
        return False
    if not isinstance(value, type | FunctionType):
        return True
    # The program can assign to any of these, so a number counts as much as a list.
    return any(
        not (callable(part) or isinstance(part, ModuleType)) or shares_a_variable(part, seen)
        for part in variables_of(value)
    )


def _is_library(module: ModuleType | None) -> bool:
    return module is not None and module.__name__ != "__main__" and is_installed(module)


def variables_of(code: type | FunctionType) -> Iterator[Any]:
    """A class's bases and attributes, or a function's globals, cells and mutable defaults."""
    if isinstance(code, type):
        yield from code.__bases__
        for name, value in vars(code).items():
            value = getattr(value, "fget", getattr(value, "__wrapped__", value))
            if callable(value) or not (name.startswith(("__", "_abc")) or name in _ENV_INTERFACE):
                yield value
        return
    yield from (
        code.__globals__[name] for name in names_in(code.__code__) if name in code.__globals__
    )
    for cell in code.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield None
    defaults = (*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values())
    yield from (value for value in defaults if not isinstance(value, _IMMUTABLE | tuple))


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code names, also in its inner functions."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)
