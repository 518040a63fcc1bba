"""Ctrl-C, SIGTERM and SIGHUP, put off until the run is at a point where it can be saved."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
_ECHO_SECONDS = 0.2
"""Launchers such as `timeout` and `uv run` pass one signal on twice, within this time."""


class StopSignals:
    """A second signal is not put off. The caller's own handlers are put back afterwards."""

    def __init__(self) -> None:
        self.received: int | None = None
        """The signal that is put off. Another rank's may be entered here."""
        self._received_at = 0.0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                under_nohup = number.name == "SIGHUP" and handler is signal.SIG_IGN
                if handler is not None and not under_nohup:
                    self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        # A terminal that closes may say so several times, and must not cut the save short.
        elif (
            signal.Signals(number).name != "SIGHUP"
            and time.monotonic() - self._received_at > _ECHO_SECONDS
        ):
            self.received = number
            self.deliver()

    def pending(self) -> bool:
        return self.received is not None

    def deliver(self) -> None:
        """Do what the signal would have done, if one came, but through an exception."""
        if self.received is None:
            return
        if callable(handler := self._before.get(self.received)):
            handler(self.received, None)
        elif self.received == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            raise SystemExit(128 + self.received)
