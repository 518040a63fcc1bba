"""Cutting rows into the parts that one forward pass takes."""

from collections.abc import Iterator

import numpy as np

from marl.data.batch import Array, Batch
from marl.data.sequences import Sequences

Part = tuple[Batch, Array | None]
"""Rows, and for a recurrent policy the lengths of the sequences that they form."""


def parts_of(units: Batch | Sequences, size: int | None) -> Iterator[Part]:
    if isinstance(units, Batch):
        yield from ((units[part], None) for part in slices(len(units), size or len(units) + 1))
        return
    for part in microbatches(units.lengths, size):
        sequences = units[part]
        yield sequences.batch, sequences.lengths


def microbatches(lengths: Array, size: int | None) -> Iterator[slice]:
    """Group consecutive units into at most `size` rows. One that is longer stands alone."""
    if size is None:
        yield from [slice(None)] if len(lengths) else []
        return
    ends, start = np.cumsum(lengths), 0
    while start < len(lengths):
        room = ends[start] - lengths[start] + size
        stop = max(int(np.searchsorted(ends, room, side="right")), start + 1)
        yield slice(start, stop)
        start = stop


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
