"""Observations, actions and masks: from the env's own form to rows of one array, and back."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from numpy.typing import NDArray

from marl.errors import SettingsError
from marl.limits import MAX_ACTION_CHOICES, MAX_OBSERVATION_VALUES

Array = NDArray[Any]
Path = tuple[Any, ...]

_NOT_FINITE = "holds NaN or infinity"
_FEW = 4
RULED_OUT = -1e6
"""A mask with values this low is one to add to logits, in which 0 stands for a legal action."""
_NON_ZERO = bytes([0] + [1] * 255)
_INNER_KEYS = ("observation", "observations", "obs")
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")
_LINK = spaces.Box(0, 2**24, (2,), np.int32)
_PARENTS = (spaces.Dict, spaces.Tuple, spaces.Graph)
_BIT: Space[Any] = spaces.Discrete(2)


def children(space: Space[Any]) -> list[tuple[Any, Space[Any]]]:
    """Keys and parts of a Dict, Tuple or Graph, in an order that equal Dict spaces share."""
    if isinstance(space, spaces.Graph):
        parts = {"nodes": space.node_space, "edges": space.edge_space, "edge_links": _LINK}
        present = ((key, part) for key, part in parts.items() if part is not None)
        return [(key, spaces.Sequence(part, stack=True)) for key, part in present]
    if isinstance(space, spaces.Dict):
        return sorted(space.spaces.items(), key=lambda item: str(item[0]))
    assert isinstance(space, spaces.Tuple)
    return list(enumerate(space.spaces))


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, _PARENTS):
        for key, part in children(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def _graphs(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Graph):
        yield path, space
    elif isinstance(space, _PARENTS):
        for key, part in children(space):
            yield from _graphs(part, (*path, key))


def _graph_problem(graphs: Array) -> str | None:
    for graph in graphs:
        nodes, links = len(graph["nodes"]), graph["edge_links"]
        if (outside := links[(links < 0) | (links >= nodes)]).size:
            return f"has an edge at node {outside[0]}, but only {nodes} nodes"
        if "edges" in (graphs.dtype.names or ()) and len(graph["edges"]) != len(links):
            return f"has {len(graph['edges'])} edges, but {len(links)} edge_links"
    return None


def nest(space: Space[Any], values: Iterator[Any]) -> Any:
    """Arrange one value per leaf in the shape of the space."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in children(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space.spaces)
    if isinstance(space, spaces.Graph):
        parts = {key: next(values) for key, _ in children(space)}
        return spaces.GraphInstance(parts["nodes"], parts.get("edges"), parts["edge_links"])
    return next(values)


def field(rows: Array, path: Path) -> Array:
    """The view of one leaf in packed observations."""
    for key in path:
        rows = rows[str(key)]
    return rows


def _pick(value: Any, path: Path) -> Any:
    try:
        for key in path:
            if isinstance(value, spaces.GraphInstance):  # One with no edges has None for them.
                value = () if getattr(value, key) is None else getattr(value, key)
            else:
                value = value[key]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"lacks the part {list(path)}") from None
    return value


def _pick_all(values: Sequence[Any] | Array, path: Path) -> Sequence[Any] | Array:
    try:
        for key in path:
            values = list(map(itemgetter(key), values))
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"lacks the part {list(path)}") from None
    return values


def _dtype(space: Space[Any]) -> np.dtype[Any]:
    if isinstance(space, _PARENTS):
        return np.dtype([(str(key), _dtype(part)) for key, part in children(space)])
    if isinstance(space, spaces.Sequence):
        return np.dtype(object)
    return np.dtype((space.dtype, space.shape or ()))


