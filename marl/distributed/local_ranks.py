"""Ranks that one process starts on its own machine.

They talk over socket pairs, not through torch.distributed: an update makes dozens of small
exchanges, and on busy cores gloo's helper threads make each one many times slower.
"""

import contextlib
import os
import pickle
import select
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.distributed.communicator import Communicator, T
from marl.distributed.ranks import lost_rank
from marl.errors import SettingsError
from marl.worlds.workers.serialization import dumps

_START_SECONDS = 300.0
_SPIN_SECONDS = 0.005
_CORE_TAKEN_SECONDS = 0.001
"""A yield that lasts this long has given the core to another process."""
_TWICE_WITHIN_SECONDS = 0.1
"""Once may be a passing system task. Twice within this time, the core is shared."""
_NO_SPIN_SECONDS = 0.5
_LARGE_BYTES = 2**18


def _write_array(link: Connection, values: Array) -> None:
    left = values.data.cast("B")
    while left:
        left = left[os.write(link.fileno(), left) :]


def _read_array(link: Connection, values: Array) -> None:
    left = values.data.cast("B")
    while left:
        if not (count := os.readv(link.fileno(), [left])):
            raise EOFError
        left = left[count:]


class SocketCommunicator(Communicator):
    """Rank 0 has a link to each other rank, and combines what they send."""

    def __init__(self, links: Sequence[Connection], rank: int, size: int) -> None:
        self._links = links
        self.rank = self.local_rank = rank
        self.size, self.writes = size, rank == 0
        self._spin_from = self._core_taken_at = 0.0
        self._inbox = np.empty(0, np.uint8)

    @contextlib.contextmanager
    def _naming_a_lost_rank(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            cause = "no answer in time" if isinstance(error, BlockingIOError) else "its link closed"
            raise lost_rank(self._ended() or cause) from error

    def _exchange(self, own: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
        with self._naming_a_lost_rank():
            if self.rank:
                self._links[0].send_bytes(own)
                return self._receive(self._links[0])
            combined = combine([own, *map(self._receive, self._links)])
            for link in self._links:
                link.send_bytes(combined)
            return combined

    def _sum_in_place(self, values: Array) -> None:
        """With no framing and no fresh memory, which would take most of a large gradient's time."""
        if self.rank:
            _write_array(self._links[0], values)
            _read_array(self._links[0], values)
            return
        if len(self._inbox) < values.nbytes:
            self._inbox = np.empty(values.nbytes, np.uint8)
        theirs = self._inbox[: values.nbytes].view(values.dtype).reshape(values.shape)
        for link in self._links:
            _read_array(link, theirs)
            values += theirs
        for link in self._links:
            _write_array(link, values)

    def _receive(self, link: Connection) -> bytes:
        """On an idle core, watch the link for a moment: waking costs more than most waits.

        On a shared core, sleep at once. Each yield there gives away a whole time slice, while the
        scheduler favours a process that wakes.
        """
        if (now := time.perf_counter()) >= self._spin_from:
            watcher, deadline = select.poll(), now + _SPIN_SECONDS
            watcher.register(link, select.POLLIN)
            while not watcher.poll(0) and now < deadline:
                os.sched_yield()
                before, now = now, time.perf_counter()
                if now - before > _CORE_TAKEN_SECONDS:
                    if now - self._core_taken_at < _TWICE_WITHIN_SECONDS:
                        self._spin_from = now + _NO_SPIN_SECONDS
                    self._core_taken_at = now
                    break
        return link.recv_bytes()

    def _ended(self) -> str:
        return ""

    def all_reduce_sum(self, values: Array) -> Array:
        if values.nbytes >= _LARGE_BYTES:
            values = np.require(values, requirements=["C", "W"])
            with self._naming_a_lost_rank():
                self._sum_in_place(values)
            return values

        def add(parts: list[bytes]) -> bytes:
            first, *others = (np.frombuffer(part, values.dtype) for part in parts)
            return sum(others, first).tobytes()

        summed = np.frombuffer(self._exchange(values.tobytes(), add), values.dtype)
        return summed.reshape(values.shape).copy()

    def gather(self, value: T) -> list[T]:
        parts = pickle.loads(self._exchange(pickle.dumps(value), pickle.dumps))
        return [pickle.loads(part) for part in parts]

    def close(self) -> None:
        for link in self._links:
            link.close()


class Leader(SocketCommunicator):
    """Rank 0. It starts the others, and tells them what the user calls.

    Commands have a line of their own, so they wait for any time, and end with this process.
    """

    def __init__(self, size: int, timeout: float, launch: Any, out: Path | None) -> None:
        links: list[Connection] = []
        super().__init__(links, 0, size)
        if os.name != "posix":
            raise SettingsError(
                "ranks need Linux or macOS, unless torchrun starts them; use ranks=1"
            )
        from marl.distributed import rank_process  # It needs fcntl.

        self._followers: list[rank_process.Forked | subprocess.Popen[bytes]] = []
        self._commands: list[Connection] = []
        payload = dumps(launch, "the run cannot be sent to other ranks", "Use ranks=1")
        try:
            fork = rank_process.can_fork(out)
            for _ in range(1, size):
                (near, far), (commands, far_commands) = Pipe(), Pipe()
                links.append(near)
                self._commands.append(commands)
                with far, far_commands:
                    started = rank_process.start(far_commands.fileno(), far.fileno(), fork=fork)
                    self._followers.append(started)
            for rank, commands in enumerate(self._commands, 1):
                _send(commands, (rank, size, payload))
            self._set_timeout(max(timeout, _START_SECONDS))
            self.gather(None)
            self._set_timeout(timeout)
        except BaseException:
            self.close()
            raise

    def _set_timeout(self, seconds: float) -> None:
        whole, part = divmod(min(seconds, 2**31 - 1), 1)
        wait = struct.pack("ll", int(whole), max(int(part * 1e6), 1))
        for link in self._links:
            with socket.fromfd(link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as same:
                # Under socket.setdefaulttimeout, making `same` has made the link non-blocking.
                same.setblocking(True)
                same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, wait)
                same.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, wait)

    def _ended(self) -> str:
        ended = []
        for rank, follower in enumerate(self._followers, 1):
            with contextlib.suppress(subprocess.TimeoutExpired):
                ended.append(f"rank {rank} ended with exit code {follower.wait(0.5)}")
        return ", ".join(ended)

    def command(self, target: int) -> None:
        for commands in self._commands:
            _send(commands, target)

    def close(self) -> None:
        super().close()
        for commands in self._commands:
            commands.close()
        for follower in self._followers:
            try:
                follower.wait(5)
            except subprocess.TimeoutExpired:
                follower.kill()
                follower.wait()
        self._followers = []


def _send(commands: Connection, message: Any) -> None:
    # A follower that is gone shows in the next exchange, with its exit code.
    with contextlib.suppress(ConnectionError):
        commands.send(message)
