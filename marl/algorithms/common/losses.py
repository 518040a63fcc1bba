"""Losses and targets as pure functions. A loss gives a value per row, and is divided elsewhere.

Targets run over records that link forward: `following[i]` is a later record, or -1 for a tail.
"""

import numpy as np
from torch import Tensor
from torch.nn import functional

from marl.data.batch import Array
from marl.kernels import check_indices, check_shape
from marl.kernels.returns import n_step_walk
from marl_envs.compiled import kernel

_NO_FLAGS = np.zeros(0, np.bool_)


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """(prediction - target)^2 / 2, for values and Q-values. All are [rows]."""
    return 0.5 * functional.mse_loss(prediction, target, reduction="none")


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


def n_step_returns(
    rows: Array,
    reward: Array,
    following: Array,
    terminated: Array,
    gamma: float,
    steps: int,
    explored: Array = _NO_FLAGS,
    decides: Array = _NO_FLAGS,
) -> tuple[Array, Array, Array]:
    """The sum of gamma^k r_k over up to `steps` decisions (Sutton and Barto 2018, eq. 7.1).

    It stops where the records end, and before a later one that is `explored`, since what follows a
    random action says nothing of the greedy policy (Watkins 1989). If `decides` is given, other
    records add their rewards but are not counted. Returns three arrays [rows]: that sum, the
    record to bootstrap from, and the discount on its value, which is 0 after a termination.
    """
    starts = np.asarray(rows, np.int64)
    return n_step_walk(starts, reward, following, terminated, gamma, steps, explored, decides)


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


def additive_mix(utilities: Tensor, owner: Tensor, teams: int) -> Tensor:
    """Q_tot [teams] = the sum of Q_i over the team's members (Sunehag et al. 2018, section 3).

    `utilities` and `owner`, the index of each member's team, are [members].
    """
    return utilities.new_zeros(teams).index_add(0, owner, utilities)


def monotonic_mix(
    utilities: Tensor, owner: Tensor, weights: Tensor, bias: Tensor, output: Tensor
) -> Tensor:
    """Q_tot [teams] = |output| . elu(mean of Q_i |weights_i| + bias) / sqrt(width).

    No rise in a Q_i can lower it (Rashid et al. 2018, section 4). The paper sums over a fixed team;
    a mean keeps one scale at any size. `weights` is [members, width], and `bias` and `output` are
    [teams, width].
    """
    heads = additive_mix(utilities.new_ones(len(owner)), owner, len(bias))
    hidden = bias.index_add(0, owner, (utilities / heads[owner])[:, None] * weights.abs())
    mixed: Tensor = (functional.elu(hidden) * output.abs()).sum(dim=1) / bias.shape[1] ** 0.5
    return mixed


def soft_value(q: Tensor, log_density: Tensor, temperature: Tensor) -> Tensor:
    """The lowest Q less temperature * log p (Haarnoja et al. 2018b, eq. 3), for an action drawn
    from the policy. Its negative is the actor's loss (eq. 9).

    `q` is [heads, rows], whose minimum counters overestimation (Fujimoto et al. 2018).
    """
    return q.amin(dim=0) - temperature * log_density


def temperature_loss(log_temperature: Tensor, log_density: Tensor, wanted: float) -> Tensor:
    """-log T (log p + wanted), so T rises while entropy is below `wanted` (Haarnoja et al. 2018b,
    eq. 18). The paper has T for log T; this way its steps do not depend on its size.
    """
    return -log_temperature * (log_density.detach() + wanted)
