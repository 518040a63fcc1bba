"""Scripted players. Each is a function of one unit's observation and info, with no memory."""

from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from marl_envs.skirmish import rules

Bot = Callable[[NDArray[np.float32], Mapping[str, Any]], int]

_OBJECTIVES = range(rules.OBS_OBJECTIVES, rules.OBS_ENEMIES, rules.BLOCK)
_CROWDED = 0.5


def hunter(obs: NDArray[np.float32], info: Mapping[str, Any]) -> int:
    """Swords that chase any enemy in sight, and otherwise look for an objective to take."""
    seen, legal = obs.tolist(), info["action_mask"]
    if legal[rules.PICK]:
        return _take_up(rules.SWORD, seen)
    if legal[rules.ATTACK]:
        return rules.ATTACK
    if seen[rules.OBS_ENEMIES + rules.PRESENT]:
        return _approach(seen, rules.OBS_ENEMIES, legal)
    return _spread(seen, legal)


def raider(obs: NDArray[np.float32], info: Mapping[str, Any]) -> int:
    """Axes that leave one guard on an objective and press on to the next."""
    seen, legal = obs.tolist(), info["action_mask"]
    if legal[rules.PICK]:
        return _take_up(rules.AXE, seen)
    return rules.ATTACK if legal[rules.ATTACK] else _spread(seen, legal)


def keeper(obs: NDArray[np.float32], info: Mapping[str, Any]) -> int:
    """Spears that walk to the nearest objective with room, and never leave it."""
    seen, legal = obs.tolist(), info["action_mask"]
    if legal[rules.PICK]:
        return _take_up(rules.SPEAR, seen)
    return rules.ATTACK if legal[rules.ATTACK] else _occupy(seen, legal)


def adapter(obs: NDArray[np.float32], info: Mapping[str, Any]) -> int:
    """Walks like `keeper`, but counters the enemy's commonest class, or else takes its gift."""
    if not info["action_mask"][rules.PICK]:
        return keeper(obs, info)
    census = obs[rules.OBS_ENEMY_CENSUS : rules.OBS_ALLY_CENSUS]
    return _take_up(int(census.argmax()) - 1, obs.tolist()) if census.any() else rules.PICK


def _take_up(kind: int, seen: list[float]) -> int:
    gift = seen[rules.OBS_GIFT : rules.OBS_PROSPECTS].index(1)
    return rules.PICK + (kind - gift) % len(rules.CLASSES)


def _occupy(seen: list[float], legal: Any) -> int:
    if seen[rules.OBS_ON_OBJECTIVE]:
        return rules.STAND
    for objective in _OBJECTIVES:
        if seen[objective + rules.ALLIES_ON] < _CROWDED:
            return _approach(seen, objective, legal)
    return _first_legal((rules.FORWARD, rules.UP, rules.DOWN), legal)


def _spread(seen: list[float], legal: Any) -> int:
    """Guard an objective from its middle, or head for the nearest that the team does not hold."""
    nearest = rules.OBS_OBJECTIVES
    dx, dy = seen[nearest + rules.DX], seen[nearest + rules.DY]
    if seen[rules.OBS_ON_OBJECTIVE] and (dx == dy == 0 or legal[_towards(dx, dy)[0]]):
        return _approach(seen, nearest, legal)
    for objective in _OBJECTIVES:
        if seen[objective + rules.HOLDER] <= 0:
            return _approach(seen, objective, legal)
    if seen[rules.OBS_POSITION] < 0:
        return _first_legal((rules.FORWARD, rules.UP, rules.DOWN), legal)
    return _occupy(seen, legal)


def _approach(seen: list[float], block: int, legal: Any) -> int:
    """A step towards the thing described at `block`, sideways if the way is barred."""
    dx, dy = seen[block + rules.DX], seen[block + rules.DY]
    return _first_legal(_towards(dx, dy), legal) if dx or dy else rules.STAND


def _first_legal(actions: tuple[int, ...], legal: Any) -> int:
    for action in actions:
        if legal[action]:
            return action
    return rules.STAND


def _towards(dx: float, dy: float) -> tuple[int, int]:
    along = rules.FORWARD if dx >= 0 else rules.BACK
    across = rules.DOWN if dy > 0 else rules.UP
    return (along, across) if abs(dx) >= abs(dy) else (across, along)


BOTS: Final[dict[str, Bot]] = {
    "hunter": hunter,
    "raider": raider,
    "keeper": keeper,
    "adapter": adapter,
}
