"""Ranks that torchrun started, on any machines."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from marl.data.batch import Array
from marl.distributed.communicator import Communicator, T
from marl.errors import TrainingError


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
