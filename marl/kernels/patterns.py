"""Look-ups of a board's patterns in a table, and their gradient."""

import numpy as np

from marl.kernels import Array, kernel
from marl.kernels.simd import NARROW, WIDE, add_narrow, add_wide


@kernel
def entries(flags: Array, windows: Array, digits: Array, patterns: int) -> tuple[Array, Array]:
    """The table rows that each board selects, joined, and where each board's begin.

    `flags` is [cells, planes, boards], so that the loops over boards use vector instructions.
    """
    size, planes, count = flags.shape
    cells, crowded = np.zeros((size, count), np.int16), np.zeros(count, np.int16)
    for cell in range(size):
        for plane in range(planes - 1, -1, -1):
            for board in range(count):
                is_set = flags[cell, plane, board] != 0
                crowded[board] |= is_set & (cells[cell, board] != 0)
                cells[cell, board] = plane + 1 if is_set else cells[cell, board]
    # An odd width, since rows a power of two apart would evict each other from the cache.
    found = np.zeros((len(windows), count | 31), np.int16)
    for window in range(len(windows)):
        for place in range(len(digits)):
            cell, digit = windows[window, place], np.int16(digits[place])
            for board in range(count):
                found[window, board] += digit * cells[cell, board]
    further = np.count_nonzero(crowded) * size * (planes - 1)
    rows, starts = (
        np.empty(count * (1 + len(windows)) + further, np.int32),
        np.zeros(count + 1, np.int64),
    )
    used = 0
    for board in range(count):
        rows[used] = 0
        used += 1
        for window in range(len(windows)):
            rows[np.uint64(used)] = window * patterns + found[window, board]
            used += found[window, board] != 0
        for cell in range(size if crowded[board] else 0):
            for plane in range(cells[cell, board], planes):
                if flags[cell, plane, board]:
                    rows[used] = len(windows) * patterns + cell * planes + plane
                    used += 1
        starts[board + 1] = used
    return rows[:used], starts


@kernel
def sum_rows(table: Array, rows: Array, starts: Array) -> Array:
    """[boards, width]. The width is a multiple of NARROW."""
    count, width, most = len(starts) - 1, table.shape[1], 0
    for board in range(count):
        most = max(most, starts[board + 1] - starts[board])
    sums, weights, ones = (
        np.zeros(count * width, np.float32),
        table.ravel(),
        np.ones(most, np.float32),
    )
    column = 0
    while column < width:
        wide = width - column >= WIDE
        for board in range(count):
            own, at = rows[starts[board] : starts[board + 1]], board * width + column
            if wide:
                add_wide(sums, at, weights, column, width, own, ones, 0, len(own))
            else:
                add_narrow(sums, at, weights, column, width, own, ones, 0, len(own))
        column += WIDE if wide else NARROW
    return sums.reshape(count, width)


@kernel
def add_to_rows(table: Array, rows: Array, starts: Array, gradient: Array) -> None:
    for board in range(len(gradient)):
        for index in range(starts[board], starts[board + 1]):
            row = np.uint64(rows[index])
            for column in range(table.shape[1]):
                table[row, column] += gradient[board, column]
