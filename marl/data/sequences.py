"""Runs of consecutive decisions, for recurrent networks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.data.batch import Array, Batch, as_index, table_of


def starts_of(lengths: Array) -> NDArray[np.int64]:
    starts: NDArray[np.int64] = np.cumsum(lengths) - lengths
    return starts


def spans(starts: Array, lengths: Array) -> NDArray[np.int64]:
    """The ranges `start : start + length`, end to end."""
    index: NDArray[np.int64] = np.repeat(starts - starts_of(lengths), lengths)
    return index + np.arange(len(index))


class Sequences:
    """A batch whose rows lie sequence after sequence, with no padding.

    `lengths` may be a list, an array or a tensor. Indexing picks whole sequences.
    """

    def __init__(self, batch: Batch, lengths: Any) -> None:
        plain = lengths if isinstance(lengths, np.ndarray | list | tuple) else lengths.tolist()
        self.batch = batch
        self.lengths = np.array(plain, np.int64)
        if self.lengths.sum() != len(batch) or (self.lengths < 1).any():
            raise ValueError(
                f"lengths must be positive and add up to the {len(batch)} rows, not {plain}"
            )
        self.offsets = starts_of(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, key: slice | Array | Sequence[int]) -> "Sequences":
        picked = np.arange(len(self))[as_index(key)]
        lengths = self.lengths[picked]
        return Sequences(self.batch[spans(self.offsets[picked], lengths)], lengths)

    @property
    def start_state(self) -> Array:
        """The recurrent state [sequences, size] that each one's first decision was made from."""
        return self.batch[self.offsets]["state"]

    def shuffled(self, rng: np.random.Generator) -> "Sequences":
        return self[rng.permutation(len(self))]

    @staticmethod
    def join(parts: Sequence["Sequences"]) -> "Sequences":
        batch = Batch.join([part.batch for part in parts])
        return Sequences(batch, np.concatenate([part.lengths for part in parts]))

    def padded(self, name: str) -> tuple[Array, NDArray[np.bool_]]:
        """A column as [sequences, longest, ...], and which of its cells are real."""
        column = self.batch[name]
        real = np.arange(self.lengths.max(initial=0)) < self.lengths[:, None]
        padded = np.zeros((*real.shape, *column.shape[1:]), column.dtype)
        padded[real] = column
        return padded, real


def cut_sequences(batch: Batch, length: int) -> Sequences:
    if length < 1:
        raise ValueError(f"length must be at least 1, not {length}")
    # By link, not by life number: joined batches may come from samplers that share numbers.
    table, index = table_of(batch)
    order = np.lexsort((index, batch["life"]))
    rows = index[order]
    begins = np.ones(len(rows), np.bool_)
    begins[1:] = table.columns["next"][rows[:-1]] != rows[1:]
    position = np.arange(len(rows))
    into_run = position - np.maximum.accumulate(np.where(begins, position, 0))
    starts = np.flatnonzero(into_run % length == 0)
    return Sequences(batch[order], np.diff(starts, append=len(rows)))
