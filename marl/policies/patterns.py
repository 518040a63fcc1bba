"""An encoder for boards: a learned vector for each pattern in each short window, summed.

Three in a line with a gap is one look-up here, where dense layers must first learn to compute it.
This is an n-tuple network with vectors in place of numbers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from marl.data.batch import Array
from marl.kernels import check_shape, gate, patterns
from marl.kernels.autograd import WeightGradient, as_node
from marl.kernels.simd import NARROW
from marl.worlds.codecs import leaves

_LONGEST = 4
_MOST_PATTERNS = 625
"""Of one window. With many kinds of piece, windows are shorter, so that each pattern recurs."""


def is_board(space: Space[Any]) -> bool:
    """Whether this is [rows, columns, planes] of flags."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) != 3:
        return False
    bounds = np.all(getattr(space, "low", 0) == 0) and np.all(getattr(space, "high", 1) == 1)
    return bool(bounds) and np.dtype(space.dtype).kind in "biu"


def has_board(space: Space[Any]) -> bool:
    return any(is_board(leaf) for _, leaf in leaves(space))


def windows(rows: int, columns: int, length: int) -> Array:
    """[windows, length] cells: all lines in four directions, and 2x2 squares if length is 4."""
    shapes = [
        [(step * down, step * right) for step in range(length)]
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
    ]
    if length == 4:
        shapes.append([(0, 0), (0, 1), (1, 0), (1, 1)])
    found = [
        tuple((row + down) * columns + column + right for down, right in shape)
        for shape in shapes
        for row in range(rows)
        for column in range(columns)
        if all(row + down < rows and 0 <= column + right < columns for down, right in shape)
    ]
    return np.array(list(dict.fromkeys(found)), np.int64)


class PatternEncoder(nn.Module):
    """Flags [n, rows, columns, planes] -> [n, width] for each frame.

    A window reads each cell as its first plane that is set. Every further flag of a cell has a
    vector of its own, so that no two boards look alike. Empty windows are skipped, and row 0 of the
    table, which would be the first of them, is the bias.
    """

    fused = True

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        rows, columns, planes = shape
        length = min(_LONGEST, max(rows, columns))
        while length > 1 and (planes + 1) ** length > _MOST_PATTERNS:
            length -= 1
        self._windows, self._patterns = windows(rows, columns, length), (planes + 1) ** length
        self._cells, self._digits = rows * columns, (planes + 1) ** np.arange(length)
        self._first_flag = len(self._windows) * self._patterns
        self._shape, self._size = tuple(shape), self._first_flag + rows * columns * planes
        self.table = nn.Parameter(torch.randn(self._size, width) * 0.2 / len(self._windows) ** 0.5)

    def width(self, frames: int) -> int:
        return frames * self.table.shape[1]

    def forward(
        self, frames: Sequence[Mapping[str, Tensor]], name: str, flat: Tensor | None = None
    ) -> Tensor:
        encoded = [self._summed(frame[name]).relu() for frame in frames]
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)

    @property
    def compiled(self) -> bool:
        return gate.takes(self, self.table) and self.table.shape[1] % NARROW == 0

    def encode(self, boards: Array) -> Array:
        """`forward` of one frame, without torch. Only where it is `compiled`."""
        sums = patterns.sum_rows(self.table.detach().numpy(), *self._entries(boards))
        features: Array = np.maximum(sums, 0, out=sums)
        return features

    def _entries(self, boards: Array) -> tuple[Array, Array]:
        check_shape("the boards", boards, (len(boards), *self._shape))
        check_shape("the table of patterns", self.table, (self._size, self.table.shape[-1]))
        flags = boards.reshape(len(boards), self._cells, boards.shape[-1]).astype(
            np.int8, copy=False
        )
        by_cell = np.ascontiguousarray(flags.transpose(1, 2, 0))
        return patterns.entries(by_cell, self._windows, self._digits, self._patterns)

    def _summed(self, boards: Tensor) -> Tensor:
        table = self.table
        if not self.compiled:
            return self._in_torch(boards, table)
        entries = self._entries(boards.detach().numpy())
        gradient = WeightGradient([table], table.numel())

        def backward(given: Array) -> Sequence[Array | None]:
            flat, of_table = gradient.target()
            patterns.add_to_rows(flat.reshape(table.shape), *entries, given)
            return of_table

        sums = patterns.sum_rows(table.detach().numpy(), *entries)
        return as_node([sums], backward, [table], lambda table: [self._in_torch(boards, table)])[0]

    def _in_torch(self, boards: Tensor, table: Tensor) -> Tensor:
        device, flags = boards.device, (boards.flatten(1, 2) != 0).long()
        first = flags * (flags.cumsum(2) == 1)
        cells = (first * torch.arange(1, flags.shape[2] + 1, device=device)).sum(2)
        places, digits = (torch.tensor(a, device=device) for a in (self._windows, self._digits))
        found = (cells[:, places] * digits).sum(2)
        rows = found + torch.arange(len(self._windows), device=device) * self._patterns
        looked_up = (table[rows] * (found != 0).unsqueeze(2)).sum(1)
        further = (flags - first).flatten(1).to(table.dtype)
        return table[0] + looked_up + further @ table[self._first_flag :]
