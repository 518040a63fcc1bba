"""Worlds shared out among worker processes."""

import os
import pickle
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.errors import EnvError, MarlError, SettingsError
from marl.worlds.base import NO_WORLDS, Picture, Request, Worlds
from marl.worlds.faults import Warner
from marl.worlds.groups import join_by_kind, join_ticks, select
from marl.worlds.source import EnvSource
from marl.worlds.spaces import KindTable, Spaces
from marl.worlds.workers import serialization
from marl.worlds.workers.serialization import Arrays
from marl.worlds.workers.worker import Worker
from marl_envs.native import Indices
from marl_envs.ticks import ENDED, TRUNCATED, Group, Orders, Tick

_IMPORT_SECONDS = 120.0
"""The least that a new worker gets to start Python and import the env, whatever the timeout."""
_MAKE_SECONDS = 10.0
_CLOSE_SECONDS = 3.0


class _LivingAgents:
    """Who is alive in a worker's worlds, kept by the parent in case the worker is lost."""

    def __init__(self) -> None:
        self._living: list[Group] = []
        self._running: set[int] = set()
        self._states: dict[int, NDArray[np.float32]] = {}

    def forget(self, worlds: Indices) -> None:
        kept = (select(g, np.flatnonzero(~np.isin(g.world, worlds))) for g in self._living)
        self._living = [group for group in kept if len(group.world)]
        self._running.difference_update(worlds.tolist())

    def update(self, worlds: Indices, tick: Tick) -> None:
        """Take in the tick that reported on these worlds."""
        self.forget(worlds)
        for group in tick.groups:
            names_only = replace(group, obs=group.flags, mask=None, parent=None, infos=None)
            self._living.append(select(names_only, np.flatnonzero(group.flags & ENDED == 0)))
        self._running.update(set(worlds.tolist()) - set(tick.done.tolist()))
        self._states.update((world, state.copy()) for world, state in tick.states.items())

    def end_all(self, kinds: Sequence[Spaces], infos: bool) -> Tick:
        """The tick that cuts every life short and gives up every running episode."""
        broken = sorted(self._running)
        groups = join_by_kind(group for group in self._living if len(group.world))
        for group in groups:
            count = len(group.world)
            group.flags = np.full(count, TRUNCATED, np.uint8)
            group.reward = np.zeros_like(group.reward)
            group.obs = kinds[group.kind].obs.blank(count)
            group.infos = [{} for _ in range(count)] if infos else None
        self._living, self._running = [], set()
        states = {world: self._states[world] for world in broken if world in self._states}
        return Tick(groups=groups, done=np.array(broken, np.int64), states=states, broken=broken)


@dataclass
class _Share:
    """A contiguous range of worlds, and the worker that now runs them."""

    start: int
    stop: int
    worker: Worker = field(init=False)
    kinds: list[int] = field(default_factory=list)
    """Our number for each of the worker's kinds."""
    living: _LivingAgents = field(default_factory=_LivingAgents)

    def own(self, worlds: NDArray[Any]) -> slice:
        return slice(*worlds.searchsorted((self.start, self.stop)).tolist())


