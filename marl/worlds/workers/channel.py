"""Messages between a worker and its parent, through memory that has no name and so cannot leak."""

import mmap
import os
import pickle
import socket
import tempfile
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64
_NOTICE_BYTES = 16
"""A notice is two 8-byte numbers: where the pickled part of a message starts and ends."""


def anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("marl-worlds")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    """One end of a connection on which the two sides write in turn.

    Each direction has its own memory, which its writer grows. The socket only notifies.
    """

    def __init__(self, connection: socket.socket, outbox: int, inbox: int) -> None:
        self.connection = connection
        connection.setblocking(True)  # Whatever `socket.setdefaulttimeout` has been given.
        self._outbox, self._inbox = outbox, inbox
        self._out = self._in = memoryview(b"")
        self._notice = b""

    def write(self, message: Any, arrays: Sequence[NDArray[Any]] = ()) -> None:
        """Put a message in place. The arrays, which must not hold objects, are not pickled."""
        layout, start = [], 0
        for array in arrays:
            layout.append(
                (array.shape, array.dtype if array.dtype.names else array.dtype.str, start)
            )
            start += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        try:
            pickled = pickle.dumps((message, layout), pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError):  # It holds a class that came by value.
            pickled = cloudpickle.dumps((message, layout))
        end = start + len(pickled)
        if end > len(self._out):
            os.ftruncate(self._outbox, 2 * end)
            self._out = memoryview(mmap.mmap(self._outbox, 0))
        for array, (shape, _, offset) in zip(arrays, layout, strict=True):
            np.ndarray(shape, array.dtype, self._out, offset)[...] = array
        self._out[start:end] = pickled
        self._notice = start.to_bytes(8) + end.to_bytes(8)

    def notify(self) -> None:
        self.connection.sendall(self._notice)

    def read(self) -> tuple[Any, list[NDArray[Any]]]:
        """Wait for a message. Its arrays are views, valid until the other side writes again."""
        notice = self.connection.recv(_NOTICE_BYTES, socket.MSG_WAITALL)
        if len(notice) < _NOTICE_BYTES:
            raise ConnectionError("the other side has gone")
        start, end = int.from_bytes(notice[:8]), int.from_bytes(notice[8:])
        if end > len(self._in):
            self._in = memoryview(mmap.mmap(self._inbox, 0))
        message, layout = pickle.loads(self._in[start:end])
        return message, [np.ndarray(shape, dtype, self._in, at) for shape, dtype, at in layout]

    def close(self) -> None:
        # The mappings go when their last view does; closing them here would break those views.
        self._out = self._in = memoryview(b"")
        self.connection.close()
        os.close(self._outbox)
        os.close(self._inbox)
