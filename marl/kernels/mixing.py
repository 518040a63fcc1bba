"""QMIX's mixing layers and the way back, as `losses.monotonic_mix` defines them.

`made` is the hypernetwork's output [records, 3 * width + 1], laid out as `MonotonicMixer` says.
"""

import math

import numpy as np

from marl.kernels import Array, f32, kernel


@kernel
def forward(
    utilities: Array, owners: Array, counts: Array, embedded: Array, made: Array
) -> tuple[Array, Array]:
    """The values [records], and the hidden layer [records, width]."""
    width = embedded.shape[1]
    values, hidden = np.empty(len(made), f32), made[:, width : 2 * width].copy()
    for row in range(len(utilities)):
        own, shared, sums = embedded[row], made[owners[row]], hidden[owners[row]]
        share = utilities[row] / f32(counts[owners[row]])
        for i in range(width):
            sums[i] += share * abs(own[i] + shared[i])
    for record in range(len(made)):
        units, weights, total = hidden[record], made[record, 2 * width :], f32(0)
        for i in range(width):
            units[i] = units[i] if units[i] >= 0 else math.exp(units[i]) - f32(1)
            total += units[i] * abs(weights[i])
        values[record] = total / f32(math.sqrt(width)) + weights[width]
    return values, hidden


@kernel
def backward(
    utilities: Array,
    owners: Array,
    counts: Array,
    embedded: Array,
    made: Array,
    hidden: Array,
    pulls: Array,
) -> tuple[Array, Array, Array]:
    """The gradients of `utilities`, `embedded` and `made`, given that of the values."""
    width, of_made = embedded.shape[1], np.zeros(made.shape, f32)
    of_utilities, of_embedded = np.empty(len(utilities), f32), np.empty(embedded.shape, f32)
    for record in range(len(made)):
        units, weights = hidden[record], made[record, 2 * width :]
        of_bias, of_weights = of_made[record, width:], of_made[record, 2 * width :]
        pull = pulls[record] / f32(math.sqrt(width))
        for i in range(width):
            of_bias[i] = pull * abs(weights[i]) * min(units[i] + f32(1), f32(1))
            of_weights[i] = pull * units[i] * np.sign(weights[i])
        of_weights[width] = pulls[record]
    for row in range(len(utilities)):
        own, shared, of_own = embedded[row], made[owners[row]], of_embedded[row]
        of_shared, of_sums = of_made[owners[row]], of_made[owners[row], width:]
        part, total = f32(1) / f32(counts[owners[row]]), f32(0)
        for i in range(width):
            total += of_sums[i] * abs(own[i] + shared[i])
            of_own[i] = of_sums[i] * utilities[row] * part * np.sign(own[i] + shared[i])
        for i in range(width):
            of_shared[i] += of_own[i]
        of_utilities[row] = total * part
    return of_utilities, of_embedded, of_made
