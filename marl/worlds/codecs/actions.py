"""Actions and their masks: from the env's own form to rows of one array, and back."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from marl.errors import SettingsError
from marl.limits import MAX_ACTION_CHOICES
from marl.worlds.codecs.parts import (
    Array,
    children,
    graph_parts,
    leaves,
    nest,
    pick_part,
    stack_values,
    value_problem,
)

RULED_OUT = -1e6
"""A mask with values this low is one to add to logits, in which 0 stands for a legal action."""
_BIT: Space[Any] = spaces.Discrete(2)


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
        for _, graph in graph_parts(space):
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

    def random(
        self, count: int, masks: NDArray[np.bool_] | None, rng: np.random.Generator
    ) -> Array:
        """Uniformly random legal actions, in the policy's form."""
        scores = rng.random((count, self.mask_width)) + (0 if masks is None else masks)
        if self.discrete:
            return np.asarray(scores.argmax(axis=1))
        spans = zip(self.starts, self.sizes, strict=True)
        columns = [scores[:, start : start + size].argmax(axis=1) for start, size in spans]
        if self.reals:
            columns.extend(self.random_reals(count, rng).T)
        return np.array(columns).T.reshape(count, *self.dtype.shape)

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
            part = stack_values([pick_part(value, path) for value in values], leaf)
            binary = isinstance(leaf, spaces.MultiBinary)
            if problem := value_problem(part, _BIT if binary else leaf):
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
                plain = stacked.dtype.kind in "biu" and stacked.shape[1:] == (self.mask_width,)
                if plain and stacked.min() >= 0:
                    return self.open_empty_masks(stacked != 0)
        packed = np.ones((len(masks), self.mask_width), np.bool_)
        for row, mask in zip(packed, masks, strict=True):
            if mask is not None and self.mask_width:
                row[:] = _legal_options(mask, self.space)
        return self.open_empty_masks(packed)

    def mask_bytes(self, mask: Any) -> bytes:
        """`pack_masks` for one mask, several times as fast."""
        if self.discrete and type(mask) is list and len(mask) and type(mask[0]) in (int, bool):
            with suppress(ValueError):
                mask = np.array(mask)
        plain = self.discrete and type(mask) is np.ndarray and mask.dtype.kind in "biu"
        if plain and mask.size == self.mask_width:
            given: bytes = mask.tobytes()
            # So no value is negative, or a coordinate. Numpy is quicker only for a wide mask.
            if len(given) > 2048:
                only_flags = np.frombuffer(given, np.uint8).max() <= 1
            else:
                only_flags = not given.translate(None, b"\0\1")
            if only_flags:
                row = given if mask.itemsize == 1 else (mask != 0).tobytes()
                return row if 1 in row else b"\1" * len(row)
        return self.pack_masks([mask]).tobytes()

    def open_empty_masks(self, masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Allow every option of a choice that has none. The argument is not changed."""
        if not masks.size:
            return masks
        if self.discrete and masks.dtype == np.bool_ and masks.flags.c_contiguous:
            # As one value a row, which numpy compares many times faster than it reduces.
            empty = masks.view(f"S{self.mask_width}") == b""
            return masks | empty if np.count_nonzero(empty) else masks
        possible = np.logical_or.reduceat(masks, self.starts, axis=1)
        return masks if possible.all() else masks | np.repeat(~possible, self.sizes, axis=1)


def find_mask(observation: Any, info: Any) -> Any:
    """The action mask in an observation or, failing that, in an info. None if there is none."""
    for holder in (observation, info):
        if is_mapping(holder) and (mask := holder.get("action_mask")) is not None:
            return mask
    return None


def is_mapping(value: Any) -> TypeGuard[Mapping[Any, Any]]:
    """`isinstance(value, Mapping)`, which is too slow for each agent's arrays and dicts."""
    return type(value) is dict or (type(value) is not np.ndarray and isinstance(value, Mapping))


def _legal_options(mask: Any, space: Space[Any]) -> NDArray[np.bool_]:
    """A flag for each option of each choice. A mask must fit its space in shape and in keys."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        given = _masks_by_key(mask, space)
        options = [_legal_options(given.get(key), part) for key, part in children(space)]
        return np.concatenate([np.ones(0, np.bool_), *options])
    if mask is None or isinstance(space, spaces.Box):
        return np.ones(sum(_choices(space)), np.bool_)
    if isinstance(space, spaces.MultiDiscrete):
        return _multi_discrete_options(mask, space.nvec)
    if isinstance(space, spaces.MultiBinary):
        # Gymnasium's meaning: 0 and 1 force that value, and 2 leaves the bit free.
        values = _mask_values(mask, math.prod(space.shape)).ravel()
        if not np.isin(values, (0, 1, 2)).all():
            raise ValueError(f"must hold 0, 1 or 2 for each bit of {space}, not {mask!r:.80}")
        return np.stack([values != 1, values != 0], axis=1).ravel()
    return _flags(mask, sum(_choices(space)))


def _masks_by_key(mask: Any, space: Space[Any]) -> Mapping[Any, Any]:
    keys = [key for key, _ in children(space)]
    if mask is None:
        return {}
    if isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in keys]:
            raise ValueError(f"has the key {unknown[0]!r}, but the action's parts are {keys}")
        if keys and not mask:
            raise ValueError(f"has none of the action's parts, {keys}")
        return mask
    if isinstance(space, spaces.Tuple) and _has_rows(mask) and len(mask) == len(keys):
        return dict(enumerate(mask))
    form = "tuple" if isinstance(space, spaces.Tuple) else "dict"
    raise ValueError(f"must be a {form} with a mask or None for each part of {space}")


def _multi_discrete_options(mask: Any, sizes: Array) -> NDArray[np.bool_]:
    if not _has_rows(mask):
        return _flags(mask, int(sizes.sum()))
    if sizes.ndim and len(mask) != len(sizes):
        sizes = sizes.ravel()
    # For sizes (2, 2), an array of that shape could also be the legal pairs.
    of_pairs = isinstance(mask, np.ndarray) and mask.shape == tuple(sizes.ravel())
    if sizes.ndim and len(mask) == len(sizes) and not of_pairs:
        with suppress(ValueError):
            return np.concatenate([*map(_multi_discrete_options, mask, sizes)])
    raise ValueError(
        f"must be a tuple of flat masks with the lengths {sizes.tolist()}, or those end to end, "
        f"not {mask!r:.80}. A table of legal combinations is not supported"
    )


def _has_rows(mask: Any) -> bool:
    if isinstance(mask, np.ndarray):
        return mask.ndim > 1 or (mask.ndim == 1 and mask.dtype.hasobject)
    return isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))


def _mask_values(mask: Any, width: int) -> Array:
    try:
        values = np.asarray(mask)
    except ValueError:
        raise ValueError("has rows of different lengths") from None
    if values.dtype.kind not in "biuf" or np.isnan(values).any():
        raise ValueError(f"is not made of numbers: {mask!r:.80}")
    if values.size != width:
        raise ValueError(
            f"has {values.size} entries, but the action space needs {width} (for a list of the "
            "legal actions, pass mask='<its key>:indices')"
        )
    return values


def _flags(mask: Any, width: int) -> NDArray[np.bool_]:
    values = _mask_values(mask, width)
    # In more than one dimension, larger numbers are coordinates and not a board of flags.
    if values.squeeze().ndim > 1 and values.max() > 1:
        raise ValueError(f"has the shape {values.shape}, and holds more than flags")
    return as_flags(values).ravel()


def as_flags(values: Array) -> NDArray[np.bool_]:
    """Non-zero is legal, except in a mask to add to logits."""
    flags: NDArray[np.bool_] = values != 0
    if values.dtype.kind in "if" and values.size and (lowest := values.min()) < 0:
        if float(lowest) > RULED_OUT:
            raise ValueError(f"holds {lowest}, but must hold 1 for a legal action and else 0")
        flags = values > np.float64(RULED_OUT)
    return flags
