"""Several ranks: started here on loopback, or by torchrun on any machines."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from marl.data.batch import Array
from marl.errors import SettingsError, TrainingError
from marl.learners.peers import Peers, T

_FOLLOW = "import sys; sys.path[:] = sys.argv[1:]; from marl.training.follower import main; main()"
_START_SECONDS = 300.0


class RankLost(TrainingError):
    """Another rank died, or fell silent."""


class GroupPeers(Peers):
    """Ranks joined by a gloo process group. Messages go through host memory on any device."""

    def __init__(self, group: Any, *, writes: bool, local_rank: int) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self.writes, self.local_rank = writes, local_rank

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankLost(
                f"a rank was lost{self._who()}, so the job stops; the run can be resumed, with "
                f"any number of ranks. The cause as rank {self.rank} saw it: {error}"
            ) from error

    def _who(self) -> str:
        return ""

    def total(self, values: Array) -> Array:
        values = np.ascontiguousarray(values)
        if values.size:
            with self._exchange():
                self._group.allreduce([torch.from_numpy(values)]).wait()
        return values

    def gather(self, value: T) -> list[T]:
        message = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = np.zeros(self.size, np.int64)
        lengths[self.rank] = len(message)
        ends = np.cumsum(self.total(lengths))
        # Each rank fills its own stretch of zeros, so that the sum is the concatenation.
        joined = np.zeros(ends[-1], np.uint8)
        joined[ends[self.rank] - len(message) : ends[self.rank]] = message
        return [pickle.loads(part.tobytes()) for part in np.split(self.total(joined), ends[:-1])]

    def close(self) -> None:
        self._group = None


def torchrun_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def join_torchrun(timeout: float) -> Peers:
    """The first rank of each machine keeps that machine's copy of the run folder."""
    wait = timedelta(seconds=timeout)
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=wait)
    else:
        dist.init_process_group("gloo", timeout=wait)
        group = dist.group.WORLD
    local_rank = int(os.environ["LOCAL_RANK"])
    return GroupPeers(group, writes=local_rank == 0, local_rank=local_rank)


def loopback_group(folder: str, rank: int, size: int, timeout: float) -> Any:
    """A group of our own, so that the caller's use of torch.distributed is left alone."""
    untyped: Any = dist
    gloo = untyped.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=timeout)
    options._threads = 1
    return gloo(untyped.FileStore(str(Path(folder) / "store"), size), rank, size, options)


class Leader(GroupPeers):
    """Rank 0 of a local job. It starts the others, and tells them what the user calls.

    Commands go through their standard input, so they wait for any time, and end with this process.
    """

    def __init__(self, size: int, timeout: float, job: Any) -> None:
        self._followers: list[subprocess.Popen[bytes]] = []
        try:
            payload = cloudpickle.dumps(job)
        except (pickle.PicklingError, TypeError) as error:
            raise SettingsError(f"the run cannot be sent to other ranks: {error}") from error
        try:
            with tempfile.TemporaryDirectory(prefix="marl-ranks-") as folder:
                for _ in range(1, size):
                    command = [sys.executable, "-c", _FOLLOW, *sys.path]
                    # A session of its own keeps Ctrl-C from it; this rank decides when to stop.
                    self._followers.append(
                        subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
                    )
                for rank, follower in enumerate(self._followers, 1):
                    self._send(follower, (folder, rank, size, timeout, payload))
                self._await_followers(Path(folder))
                group = loopback_group(folder, 0, size, timeout)
                super().__init__(group, writes=True, local_rank=0)
                self.gather(None)
        except BaseException:
            self.close()
            raise

    def _await_followers(self, folder: Path) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while len(list(folder.glob("ready-*"))) < len(self._followers):
            if time.monotonic() > deadline or any(f.poll() is not None for f in self._followers):
                raise TrainingError(f"a rank could not start{self._who()}; see its error above")
            time.sleep(0.01)

    def _who(self) -> str:
        ended = []
        for rank, follower in enumerate(self._followers, 1):
            with contextlib.suppress(subprocess.TimeoutExpired):
                ended.append(f"rank {rank} ended with exit code {follower.wait(0.5)}")
        return f" ({', '.join(ended)})" if ended else ""

    def _send(self, follower: "subprocess.Popen[bytes]", message: Any) -> None:
        assert follower.stdin is not None
        # A follower that is gone shows in the next exchange, with its exit code.
        with contextlib.suppress(BrokenPipeError):
            follower.stdin.write(pickle.dumps(message))
            follower.stdin.flush()

    def command(self, target: int) -> None:
        for follower in self._followers:
            self._send(follower, target)

    def close(self) -> None:
        super().close()
        for follower in self._followers:
            assert follower.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                follower.stdin.close()
        for follower in self._followers:
            try:
                follower.wait(5)
            except subprocess.TimeoutExpired:
                follower.kill()
                follower.wait()
        self._followers = []


def choose_device(setting: str, peers: Peers) -> torch.device:
    """One GPU per rank of a machine. "auto" takes the CPU if there are too few."""
    if setting == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    index = int(setting.partition(":")[2] or 0) + peers.local_rank
    if setting == "auto" and not all(peers.gather(index < gpus)):
        return torch.device("cpu")
    if index >= gpus:
        raise SettingsError(
            f"device={setting!r} needs GPU {index}, but torch finds {gpus} CUDA GPUs here; "
            "use device='cpu'"
        )
    return torch.device("cuda", index)
