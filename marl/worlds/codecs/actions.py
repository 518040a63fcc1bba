"""Actions and their masks: from the env's own form to rows of one array, and back."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, TypeGuard

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from marl.errors import SettingsError
from marl.limits import MAX_ACTION_CHOICES
from marl.worlds.codecs.pairs import Pairs, widened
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
NO_BOUND = 1e30
"""A bound as wide as float32 means no bound, and the env expects ordinary numbers."""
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
    one bool for each option of each choice, and may go on with a table of legal `Pairs`.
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
        self._mask_as_bytes = np.dtype(f"S{self.mask_width}")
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
        self.names = [
            ".".join(map(str, path if isinstance(leaf, spaces.Discrete) else (*path, number)))
            for path, leaf in self.leaves
            for number in range(len(_choices(leaf)))
        ]
        """Of each choice: its keys and its index, joined by dots."""
        self.pairs = self._find_pairs()
        self.pair_mask_width = self.mask_width + (self.pairs.size if self.pairs else 0)
        self._table_shape = None
        """The shape of an array that can only be the whole table of legal pairs."""
        if self.pairs and len(self.sizes) == 2:
            with suppress(ValueError):
                self._read_mask(np.ones(self.pairs.shape, np.bool_))
                self._table_shape = self.pairs.shape

    def _find_pairs(self) -> Pairs | None:
        """The verb is the first choice. A Dict has no order, so names and then sizes decide."""
        firsts = [
            columns.start
            for (_, leaf), columns in zip(self.leaves, self._columns, strict=True)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]
        if not firsts or len(self.sizes) < 2:
            return None
        if isinstance(self.space, spaces.Dict):
            firsts.sort(key=lambda choice: (self._rank_by_name(choice), self.sizes[choice]))
        return Pairs(self.sizes, firsts[0])

    def _rank_by_name(self, choice: int) -> int:
        return ("target" in self.names[choice]) - ("verb" in self.names[choice])

    def real_bounds(self) -> tuple[Array, Array]:
        boxes = [leaf for _, leaf in self.leaves if isinstance(leaf, spaces.Box)]
        return (
            np.concatenate([box.low.ravel() for box in boxes], dtype=np.float64),
            np.concatenate([box.high.ravel() for box in boxes], dtype=np.float64),
        )

    def random_reals(self, count: int, rng: np.random.Generator) -> Array:
        """[count, reals]: uniform between bounds, and otherwise standard normal."""
        low, high = self.real_bounds()
        bounded = np.maximum(np.abs(low), np.abs(high)) < NO_BOUND
        shape = count, self.reals
        inside = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
        return np.where(bounded, inside, rng.normal(size=shape))

    def random(
        self, count: int, masks: NDArray[np.bool_] | None, rng: np.random.Generator
    ) -> Array:
        """Uniformly random legal actions, in the policy's form."""
        scores = rng.random((count, self.mask_width))
        if masks is not None:
            scores += self._given_best_verb(masks, scores)
        if self.discrete:
            return np.asarray(scores.argmax(axis=1))
        spans = zip(self.starts, self.sizes, strict=True)
        columns = [scores[:, start : start + size].argmax(axis=1) for start, size in spans]
        if self.reals:
            columns.extend(self.random_reals(count, rng).T)
        return np.array(columns).T.reshape(count, *self.dtype.shape)

    def _given_best_verb(self, masks: Array, scores: Array) -> Array:
        """Masks without tables, for the legal verb with the highest score from 0 to 1."""
        if not self.pairs or masks.shape[1] == self.mask_width:
            return masks
        verbs = self.pairs.verb_options
        return self.pairs.given(masks, (scores[:, verbs] + masks[:, verbs]).argmax(axis=1))

    def allows(self, masks: NDArray[np.bool_], actions: Array) -> NDArray[np.bool_]:
        """Whether each row's mask allows its action, which is in the policy's form."""
        chosen = (actions[:, None] if self.discrete else actions[:, : len(self.sizes)]).astype(int)
        if self.pairs:
            masks = self.pairs.given(masks, chosen[:, self.pairs.verb])
        return np.asarray(np.take_along_axis(masks, chosen + self.starts, axis=1).all(axis=1))

    def to_arrays(self, actions: Array) -> list[Array]:
        """Members of the space, as one stacked array per leaf."""
        if isinstance(self.space, spaces.Discrete):
            return [(actions + int(self.space.start)).astype(self.space.dtype, copy=False)]
        arrays = []
        for (_, leaf), columns in zip(self.leaves, self._columns, strict=True):
            part = actions[:, columns].reshape(len(actions), *(leaf.shape or ()))
            if isinstance(leaf, spaces.Box):
                whole = np.dtype(leaf.dtype).kind != "f"
                part = np.minimum(np.maximum(np.rint(part) if whole else part, leaf.low), leaf.high)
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
                flags = self._given_best_verb(
                    self.pack_masks([mask]), np.zeros((1, self.mask_width))
                )
                options = np.split(flags[0], self.starts[1:])
                action.reshape(-1)[: len(options)] = [legal.argmax() for legal in options]
        return self.to_env(action)[0]

    def pack_masks(self, masks: Sequence[Any]) -> NDArray[np.bool_]:
        """Flatten masks given as `Space.sample` takes them, or as tables. None stands for no mask.

        The rows have tables only if a mask has one. A ValueError's text completes "the action
        mask ...".
        """
        return self.open_empty_masks(self.stack_masks(masks))

    def stack_masks(self, masks: Sequence[Any]) -> NDArray[np.bool_]:
        """`pack_masks` for a caller that calls `open_empty_masks` later, on many rows at once."""
        if self.discrete:
            with suppress(ValueError):
                stacked = np.array(masks)
                plain = stacked.dtype.kind in "biu" and stacked.shape[1:] == (self.mask_width,)
                if plain and stacked.min() >= 0:
                    return np.asarray(stacked != 0)
        elif len(masks) and getattr(masks[0], "shape", ()) == self._table_shape:
            with suppress(ValueError):
                stacked = np.array(masks)
                if stacked.dtype.kind in "biu" and 0 <= stacked.min() <= stacked.max() <= 1:
                    rows = np.ones((len(masks), self.pair_mask_width), np.bool_)
                    rows[:, self.mask_width :] = stacked.reshape(len(masks), -1)
                    return rows
        packed = np.ones((len(masks), self.mask_width), np.bool_)
        for row, mask in enumerate(masks):
            if mask is not None and self.mask_width:
                flags = self._read_mask(mask)
                packed = widened(packed, len(flags))
                packed[row, : len(flags)] = flags
        return packed

    def pack_pairs(self, tables: Array) -> NDArray[np.bool_]:
        """`pack_masks` for tables of flags [rows, verbs, options of the other choices]."""
        if not self.pairs or tables.shape[1:] != self.pairs.shape:
            raise ValueError(
                f"has the shape {tables.shape[1:]}, which is not [verbs, targets] of {self.space}"
            )
        return self.pairs.settled(np.ones((len(tables), self.mask_width), np.bool_), tables != 0)

    def pair_tables(self, masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The inverse of `pack_pairs`."""
        assert self.pairs
        return self.pairs.tables(masks)

    def _read_mask(self, mask: Any) -> NDArray[np.bool_]:
        """One row, in which a choice or a verb may yet be left with no option."""
        if not (pairs := self.pairs):
            return _legal_options(mask, self.space, 0)
        flags = self._as_table(mask, pairs)
        if flags is None:
            flags = _legal_options(mask, self.space, pairs.verbs)
        if flags.ndim == 1:
            return flags
        verbs = flags[:, pairs.verb_options]
        if (verbs != verbs[0]).any():
            raise ValueError(
                f"has a table for the part {self.names[pairs.verb]!r}, which is the verb. The verb "
                "is an action's first choice, or in a Dict the part named 'verb'"
            )
        return np.concatenate([flags.any(axis=0), flags[:, pairs.other_options].ravel()])

    def _as_table(self, mask: Any, pairs: Pairs) -> NDArray[np.bool_] | None:
        """[verbs, options], if the whole mask is one table of the verb and another choice."""
        try:
            table = np.asarray(mask if _has_rows(mask) else ())
        except ValueError:
            return None
        if table.ndim != 2 or table.dtype.hasobject:
            return None
        by_name = isinstance(self.space, spaces.Dict)
        if by_name and len(table) != pairs.verbs and len(self.sizes) == 2:
            table = table.T  # Legal pairs are the same whichever part is drawn first.
        others = [c for c, n in enumerate(self.sizes) if c != pairs.verb and n == table.shape[1]]
        if len(table) != pairs.verbs or not others:
            return None
        if not by_name and len(table) == len(self.sizes) and (self.sizes == table.shape[1]).all():
            if len(table) > 2 or not isinstance(mask, np.ndarray):
                return None
            raise ValueError(
                "has the shape (2, 2), so it may be a mask for each part or the legal pairs. Give "
                "the first as a tuple of two masks, and the second as (None, table)"
            )
        if len(others) > 1:
            raise ValueError(
                f"has the shape {table.shape}, which fits the verb with each of the parts "
                f"{[self.names[c] for c in others]}. Give a mask or None for each part, with the "
                "table in its target's place"
            )
        ranks = map(self._rank_by_name, (pairs.verb, others[0]))
        if by_name and table.shape[1] == pairs.verbs and len({*ranks}) == 1:
            raise ValueError(
                f"has the shape {table.shape}, and a Dict has no order, so either of its parts "
                f"{self.names} may be the verb. Name one part 'verb', or use a Tuple"
            )
        flags, start = np.ones((pairs.verbs, self.mask_width), np.bool_), self.starts[others[0]]
        flags[:, start : start + table.shape[1]] = _flags(table, table.size).reshape(table.shape)
        return flags

    def mask_bytes(self, mask: Any) -> bytes:
        """`stack_masks` for one mask, several times as fast."""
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
                return given if mask.itemsize == 1 else (mask != 0).tobytes()
        return self.stack_masks([mask]).tobytes()

    def open_empty_masks(self, masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Allow every option of a choice that has none. The argument is not changed."""
        if not masks.size:
            return masks
        if self.discrete and masks.dtype == np.bool_ and masks.flags.c_contiguous:
            # As one value a row, which numpy tests many times faster than it reduces.
            rows = masks.view(self._mask_as_bytes)
            return masks if np.count_nonzero(rows) == len(rows) else masks | (rows == b"")
        if self.pairs and masks.shape[1] > self.mask_width:
            tables = masks[:, self.mask_width :].reshape(len(masks), *self.pairs.shape)
            return self.pairs.settled(self.open_empty_masks(masks[:, : self.mask_width]), tables)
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


def _legal_options(mask: Any, space: Space[Any], verbs: int) -> NDArray[np.bool_]:
    """A flag for each option of each choice. A mask must fit its space in shape and in keys.

    If a part has a table with a row for each of the `verbs`, so has the result.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        given = _masks_by_key(mask, space)
        return _joined([_legal_options(given.get(k), part, verbs) for k, part in children(space)])
    if mask is None or isinstance(space, spaces.Box):
        return np.ones(sum(_choices(space)), np.bool_)
    if isinstance(space, spaces.MultiDiscrete):
        return _multi_discrete_options(mask, space.nvec, verbs)
    if isinstance(space, spaces.MultiBinary):
        # Gymnasium's meaning: 0 and 1 force that value, and 2 leaves the bit free.
        values = _mask_values(mask, math.prod(space.shape)).ravel()
        if not np.isin(values, (0, 1, 2)).all():
            raise ValueError(f"must hold 0, 1 or 2 for each bit of {space}, not {mask!r:.80}")
        return np.stack([values != 1, values != 0], axis=1).ravel()
    return _flags(mask, sum(_choices(space)), verbs)


def _joined(parts: list[NDArray[np.bool_]]) -> NDArray[np.bool_]:
    if rows := max((part.shape[:-1] for part in parts), default=()):
        return np.hstack([np.broadcast_to(part, (*rows, part.shape[-1])) for part in parts])
    return np.concatenate([np.ones(0, np.bool_), *parts])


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
    raise ValueError(
        f"must be a {form} with a mask or None for each part of {space}, or a table [verbs, "
        "targets] of the legal pairs"
    )


def _multi_discrete_options(mask: Any, sizes: Array, verbs: int) -> NDArray[np.bool_]:
    if mask is None:
        return np.ones(int(sizes.sum()), np.bool_)
    if not _has_rows(mask) or (not sizes.ndim and np.shape(mask) == (verbs, sizes)):
        return _flags(mask, int(sizes.sum()), verbs)
    if sizes.ndim and len(mask) != len(sizes):
        sizes = sizes.ravel()
    if sizes.ndim and len(mask) == len(sizes):
        with suppress(ValueError):
            return _joined([*map(_multi_discrete_options, mask, sizes, repeat(verbs))])
    raise ValueError(
        f"must be a tuple of flat masks with the lengths {sizes.tolist()}, those end to end, or a "
        f"table [verbs, targets] of the legal pairs, not {mask!r:.80}"
    )


def _has_rows(mask: Any) -> bool:
    if isinstance(mask, np.ndarray):
        return mask.ndim > 1 or (mask.ndim == 1 and mask.dtype.hasobject)
    return isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))


def _mask_values(mask: Any, width: int, verbs: int = 0) -> Array:
    try:
        values = np.asarray(mask)
    except ValueError:
        raise ValueError("has rows of different lengths") from None
    if values.dtype.kind not in "biuf" or np.isnan(values).any():
        raise ValueError(f"is not made of numbers: {mask!r:.80}")
    if values.size != width and values.shape != (verbs, width):
        raise ValueError(
            f"has {values.size} entries, but the action space needs {width} (for a list of the "
            "legal actions, pass mask='<its key>:indices')"
        )
    return values


def _flags(mask: Any, width: int, verbs: int = 0) -> NDArray[np.bool_]:
    values = _mask_values(mask, width, verbs)
    # In more than one dimension, larger numbers are coordinates and not a board of flags.
    if values.squeeze().ndim > 1 and values.max() > 1:
        raise ValueError(f"has the shape {values.shape}, and holds more than flags")
    return as_flags(values.ravel() if values.size == width else values)


def as_flags(values: Array) -> NDArray[np.bool_]:
    """Non-zero is legal, except in a mask to add to logits."""
    flags: NDArray[np.bool_] = values != 0
    if values.dtype.kind in "if" and values.size and (lowest := values.min()) < 0:
        if float(lowest) > RULED_OUT:
            raise ValueError(f"holds {lowest}, but must hold 1 for a legal action and else 0")
        flags = values > np.float64(RULED_OUT)
    return flags
