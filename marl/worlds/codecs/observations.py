"""Observations: from the env's own form to rows of one array, and back."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from marl.errors import SettingsError
from marl.limits import MAX_OBSERVATION_VALUES
from marl.worlds.codecs.parts import (
    PARENTS,
    Array,
    Path,
    children,
    field,
    graph_parts,
    highest_value,
    leaves,
    nest,
    pick_part,
    stack_values,
    value_problem,
)
from marl_envs.ticks import OBSERVED

_FEW = 4
_INNER_KEYS = ("observation", "observations", "obs")
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")


def _graph_problem(graphs: Array) -> str | None:
    for graph in graphs:
        nodes, links = len(graph["nodes"]), graph["edge_links"]
        if (outside := links[(links < 0) | (links >= nodes)]).size:
            return f"has an edge at node {outside[0]}, but only {nodes} nodes"
        if "edges" in (graphs.dtype.names or ()) and len(graph["edges"]) != len(links):
            return f"has {len(graph['edges'])} edges, but {len(links)} edge_links"
    return None


def _pick_all(values: Sequence[Any] | Array, path: Path) -> Sequence[Any] | Array:
    try:
        for key in path:
            values = list(map(itemgetter(key), values))
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"lacks the part {list(path)}") from None
    return values


def _dtype(space: Space[Any]) -> np.dtype[Any]:
    if isinstance(space, PARENTS):
        return np.dtype([(str(key), _dtype(part)) for key, part in children(space)])
    if isinstance(space, spaces.Sequence):
        return np.dtype(object)
    return np.dtype((space.dtype, space.shape or ()))


class ObsCodec:
    """Packs observations into one array, each part in its own dtype.

    Dict and Tuple spaces become structured arrays. A Sequence becomes an object cell that holds
    its packed items, so that it needs no padding. A Graph is a Sequence each of nodes, edges and
    links.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves = list(leaves(space))
        if sum(math.prod(leaf.shape or ()) for _, leaf in self.leaves) > MAX_OBSERVATION_VALUES:
            raise SettingsError(f"an observation has over {MAX_OBSERVATION_VALUES:,} values")
        self.dtype = _dtype(space)
        self.items = {
            path: ObsCodec(leaf.feature_space)
            for path, leaf in self.leaves
            if isinstance(leaf, spaces.Sequence)
        }
        self.graphs = dict(graph_parts(space))
        self._nearest_zero = [
            (path, np.clip(0, leaf.start, highest_value(leaf)))
            for path, leaf in self.leaves
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) and np.any(leaf.start)
        ]
        self._nested = isinstance(space, (*PARENTS, spaces.Sequence))
        self._is_dict = isinstance(space, spaces.Dict)
        self._layout = [(path, leaf, leaf.dtype, leaf.shape) for path, leaf in self.leaves]

    def blank(self, count: int) -> Array:
        """Rows that stand for no observation: zeros, or the option nearest to zero."""
        rows = np.zeros(count, self.dtype)
        for path, items in self.items.items():
            field(rows, path).fill(items.blank(0))
        for path, option in self._nearest_zero:
            field(rows, path)[...] = option
        return rows

    @cached_property
    def blank_bytes(self) -> bytes:
        return self.blank(1).tobytes()

    def pack(self, values: Sequence[Any] | Array) -> Array:
        """Copy observations into rows. A ValueError's text completes "the observation ..."."""
        rows = self.copy_rows(values)
        if problem := self.problem(rows):
            raise ValueError(problem)
        return rows

    def problem(self, rows: Array) -> str | None:
        """Why no network could read these rows, if that is so."""
        for path, leaf in self.leaves:
            if problem := value_problem(field(rows, path), leaf, observed=True):
                return problem
        for path in self.graphs:
            if problem := _graph_problem(field(rows, path)):
                return problem
        return None

    def first_bad_row(self, rows: Array, flags: Array) -> tuple[int, str] | None:
        """The first row with the flag OBSERVED that has a `problem`, and a sentence on it."""
        if self.problem(rows) is None:
            return None
        seen = np.flatnonzero(flags & OBSERVED)
        if self.problem(rows[seen]) is None:
            return None
        problems = ((row, self.problem(rows[row : row + 1])) for row in seen.tolist())
        return next((row, f"the observation {problem}") for row, problem in problems if problem)

    def copy_rows(self, values: Sequence[Any] | Array) -> Array:
        """`pack` for a caller that asks for the `problem` later, of many rows at once."""
        if not len(values):
            return self.blank(0)
        if isinstance(values[0], dict) and not self._is_dict:
            values = [self._declared_part(value) for value in values]
        if not self._nested:
            many = len(values) > _FEW and not isinstance(values, np.ndarray)
            return self._join(values) if many else stack_values(values, self.space)
        rows = np.zeros(len(values), self.dtype)
        for path, leaf in self.leaves:
            target = field(rows, path)
            if isinstance(leaf, spaces.Sequence):
                lists = [_sequence_items(leaf, pick_part(value, path)) for value in values]
                packed, end = self.items[path].pack(_end_to_end(lists)), 0
                for index, items in enumerate(lists):
                    target[index] = packed[end : (end := end + len(items))]
            else:
                target[...] = stack_values(_pick_all(values, path), leaf)
        return rows

    def _declared_part(self, value: Any) -> Any:
        """Some envs declare only the space of the "observation" that they pair with a mask."""
        if isinstance(value, dict) and not self._stacks_dicts(value):
            return next((value[key] for key in _INNER_KEYS if key in value), value)
        return value

    def _stacks_dicts(self, value: dict[Any, Any]) -> bool:
        items = getattr(self.space, "feature_space", None)
        return isinstance(items, spaces.Dict) and value.keys() == items.spaces.keys()

    def row_bytes(self, value: Any) -> bytes:
        """`copy_rows` for one observation with no Sequence, several times as fast."""
        if isinstance(value, dict) and not self._is_dict:
            value = self._declared_part(value)
        row = b""
        for path, leaf, dtype, shape in self._layout:
            try:
                part = value
                for key in path:
                    part = part[key]
            except (KeyError, IndexError, TypeError):
                part = pick_part(value, path)  # It says what is lacking.
            if type(part) is np.ndarray and part.dtype == dtype and part.shape == shape:
                row += part.tobytes()
            else:
                row += stack_values([part], leaf).tobytes()
        return row

    def _join(self, values: Sequence[Any] | Array) -> Array:
        """Twice as fast as `stack_values`, for arrays that are already just as their space says."""
        count, dtype, shape = len(values), self.dtype.base, self.dtype.shape
        try:
            exact = (
                countOf(map(_DTYPE, values), dtype) == countOf(map(_SHAPE, values), shape) == count
            )
            if exact:
                return np.ndarray((count, *shape), dtype, bytearray().join(values))
        except (AttributeError, TypeError):  # Lists, or arrays with gaps.
            pass
        return stack_values(values, self.space)

    def unpack(self, rows: Array, index: int) -> Any:
        """A copy of one row in the env's own form."""
        return nest(self.space, (self._unpack_leaf(rows, index, *leaf) for leaf in self.leaves))

    def _unpack_leaf(self, rows: Array, index: int, path: Path, leaf: Space[Any]) -> Any:
        if isinstance(leaf, spaces.Discrete):
            return int(field(rows, path)[index])
        cell = field(rows, path)[index]
        if not isinstance(leaf, spaces.Sequence):
            return np.array(cell)
        items = tuple(self.items[path].unpack(cell, item) for item in range(len(cell)))
        if not leaf.stack:
            return items
        stacked: Any = create_empty_array(leaf.feature_space, len(items))
        return concatenate(leaf.feature_space, items, stacked) if items else stacked


def _end_to_end(lists: list[Sequence[Any] | Array]) -> Sequence[Any] | Array:
    if countOf(map(type, lists), np.ndarray) == len(lists):
        with suppress(ValueError, TypeError):  # Packing them one by one says what is wrong.
            return np.concatenate(lists)
    return [*chain.from_iterable(lists)]


def _sequence_items(space: spaces.Sequence, value: Any) -> Sequence[Any] | Array:
    if isinstance(value, tuple) and not value:
        return []
    of_boxes = isinstance(space.feature_space, spaces.Box)
    if of_boxes and type(value) is np.ndarray and value.ndim and not value.dtype.hasobject:
        return value
    try:
        return list(iterate(space.stacked_feature_space, value) if space.stack else value)
    except (TypeError, KeyError):
        raise ValueError(f"is not a sequence, but its space is {space}") from None
