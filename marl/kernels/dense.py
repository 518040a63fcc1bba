"""Activations, standardising, and the forward pass of many small networks in one call."""

import numpy as np

from marl.kernels import Array, f32, inline, kernel
from marl.kernels.simd import NARROW, WIDE, add_narrow, add_wide


@inline
def tanh(x: np.float32) -> np.float32:
    # A minimax rational fit, exact to float32 rounding. Unlike libm's tanh, it vectorises.
    x = f32(8.3) if x > f32(8.3) else x
    x = f32(-8.3) if x < f32(-8.3) else x
    s = x * x
    top = (f32(1.462835161e-08) * s + f32(2.149401911e-05)) * s + f32(0.00354828273)
    bottom = (f32(8.286934187e-07) * s + f32(0.0003372505526)) * s + f32(0.02607657199)
    top = (top * s + f32(0.134251229)) * s + f32(1)
    bottom = (bottom * s + f32(0.4675844852)) * s + f32(1)
    return x * top / bottom


@inline
def activate(values: Array, count: int, relu: bool) -> None:
    if relu:
        for i in range(count):
            # An `if` would compile to a masked store, which AMD's CPUs do slowly.
            values[i] *= f32(values[i] > 0)
    else:
        for i in range(count):
            values[i] = tanh(values[i])


@kernel
def through_activation(gradient: Array, outputs: Array, relu: bool) -> None:
    """Take a flat gradient back through the activation that gave `outputs`, in place."""
    if relu:
        for i in range(len(gradient)):
            gradient[i] *= f32(outputs[i] > 0)
    else:
        for i in range(len(gradient)):
            gradient[i] *= f32(1) - outputs[i] * outputs[i]


@inline
def standardised(value: np.float32, shift: np.float32, scale: np.float32, limit: np.float32) -> f32:
    return min(max((value - shift) * scale, -limit), limit)


@kernel
def standardise(values: Array, scaling: Array) -> Array:
    """Values [rows, width] after `scaling` [3, width]: a shift, a scale and a clip per column."""
    result = np.empty(values.shape, f32)
    for row in range(values.shape[0]):
        for i in range(values.shape[1]):
            result[row, i] = standardised(
                values[row, i], scaling[0, i], scaling[1, i], scaling[2, i]
            )
    return result


@kernel
def stacked_forward(
    inputs: Array, which: Array, weights: Array, widths: Array, relu: bool, scaled: bool
) -> Array:
    """Run row r of `inputs` through the network `weights[which[r]]`, laid out as in `Stack`."""
    if inputs.shape != (len(which), widths[0]):
        raise ValueError("the inputs do not have the shape that the network reads")
    result = np.empty((len(inputs), widths[-1]), f32)
    room = widths.max() + NARROW
    values, sums, places = np.empty(room, f32), np.empty(room, f32), np.empty(room, np.int32)
    every = np.arange(room).astype(np.int32)
    table, size = weights.reshape(-1), widths[0]
    for row in range(len(inputs)):
        if not 0 <= which[row] < len(weights):
            raise IndexError("a row names a network that the stack does not hold")
        at, count = which[row] * weights.shape[1], 0
        for i in range(size):
            value = inputs[row, i]
            if scaled:
                shift, scale, limit = table[at + i], table[at + size + i], table[at + 2 * size + i]
                value = standardised(value, shift, scale, limit) - table[at + 3 * size + i]
            values[count], places[count] = value, i
            count += value != 0
        at += -(-4 * size // NARROW) * NARROW
        for layer in range(1, len(widths)):
            stride = -(-widths[layer] // NARROW) * NARROW
            bias = table[at : at + stride]
            for i in range(stride):
                sums[i] = bias[i]
            at += stride
            used, done = places if layer == 1 else every, 0
            while stride - done >= WIDE:
                add_wide(sums, done, table, at + done, stride, used, values, 0, count)
                done += WIDE
            while done < stride:
                add_narrow(sums, done, table, at + done, stride, used, values, 0, count)
                done += NARROW
            at += stride * widths[layer - 1]
            count = widths[layer]
            if layer < len(widths) - 1:
                for i in range(stride):
                    values[i] = sums[i]
                activate(values, stride, relu)
        for i in range(count):
            result[row, i] = sums[i]
    return result
