"""Returns and advantages, as pure functions over records that link forward."""

import numba
import numpy as np

from marl.data.batch import Array


@numba.njit(cache=True)
def advantages(
    reward: Array, value: Array, following: Array, terminated: Array, gamma: float, lam: float
) -> Array:
    """Generalised advantages, in one reverse sweep. All arguments are [records].

    `following[i]` is a later record, or -1 for a tail, whose advantage is 0. A terminated row
    takes nothing from what follows it. Value targets are the result plus `value`.
    """
    result = np.zeros(len(reward))
    for row in range(len(reward) - 1, -1, -1):
        after = following[row]
        if after >= 0:
            future = 0.0 if terminated[row] else value[after] + lam * result[after]
            result[row] = reward[row] + gamma * future - value[row]
    return result


def n_step_returns(
    rows: Array, reward: Array, following: Array, terminated: Array, gamma: float, steps: int
) -> tuple[Array, Array, Array]:
    """Follow each of `rows` for up to `steps` decisions, stopping where its life's records end.

    Returns three arrays [rows]: the discounted rewards, the record to bootstrap from, and the
    discount on that record's value, which is 0 after a termination.
    """
    total, discount, at = np.zeros(len(rows)), np.ones(len(rows)), np.array(rows)
    for _ in range(steps):
        going = np.flatnonzero(following[at] >= 0)
        here = at[going]
        total[going] += discount[going] * reward[here]
        discount[going] *= gamma * ~terminated[here]
        at[going] = following[here]
    return total, at, discount


def next_values(chooser: Array, judge: Array, mask: Array | None) -> Array:
    """The value by `judge` of the legal action that `chooser` rates best. All are [rows, actions].

    Pass the target network as both for plain DQN, and the online one as `chooser` for double DQN.
    """
    best = (chooser if mask is None else np.where(mask, chooser, -np.inf)).argmax(axis=1)
    values: Array = judge[np.arange(len(judge)), best]
    return values
