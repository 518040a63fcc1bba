"""The parent's handle on one worker process."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from numpy.typing import NDArray

from marl.errors import EnvError
from marl.worlds.faults import Warner
from marl.worlds.spaces import Spaces
from marl.worlds.workers.channel import Channel, anonymous_file

_ONE_THREAD = {
    f"{library}_THREADS": "1"
    for library in ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "NUMBA_NUM", "VECLIB_MAXIMUM")
}
_CHECK_EVERY_MS = 250
_STACK_BYTES = 8192
WHILE_WAITING: ContextVar[Callable[[], object]] = ContextVar("while_waiting", default=bool)
"""Called a few times a second while a worker is awaited, so that a rank can say it is not lost."""


def python_command(module: str, files: Sequence[int]) -> list[str]:
    """Calls the module's `main` with these open files, in a new interpreter with our `sys.path`.

    Not multiprocessing: spawn would run the user's script again, and fork is unsafe beside torch.
    Imports make little garbage, so the collector leaves their objects alone.
    """
    program = "import gc, sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; gc.disable(); "
    program += f"import {module} as m; gc.freeze(); gc.enable(); "
    return [sys.executable, "-c", f"{program}m.main(*{list(files)})", *map(str, sys.path)]


class Worker:
    def __init__(self, label: str, warner: Warner) -> None:
        self.label = label
        self.kinds: list[Spaces] = []
        """The worker's kinds, indexed as in its own ticks."""
        self._warner = warner
        self._owner = os.getpid()
        self._asked_at: float | None = None
        self._stopped = False
        ours, theirs = socket.socketpair()
        outbox, inbox, self._stack_file = anonymous_file(), anonymous_file(), anonymous_file()
        parent_pipe, self._parent_pipe = os.pipe()
        self._channel = Channel(ours, outbox, inbox)
        self._poll = select.poll()
        self._poll.register(ours, select.POLLIN)
        files = theirs.fileno(), inbox, outbox, parent_pipe, self._stack_file
        try:
            # A session of its own keeps it from the terminal's signals, and lets one signal end
            # it together with any process that its envs start.
            self._process = subprocess.Popen(
                python_command("marl.worlds.workers.server", files),
                stdin=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD,
                pass_fds=files,
                start_new_session=True,
            )
        except OSError as error:
            self._close_files()
            raise EnvError(f"{label} could not be started: {error}") from error
        finally:
            theirs.close()
            os.close(parent_pipe)

    @property
    def busy(self) -> bool:
        return self._asked_at is not None

    def write(self, command: str, message: Any = None, arrays: Sequence[NDArray[Any]] = ()) -> None:
        self._channel.write((command, message), arrays)

    def notify(self) -> None:
        self._asked_at = time.monotonic()
        with suppress(ConnectionError):  # `reply` finds out why it has gone.
            self._channel.notify()

    def ask(self, command: str, message: Any) -> None:
        self.write(command, message)
        self.notify()

    def reply(self, timeout: float) -> tuple[Any, list[NDArray[Any]]]:
        """Wait until `timeout` seconds after `notify`. Raises EnvError if the worker fails."""
        assert self._asked_at is not None
        while not self._poll.poll(_CHECK_EVERY_MS):
            # The socket alone would not tell, if a child of the worker still holds it.
            if self._process.poll() is not None:
                raise self._death()
            if time.monotonic() - self._asked_at > timeout:
                raise self._hang(timeout)
            WHILE_WAITING.get()()
        try:
            (error, message, kinds, warnings), arrays = self._channel.read()
        except ConnectionError:
            raise self._death() from None
        self._asked_at = None
        if error:
            raise error(message)
        self.kinds += map(Spaces.from_description, kinds)
        for topic, text in warnings:
            self._warner.once(topic, text)
        return message, arrays

    def _death(self) -> EnvError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode
        if code is None:
            return self._failure("closed its connection")
        names = {-number: f" ({number.name})" for number in signal.Signals}
        return self._failure(f"died with exit code {code}{names.get(code, '')}")

    def _hang(self, timeout: float) -> EnvError:
        self._process.send_signal(signal.SIGUSR1)  # It writes down where it is.
        time.sleep(0.25)
        return self._failure(f"did not answer within the timeout of {timeout:g} seconds")

    def _failure(self, what: str) -> EnvError:
        stack = os.pread(self._stack_file, _STACK_BYTES, 0).decode(errors="replace")
        self.stop(0)
        return EnvError(f"{self.label} {what}\n\n{stack}".rstrip())

    def request_exit(self) -> None:
        """Ask the worker to close its envs and exit."""
        if os.getpid() == self._owner:
            with suppress(OSError):
                self._channel.connection.shutdown(socket.SHUT_WR)

    def stop(self, grace: float) -> None:
        """Kill whatever is left after `grace` seconds."""
        if self._stopped or os.getpid() != self._owner:
            return
        self._stopped = True
        self.request_exit()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(grace, 0))
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._close_files()

    def _close_files(self) -> None:
        self._channel.close()
        os.close(self._parent_pipe)
        os.close(self._stack_file)
