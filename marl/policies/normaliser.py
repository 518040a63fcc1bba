"""Running means and variances, of inputs and of value targets."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from marl.data.batch import Array
from marl.errors import TrainingError
from marl.kernels import check_shape, dense, gate, kernel

AllReduce = Callable[[Array], Array]
"""Sums an array over all ranks."""

_CLIP = 5.0
_VALUE_MEMORY = 30_000
_LONGEST_GUESS = 0.99
"""A first batch may show no ending, so its guess looks at most about 100 decisions ahead."""


class Moments(nn.Module):
    """Mean and variance per column. With `memory`, older rows than that fade."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    _skips_infinity = False

    def __init__(self, width: int, memory: float = np.inf) -> None:
        super().__init__()
        self._memory = memory
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(width, dtype=torch.float64))

    def update(self, values: Array, all_reduce: AllReduce) -> None:
        """Take in values [rows, width]. Every rank must call this, with or without rows."""
        values = np.ascontiguousarray(values)
        check_shape("the values to standardise", values, (len(values), len(self.mean)))
        sums = all_reduce(np.append(_column_sums(values), len(values)))
        rows = sums[-1]
        if not rows:
            return
        if self._skips_infinity and not np.isfinite(sums).all():
            values, sums[:-1] = self._without_infinity(values, rows, all_reduce)
        new_mean = sums[:-1] / rows
        new_variance = all_reduce(_squared_deviations(values, new_mean)) / rows
        if not np.isfinite(new_variance).all():
            raise TrainingError("observations or returns are too large to have a finite variance")
        old_mean, old_variance = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        share = rows / (rows + min(self.count.item(), self._memory))
        gap = new_mean - old_mean
        variance = (1 - share) * (old_variance + share * gap**2) + share * new_variance
        self.mean.copy_(torch.from_numpy(old_mean + share * gap))
        self.variance.copy_(torch.from_numpy(variance))
        self.count += rows

    def _without_infinity(
        self, values: Array, rows: float, all_reduce: AllReduce
    ) -> tuple[Array, Array]:
        """Values with the mean and variance of each column's finite ones, and their sums."""
        finite = ~np.isinf(values)
        own = np.r_[finite.sum(axis=0), values.sum(axis=0, dtype=np.float64, where=finite)]
        counts, sums = np.split(all_reduce(own), 2)
        mean = np.where(counts > 0, sums / np.maximum(counts, 1), self.mean.cpu().numpy())
        deviations = np.where(finite, values - mean, 0.0)
        return mean + deviations * np.sqrt(rows / np.maximum(counts, 1)), mean * rows


class InputNormaliser(Moments):
    """Standardises and clips the chosen columns, and passes the others through."""

    scaling: Tensor
    _skips_infinity = True
    """An infinite input, such as a range sensor gives, is clipped like any other far one."""
    fused = True

    def __init__(self, chosen: Array) -> None:
        super().__init__(int(chosen.sum()))
        self._chosen = np.flatnonzero(chosen)
        self.active = bool(len(self._chosen))
        limits = np.where(chosen, _CLIP, np.finfo(np.float32).max)
        scaling = np.stack([np.zeros(len(chosen)), np.ones(len(chosen)), limits])
        self.register_buffer("scaling", torch.from_numpy(scaling).float())

    def forward(self, values: Tensor) -> Tensor:
        if not self.active:
            return values
        scaling = self.scaling
        if gate.takes(self, values) and not values.requires_grad:
            rows = values.contiguous().numpy()
            check_shape("the flat inputs", rows, (len(rows), scaling.shape[1]))
            return torch.from_numpy(dense.standardise(rows, scaling.numpy()))
        shift, scale, limit = scaling.unbind()
        return ((values - shift) * scale).clamp(-limit, limit)

    def observe(self, values: Array, all_reduce: AllReduce) -> None:
        every = len(self._chosen) == values.shape[1]
        self.update(values if every else values.take(self._chosen, axis=1), all_reduce)
        mean, variance = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        scaling = self.scaling.cpu().numpy()
        # The relative term keeps float32 rounding in a constant column from looking like signal.
        scaling[:2, self._chosen] = mean, 1 / np.sqrt(variance + 1e-12 * mean**2 + 1e-16)
        self.scaling.copy_(torch.from_numpy(scaling))


class PopArt(Moments):
    """Lets a critic work in units of the recent targets' spread, whatever the rewards' scale."""

    def __init__(self) -> None:
        super().__init__(1, _VALUE_MEMORY)

    def units(self) -> tuple[float, float]:
        """(centre, spread): a value is `centre + spread * output`."""
        centre = self.mean.item()
        return centre, max(self.variance.item() ** 0.5, 1e-3 * abs(centre), 1e-8)

    def guess(self, reward: Array, terminated: Array, gamma: float, all_reduce: AllReduce) -> None:
        """Start an untrained critic at the constant value that best fits these rows.

        From 0, values take hundreds of updates to build up through bootstraps. Until they have,
        the critic overrates late states, so the policy seeks them and not reward.
        """
        if not self.count:
            fading = 1 - min(gamma, _LONGEST_GUESS) * ~terminated
            earned, faded = all_reduce(np.array([reward.sum(), fading.sum()]))
            self.mean.fill_(earned / faded if faded else 0.0)

    def observe(self, targets: Array, all_reduce: AllReduce) -> tuple[float, float]:
        """Take in targets. Returns the (scale, shift) of outputs that keeps values as they were.

        An untrained critic has no values worth keeping, and starts at the first targets' mean.
        From 0, targets such as 100 +- 1 would take it thousands of steps to reach.
        """
        (old_centre, old_spread), untrained = self.units(), not self.count
        self.update(targets[:, None], all_reduce)
        if untrained:
            return 1.0, 0.0
        centre, spread = self.units()
        return old_spread / spread, (old_centre - centre) / spread


@kernel
def _column_sums(values: Array) -> Array:
    """In double precision, with no copy of the rows."""
    sums = np.zeros(values.shape[1])
    for row in values:
        for i in range(len(sums)):
            sums[i] += row[i]
    return sums


@kernel
def _squared_deviations(values: Array, mean: Array) -> Array:
    sums = np.zeros(len(mean))
    for row in values:
        for i in range(len(sums)):
            sums[i] += (row[i] - mean[i]) ** 2
    return sums
