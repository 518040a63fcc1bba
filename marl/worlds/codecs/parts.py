"""The parts of a nested space, and the checks of their values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

Array = NDArray[Any]
Path = tuple[Any, ...]
_NOT_FINITE = "holds NaN or infinity"
_LINK = spaces.Box(0, 2**24, (2,), np.int32)
PARENTS = (spaces.Dict, spaces.Tuple, spaces.Graph)
CHOICES = (spaces.Discrete, spaces.MultiDiscrete)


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
    if isinstance(space, PARENTS):
        for key, part in children(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def graph_parts(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Graph):
        yield path, space
    elif isinstance(space, PARENTS):
        for key, part in children(space):
            yield from graph_parts(part, (*path, key))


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


def pick_part(value: Any, path: Path) -> Any:
    try:
        for key in path:
            if isinstance(value, spaces.GraphInstance):  # One with no edges has None for them.
                value = () if getattr(value, key) is None else getattr(value, key)
            else:
                value = value[key]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"lacks the part {list(path)}") from None
    return value


def stack_values(values: Sequence[Any] | Array, space: Space[Any]) -> Array:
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


def highest_value(space: spaces.Discrete | spaces.MultiDiscrete) -> Any:
    return (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1 + space.start


def infinite_within_bounds(values: Array, space: Space[Any]) -> bool:
    """Whether all values that are not finite equal a bound, as a range sensor's readings do."""
    if not isinstance(space, spaces.Box):
        return False
    return bool((np.isfinite(values) | (values == space.low) | (values == space.high)).all())


def value_problem(rows: Array, space: Space[Any], *, observed: bool = False) -> str | None:
    if rows.dtype.kind == "f" and np.count_nonzero(np.isfinite(rows)) < rows.size:
        return None if observed and infinite_within_bounds(rows, space) else _NOT_FINITE
    if isinstance(space, CHOICES):
        outside = (rows < space.start) | (rows > highest_value(space))
        return f"is outside its space {space}" if outside.any() else None
    return None
