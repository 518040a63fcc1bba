"""The process of a local rank: a copy of this one if that is safe, or else a new interpreter.

A copy has torch and numba imported already, which is half of the time to a first update.
"""

import contextlib
import fcntl
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from marl.distributed.local_ranks import SocketCommunicator
from marl.distributed.ranks import CallbackFailed, RankLost
from marl.errors import EnvError, MarlError
from marl.training.rank_sync import JOIN_ENV_CALL
from marl.training.signals import STOP_SIGNALS
from marl.worlds.child import flush_streams
from marl.worlds.workers.worker import python_command


class Forked:
    """A forked child, with the part of Popen's interface that we use."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while self.returncode is None:
            try:
                ended, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD, so the system has reaped it.
                ended, status = self.pid, 0
            if ended:
                self.returncode = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("rank", timeout)
            else:
                time.sleep(0.005)
        return self.returncode

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)


def start(commands: int, link: int, *, fork: bool) -> "Forked | subprocess.Popen[bytes]":
    """Run `main` on these two files.

    A process group of its own keeps Ctrl-C from it. A session of its own would too, but Linux then
    schedules the ranks apart from each other, and the follower escapes `nice`.
    """
    if fork:
        return _fork(commands, link)
    return subprocess.Popen(
        python_command(__name__, [commands, link]),
        stdin=subprocess.DEVNULL,
        pass_fds=[commands, link],
        process_group=0,
    )


def can_fork(run_folder: Path | None) -> bool:
    """Whether a copy would lack nothing, and share nothing that matters.

    It would lack other threads (CUDA's, OpenMP's, a simulator's), and wait for them for ever. It
    would share open files and sockets, which is harmless only for a log that is appended to.
    """
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    try:
        ours = run_folder.resolve() if run_folder else None
        return (
            all(
                _is_log(file) or target.parent == ours or _is_from_launcher(file, target)
                for file, target in _open_files().items()
            )
            and _is_alone()
        )
    except OSError:  # There is no /proc, or the launcher does not have that file.
        return False


def _open_files() -> dict[int, Path]:
    """All but the standard streams."""
    files = {}
    for file in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):  # The listing's own is closed by now.
            if file > 2:
                files[file] = Path(os.readlink(f"/proc/self/fd/{file}"))
    return files


def _is_log(file: int) -> bool:
    return bool(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_APPEND)


def _is_from_launcher(file: int, target: Path) -> bool:
    """Shells and `make` leave files open in the programs that they start, which never use them."""
    return os.get_inheritable(file) and Path(f"/proc/{os.getppid()}/fd/{file}").readlink() == target


def _is_alone() -> bool:
    """Numpy's OpenBLAS ends its threads at a fork, so we count those that outlast a trial."""
    with warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            os._exit(0)
    Forked(pid).wait()
    return len(os.listdir("/proc/self/task")) == 1


def _fork(commands: int, link: int) -> Forked:

    flush_streams()
    if pid := os.fork():
        return Forked(pid)
    try:
        os.setpgid(0, 0)
        gc.freeze()  # The parent's objects are the parent's to finalise.
        # Let go of the run's lock and the leader's ends, but keep their numbers from being reused.
        unwanted = [file for file in _open_files() if not _is_log(file)]
        nothing = os.open(os.devnull, os.O_RDWR)
        for file in {0, *unwanted} - {commands, link}:
            os.dup2(nothing, file)
        # Envs that draw from the global streams must not get the same numbers on every rank.
        np.random.seed()
        torch.seed()
        main(commands, link)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # Never return into the parent's program.


def main(commands: int, link: int) -> None:
    """The program of a rank that another rank started."""
    # A signal during training reaches the leader, which saves the run and then ends this process.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    status = 1
    try:
        for file in (commands, link):
            os.set_inheritable(file, False)
        _follow(Connection(commands), Connection(link))
        status = 0
    except (EnvError, RankLost):
        pass  # The leader reports an env's error, which has reached it, and its own end.
    except MarlError as error:
        print(f"another rank: {error}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        flush_streams()
        os._exit(status)


def _follow(commands: Connection, link: Connection) -> None:
    rank, size, payload = commands.recv()
    targets: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(commands, targets), daemon=True).start()
    kind, launch = pickle.loads(payload)
    comm = SocketCommunicator([link], rank, size)
    comm.gather(None)
    with kind._follow(launch, comm) as trainer:
        while (target := targets.get()) is not None:
            if target == JOIN_ENV_CALL:
                trainer._rank_sync.join_announced_call()
                continue
            with contextlib.suppress(CallbackFailed):  # The leader's caller decides what is next.
                trainer.train(max(target - trainer.steps, 0))


def _listen(commands: Connection, targets: "queue.SimpleQueue[int | None]") -> None:
    try:
        while True:
            targets.put(commands.recv())
    except (EOFError, OSError):
        targets.put(None)
    # The leader is done or dead. Leave even if the main thread is stuck in an env.
    time.sleep(3)
    os._exit(1)
