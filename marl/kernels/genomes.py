"""Runs many networks of one shape, each of which is a flat vector of weights."""

import numpy as np

from marl.kernels import Array, f32, kernel
from marl.kernels.dense import activate
from marl.kernels.simd import NARROW, add_narrow


@kernel
def genome_forward(inputs: Array, which: Array, genomes: Array, widths: Array, relu: bool) -> Array:
    """Run row r of `inputs` through the network `genomes[which[r]]`.

    A genome holds each layer's bias, then its weights as [inputs, outputs]. Nothing is padded,
    since reading 10,000 networks costs more than their arithmetic. So a vector load may reach up
    to NARROW values past a genome's end, and `genomes` must have that many after the last in use.
    """
    result = np.empty((len(inputs), widths[-1]), f32)
    room = widths.max() + NARROW
    values, sums = np.zeros(room, f32), np.zeros(room, f32)
    every, table = np.arange(room).astype(np.int32), genomes.reshape(-1)
    for row in range(len(inputs)):
        at, count = which[row] * genomes.shape[1], widths[0]
        for i in range(count):
            values[i] = inputs[row, i]
        for layer in range(1, len(widths)):
            width = widths[layer]
            for i in range(width):
                sums[i] = table[at + i]
            at += width
            for done in range(0, width, NARROW):
                add_narrow(sums, done, table, at + done, width, every, values, 0, count)
            at += width * count
            count = width
            for i in range(room):
                values[i], sums[i] = sums[i], 0
            if layer < len(widths) - 1:
                activate(values, count, relu)
        for i in range(count):
            result[row, i] = values[i]
    return result