def _stack(values: Sequence[Any] | Array, space: Space[Any]) -> Array:
    """A copy of the values of one array-shaped leaf, in its shape and dtype."""
    shape = (len(values), *(space.shape or ()))
    try:
        stacked = np.array(values)
    except ValueError:
        raise ValueError(f"has a wrong shape for {space}") from None
    if stacked.dtype.kind not in "biuf":
        raise ValueError(f"is not made of numbers, but its space is {space}")
    if stacked.shape != shape:
        if math.prod(shape[1:]) != 1 or stacked.size != len(values):
            raise ValueError(f"has shape {stacked.shape[1:]}, but its space is {space}")
        stacked = stacked.reshape(shape)
    if stacked.dtype == space.dtype:
        return stacked
    dtype: np.dtype[Any] = np.dtype(space.dtype)
    if dtype.kind != "f" and stacked.size and not np.can_cast(stacked.dtype, dtype):
        # The cast would hide these faults.
        if not np.isfinite(stacked).all():
            raise ValueError(_NOT_FINITE)
        limits = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        fractional = not isinstance(space, spaces.Box) and (stacked % 1).any()
        if fractional or int(stacked.min()) < limits.min or int(stacked.max()) > limits.max:
            raise ValueError(f"is outside its space {space}")
    with np.errstate(over="ignore"):
        return stacked.astype(dtype)


def _last(space: spaces.Discrete | spaces.MultiDiscrete) -> Any:
    return (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1 + space.start


def infinite_within_bounds(values: Array, space: Space[Any]) -> bool:
    """Whether all values that are not finite equal a bound, as a range sensor's readings do."""
    if not isinstance(space, spaces.Box):
        return False
    return bool((np.isfinite(values) | (values == space.low) | (values == space.high)).all())


def _problem(rows: Array, space: Space[Any], *, observed: bool = False) -> str | None:
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        return None if observed and infinite_within_bounds(rows, space) else _NOT_FINITE
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        outside = (rows < space.start) | (rows > _last(space))
        return f"is outside its space {space}" if outside.any() else None
    return None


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
        self.graphs = dict(_graphs(space))
        self._nearest_zero = [
            (path, np.clip(0, leaf.start, _last(leaf)))
            for path, leaf in self.leaves
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) and np.any(leaf.start)
        ]
        self._nested = isinstance(space, (*_PARENTS, spaces.Sequence))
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
            if problem := _problem(field(rows, path), leaf, observed=True):
                return problem
        for path in self.graphs:
            if problem := _graph_problem(field(rows, path)):
                return problem
        return None

    def copy_rows(self, values: Sequence[Any] | Array) -> Array:
        """`pack` for a caller that asks for the `problem` later, of many rows at once."""
        if not len(values):
            return self.blank(0)
        if isinstance(values[0], dict) and not self._is_dict:
            values = [self._declared_part(value) for value in values]
        if not self._nested:
            many = len(values) > _FEW and not isinstance(values, np.ndarray)
            return self._join(values) if many else _stack(values, self.space)
        rows = np.zeros(len(values), self.dtype)
        for path, leaf in self.leaves:
            target = field(rows, path)
            if isinstance(leaf, spaces.Sequence):
                for index, value in enumerate(values):
                    target[index] = self.items[path].pack(_sequence_items(leaf, _pick(value, path)))
            else:
                target[...] = _stack(_pick_all(values, path), leaf)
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
                part = _pick(value, path)  # It says what is lacking.
            if type(part) is np.ndarray and part.dtype == dtype and part.shape == shape:
                row += part.tobytes()
            else:
                row += _stack([part], leaf).tobytes()
        return row

    def _join(self, values: Sequence[Any] | Array) -> Array:
        """Twice as fast as `_stack`, for arrays that are already just as their space says."""
        count, dtype, shape = len(values), self.dtype.base, self.dtype.shape
        try:
            exact = (
                countOf(map(_DTYPE, values), dtype) == countOf(map(_SHAPE, values), shape) == count
            )
            if exact:
                return np.ndarray((count, *shape), dtype, bytearray().join(values))
        except (AttributeError, TypeError):  # Lists, or arrays with gaps.
            pass
        return _stack(values, self.space)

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


def _sequence_items(space: spaces.Sequence, value: Any) -> Sequence[Any]:
    if isinstance(value, tuple) and not value:
        return []
    try:
        return list(iterate(space.stacked_feature_space, value) if space.stack else value)
    except (TypeError, KeyError):
        raise ValueError(f"is not a sequence, but its space is {space}") from None


def _choices(leaf: Space[Any]) -> list[int]:
    """The sizes of the categorical choices that make up one part of an action."""
    match leaf:
        case spaces.Discrete():
            return [int(leaf.n)]
        case spaces.MultiDiscrete():
            return [int(size) for size in leaf.nvec.ravel()]
        case spaces.MultiBinary():
            return [2] * math.prod(leaf.shape)
        case spaces.Box():
            return []
    raise SettingsError(f"{leaf!r} is not supported as an action space")


