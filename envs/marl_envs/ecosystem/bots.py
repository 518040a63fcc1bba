"""Scripted players, by species. Each is a function of one animal's observation and info."""

from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from marl_envs.ecosystem import rules
from marl_envs.grids import AROUND

_STEPS = list(enumerate(AROUND[:4].tolist(), rules.RIGHT))


def grazer(obs: NDArray[np.float32], info: Mapping[str, Any]) -> int:
    """Prey that runs from a predator beside it, and otherwise breeds, eats or seeks a plant."""
    seen, legal = obs.tolist(), info["action_mask"]
    dx, dy, threatened = seen[rules.OBS_OTHERS : rules.OBS_OTHERS + rules.BLOCK]
    steps = round((abs(dx) + abs(dy)) * rules.SIGHT[rules.PREY])
    if threatened and steps <= rules.POUNCE_REACH and not seen[rules.OBS_IN_COVER]:
        return _step(-dx, -dy, legal)
    return _feed(seen, rules.OBS_PLANT, legal)


def stalker(obs: NDArray[np.float32], info: Mapping[str, Any]) -> int:
    """A predator that breeds, pounces or walks towards the nearest prey."""
    return _feed(obs.tolist(), rules.OBS_OTHERS, info["action_mask"])


def _feed(seen: list[float], food: int, legal: Any) -> int:
    for action in (rules.BREED, rules.EAT):
        if legal[action]:
            return action
    dx, dy, in_sight = seen[food : food + rules.BLOCK]
    if in_sight:
        return _step(dx, dy, legal)
    # With no memory, its age sets the heading, which turns every few ticks.
    _, (dx, dy) = _STEPS[(0, 2, 1, 3)[int(24 * seen[rules.OBS_AGE]) % 4]]
    return _step(dx, dy, legal)


def _step(dx: float, dy: float, legal: Any) -> int:
    """The legal step that leads furthest in this direction."""
    options = [(x * dx + y * dy, action) for action, (x, y) in _STEPS if legal[action]]
    return max(options)[1] if options else rules.REST


BOTS: Final[dict[str, Callable[[NDArray[np.float32], Mapping[str, Any]], int]]] = {
    "prey": grazer,
    "predator": stalker,
}
