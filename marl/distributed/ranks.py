"""Ranks that torchrun started, on any machines; and each rank's device."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from marl.data.batch import Array
from marl.distributed.communicator import Communicator, T
from marl.errors import SettingsError, TrainingError


class RankLost(TrainingError):
    """Another rank died, or fell silent."""


class CallbackFailed(TrainingError):
    """Another rank raised between updates. The ranks are still in step, and may train again."""


def lost_rank(cause: str) -> RankLost:
    return RankLost(
        f"a rank was lost ({cause}), so the run stops; "
        "the run can be resumed, with any number of ranks"
    )


@contextlib.contextmanager
def _naming_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = "no answer in time" if "Timed out" in str(error) else "its link closed"
        raise lost_rank(cause) from error


class GroupCommunicator(Communicator):
    """Ranks joined by a gloo process group. Messages go through host memory on any device."""

    def __init__(self, group: Any, local_rank: int) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self.writes, self.local_rank = local_rank == 0, local_rank

    def all_reduce_sum(self, values: Array) -> Array:
        values = np.ascontiguousarray(values)
        if values.size:
            with _naming_a_lost_rank():
                dist.all_reduce(torch.from_numpy(values), group=self._group)
        return values

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with _naming_a_lost_rank():
            dist.all_gather_object(values, value, self._group)
        return values

    def close(self) -> None:
        self._group = None


def torchrun_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def first_on_machine() -> bool:
    """Under torchrun, one rank of each machine writes and prints."""
    return torchrun_size() == 1 or os.environ["LOCAL_RANK"] == "0"


def join_torchrun(timeout: float) -> Communicator:
    """The first rank of each machine keeps that machine's copy of the run folder."""
    wait = timedelta(seconds=timeout)
    try:
        if dist.is_initialized():
            group = dist.new_group(backend="gloo", timeout=wait)
        else:
            dist.init_process_group("gloo", timeout=wait)
            group = dist.group.WORLD
    except RuntimeError as error:
        raise TrainingError(
            f"torchrun's ranks could not reach each other ({error}); check that all have started, "
            "and name the network interface between them in GLOO_SOCKET_IFNAME"
        ) from error
    return GroupCommunicator(group, int(os.environ["LOCAL_RANK"]))


def choose_device(setting: str, comm: Communicator) -> torch.device:
    """One GPU per rank of a machine. "auto" takes the CPU unless every rank's GPU works."""
    if setting == "cpu":
        return torch.device("cpu")
    index = int(setting.partition(":")[2] or 0) + comm.local_rank
    fault = _gpu_fault(index)
    if setting == "auto":
        faults, counts = zip(*comm.gather((fault, torch.cuda.device_count())), strict=True)
        if cause := next(filter(None, faults), None):
            if any(counts) and comm.writes:
                warnings.warn(f"training on the CPU, since a rank needs {cause}", stacklevel=2)
            return torch.device("cpu")
    elif fault:
        raise SettingsError(f"device={setting!r} needs {fault}; use device='cpu'")
    return torch.device("cuda", index)


def _gpu_fault(index: int) -> str | None:
    if index >= (count := torch.cuda.device_count()):
        return f"GPU {index}, but torch finds {count} CUDA GPUs here"
    # Torch also counts a GPU whose driver is too old, that it has no kernels for, or that is full.
    try:
        torch.ones(1, device=torch.device("cuda", index)).sum().item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return f"GPU {index}, which torch cannot use: {' '.join(str(error).split())}"
    return None
