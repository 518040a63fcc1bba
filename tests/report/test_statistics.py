"""Against the exact bootstrap distribution, listed in plain Python."""

import itertools
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import mannwhitneyu, trim_mean

from marl.report.statistics import (
    beyond_chance,
    estimate,
    interquartile_mean,
    mean,
    probability_of_improvement,
)


def plain_iqm(*tasks):
    scores = sorted(score for task in tasks for score in task)
    return fmean(scores[len(scores) // 4 : len(scores) - len(scores) // 4])


def plain_probability(x1, x2, y1, y2):
    return fmean(
        fmean((a > b) + (a == b) / 2 for a in x for b in y) for x, y in ((x1, y1), (x2, y2))
    )


@pytest.mark.parametrize(
    ("ours", "plain", "samples"),
    [
        (mean, fmean, [[1.0, 2.5, 4.0, 7.0, 20.0]]),
        (interquartile_mean, plain_iqm, [[0.0, 0.3, 0.9], [0.2, 0.6, 1.0]]),
        (probability_of_improvement, plain_probability, [[1, 4, 6], [2, 5], [0, 4, 5], [1, 3]]),
    ],
)
def test_an_interval_is_that_of_every_possible_resample(ours, plain, samples):
    draws = [itertools.product(sample, repeat=len(sample)) for sample in samples]
    every = np.array([plain(*drawn) for drawn in itertools.product(*draws)])
    value, low, high = estimate(ours, samples)
    assert value == pytest.approx(plain(*samples))
    # 10,000 resamples find a quantile to within 0.6 points of probability, at 4 deviations.
    for end, share in ((low, 0.025), (high, 0.975)):
        least, most = np.quantile(every, [share - 0.006, share + 0.006])
        assert least - 1e-9 <= end <= most + 1e-9


def test_the_point_estimates_are_scipys():
    rng = np.random.default_rng(0)
    for seeds, tasks in itertools.product((1, 2, 3, 5, 10), (1, 2, 3)):
        x, y = rng.integers(5, size=(2, tasks, seeds)).astype(float)
        assert interquartile_mean(*x) == pytest.approx(trim_mean(x, 0.25, axis=None))
        chance = mannwhitneyu(x, y, axis=1).statistic.mean() / seeds**2
        assert probability_of_improvement(*x, *y) == pytest.approx(chance)


def test_a_difference_is_beyond_chance_when_scipys_test_says_so():
    rng, seen = np.random.default_rng(0), set()
    for _ in range(200):
        x, y = rng.normal(1, size=5), rng.normal(size=7)
        significant = mannwhitneyu(x, y, method="asymptotic").pvalue < 0.05
        assert beyond_chance(probability_of_improvement(x, y), [(5, 7)]) == significant
        seen.add(significant)
    assert len(seen) == 2


def test_a_task_with_more_seeds_weighs_no_more():
    assert interquartile_mean(np.zeros(10), np.ones(2)) == pytest.approx(0.5)


def test_one_seed_gives_no_interval():
    assert estimate(interquartile_mean, [[1.0], [2.0, 4.0]])[1:] == (None, None)
