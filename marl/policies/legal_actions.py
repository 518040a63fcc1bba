"""Lists of legal actions, so that a game with many actions pays for the legal ones only.

Rows that have the column `LISTED` are in a smaller action space of their own: output i of a policy
is the logit of action `LISTED[row, i]`, and "mask" and "action" count places in that list. Losses
and distributions read such rows as they read any others. Their observations may lack the mask.
"""

import dataclasses
import functools

import numpy as np
from gymnasium.spaces import Discrete
from numpy.lib.recfunctions import repack_fields

from marl.data.batch import Array, Batch, table_of
from marl.kernels import check_indices, kernel
from marl.worlds.codecs import ActionCodec

LISTED = "listed_actions"
"""[rows, most legal actions], ascending, then -1."""
FEWEST_ACTIONS = 128
"""Listing costs a row about as much as this many outputs of a dense layer,"""
_COST_OF_ONE = 6
"""and each listed output as much as this many."""
_CHUNK = 64


def list_legal(mask: Array, rows: Array | None = None) -> Array | None:
    """`LISTED` for the mask, with nothing outside `rows`. None if a dense layer is faster."""
    if mask.shape[1] < FEWEST_ACTIONS:
        return None
    rows = np.arange(len(mask)) if rows is None else rows
    check_indices("rows", rows, (len(rows),), len(mask))
    flags = np.ascontiguousarray(mask, np.bool_).view(np.uint8)
    counts = _count(flags, rows)
    if not counts.any() or FEWEST_ACTIONS + _COST_OF_ONE * counts.mean() > mask.shape[1]:
        return None
    listed = np.full((len(mask), counts.max()), -1)
    _fill(listed, flags, rows)
    return listed


def with_listed_actions(batch: Batch) -> Batch:
    """The same rows with the column `LISTED`, where that is faster. Tails list no action."""
    table, index = table_of(batch)
    columns, rows = table.columns, np.flatnonzero(table.columns["next"] >= 0)
    listed = list_legal(columns["mask"], rows) if "mask" in columns else None
    if listed is None:
        return batch
    taken = listed == columns["action"][:, None]
    if not taken[rows].any(axis=1).all():  # An action that its mask forbids has no place.
        return batch
    changed = {LISTED: listed, "mask": listed >= 0, "action": taken.argmax(axis=1)}
    names = columns["obs"].dtype.names or ()
    if "action_mask" in names and len(names) > 1:  # Each minibatch would copy it, unread.
        changed["obs"] = repack_fields(columns["obs"][[x for x in names if x != "action_mask"]])
    return Batch(dataclasses.replace(table, columns=columns | changed), index)


@functools.lru_cache(256)
def listed_codec(width: int) -> ActionCodec:
    return ActionCodec(Discrete(width))


@kernel
def _count(flags: Array, rows: Array) -> Array:
    counts = np.zeros(len(rows), np.int64)
    for place in range(len(rows)):
        own, count = flags[rows[place]], np.int32(0)
        for i in range(len(own)):
            count = np.int32(count + np.int32(own[i] != 0))
        counts[place] = count
    return counts


@kernel
def _fill(listed: Array, flags: Array, rows: Array) -> None:
    for row in rows:
        count = 0
        for start in range(0, flags.shape[1], _CHUNK):
            chunk, some = flags[row, start : start + _CHUNK], np.uint8(0)
            for i in range(len(chunk)):
                some = np.uint8(some | chunk[i])
            for i in range(len(chunk) if some else 0):
                if chunk[i]:
                    listed[row, count] = start + i
                    count += 1
