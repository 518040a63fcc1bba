"""Run functions in other processes, without importing torch again for each.

A server process imports everything once, and forks a child per call. The children share no state
with the test. They can also fork their own ranks, which the test's process cannot.
"""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import pytest

from tests import shortcuts

ROOT = Path(__file__).parents[2]
_HUNG_SECONDS = 300
_NEEDED_BY_MANY = ("marl.cli.train", "tests.training.envs", "tests.training.runs", "torch._dynamo")
"""Torch imports the last for its first optimiser, which takes seconds."""


class Ending(NamedTuple):
    code: int
    """The exit code, or minus the signal that killed it."""
    value: Any
    error: BaseException | None
    trace: str

    def result(self):
        assert self.code == 0 and self.error is None, f"exit code {self.code}\n{self.trace}"
        return self.value


class Processes:
    def __init__(self):
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        self._server = subprocess.Popen(
            [sys.executable, "-c", "from tests.training.processes import serve; serve()"],
            cwd=ROOT,
            env=os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def together(self, *functions):
        """Call each in a process of its own, all at once. Returns how each ended."""
        pickle.dump([cloudpickle.dumps(function) for function in functions], self._server.stdin)
        self._server.stdin.flush()
        return pickle.load(self._server.stdout)

    def run(self, function):
        return self.together(function)[0]

    def close(self):
        self._server.communicate()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.set_threshold(50_000)
    shortcuts.skip_fsync(pytest.MonkeyPatch())
    _warm_up()
    gc.freeze()
    while sys.stdin.buffer.peek(1):
        with tempfile.TemporaryDirectory() as folder:
            calls = enumerate(pickle.load(sys.stdin.buffer))
            children = [_fork(call, Path(folder, str(n)), replies) for n, call in calls]
            pickle.dump([_await(*child) for child in children], replies)
        replies.flush()


def _warm_up():
    """Load the modules and the compiled kernels, which would cost each child a second."""
    import marl

    for module in _NEEDED_BY_MANY:
        importlib.import_module(module)
    algo = marl.PPO(batch_size=32, epochs=1)
    with marl.League("churn/skirmish-v0", algo, num_envs=2, device="cpu") as league:
        league.train(1)


def _fork(call, file, replies):
    if pid := os.fork():
        return pid, file
    try:
        os.close(replies.fileno())  # An open pipe would keep marl from forking ranks.
        signal.alarm(_HUNG_SECONDS)
        try:
            ending = pickle.loads(call)(), None, ""
        except BaseException as error:
            ending = None, error, traceback.format_exc()
        file.write_bytes(cloudpickle.dumps(ending))
    finally:
        os._exit(0)


def _await(pid, file):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    ending = (
        pickle.loads(file.read_bytes()) if file.exists() else (None, RuntimeError(), "no reply")
    )
    return Ending(code, *ending)
