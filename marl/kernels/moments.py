"""Sums over rows in double precision, with no copy of the rows."""

import numpy as np

from marl.kernels import Array, kernel


@kernel
def column_sums(values: Array) -> Array:
    sums = np.zeros(values.shape[1])
    for row in values:
        for i in range(len(sums)):
            sums[i] += row[i]
    return sums


@kernel
def squared_deviations(values: Array, mean: Array) -> Array:
    sums = np.zeros(len(mean))
    for row in values:
        for i in range(len(sums)):
            sums[i] += (row[i] - mean[i]) ** 2
    return sums
