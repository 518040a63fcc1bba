"""Lists of legal actions, so that a game with many actions pays for the legal ones only.

Rows that have the column `LISTED` are in a smaller action space of their own: output i of a policy
is the logit of action `LISTED[row, i]`, and "mask" and "action" count places in that list. Losses
and distributions read such rows as they read any others. Their observations may lack the mask.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.lib.recfunctions import repack_fields

from marl.data.batch import Array, Batch, table_of
from marl.data.packed_masks import MASK_FIELD, PackedColumn, holds_mask, pack_flags
from marl.kernels import check_indices, kernel
from marl.worlds.codecs import ActionCodec

LISTED = "listed_actions"
"""[rows, most legal actions], ascending, then -1."""
FEWEST_ACTIONS = 128
"""Listing costs a row about as much as this many outputs of a dense layer,"""
_COST_OF_ONE = 6
"""and each listed output as much as this many."""


def list_legal(mask: Array | PackedColumn, rows: Array | None = None) -> Array | None:
    """`LISTED` for the mask, with nothing outside `rows`. None if a dense layer is faster."""
    if mask.shape[1] < FEWEST_ACTIONS:
        return None
    if rows is None:
        rows = np.arange(len(mask))
    else:
        check_indices("rows", rows, (len(rows),), len(mask))
    words = mask.packed if isinstance(mask, PackedColumn) else pack_flags(mask)
    legal, most = _count(words, rows)
    if not legal or FEWEST_ACTIONS + _COST_OF_ONE * legal / len(rows) > mask.shape[1]:
        return None
    listed = np.full((len(mask), most), -1)
    _fill(listed, words, rows)
    return listed


def with_listed_actions(batch: Batch) -> Batch:
    """The same rows with the column `LISTED`, where that is faster. Tails list no action."""
    table, index = table_of(batch)
    columns: dict[str, Any] = table.columns
    rows = np.flatnonzero(columns["next"] >= 0)
    listed = list_legal(columns["mask"], rows) if "mask" in columns else None
    if listed is None:
        return batch
    taken = listed == columns["action"][:, None]
    if not taken[rows].any(axis=1).all():  # An action that its mask forbids has no place.
        return batch
    changed = {LISTED: listed, "mask": listed >= 0, "action": taken.argmax(axis=1)}
    if holds_mask((obs := columns["obs"]).dtype):  # Each minibatch would copy it, unread.
        stored = obs.packed if isinstance(obs, PackedColumn) else obs
        changed["obs"] = repack_fields(stored[[x for x in obs.dtype.names if x != MASK_FIELD]])
    return Batch(dataclasses.replace(table, columns=columns | changed), index)


@functools.lru_cache(256)
def listed_codec(width: int) -> ActionCodec:
    return ActionCodec(Discrete(width))


@kernel
def _count(words: Array, rows: Array) -> tuple[int, int]:
    """The legal actions of all these rows, and the most that one has."""
    total = most = 0
    for row in rows:
        count = 0
        for bits in words[row]:
            while bits:
                bits &= bits - np.uint64(1)
                count += 1
        total, most = total + count, max(most, count)
    return total, most


@kernel
def _fill(listed: Array, words: Array, rows: Array) -> None:
    for row in rows:
        count = 0
        for word in range(words.shape[1]):
            bits = words[row, word]
            while bits:
                listed[row, count] = 64 * word + np.int64(trailing_zeros(bits))  # type: ignore[call-arg]
                bits &= bits - np.uint64(1)
                count += 1
