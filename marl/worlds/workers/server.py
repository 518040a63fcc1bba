"""The program of a worker process."""

import faulthandler
import fcntl
import os
import pickle
import signal
import socket
import threading
from contextlib import suppress
from typing import Any

from marl.errors import MarlError
from marl.worlds.adapters import open_local
from marl.worlds.adapters.native_worlds import NativeWorlds
from marl.worlds.base import Request, Worlds
from marl.worlds.faults import ENV_ERRORS, Warner, explain
from marl.worlds.workers import serialization
from marl.worlds.workers.channel import Channel
from marl.worlds.workers.serialization import Arrays
from marl_envs.ticks import Orders, Tick


class _HeldWarnings(Warner):
    def flush(self) -> None:
        """Warnings stay pending until a reply takes them to the parent."""


class _Server:
    """Each public method is a command. It takes a message and arrays, and returns the same."""

    worlds: Worlds

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.warner = _HeldWarnings()
        self.kinds_sent = 0
        self.tick: Tick | None = None

    def load(self, message: tuple[str, bytes], _: Arrays) -> tuple[Any, Arrays]:
        self.label, pickled = message
        self.source = pickle.loads(pickled)
        return None, []

    def open(self, request: Request, _: Arrays) -> tuple[Any, Arrays]:
        self.worlds = open_local(self.source, request, self.warner)
        return (self.worlds.teams, self.worlds.prefixes), []

    def advance(self, kinds: list[int], arrays: Arrays) -> tuple[Any, Arrays]:
        # Copies, since an env may keep what it is given.
        stepping, resetting, seeds, cutting, *rest = (array.copy() for array in arrays)
        orders = [
            Orders(kind=kind, world=world, slot=slot, action=action)
            for kind, world, slot, action in zip(
                kinds, rest[::3], rest[1::3], rest[2::3], strict=True
            )
        ]
        self.tick = self.worlds.advance(stepping, orders, resetting, seeds, cutting)
        return serialization.encode_tick(self.tick)

    def call(self, pickled: bytes, _: Arrays) -> tuple[Any, Arrays]:
        """The pickled answers, or an error. It is returned, since a raised one ends the worker."""
        try:
            name, args, kwargs = pickle.loads(pickled)
            answers = self.worlds.call(name, *args, **kwargs)
            return serialization.dumps(answers, f"the answer of {name}() cannot be sent back"), []
        except MarlError as error:
            return error, []

    def last_tick(self, _: None, __: Arrays) -> tuple[Any, Arrays]:
        assert isinstance(self.worlds, NativeWorlds)
        worlds, self.tick = self.worlds.last_tick()
        message, arrays = serialization.encode_tick(self.tick)
        return (worlds, message), arrays

    def forward(self, message: tuple[Any, ...], _: Arrays) -> tuple[Any, Arrays]:
        """Call a method of the worlds, given by its name and its arguments."""
        return getattr(self.worlds, message[0])(*message[1:]), []

    def run(self) -> None:
        while True:
            (command, message), arrays = self.channel.read()
            try:
                self._reply(*getattr(self, command)(message, arrays))
            except ENV_ERRORS as error:
                known = error if isinstance(error, MarlError) else explain(self.label, error)
                self.channel.write((type(known), str(known), [], []))
            self.channel.notify()

    def _reply(self, message: Any, arrays: Arrays) -> None:
        kinds = self.worlds.kinds[self.kinds_sent :] if hasattr(self, "worlds") else []
        reply = None, message, [pair.description for pair in kinds], self.warner.pending
        try:
            self.channel.write(reply, arrays)
        except (pickle.PicklingError, TypeError):
            if self.tick is None:
                raise
            serialization.make_infos_picklable(self.tick)
            self.channel.write(reply, arrays)
        self.kinds_sent += len(kinds)
        self.warner.pending = []


def _die_with_parent(parent_pipe: int) -> None:
    """Kill this process group when the pipe that only the parent can write to closes."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel does it, so it works while an env is stuck in C code that holds the GIL.
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(parent_pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(connection: int, outbox: int, inbox: int, parent_pipe: int, stack_file: int) -> None:
    # The parent decides when to stop. Handlers, unlike SIG_IGN, do not pass to an env's children.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    for descriptor in (connection, outbox, inbox, parent_pipe, stack_file):
        os.set_inheritable(descriptor, False)
    _die_with_parent(parent_pipe)
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    if hasattr(os, "SCHED_BATCH"):
        # Otherwise a woken worker can take the parent's core before the others are woken.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    server = _Server(Channel(socket.socket(fileno=connection), outbox, inbox))
    with suppress(ConnectionError):
        server.run()
    if hasattr(server, "worlds"):
        server.worlds.close()
