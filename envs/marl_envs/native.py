"""The native protocol: an env that runs many worlds at once, on arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from marl_envs.ticks import Orders, Tick

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Kind:
    """Agents that share spaces. Each space is a Box, Discrete, MultiDiscrete or MultiBinary.

    An observation may also be a Dict of those, whose column is then a structured array.
    """

    name: str
    observation_space: Space[Any]
    action_space: Space[Any]


class NativeEnv(ABC):
    """Subclass this to write an array env. The constructor takes settings only.

    The caller runs `allocate` once. Then each round is a `step` of some worlds, a `reset` of
    others, and one `observe` of both sets. A world's course must depend only on its own seed and
    actions, never on which worlds run beside it.
    """

    name: ClassVar[str] = "native"
    render_modes: ClassVar[tuple[str, ...]] = ()
    turn_based: ClassVar[bool] = False
    """Whether exactly one agent acts per tick, which makes the PettingZoo face an AECEnv."""

    metadata: Mapping[str, Any] = {}
    """What the game declares, as a PettingZoo env would: `perfect_information`, `return_bounds`."""
    kinds: Sequence[Kind]
    teams: Sequence[str] = ()
    """Team names. Left empty, each kind is a team."""

    @abstractmethod
    def allocate(self, num_worlds: int) -> None:
        """Make room for this many worlds."""

    @abstractmethod
    def reset(self, worlds: Indices, seeds: Indices) -> None:
        """Start a new episode in each of these worlds, dropping any that is under way."""

    @abstractmethod
    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None:
        """Advance these worlds. Actions are members of their space, stacked."""

    @abstractmethod
    def observe(self, worlds: Indices) -> Tick:
        """Report the last step or reset of these worlds (ascending), without changing them.

        The arrays may be overwritten by the next `step` or `reset`.
        """

    def prefix(self, kind: int, team: int) -> str:
        """The first part of an agent's id, which is `<prefix>_<number>`."""
        return self.kinds[kind].name

    def outcome(self, worlds: Indices) -> NDArray[np.floating[Any]] | None:
        """Scores [worlds, teams] of episodes that just ended or were cut. The higher one wins."""
        return None

    def info(self, world: int, slot: int) -> dict[str, Any]:
        """The info of an agent in the last tick. Called only when someone reads infos."""
        return {}

    def state(self, world: int) -> NDArray[Any]:
        """A global view of one world, of fixed shape."""
        raise NotImplementedError(f"{type(self).__name__} does not define state()")

    def render(self, world: int) -> NDArray[np.uint8] | str:
        """A picture [height, width, 3] or a text of one world."""
        raise NotImplementedError(f"{type(self).__name__} does not define render()")

    def save(self) -> dict[str, NDArray[Any]] | None:
        """Copies of everything that changes, for an exact resume. None if that is not offered."""
        return None

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        """Go back to what `save` returned, after `allocate` with the same number of worlds."""
        raise NotImplementedError(f"{type(self).__name__} does not define restore()")
