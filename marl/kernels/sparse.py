"""A first layer that skips zeros. Grid views and one-hot boards are mostly zeros."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl.kernels import Array, f32, inline, kernel
from marl.kernels.dense import standardised
from marl.kernels.simd import NARROW, WIDE, add_narrow, add_wide

NARROWEST = 96
_DENSEST = 0.25


class SparseRows(NamedTuple):
    """The non-zero entries of a matrix, row after row."""

    starts: Array
    columns: Array
    values: Array
    width: int

    def times(self, weight: Tensor) -> Tensor:
        """`self @ weight.T`"""
        table = weight.detach().T.contiguous().numpy()
        return torch.from_numpy(_times(self.starts, self.columns, self.values, table))

    def weight_gradient(self, gradient: Tensor) -> Tensor:
        """`gradient.T @ self`"""
        found = _transposed_times(
            self.starts, self.columns, self.values, gradient.numpy(), self.width
        )
        return torch.from_numpy(found).T


NO_ENTRIES = SparseRows(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, f32), 0)


def sparse_rows(inputs: Tensor, first_width: int) -> SparseRows | None:
    """The inputs in sparse form, if a first layer of this width is faster that way."""
    fitting = inputs.shape[1] >= NARROWEST and first_width % NARROW == 0
    if not fitting or inputs.requires_grad:
        return None
    starts, columns, values = _compress(inputs.contiguous().numpy())
    return SparseRows(starts, columns, values, inputs.shape[1]) if starts[-1] >= 0 else None


@kernel
def _compress(dense: Array) -> tuple[Array, Array, Array]:
    """Gives up, with a last start of -1, as soon as the rows so far are too dense."""
    rows, width = dense.shape
    room = int(_DENSEST * width * (rows + 8)) + width + 1
    starts = np.full(rows + 1, -1, np.int64)
    columns, values = np.empty(room, np.int32), np.empty(room, np.float32)
    # As integers, and with an unsigned count, the loop needs no branch.
    bits, kept, count = dense.view(np.uint32), values.view(np.uint32), np.uint64(0)
    starts[0] = 0
    for row in range(rows):
        for column in range(width):
            kept[count], columns[count] = bits[row, column], column
            count += np.uint64(bits[row, column] & 0x7FFFFFFF != 0)
        if count > _DENSEST * width * (row + 8):
            break
        starts[row + 1] = count
    return starts, columns, values


@kernel
def standardise_entries(rows: SparseRows, scaling: Array, baseline: Array) -> None:
    """In place: each entry standardised, less what a zero in its column would be."""
    for entry in range(rows.starts[-1]):
        i = rows.columns[entry]
        value = standardised(rows.values[entry], scaling[0, i], scaling[1, i], scaling[2, i])
        rows.values[entry] = value - baseline[i]


@inline
def add_rows(
    out: Array, at: int, table: Array, width: int, rows: Array, scales: Array, first: int, last: int
) -> None:
    done = 0
    while width - done >= WIDE:
        add_wide(out, at + done, table, done, width, rows, scales, first, last)
        done += WIDE
    while done < width:
        add_narrow(out, at + done, table, done, width, rows, scales, first, last)
        done += NARROW


@kernel
def _times(starts: Array, columns: Array, values: Array, table: Array) -> Array:
    rows, width = len(starts) - 1, table.shape[1]
    result = np.zeros((rows, width), np.float32)
    for row in range(rows):
        add_rows(result, row * width, table, width, columns, values, starts[row], starts[row + 1])
    return result


@kernel
def _transposed_times(
    starts: Array, columns: Array, values: Array, table: Array, inputs: int
) -> Array:
    # Sorted by column first, so that each sum stays in registers.
    edges = np.zeros(inputs + 1, np.int64)
    for entry in range(starts[-1]):
        edges[columns[entry] + 1] += 1
    edges = np.cumsum(edges)
    free, rows, scales = (
        edges.copy(),
        np.empty(starts[-1], np.int32),
        np.empty(starts[-1], np.float32),
    )
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            place = free[columns[entry]]
            rows[place], scales[place] = row, values[entry]
            free[columns[entry]] = place + 1
    width = table.shape[1]
    result = np.zeros((inputs, width), np.float32)
    for column in range(inputs):
        add_rows(
            result, column * width, table, width, rows, scales, edges[column], edges[column + 1]
        )
    return result
