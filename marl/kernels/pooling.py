"""Members pooled by owner into a mean, a maximum and a log count, and the way back."""

import math

import numpy as np

from marl.kernels import Array, f32, kernel


@kernel
def forward(members: Array, owners: Array, pooled: Array) -> Array:
    """Fill the first 2 * width + 1 columns of `pooled`, which are 0. Returns the head counts."""
    width, counts = members.shape[1], np.zeros(len(pooled), np.int64)
    for row in range(len(members)):
        member, mean, largest = members[row], pooled[owners[row]], pooled[owners[row], width:]
        first = counts[owners[row]] == 0
        counts[owners[row]] += 1
        for i in range(width):
            mean[i] += member[i]
        for i in range(width):
            largest[i] = member[i] if first or member[i] > largest[i] else largest[i]
    for owner in range(len(pooled)):
        for i in range(width):
            pooled[owner, i] /= f32(max(counts[owner], 1))
        pooled[owner, 2 * width] = math.log1p(counts[owner])
    return counts


@kernel
def backward(members: Array, owners: Array, pooled: Array, counts: Array, gradient: Array) -> Array:
    """The members' gradient. Those that tie for a maximum share its gradient, as in torch."""
    width = members.shape[1]
    shares, found = np.zeros((len(pooled), width), f32), np.empty(members.shape, f32)
    for row in range(len(members)):
        member, largest, ties = members[row], pooled[owners[row], width:], shares[owners[row]]
        for i in range(width):
            ties[i] += f32(1) if member[i] == largest[i] else f32(0)
    for owner in range(len(pooled)):
        for i in range(width):
            shares[owner, i] = gradient[owner, width + i] / max(shares[owner, i], f32(1))
    for row in range(len(members)):
        owner, member, own = owners[row], members[row], found[row]
        largest, share, mean = pooled[owner, width:], shares[owner], gradient[owner]
        part = f32(1) / f32(counts[owner])
        for i in range(width):
            own[i] = mean[i] * part + (share[i] if member[i] == largest[i] else f32(0))
    return found
