"""Targets, against hand-worked numbers and plain loops over each life."""

import numpy as np
import pytest

from marl.algorithms.common.losses import advantages


def targets(rewards, values, terminated, gamma=0.9, lam=0.0):
    """Of one life. `values` ends with that of the final observation."""
    count, values = len(rewards), np.array(values, float)
    following, ends = np.r_[1 : count + 1, -1], (np.arange(count + 1) == count - 1) & terminated
    return (advantages(np.r_[rewards, 0.0], values, following, ends, gamma, lam) + values)[:-1]


def test_one_step_targets_of_a_life_that_dies():
    assert targets([0, 0, 1], [0.2, 0.5, 0.8, 7], True) == pytest.approx([0.45, 0.72, 1])


@pytest.mark.parametrize(("terminated", "target"), [(False, 19), (True, 1)])
def test_only_truncation_bootstraps(terminated, target):
    assert targets([1], [3, 20], terminated, lam=0.95) == pytest.approx([target])


def interleaved_lives(rng):
    """Columns of shuffled lives, and each life's records. Its last is a tail."""
    owner = rng.permutation(np.repeat(np.arange(8), rng.integers(2, 9, 8)))
    lives = [np.flatnonzero(owner == life) for life in range(8)]
    following, terminated = np.full(len(owner), -1), np.zeros(len(owner), bool)
    for records in lives:
        following[records[:-1]] = records[1:]
        terminated[records[-2]] = rng.random() < 0.5
    return lives, *rng.normal(size=(2, len(owner))), following, terminated


@pytest.mark.parametrize("lam", [0.0, 0.7, 1.0])
def test_advantages_are_discounted_sums_of_errors_within_a_life(lam):
    for seed in range(10):
        lives, reward, value, following, terminated = interleaved_lives(np.random.default_rng(seed))
        found = advantages(reward, value, following, terminated, 0.9, lam)
        for records in lives:
            rows = records[:-1]
            errors = reward[rows] + 0.9 * value[records[1:]] * ~terminated[rows] - value[rows]
            sums = [
                sum((0.9 * lam) ** k * error for k, error in enumerate(errors[t:]))
                for t in range(len(records))
            ]
            assert found[records] == pytest.approx(sums)
