"""The forward and backward pass of an MLP, in blocks of rows that stay in the CPU's cache.

`parameters` and `gradient` hold each layer's weight [outputs, inputs] and bias, end to end as torch
has them. Inside, every width is padded with zeros to whole vectors. No shape is checked here:
`policies/mlp.py` does that.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from marl.kernels import Array, f32, kernel, simd
from marl.kernels.dense import activate, through_activation
from marl.kernels.simd import HALF, NARROW, WIDE, add_rows, differences, transpose_tile

BLOCK = 64
Step = int | np.int64
"""Pass a constant as np.int64: numba would compile the callee again for each literal."""
NARROWEST = 96
"""Narrower inputs gain nothing from being sparse."""
_DENSEST = 0.25
NEGLIGIBLE = f32(1e-25)
"""A smaller gradient, as of an unlikely action, makes subnormal numbers, which slow a product."""
_LARGEST_BASELINE = 8.0
"""A larger one would cost the other rows their precision."""


class Sparse(NamedTuple):
    """Rows as their differences from `baseline`, which a first layer can add to its bias.

    Grid views and one-hot boards are mostly zeros. Standardising turns those into other numbers,
    but into the same ones in every row.
    """

    starts: Array
    columns: Array
    values: Array
    baseline: Array

    def take(self, rows: Array) -> "Sparse":
        return Sparse(*_take(self.starts, self.columns, self.values, rows), self.baseline)


DENSE = Sparse(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, f32), np.zeros(0, f32))
"""Stands for rows that have no sparse form."""


def sparse_form(inputs: Array) -> Sparse:
    """Of rows [rows, width], if a first layer is faster that way."""
    if inputs.shape[1] < NARROWEST or not len(inputs):
        return DENSE
    found = Sparse(*_compress(inputs))
    return found if found.starts[-1] >= 0 else DENSE


@kernel
def _compress(inputs: Array) -> tuple[Array, Array, Array, Array]:
    """Gives up, with a last start of -1, as soon as the rows so far are too dense."""
    (rows, width), flat = inputs.shape, inputs.reshape(-1)
    baseline = np.zeros(width, f32)
    for i in range(width if rows > 2 else 0):  # Any baseline is right, and a common value is fast.
        first, middle, last = inputs[0, i], inputs[rows // 2, i], inputs[rows - 1, i]
        common = first if first in (middle, last) else middle if middle == last else f32(0)
        baseline[i] = common if abs(common) <= _LARGEST_BASELINE else f32(0)
    room = int(_DENSEST * width * (rows + 8)) + width
    starts, count = np.full(rows + 1, -1, np.int64), np.uint64(0)
    columns, values = np.empty(room, np.int32), np.empty(room, f32)
    starts[0] = 0
    for row in range(rows):
        for start in range(0, width, WIDE):
            at = min(start, width - WIDE)
            bits = differences(flat, row * width + at, baseline, at) >> np.uint64(start - at)
            while bits:
                column = np.uint64(start) + trailing_zeros(bits)  # type: ignore[call-arg]
                columns[count], values[count] = column, inputs[row, column] - baseline[column]
                count += np.uint64(1)
                bits &= bits - np.uint64(1)
        if count > _DENSEST * width * (row + 8):
            break
        starts[row + 1] = count
    return starts, columns, values, baseline


@kernel
def _take(starts: Array, columns: Array, values: Array, rows: Array) -> tuple[Array, Array, Array]:
    begins, ends, taken = starts[:-1], starts[1:], np.zeros(len(rows) + 1, np.int64)
    for i in range(len(rows)):
        taken[i + 1] = taken[i] + ends[rows[i]] - begins[rows[i]]
    own_columns, own_values = np.empty(taken[-1], np.int32), np.empty(taken[-1], f32)
    for i in range(len(rows)):
        to, at = np.uint64(taken[i]), np.uint64(begins[rows[i]])
        for entry in range(np.uint64(taken[i + 1] - taken[i])):
            own_columns[to + entry], own_values[to + entry] = (
                columns[at + entry],
                values[at + entry],
            )
    return taken, own_columns, own_values


@kernel
def aligned(size: int) -> Array:
    """Starts on a cache line, since a vector load across two lines costs double."""
    room = np.empty(size + NARROW, f32)
    skip = -np.int64(room.ctypes.data) % 64 // 4
    return room[skip : skip + size]


@kernel
def _layout(widths: Array) -> tuple[Array, Array, Array, Array]:
    """Padded widths, and where each layer starts in: a block's values, padded weights, torch's."""
    padded, starts = np.empty_like(widths), np.zeros((3, len(widths) + 1), np.int64)
    for i in range(len(widths)):
        padded[i] = -(-widths[i] // NARROW) * NARROW
        starts[0, i + 1] = starts[0, i] + BLOCK * padded[i]
        if i:
            starts[1, i] = starts[1, i - 1] + (padded[i - 1] + 1) * padded[i]
            starts[2, i] = starts[2, i - 1] + (widths[i - 1] + 1) * widths[i]
    return padded, starts[0], starts[1, :-1], starts[2, :-1]


@kernel
def _clear(values: Array) -> None:
    for i in range(len(values)):
        values[i] = 0


@kernel
def _copy(
    out: Array, out_width: Step, source: Array, width: Step, rows: Step, columns: int
) -> None:
    for row in range(rows):
        to, at = np.uint64(row * out_width), np.uint64(row * width)
        for i in range(np.uint64(columns)):  # Unsigned, so numba need not wrap negative indices.
            out[to + i] = source[at + i]


@kernel
def _add(out: Array, out_width: Step, source: Array, width: Step, rows: Step, columns: int) -> None:
    for row in range(rows):
        to, at = np.uint64(row * out_width), np.uint64(row * width)
        for i in range(np.uint64(columns)):
            out[to + i] += source[at + i]


@kernel
def _transpose(
    out: Array, out_width: int, source: Array, width: int, rows: int, columns: int
) -> None:
    if min(rows, columns) < NARROW:
        for row in range(rows):
            for column in range(columns):
                out[column * out_width + row] = source[row * width + column]
        return
    for top in range(0, rows, NARROW):
        for side in range(0, columns, NARROW):
            row, column = min(top, rows - NARROW), min(side, columns - NARROW)
            to, at = column * out_width + row, row * width + column
            transpose_tile(out, to, out_width, source, at, width)


@kernel
def multiply(
    out: Array,
    start: Array,
    left: Array,
    right: Array,
    shape: tuple[Step, Step, Step],
    strides: tuple[Step, Step, Step],
) -> None:
    """out [rows, width] = start + left [rows, steps] @ right [steps, width], in whole tiles.

    `strides` are those of a row of `start`, and of a row and of a column of `left`.
    """
    (rows, steps, width), (by_start, by_row, by_step) = shape, strides
    every = width, by_start, by_row, by_step
    for panel in range(0, width, WIDE):  # Its part of `right` stays in the cache.
        end = min(panel + WIDE, width)
        for row in range(0, rows, simd.TILE_ROWS):
            column = panel
            while column < end:
                room = min(end - column, simd.WIDEST_TILE)
                places = row * width + column, row * by_start + column, row * by_row, column
                if room >= WIDE:
                    simd.wide_tile(out, start, left, right, places, every, steps)
                    column += WIDE
                elif room >= HALF:
                    simd.half_tile(out, start, left, right, places, every, steps)
                    column += HALF
                else:
                    simd.narrow_tile(out, start, left, right, places, every, steps)
                    column += NARROW


@kernel
def forward(
    parameters: Array,
    widths: Array,
    relu: bool,
    inputs: Array,
    starts: Array,
    columns: Array,
    values: Array,
    baseline: Array,
    keep: bool,
) -> tuple[Array, Array]:
    """The outputs for `inputs` and their `Sparse` form. With `keep`, also every activation."""
    padded, rooms, places, sources = _layout(widths)
    rows, depth, sparse = len(inputs), len(widths) - 1, len(starts) > 0
    zero, one = np.int64(0), np.int64(1)
    weights = aligned(places[-1])  # Each layer's bias, then its weight as [inputs, outputs].
    _clear(weights)
    for layer in range(depth):
        below, above, width = widths[layer], widths[layer + 1], padded[layer + 1]
        own, source = weights[places[layer] :], parameters[sources[layer] :]
        _copy(own, zero, source[above * below :], zero, one, above)
        _transpose(own[width:], width, source, below, above, below)
    if sparse:
        every = np.arange(widths[0]).astype(np.int32)
        add_rows(weights, 0, weights[padded[1] :], padded[1], every, baseline, 0, widths[0])
        rooms -= rooms[1]  # The inputs need no room.

    outputs = np.empty((rows, widths[-1]), f32)
    kept = aligned(rooms[-1] * (-(-rows // BLOCK) if keep else 1))
    for first in range(0, rows, BLOCK):
        count, block = min(BLOCK, rows - first), kept[first // BLOCK * rooms[-1] * keep :]
        if not sparse:
            _clear(block[: rooms[1]])
            _copy(
                block,
                padded[0],
                inputs.reshape(-1)[first * widths[0] :],
                widths[0],
                count,
                widths[0],
            )
        for layer in range(depth):
            width, out = padded[layer + 1], block[rooms[layer + 1] : rooms[layer + 2]]
            bias, weight = weights[places[layer] :], weights[places[layer] + width :]
            if layer or not sparse:
                shape, strides = (count, widths[layer], width), (zero, padded[layer], one)
                multiply(out, bias, block[rooms[layer] :], weight, shape, strides)
            else:
                _copy(out, width, bias, zero, np.int64(BLOCK), width)
                for row in range(count):
                    begin, end = starts[first + row], starts[first + row + 1]
                    add_rows(out, row * width, weight, width, columns, values, begin, end)
            if layer + 1 < depth:
                activate(out, count * width, relu)
        found = outputs.reshape(-1)[first * widths[-1] :]
        _copy(found, widths[-1], block[rooms[-2] :], padded[-1], count, widths[-1])
    return outputs, kept


@kernel
def backward(
    parameters: Array,
    widths: Array,
    relu: bool,
    kept: Array,
    starts: Array,
    columns: Array,
    values: Array,
    baseline: Array,
    output_gradient: Array,
    gradient: Array,
    input_gradient: Array,
) -> None:
    """Add to the parameters' `gradient` and to `input_gradient`. Either may be empty."""
    padded, rooms, places, sources = _layout(widths)
    rows, depth, sparse = len(output_gradient), len(widths) - 1, len(starts) > 0
    zero, one = np.int64(0), np.int64(1)
    if sparse:
        rooms -= rooms[1]
    # Each layer's bias, then its weight as [outputs, inputs], or transposed for a sparse layer.
    weights, sums, widest = aligned(places[-1]), aligned(places[-1]), padded.max()
    _clear(sums)
    for layer in range(0 if len(input_gradient) else 1, depth):
        below, own = widths[layer], weights[places[layer] : places[layer + 1]]
        _clear(own)
        _copy(own, padded[layer], parameters[sources[layer] :], below, widths[layer + 1], below)
    upper, lower, zeros = aligned(BLOCK * widest), aligned(BLOCK * widest), np.zeros(widest, f32)
    every, ones = np.arange(BLOCK).astype(np.int32), np.ones(BLOCK, f32)

    for first in range(0, rows, BLOCK):
        count, block = min(BLOCK, rows - first), kept[first // BLOCK * rooms[-1] :]
        _clear(upper[: BLOCK * padded[-1]])
        given = output_gradient.reshape(-1)[first * widths[-1] :]
        _copy(upper, padded[-1], given, widths[-1], count, widths[-1])
        for i in range(count * padded[-1]):
            upper[i] = f32(0) if abs(upper[i]) < NEGLIGIBLE else upper[i]
        for layer in range(depth - 1, -1, -1):
            below, width, own = padded[layer], padded[layer + 1], sums[places[layer] :]
            if len(gradient):
                add_rows(own, 0, upper, width, every, ones, 0, count)
                if layer or not sparse:
                    shape, strides = (widths[layer + 1], count, below), (below, one, width)
                    multiply(own[width:], own[width:], upper, block[rooms[layer] :], shape, strides)
                else:
                    _scatter(
                        own[width:],
                        upper,
                        width,
                        starts[first : first + count + 1],
                        columns,
                        values,
                    )
            if layer or len(input_gradient):
                shape, strides = (count, widths[layer + 1], below), (zero, width, one)
                multiply(lower, zeros, upper, weights[places[layer] :], shape, strides)
                upper, lower = lower, upper
            if layer:
                through_activation(upper[: count * below], block[rooms[layer] :], relu)
        if len(input_gradient):
            target = input_gradient.reshape(-1)[first * widths[0] :]
            _add(target, widths[0], upper, padded[0], count, widths[0])

    for layer in range(depth if len(gradient) else 0):
        below, above, width = widths[layer], widths[layer + 1], padded[layer + 1]
        own, out = sums[places[layer] :], gradient[sources[layer] :]
        _add(out[above * below :], zero, own, zero, one, above)
        if layer or not sparse:
            _add(out, below, own[width:], padded[layer], above, below)
        else:
            weight = own[width : (below + 1) * width].reshape(below, width)
            for i in range(below):
                for j in range(width):
                    weight[i, j] += baseline[i] * own[j]
            _transpose(weights, below, own[width:], width, below, above)
            _add(out, below, weights, below, above, below)


@kernel
def _scatter(
    weight: Array, gradient: Array, width: int, starts: Array, columns: Array, values: Array
) -> None:
    """weight [inputs, width] += sparse rows transposed @ gradient [rows, width]"""
    place, scale = np.zeros(1, np.int32), np.zeros(1, f32)
    for row in range(len(starts) - 1):
        place[0] = row
        for entry in range(starts[row], starts[row + 1]):
            scale[0] = values[entry]
            add_rows(weight, columns[entry] * width, gradient, width, place, scale, 0, 1)


@kernel
def listed_forward(inputs: Array, listed: Array, weight: Array, bias: Array) -> Array:
    """A linear layer's outputs that `listed` [rows, any] names, and 0 where it has -1."""
    outputs = np.zeros(listed.shape, f32)
    for row in range(len(listed)):
        for place in range(listed.shape[1]):
            output = listed[row, place]
            if output >= 0:
                total = bias[output]
                for i in range(inputs.shape[1]):
                    total += inputs[row, i] * weight[output, i]
                outputs[row, place] = total
    return outputs


@kernel
def listed_backward(
    inputs: Array, listed: Array, weight: Array, output_gradient: Array, gradient: Array
) -> Array:
    """Add to the `gradient` of the weight and the bias. Returns that of the inputs."""
    of_weight, of_bias = gradient[: weight.size].reshape(weight.shape), gradient[weight.size :]
    of_inputs = np.zeros(inputs.shape, f32)
    for row in range(len(listed)):
        for place in range(listed.shape[1]):
            output, given = listed[row, place], output_gradient[row, place]
            if output >= 0 and not abs(given) < NEGLIGIBLE:
                of_bias[output] += given
                for i in range(inputs.shape[1]):
                    of_inputs[row, i] += given * weight[output, i]
                for i in range(inputs.shape[1]):
                    of_weight[output, i] += given * inputs[row, i]
    return of_inputs
