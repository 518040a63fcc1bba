"""How a search sees a game."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from marl.data.batch import Array
from marl.worlds.spaces import Spaces


class Positions(NamedTuple):
    """A row per position. Only `mover` and `reward` mean anything where the game is over."""

    mover: Array
    """The index of the player to move, or -1 where the game is over."""
    reward: Array
    """[positions, players]: what the last move paid."""
    mask: Array
    obs: Array
    infos: Sequence[Mapping[str, Any]] | None = None


class Stakes(NamedTuple):
    """What a game pays, as far as random play shows."""

    spread: float
    """The range of the returns."""
    worst: float
    best: float
    """The bounds of a game that is won, drawn or lost at its end. Otherwise they are infinite."""
    slope: Array
    offset: Array
    """[p, q]: if player p expects the return v, then player q expects `offset + slope * v`."""


class Simulator(ABC):
    """Holds a position for each node of some trees."""

    spaces: Spaces
    stakes: Stakes

    @abstractmethod
    def replay(self, seeds: Array, moves: Array, lengths: Array) -> Any:
        """Roots: each game after `moves[game, : lengths[game]]`."""

    @abstractmethod
    def root_of(self, env: Any) -> Any:
        """Roots: just the present position of this AEC env, which is not touched."""

    @abstractmethod
    def begin(self, roots: Any, size: int) -> Positions:
        """Start a tree of up to `size` nodes at each root, which is its node 0."""

    @abstractmethod
    def expand(self, trees: Array, parents: Array, moves: Array, node: int) -> Positions:
        """In each of these trees, make `node` the position after a move from a parent."""
