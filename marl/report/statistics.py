"""Estimates over seeds with 95% percentile bootstrap intervals.

The aggregates are those of Agarwal et al. (2021), "Deep reinforcement learning at the edge of the
statistical precipice". A sample is one method's scores on one task, [..., seeds], and each sample
is resampled by itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from marl.data.batch import Array

ENOUGH_SEEDS = 5
"""With 3 seeds the interval of a mean is their range, which misses the truth one time in four."""
_RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None
    """There is no interval if a sample has a single seed."""


def estimate(statistic: Callable[..., Array], samples: Sequence[Sequence[float]]) -> Estimate:
    # Sorted, so that the order in which runs were named changes nothing.
    arrays = [np.sort(np.array(sample, np.float64)) for sample in samples]
    value = float(statistic(*arrays))
    if min(map(len, arrays)) < 2:
        return Estimate(value)
    return Estimate(value, *map(float, interval(statistic, arrays)))


def interval(
    statistic: Callable[..., Array], samples: Sequence[Array], resamples: int = _RESAMPLES
) -> tuple[Array, Array]:
    from scipy.stats import bootstrap  # A third of a report's memory, which one run does not need.

    low, high = bootstrap(
        samples,
        lambda *drawn, axis: statistic(*drawn),
        n_resamples=resamples,
        batch=250,
        vectorized=True,
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return np.asarray(low), np.asarray(high)


def mean(scores: Array) -> Array:
    return np.asarray(scores.mean(axis=-1))


def interquartile_mean(*tasks: Array) -> Array:
    """The mean of the middle half of all scores. A task weighs the same whatever its seeds."""
    scores = np.concatenate(tasks, axis=-1)
    shares = np.concatenate([np.full(t.shape[-1], 1 / t.shape[-1] / len(tasks)) for t in tasks])
    order = scores.argsort(axis=-1)
    ends = shares[order].cumsum(axis=-1)
    cut = len(shares) // 4 / len(shares)  # Whole runs, as scipy's trim_mean cuts.
    kept = ends.clip(cut, 1 - cut) - (ends - shares[order]).clip(cut, 1 - cut)
    return np.asarray((kept * np.take_along_axis(scores, order, -1)).sum(-1) / kept.sum(-1))


def probability_of_improvement(*samples: Array) -> Array:
    """That a run of X beats a run of Y on a random task, a tie counting half.

    The samples are X's on each task, then Y's on each.
    """
    half = len(samples) // 2
    by_task = [
        (np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) + 1) / 2
        for x, y in zip(samples[:half], samples[half:], strict=True)
    ]
    return np.asarray(np.mean(by_task, axis=0))


def beyond_chance(probability: float, seeds: Sequence[tuple[int, int]]) -> bool:
    """Whether equal methods, with these seeds on each task, differ as much under 1 time in 20.

    This is a Mann-Whitney test over tasks, in its normal approximation. The bootstrap interval
    would not do: with 5 seeds it leaves out 1/2 for equal methods about 1 time in 10.
    """
    deviation = np.sqrt(sum((n + m + 1) / (12 * n * m) for n, m in seeds)) / len(seeds)
    continuity = min(1 / (2 * n * m) for n, m in seeds) / len(seeds)
    return bool(abs(probability - 0.5) - continuity > 1.96 * deviation)
