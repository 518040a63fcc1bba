"""The reverse sweep behind generalised advantages."""

import numpy as np

from marl.kernels import Array
from marl_envs.compiled import kernel


@kernel
def advantage_sweep(
    reward: Array, value: Array, following: Array, terminated: Array, gamma: float, lam: float
) -> Array:
    result = np.zeros(len(reward))
    for row in range(len(reward) - 1, -1, -1):
        after = following[row]
        if after >= 0:
            future = 0.0 if terminated[row] else value[after] + lam * result[after]
            result[row] = reward[row] + gamma * future - value[row]
    return result
