"""A network's forward and backward pass on a block of rows that stays in the CPU's cache.

Widths are padded with zeros to whole vectors. From `starts[layer]` on, `weights` and `gradient`
hold the bias and then [inputs, outputs], and `transposed` holds [outputs, inputs]. From
`rooms[depth]` on, `values` and `pulls` hold [BLOCK, width]: activations, and the loss's gradient.
"""

from typing import NamedTuple

import numpy as np

from marl.kernels import Array, f32, inline, kernel
from marl.kernels.dense import activate
from marl.kernels.simd import NARROW, TILE_ROWS, add_tile, aligned_zeros
from marl.kernels.sparse import SparseRows, add_rows

BLOCK = 64
Step = int | np.int64
"""Pass a constant as np.int64: numba would compile the callee again for each literal."""


class Workspace(NamedTuple):
    widths: Array
    padded: Array
    starts: Array
    rooms: Array
    relu: bool
    weights: Array
    transposed: Array
    gradient: Array
    values: Array
    pulls: Array


def workspace(widths: tuple[int, ...], relu: bool) -> Workspace:
    padded = -(-np.array(widths, np.int64) // NARROW) * NARROW
    starts = np.r_[0, np.cumsum((padded[:-1] + 1) * padded[1:])]
    rooms = np.r_[0, np.cumsum(BLOCK * padded)]
    buffers = [aligned_zeros(1, size)[0] for size in [starts[-1]] * 3 + [rooms[-1]] * 2]
    return Workspace(np.array(widths, np.int64), padded, starts, rooms, relu, *buffers)


@kernel
def load(net: Workspace, parameters: Array) -> None:
    """Take in each layer's weight and bias, laid end to end as torch has them."""
    at = 0
    for layer in range(len(net.widths) - 1):
        inputs, outputs = net.widths[layer], net.widths[layer + 1]
        start, rows, columns = net.starts[layer], net.padded[layer], net.padded[layer + 1]
        for j in range(outputs):
            net.weights[start + j] = parameters[at + outputs * inputs + j]
            for i in range(inputs):
                weight = parameters[at + j * inputs + i]
                net.weights[start + columns + i * columns + j] = weight
                net.transposed[start + j * rows + i] = weight
        at += outputs * (inputs + 1)
    _clear(net.gradient)


@kernel
def store_gradient(net: Workspace, gradient: Array) -> None:
    """The inverse of `load`, for the gradient."""
    at = 0
    for layer in range(len(net.widths) - 1):
        inputs, outputs = net.widths[layer], net.widths[layer + 1]
        start, columns = net.starts[layer], net.padded[layer + 1]
        for j in range(outputs):
            gradient[at + outputs * inputs + j] = net.gradient[start + j]
            for i in range(inputs):
                gradient[at + j * inputs + i] = net.gradient[start + columns + i * columns + j]
        at += outputs * (inputs + 1)


@inline
def _clear(values: Array) -> None:
    for i in range(len(values)):
        values[i] = 0


@inline
def at_depth(net: Workspace, buffer: Array, depth: int) -> Array:
    return buffer[net.rooms[depth] : net.rooms[depth + 1]]


@kernel
def multiply(
    out: Array, left: Array, by_row: Step, by_step: Step, right: Array, shape: tuple[int, int, int]
) -> None:
    """out [rows, width] += left [rows, steps] @ right [steps, width], in whole tiles."""
    rows, steps, width = shape
    for row in range(0, rows, TILE_ROWS):
        for column in range(0, width, NARROW):
            at = row * width + column
            add_tile(out, at, width, left, row * by_row, by_row, by_step, right, column, steps)


@kernel
def forward(net: Workspace, dense: Array, sparse: SparseRows, rows: Array) -> None:
    """Run up to BLOCK rows of `dense`, or of `sparse` if `dense` is empty."""
    count, last = len(rows), len(net.widths) - 1
    for row in range(count if len(dense) else 0):
        source, target = dense[rows[row]], net.values[row * net.padded[0] :]
        for i in range(len(source)):
            target[i] = source[i]
    for layer in range(last):
        width, out = net.padded[layer + 1], at_depth(net, net.values, layer + 1)
        bias, weights = net.weights[net.starts[layer] :], net.weights[net.starts[layer] + width :]
        grid = out.reshape(BLOCK, width)
        for row in range(BLOCK):
            for i in range(width):
                grid[row, i] = bias[i]
        if layer or len(dense):
            inputs, shape = at_depth(net, net.values, layer), (count, net.widths[layer], width)
            multiply(out, inputs, net.padded[layer], np.int64(1), weights, shape)
        else:
            for row in range(count):
                first, end = sparse.starts[rows[row]], sparse.starts[rows[row] + 1]
                add_rows(
                    out, row * width, weights, width, sparse.columns, sparse.values, first, end
                )
        if layer + 1 < last:
            activate(out, count * width, net.relu)
    _clear(at_depth(net, net.pulls, last))


@kernel
def backward(net: Workspace, dense: Array, sparse: SparseRows, rows: Array) -> None:
    """Add to `gradient`, from the outputs' `pulls`, after `forward` of the same rows."""
    count, one = len(rows), np.int64(1)
    for layer in range(len(net.widths) - 2, -1, -1):
        start, below, width = net.starts[layer], net.padded[layer], net.padded[layer + 1]
        pulls, inputs = at_depth(net, net.pulls, layer + 1), at_depth(net, net.values, layer)
        bias, weights = net.gradient[start:], net.gradient[start + width :]
        grid = pulls.reshape(BLOCK, width)
        for row in range(count):
            for i in range(width):
                bias[i] += grid[row, i]
        if layer or len(dense):
            multiply(weights, inputs, one, below, pulls, (net.widths[layer], count, width))
        else:
            _scatter(weights, grid, sparse, rows)
        if layer:
            earlier, shape = at_depth(net, net.pulls, layer), (count, net.widths[layer + 1], below)
            _clear(earlier)
            multiply(earlier, pulls, width, one, net.transposed[start:], shape)
            if net.relu:
                for i in range(count * below):
                    earlier[i] = earlier[i] if inputs[i] > 0 else f32(0)
            else:
                for i in range(count * below):
                    earlier[i] *= f32(1) - inputs[i] * inputs[i]


@kernel
def add_input_pulls(net: Workspace, out: Array) -> None:
    """Add the gradient of the block's dense inputs to `out`, after `backward`."""
    earlier, width = at_depth(net, net.pulls, 0), net.padded[0]
    _clear(earlier)
    pulls, shape = at_depth(net, net.pulls, 1), (len(out), net.widths[1], width)
    multiply(earlier, pulls, net.padded[1], np.int64(1), net.transposed, shape)
    for row in range(len(out)):
        target, source = out[row], earlier[row * width :]
        for i in range(len(target)):
            target[i] += source[i]


@kernel
def outputs(net: Workspace, dense: Array, sparse: SparseRows, rows: Array) -> Array:
    """`forward` of any number of rows."""
    found = np.empty((len(rows), net.widths[-1]), f32)
    for start in range(0, len(rows), BLOCK):
        forward(net, dense, sparse, rows[start : start + BLOCK])
        for row in range(min(BLOCK, len(rows) - start)):
            target, source = found[start + row], net.values[net.rooms[-2] + row * net.padded[-1] :]
            for i in range(len(target)):
                target[i] = source[i]
    return found


@kernel
def pull(
    net: Workspace, dense: Array, sparse: SparseRows, rows: Array, pulls: Array, input_pulls: Array
) -> None:
    """Add to `gradient`, given that of `outputs`, and to `input_pulls` unless that is empty."""
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        forward(net, dense, sparse, block)
        for row in range(len(block)):
            source, target = pulls[start + row], net.pulls[net.rooms[-2] + row * net.padded[-1] :]
            for i in range(len(source)):
                target[i] = source[i]
        backward(net, dense, sparse, block)
        if len(input_pulls):
            add_input_pulls(net, input_pulls[start : start + BLOCK])


@kernel
def _scatter(weights: Array, pulls: Array, sparse: SparseRows, rows: Array) -> None:
    width, place, scale = pulls.shape[1], np.zeros(1, np.int32), np.zeros(1, f32)
    for row in range(len(rows)):
        place[0] = row
        for entry in range(sparse.starts[rows[row]], sparse.starts[rows[row] + 1]):
            scale[0] = sparse.values[entry]
            add_rows(weights, sparse.columns[entry] * width, pulls, width, place, scale, 0, 1)
