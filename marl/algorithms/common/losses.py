"""Losses and targets as pure functions. A loss gives a value per row, and is divided elsewhere.

Targets run over records that link forward: `following[i]` is a later record, or -1 for a tail.
"""

import numpy as np
import torch
from torch import Tensor

from marl.data.batch import Array
from marl.kernels import check_indices, check_shape
from marl_envs.compiled import kernel


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Of values or Q-values, whose loss is half of this. All are [rows]."""
    # This is `mse_loss(reduction="none")` without its checks in Python: one node of torch's graph.
    return torch._C._nn.mse_loss(prediction, target, 0)  # type: ignore[arg-type]


def advantages(
    reward: Array,
    value: Array,
    following: Array,
    terminated: Array,
    gamma: float,
    lam: float,
) -> Array:
    """A = r + gamma (V' + lam A') - V (Schulman et al. 2016, eq. 16). All are [records].

    A tail's advantage is 0, and a terminated row takes nothing from what follows it. Value
    targets are the result plus `value`.
    """
    shape = (len(reward),)
    for name, values in (("reward", reward), ("value", value), ("terminated", terminated)):
        check_shape(name, values, shape)
    check_indices("the links to later records", following, shape, len(reward), -1)
    return _sweep(reward, value, following, terminated, gamma, lam)


@kernel
def _sweep(
    reward: Array, value: Array, following: Array, terminated: Array, gamma: float, lam: float
) -> Array:
    result = np.zeros(len(reward))
    for row in range(len(reward) - 1, -1, -1):
        after = following[row]
        if after >= 0:
            future = 0.0 if terminated[row] else value[after] + lam * result[after]
            result[row] = reward[row] + gamma * future - value[row]
    return result
