"""Ctrl-C and SIGTERM, put off until the run is at a point where it can be saved."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_ECHO_SECONDS = 0.2
"""Launchers such as `timeout` and `uv run` pass one signal on twice, within this time."""


class StopSignals:
    """A second signal is not put off. The caller's own handlers are put back afterwards."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._received_at = 0.0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:
                    self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._received is None:
            self._received, self._received_at = number, time.monotonic()
        elif time.monotonic() - self._received_at > _ECHO_SECONDS:
            self._received = number
            self.deliver()

    def pending(self) -> bool:
        return self._received is not None

    def deliver(self) -> None:
        """Do what the signal would have done, if one came, but through an exception."""
        if self._received is None:
            return
        if callable(handler := self._before[self._received]):
            handler(self._received, None)
        elif self._received == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            raise SystemExit(128 + self._received)
