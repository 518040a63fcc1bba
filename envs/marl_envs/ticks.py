"""The tick format: what happened in many worlds, as arrays."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

BORN: Final = 1
"""The first entry of a life."""
ACTS: Final = 2
"""The agent must act in the next step. Needs OBSERVED, and excludes both endings."""
OBSERVED: Final = 4
"""The entry's observation and mask are real. Without this flag they are ignored."""
TERMINATED: Final = 8
"""The life ends, and nothing more could have been earned. Overrides TRUNCATED."""
TRUNCATED: Final = 16
"""The life is cut short, so its value is bootstrapped."""
ENDED: Final = TERMINATED | TRUNCATED
NO_PARENT: Final = -1
"""In the column `parent`."""


@dataclass(slots=True, kw_only=True)
class Group:
    """The agents of one kind, one entry each, ordered by world.

    A life has an entry in every tick of its world, from its birth to its end, waiting or not.
    """

    kind: int
    world: NDArray[np.integer[Any]]
    slot: NDArray[np.integer[Any]]
    """A small number, unique in the world over all kinds. Free again the tick after a life ends."""
    flags: NDArray[np.uint8]
    reward: NDArray[np.floating[Any]]
    obs: NDArray[Any]
    mask: NDArray[np.bool_] | None = None
    """Legal actions, [entries, choices] or [entries, verbs, targets]. None legal means all."""
    number: NDArray[np.integer[Any]] | None = None
    """The number in the agent's id. Defaults to the slot."""
    team: NDArray[np.integer[Any]] | None = None
    """An index into the env's `teams`. Defaults to the kind's index."""
    parent: NDArray[np.integer[Any]] | None = None
    """The slot of a newborn's parent, or NO_PARENT. Read only where the flag BORN is set.

    The parent is of any kind, and has an entry in this tick, which may be its last.
    """
    ids: list[Hashable] | None = None
    """Set by the adapters of dict envs, in place of `number` and `team`."""
    infos: list[dict[str, Any]] | None = None
    """Set by the adapters, on request. Native envs define `info` instead."""


@dataclass(slots=True, kw_only=True)
class Tick:
    """The state of the worlds that were just stepped or reset."""

    groups: list[Group]
    """At most one per kind."""
    done: NDArray[np.integer[Any]]
    """The worlds whose episode is over, ascending. Every life in them has ended."""

    # The adapters set the rest.
    outcomes: dict[int, dict[str, float] | str] = field(default_factory=dict)
    """World -> the env's own scores of an episode that ends, or why they could not be read."""
    strays: list[tuple[int, Hashable, float]] = field(default_factory=list)
    """(world, agent id, reward) for non-zero rewards to agents that have no entry."""
    stillborn: dict[tuple[int, Hashable], int] = field(default_factory=dict)
    """(world, agent id) -> its team, for the strays that a native env bore and ended at once."""
    states: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """World -> its flattened `state()`, on request."""
    broken: list[int] = field(default_factory=list)
    """The worlds in `done` that were lost with a worker. Their games have no result."""


@dataclass(slots=True, kw_only=True)
class Orders:
    """The actions of the agents of one kind that had to act, in the order of their entries."""

    kind: int
    world: NDArray[np.integer[Any]]
    slot: NDArray[np.integer[Any]]
    action: NDArray[Any]