class ActionCodec:
    """Shows any action space as some categorical choices followed by some real numbers.

    In the policy's form, choices count from 0 and real numbers are not yet clipped. A Discrete
    action is one int64; any other is a flat row, float32 if it has real numbers. A flat mask has
    one bool for each option of each choice.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.discrete = isinstance(space, spaces.Discrete)
        for _, graph in _graphs(space):
            raise SettingsError(f"{graph!r} is not supported as an action space")
        self.leaves = list(leaves(space))
        self.sizes = np.array([n for _, leaf in self.leaves for n in _choices(leaf)], np.int64)
        self.mask_width = int(self.sizes.sum())
        if self.mask_width > MAX_ACTION_CHOICES:
            raise SettingsError(f"{space!r} has over {MAX_ACTION_CHOICES:,} options")
        self.starts = np.cumsum(self.sizes) - self.sizes
        self._columns: list[slice] = []
        choice, real = 0, len(self.sizes)
        for _, leaf in self.leaves:
            width = math.prod(leaf.shape or ())
            if isinstance(leaf, spaces.Box):
                self._columns.append(slice(real, real := real + width))
            else:
                self._columns.append(slice(choice, choice := choice + width))
        self.reals = real - len(self.sizes)
        self.dtype = np.dtype(
            (np.float32 if self.reals else np.int64, () if self.discrete else (real,))
        )

    def real_bounds(self) -> tuple[Array, Array]:
        boxes = [leaf for _, leaf in self.leaves if isinstance(leaf, spaces.Box)]
        return (
            np.concatenate([box.low.ravel() for box in boxes], dtype=np.float64),
            np.concatenate([box.high.ravel() for box in boxes], dtype=np.float64),
        )

    def random_reals(self, count: int, rng: np.random.Generator) -> Array:
        """[count, reals]: uniform between bounds, and otherwise standard normal."""
        low, high = self.real_bounds()
        # A bound as wide as float32 means no bound, and the env expects ordinary numbers.
        bounded = np.maximum(np.abs(low), np.abs(high)) < 1e30
        shape = count, self.reals
        inside = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
        return np.where(bounded, inside, rng.normal(size=shape))

    def to_arrays(self, actions: Array) -> list[Array]:
        """Members of the space, as one stacked array per leaf."""
        if isinstance(self.space, spaces.Discrete):
            return [(actions + int(self.space.start)).astype(self.space.dtype, copy=False)]
        arrays = []
        for (_, leaf), columns in zip(self.leaves, self._columns, strict=True):
            part = actions[:, columns].reshape(len(actions), *(leaf.shape or ()))
            if isinstance(leaf, spaces.Box):
                whole = np.dtype(leaf.dtype).kind != "f"
                part = np.clip(np.rint(part) if whole else part, leaf.low, leaf.high)
            elif isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                part = part + leaf.start
            arrays.append(part.astype(leaf.dtype))
        return arrays

    def to_env(self, actions: Array) -> list[Any]:
        """One action per row, as a dict env takes it."""
        if isinstance(self.space, spaces.Discrete):
            first, options = int(self.space.start), actions.tolist()
            return [first + option for option in options] if first else options
        parts = [
            array.tolist()
            if isinstance(leaf, spaces.Discrete)
            else [array[row, ...] for row in range(len(array))]
            for array, (_, leaf) in zip(self.to_arrays(actions), self.leaves, strict=True)
        ]
        if not self.leaves:
            return [nest(self.space, iter(())) for _ in actions]
        if not self.leaves[0][0]:
            return parts[0]
        return [nest(self.space, iter(row)) for row in zip(*parts, strict=True)]

    def from_env(self, values: Sequence[Any]) -> Array:
        """The policy's form of actions. A ValueError's text completes "the action ..."."""
        actions = np.zeros(len(values), self.dtype)
        if not len(values):
            return actions
        rows = actions[:, None] if self.discrete else actions
        for (path, leaf), columns in zip(self.leaves, self._columns, strict=True):
            part = _stack([_pick(value, path) for value in values], leaf)
            binary = isinstance(leaf, spaces.MultiBinary)
            if problem := _problem(part, _BIT if binary else leaf):
                raise ValueError(problem)
            rows[:, columns] = (part - getattr(leaf, "start", 0)).reshape(len(values), -1)
        return actions

    def filler(self, mask: Any) -> Any:
        """Some legal action, in the env's form. A mask that cannot be read is ignored."""
        action = np.zeros(1, self.dtype)
        if mask is not None and self.mask_width:
            with suppress(ValueError):
                options = np.split(self.pack_masks([mask])[0], self.starts[1:])
                action.reshape(-1)[: len(options)] = [legal.argmax() for legal in options]
        return self.to_env(action)[0]

    def pack_masks(self, masks: Sequence[Any]) -> NDArray[np.bool_]:
        """Flatten masks given as `Space.sample` takes them. None stands for no mask.

        A ValueError's text completes "the action mask ...".
        """
        if self.discrete:
            with suppress(ValueError):
                stacked = np.array(masks)
                if stacked.dtype.kind in "biu" and stacked.shape[1:] == (self.mask_width,):
                    return self.open_empty_masks(stacked != 0)
        packed = np.ones((len(masks), self.mask_width), np.bool_)
        for row, mask in zip(packed, masks, strict=True):
            if mask is None:
                continue
            if self.discrete:
                row[:] = _flat_mask(mask, self.mask_width)
                continue
            offset = 0
            for path, leaf in self.leaves:
                width = sum(_choices(leaf))
                part = _pick_mask(mask, path) if width else None
                if part is not None:
                    flatten: Callable[[Any, int], Array] = (
                        _binary_mask if isinstance(leaf, spaces.MultiBinary) else _flat_mask
                    )
                    row[offset : offset + width] = flatten(part, width)
                offset += width
        return self.open_empty_masks(packed)

    def mask_bytes(self, mask: Any) -> bytes:
        """`pack_masks` for one mask, several times as fast."""
        if self.discrete and type(mask) is list and len(mask) and type(mask[0]) in (int, bool):
            with suppress(ValueError):
                mask = np.array(mask)
        plain = self.discrete and type(mask) is np.ndarray and mask.dtype.kind in "biu"
        if plain and mask.size == self.mask_width:
            row: bytes = (mask if mask.itemsize == 1 else mask != 0).tobytes().translate(_NON_ZERO)
            return row if 1 in row else b"\1" * len(row)
        return self.pack_masks([mask]).tobytes()

    def open_empty_masks(self, masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Allow every option of a choice that has none. The argument is not changed."""
        if not masks.size:
            return masks
        possible = np.logical_or.reduceat(masks, self.starts, axis=1)
        return masks if possible.all() else masks | np.repeat(~possible, self.sizes, axis=1)


def find_mask(observation: Any, info: Any) -> Any:
    """The action mask in an observation or, failing that, in an info. None if there is none."""
    for holder in (observation, info):
        if isinstance(holder, dict) and (mask := holder.get("action_mask")) is not None:
            return mask
    return None


def _pick_mask(mask: Any, path: Path) -> Any:
    for key in path:
        if mask is None:
            break
        mask = mask.get(key) if isinstance(mask, dict) else _pick(mask, (key,))
    return mask


def _flat_values(mask: Any) -> Array:
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([_flat_values(part) for part in mask])
    values = np.asarray(mask).ravel()
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "f" and np.isnan(values).any()):
        raise ValueError("is not made of numbers")
    return values


def _flat_mask(mask: Any, width: int) -> Array:
    values = _flat_values(mask)
    if len(values) != width:
        raise ValueError(
            f"has {len(values)} entries, but the action space needs {width} (for a list of the "
            "legal actions, pass mask='<its key>:indices')"
        )
    return values > RULED_OUT if values.dtype.kind == "f" and values.min() <= RULED_OUT else values


def _binary_mask(mask: Any, width: int) -> Array:
    # Gymnasium's meaning: 0 and 1 force that value, and 2 leaves the bit free.
    values = _flat_mask(mask, width // 2)
    return np.stack([values != 1, values != 0], axis=1).ravel()
