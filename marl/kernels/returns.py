"""Walks along linked records: generalised advantages and n-step returns."""

import numpy as np

from marl.kernels import Array
from marl_envs.compiled import kernel


@kernel
def n_step_walk(
    starts: Array,
    reward: Array,
    following: Array,
    terminated: Array,
    gamma: float,
    steps: int,
    explored: Array,
    decides: Array,
) -> tuple[Array, Array, Array]:
    """With `explored` empty no record is, and with `decides` empty every record does."""
    total, last, discount = np.zeros(len(starts)), starts.copy(), np.ones(len(starts))
    for i in range(len(starts)):
        at, taken = starts[i], 0
        while following[at] >= 0:
            if len(decides) == 0 or decides[at]:
                if taken == steps or (taken > 0 and len(explored) > 0 and explored[at]):
                    break
                taken += 1
            total[i] += discount[i] * reward[at]
            discount[i] *= 0.0 if terminated[at] else gamma
            at = following[at]
        last[i] = at
    return total, last, discount
