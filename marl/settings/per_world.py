"""An env argument that differs from world to world."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from marl.errors import SettingsError

_TEXT = re.compile(r"\s*(-?\d+)\s*\+\s*world\s*")


@dataclass(frozen=True)
class PerWorld:
    """A value in `env_args` that gives each world its own number, such as a port.

    A world gets `start` plus its index, counted over all workers and ranks. In a flag or a config
    file, write `5005+world`.
    """

    start: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.start, bool) or not isinstance(self.start, Integral):
            raise SettingsError(f"PerWorld's start must be a whole number, not {self.start!r}")
        object.__setattr__(self, "start", int(self.start))

    def __str__(self) -> str:
        return f"{self.start}+world"


def for_world(args: Any, world: int) -> Any:
    """The arguments with a number for each PerWorld. The same object, if they hold none."""
    return _replace(args, lambda leaf: leaf.start + world if isinstance(leaf, PerWorld) else leaf)


def parse_per_world(args: Any) -> Any:
    """The arguments with a PerWorld for each text such as "5005+world"."""

    def parse(leaf: Any) -> Any:
        found = _TEXT.fullmatch(leaf) if isinstance(leaf, str) else None
        return PerWorld(int(found[1])) if found else leaf

    return _replace(args, parse)


def _replace(value: Any, change: Callable[[Any], Any], depth: int = 8) -> Any:
    """Containers in which nothing changes stay the same objects, since a user may share them."""
    if type(value) not in (dict, list, tuple) or not depth:
        return change(value)
    before = list(value.values()) if isinstance(value, dict) else value
    after = [_replace(item, change, depth - 1) for item in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    return dict(zip(value, after, strict=True)) if isinstance(value, dict) else type(value)(after)