class WorkerWorlds(Worlds):
    def __init__(
        self, source: EnvSource, request: Request, workers: int, restarts: int, timeout: float
    ) -> None:
        if os.name != "posix":
            raise SettingsError("workers need Linux or macOS; use workers=0")
        self._table, self._warner = KindTable(), Warner()
        self.name, self.kinds = source.name, self._table.kinds
        self._request, self._timeout = request, timeout
        self._restarts, self._restarted = restarts, 0
        self._source = serialization.pickle_source(source)
        self._calls: list[bytes] = []
        """The calls so far, which a replacement worker must get too."""
        bounds = (request.num_worlds * index // workers for index in range(workers + 1))
        self._shares = [_Share(start, stop) for start, stop in pairwise(bounds)]
        self._stop_all = weakref.finalize(self, _stop_all, self._shares)
        try:
            self._start(self._shares)
        except BaseException:
            self.close()
            raise

    def _start(self, shares: list[_Share]) -> None:
        offset = self._request.first_world
        for share in shares:
            first, last = offset + share.start, offset + share.stop - 1
            worlds = f"world {first}" if first == last else f"worlds {first} to {last}"
            share.worker = Worker(f"env {self.name}: the worker of {worlds}", self._warner)
            share.kinds = []
            share.worker.ask("load", (share.worker.label, self._source))
        for share in shares:
            share.worker.reply(max(self._timeout, _IMPORT_SECONDS))
            count, first = share.stop - share.start, offset + share.start
            share.worker.ask("open", self._request._replace(num_worlds=count, first_world=first))
        for share in shares:
            (self.teams, self.prefixes), _ = share.worker.reply(self._timeout + _MAKE_SECONDS)
            if self.teams:  # A native env, whose kinds are fixed and may have equal spaces.
                self.kinds[:] = share.worker.kinds
                share.kinds = list(range(len(self.kinds)))

    def advance(
        self,
        stepping: Indices,
        orders: Sequence[Orders],
        resetting: Indices,
        seeds: Indices,
        cutting: Indices = NO_WORLDS,
    ) -> Tick:
        with self._exchange():
            work = []
            for share in self._shares:
                steps, resets = stepping[share.own(stepping)], share.own(resetting)
                if len(steps) or resets.start < resets.stop:
                    work.append((share, steps, resetting[resets], seeds[resets]))
                    self._write_orders(
                        share, steps, orders, resetting[resets], seeds[resets], cutting
                    )
            for share, *_ in work:
                share.worker.notify()
            # In order of world, so that kinds get the numbers that they would get in one process.
            tick = join_ticks([tick for launch in work for tick in self._collect(*launch)])
        self._warner.flush()
        return tick

    def _write_orders(
        self,
        share: _Share,
        stepping: Indices,
        orders: Sequence[Orders],
        resetting: Indices,
        seeds: Indices,
        cutting: Indices = NO_WORLDS,
    ) -> None:
        kinds = []
        arrays: Arrays = [stepping - share.start, resetting - share.start, seeds]
        arrays.append(cutting[share.own(cutting)] - share.start if len(cutting) else cutting)
        for order in orders:
            rows = share.own(order.world)
            if rows.start < rows.stop:
                kinds.append(share.kinds.index(order.kind))
                arrays += order.world[rows] - share.start, order.slot[rows], order.action[rows]
        share.worker.write("advance", kinds, arrays)

    def _collect(
        self, share: _Share, stepping: Indices, resetting: Indices, seeds: Indices
    ) -> list[Tick]:
        """The worker's tick. If it fails, the end of its lives and its replacement's resets."""
        ticks = []
        while True:
            try:
                tick = self._decode(share, *share.worker.reply(self._timeout))
            except EnvError as error:
                self._replace(share, error)
                share.living.forget(resetting)
                ticks.append(share.living.end_all(self.kinds, self._request.infos))
                stepping = stepping[:0]
                self._write_orders(share, stepping, (), resetting, seeds)
                share.worker.notify()
                continue
            if self._restarts:
                share.living.update(np.concatenate([stepping, resetting]), tick)
            return [*ticks, tick]

    def _decode(self, share: _Share, message: Any, arrays: Arrays) -> Tick:
        share.kinds += map(self._table.add, share.worker.kinds[len(share.kinds) :])
        tick = serialization.decode_tick(message, arrays, share.start)
        for group in tick.groups:
            group.kind = share.kinds[group.kind]
        return tick

    def _replace(self, share: _Share, error: EnvError) -> None:
        if self._restarted == self._restarts:
            if self._restarts:
                raise EnvError(f"all {self._restarts} restarts are used up; {error}") from None
            raise error
        self._restarted += 1
        share.worker.stop(_CLOSE_SECONDS)
        count = f"restart {self._restarted} of {self._restarts}"
        warnings.warn(
            f"replacing a worker and truncating its lives ({count}): {error}", stacklevel=2
        )
        self._start([share])
        self._repeat_calls(share.worker)

    def _repeat_calls(self, worker: Worker) -> None:
        for pickled in self._calls:
            worker.ask("call", pickled)
            if isinstance(error := worker.reply(self._timeout)[0], MarlError):
                problem = f"an earlier call failed when it was repeated in a new worker: {error}"
                self._warner.once("repeated call", problem)

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        """Around each exchange with the workers. An error leaves none of them running."""
        if not self._stop_all.alive:
            raise EnvError(f"env {self.name}: the workers have been closed")
        try:
            for share in self._shares:
                if share.worker.busy:  # Ctrl-C cut the last exchange short.
                    share.worker.reply(self._timeout)
            yield
        except MarlError:
            self.close()
            raise

    def _ask_all(self, command: str, messages: Sequence[Any]) -> list[tuple[Any, Arrays]]:
        """`messages` has one for each worker, or one for all."""
        with self._exchange():
            for share, message in zip(self._shares, cycle(messages), strict=False):
                share.worker.ask(command, message)
            return [share.worker.reply(self._timeout) for share in self._shares]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        pickled = serialization.dumps(
            (name, args, kwargs), f"the arguments of {name}() cannot be sent"
        )
        replies = [reply for reply, _ in self._ask_all("call", [pickled])]
        for reply in replies:
            if isinstance(reply, MarlError):
                raise reply
        if self._restarted < self._restarts:
            self._calls.append(pickled)
        return [answer for reply in replies for answer in pickle.loads(reply)]

    def save(self) -> dict[str, NDArray[Any]] | None:
        if not self.teams or not self._stop_all.alive:
            return None
        by_worker = [saved for saved, _ in self._ask_all("forward", [("save",)])]
        if any(arrays is None for arrays in by_worker):
            return None
        return {
            f"{n}/{key}": value
            for n, arrays in enumerate(by_worker)
            for key, value in arrays.items()
        }

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        by_worker: dict[str, dict[str, NDArray[Any]]] = {}
        for name, value in saved.items():
            worker, _, key = name.partition("/")
            by_worker.setdefault(worker, {})[key] = value
        names = [str(index) for index in range(len(self._shares))]
        if by_worker.keys() != set(names):
            raise SettingsError(f"env {self.name} was saved with another number of workers")
        self._ask_all("forward", [("restore", by_worker[name]) for name in names])
        if self._restarts:
            replies = self._ask_all("last_tick", [None])
            for share, ((worlds, message), arrays) in zip(self._shares, replies, strict=True):
                share.living = _LivingAgents()
                share.living.update(worlds + share.start, self._decode(share, message, arrays))

    def render(self, world: int) -> Picture:
        share = next(share for share in self._shares if world < share.stop)
        with self._exchange():
            share.worker.ask("forward", ("render", world - share.start))
            picture: Picture = share.worker.reply(self._timeout)[0]
        return picture

    def hides_waiting_agents(self) -> bool:
        return any(hides for hides, _ in self._ask_all("forward", [("hides_waiting_agents",)]))

    def close(self) -> None:
        self._stop_all()


def _stop_all(shares: list[_Share]) -> None:
    workers = [share.worker for share in shares if hasattr(share, "worker")]
    for worker in workers:
        worker.request_exit()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker in workers:
        worker.stop(deadline - time.monotonic())
