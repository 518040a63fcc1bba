"""What every learner is."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from marl.data.batch import Array, Batch
from marl.errors import SettingsError
from marl.learners.communicator import Communicator
from marl.learners.step import GradientStep
from marl.policies.policy import Outputs, Policy
from marl.policies.serialization import set_weights
from marl.sampling.rollout_loop import Rollout
from marl.settings.algorithms import Algorithm

Algo = TypeVar("Algo", bound=Algorithm)


class Learner(ABC, Generic[Algo]):
    """Trains one policy. Every rank calls `update` for it, with or without rows."""

    def __init__(
        self, name: str, policy: Policy, algo: Algo, comm: Communicator, seed: int
    ) -> None:
        self.name, self.policy, self.algo, self.comm, self.seed = name, policy, algo, comm, seed
        self.step = GradientStep(name, policy, comm, algo.max_grad_norm)

    def update(self, rollout: Rollout, steps: int) -> dict[str, float]:
        """Learn from fresh rows, at `steps` decisions into the run. Returns metrics."""
        if self.policy.net.encoder is None and self.algo.extra_loss is None:
            return self._learn(rollout, steps)
        # The user's code may draw from torch's stream, as dropout does. It gets one of our own.
        device, seed = self.policy.device, int(self.rng(steps).integers(2**63))
        gpus = [device.index] if device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            for stream in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                stream.manual_seed(seed)
            return self._learn(rollout, steps)

    @abstractmethod
    def _learn(self, rollout: Rollout, steps: int) -> dict[str, float]: ...

    def rng(self, steps: int) -> np.random.Generator:
        """A stream for one update. It has no state that a checkpoint would have to keep."""
        return np.random.default_rng(
            [self.seed, self.comm.rank, zlib.crc32(self.name.encode()), steps]
        )

    def with_extra_loss(self, loss: Tensor, batch: Batch, outputs: Outputs) -> Tensor:
        if self.algo.extra_loss is None:
            return loss
        extra = self.algo.extra_loss(self.policy, batch, outputs)
        if not isinstance(extra, Tensor) or extra.shape != loss.shape:
            found = f"shape {tuple(extra.shape)}" if isinstance(extra, Tensor) else repr(extra)
            raise SettingsError(
                f"extra_loss must give a tensor with one value for each of the {len(loss)} rows, "
                f"not {found}"
            )
        return loss + extra

    def restart(self, weights: dict[str, Array]) -> None:
        """Go back to these weights, and forget what was learned since."""
        set_weights(self.policy, weights)
        self.step = GradientStep(self.name, self.policy, self.comm, self.algo.max_grad_norm)

    def save(self) -> dict[str, Any]:
        return {"step": self.step.save()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.step.restore(saved["step"])

    def forget_open_rows(self) -> None:
        """The lives that were running will not go on, because their episodes restart."""
        return


def microbatches(lengths: Array, size: int | None) -> Iterator[slice]:
    """Group consecutive units into at most `size` rows. One that is longer stands alone."""
    if size is None:
        yield from [slice(None)] if len(lengths) else []
        return
    ends, start = np.cumsum(lengths), 0
    while start < len(lengths):
        room = ends[start] - lengths[start] + size
        stop = max(int(np.searchsorted(ends, room, side="right")), start + 1)
        yield slice(start, stop)
        start = stop


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


class Means:
    """Per-row metrics, averaged over microbatches and ranks."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._sums = np.zeros(len(names) + 1)

    def add(self, *per_row: Tensor) -> None:
        self._sums += [*(values.detach().sum().item() for values in per_row), len(per_row[0])]

    def add_sums(self, sums: Array, rows: int) -> None:
        self._sums += [*sums, rows]

    def result(self, comm: Communicator) -> dict[str, float]:
        *sums, rows = comm.all_reduce_sum(self._sums).tolist()
        return {name: x / rows for name, x in zip(self._names, sums, strict=True) if rows}
