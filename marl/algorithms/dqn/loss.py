"""The loss of Q-learning, and the value that its targets bootstrap from."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from marl.data.batch import Array


def td_loss(q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """weight * (Q - target)^2 / 2, with the importance weight of each row. All are [rows].

    Q is the value of the action taken, or for VDN and QMIX that of the team's joint action.
    """
    return functional.mse_loss(q, target, reduction="none") * (weight / 2)


def next_values(q_online: Array, q_target: Array, mask: Array | None) -> Array:
    """Q_target(argmax of Q_online over legal actions) (van Hasselt et al. 2016, eq. 4).

    All are [rows, actions]. Pass the target network's values as both for plain DQN.
    """
    values: Array = q_target[np.arange(len(q_target)), greedy_actions(q_online, mask)]
    return values


def greedy_actions(q: Array, mask: Array | None) -> Array:
    """The best legal action [rows] by values [rows, actions]."""
    best: Array = (q if mask is None else np.where(mask, q, -np.inf)).argmax(axis=1)
    return best
