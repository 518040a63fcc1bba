"""Estimates against scipy's, and intervals against the truth of simulated seeds."""

import itertools

import numpy as np
import pytest
from scipy.stats import mannwhitneyu, norm, trim_mean

from marl.report.statistics import (
    estimate_improvement,
    estimate_interquartile_mean,
    estimate_mean,
    interquartile_mean,
)

TRIALS = 400
# A true 95% interval falls below this in 400 trials less than one time in a thousand.
LEAST_COVERAGE = 0.91


def coverage(estimates, truth):
    return np.mean([low <= truth <= high for _, low, high in estimates])


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_the_interval_of_a_mean_covers_the_truth(seeds):
    samples = np.random.default_rng(0).normal(3, 2, (TRIALS, seeds))
    assert LEAST_COVERAGE < coverage(map(estimate_mean, samples), 3) < 0.99


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("leads", [[0], [1], [3], [0, 2]])
def test_the_interval_of_an_improvement_covers_the_truth(seeds, leads):
    first, second = np.random.default_rng(0).normal(size=(2, TRIALS, len(leads), seeds))
    estimates = map(estimate_improvement, first + np.array(leads)[:, None], second)
    assert coverage(estimates, norm.cdf(np.array(leads) / 2**0.5).mean()) > LEAST_COVERAGE


@pytest.mark.parametrize("seeds", [3, 5])
def test_the_interval_of_an_improvement_covers_the_truth_with_ties(seeds):
    first, second = np.random.default_rng(0).random((2, TRIALS, 1, seeds))
    estimates = map(estimate_improvement, 1.0 * (first < 0.9), 1.0 * (second < 0.3))
    assert coverage(estimates, 0.5 + (0.9 - 0.3) / 2) > LEAST_COVERAGE


def test_the_interval_of_an_interquartile_mean_covers_the_truth():
    rng = np.random.default_rng(0)
    truth = trim_mean(rng.beta([[2], [5]], 2, (2, 100_000)), 0.25, axis=None)
    samples = rng.beta([[2], [5]], 2, (TRIALS, 2, 5))
    assert coverage(map(estimate_interquartile_mean, samples), truth) > LEAST_COVERAGE


def test_few_or_equal_seeds_claim_no_certainty():
    value, low, high = estimate_improvement([[4, 5, 6]], [[1, 2, 3]])
    assert value == high == 1 and low < 0.5
    assert estimate_improvement([[4]], [[1, 2]]) == (1, None, None)
    assert estimate_mean([1, 1, 1]) == estimate_mean([1]) == (1, None, None)
    assert estimate_mean([1, 1, 0.4], is_share=True)[1:] == (0, 1)
    for tasks in ([[0, 0.5, 1], [0, 0.5, 1]], [[1] * 5, [0] * 5]):
        assert estimate_interquartile_mean(tasks)[1:] == (None, None)


def test_the_point_estimates_are_scipys():
    rng = np.random.default_rng(0)
    for seeds, tasks in itertools.product((1, 2, 3, 5, 10), (1, 2, 3)):
        x, y = rng.integers(5, size=(2, tasks, seeds)).astype(float)
        assert interquartile_mean(*x) == pytest.approx(trim_mean(x, 0.25, axis=None))
        chance = mannwhitneyu(x, y, axis=1).statistic.mean() / seeds**2
        assert estimate_improvement(x, y).value == pytest.approx(chance)


def test_an_interval_leaves_out_a_half_when_scipys_test_finds_a_difference():
    rng, seen = np.random.default_rng(0), set()
    for _ in range(200):
        x, y = rng.normal(1, size=5), rng.normal(size=7)
        significant = mannwhitneyu(x, y, method="asymptotic").pvalue < 0.05
        _, low, high = estimate_improvement([x], [y])
        assert (low > 0.5 or high < 0.5) == significant
        seen.add(significant)
    assert len(seen) == 2


def test_a_task_with_more_seeds_weighs_no_more():
    assert interquartile_mean(np.zeros(10), np.ones(2)) == pytest.approx(0.5)
