"""Finds out whether two copies of an env in one process disturb each other."""

import math
import random
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from marl.testing.course import SEEDS, Trace, play
from marl.testing.findings import Oddity
from marl.testing.subject import Subject

_CONFIRMATIONS = 3
"""Rounds that must all agree, so that an env which ignores its seed is not accused by chance."""
_SHORT_EPISODE = 3
"""The second copy resets this often, because some envs write their shared state only then."""


class _Step(NamedTuple):
    seed: int
    tick: int
    trace: Trace | None = None
    error: str = ""

    def difference(self, other: "_Step") -> str | None:
        if bool(self.error) != bool(other.error):
            return "outcome"
        found = self.trace.difference(other.trace) if self.trace and other.trace else None
        return None if found is None or found[1] == "id" else found[1]


class Sharing(NamedTuple):
    oddity: Oddity
    seed: int
    tick: int


def find_sharing(
    subject: Subject, ticks: int, seed: int, seconds: float = math.inf
) -> Sharing | None:
    """Play one copy alone, and then in turns with another.

    The first pass stops after `seconds`. An env that does not repeat itself alone cannot be judged.
    """
    generators = _GlobalGenerators(seed)
    deadline = time.monotonic() + seconds
    alone = []
    with closing(_steps(subject, 0, seed, generators)) as steps:
        for step in islice(steps, ticks + 2):
            alone.append(step)
            if len(alone) > _SHORT_EPISODE and time.monotonic() > deadline:
                break

    def played(*worlds: int) -> list[list[_Step]]:
        return _in_turns(subject, worlds, seed, len(alone))

    for world, steps_together in enumerate(played(0, 1)):
        if world and not steps_together[-1].error:
            continue
        expected = played(1)[0] if world else alone
        found = _first_difference(expected, steps_together)
        if found and all(
            not _first_difference(expected, played(world)[0])
            and not _first_difference(steps_together, played(0, 1)[world])
            for _ in range(_CONFIRMATIONS)
        ):
            return _describe(*found)
    if generators.used:
        message = f"It seeds or draws from the global generator of {generators.used}."
        return Sharing(Oddity("global-generator", None, message), seed, 0)
    return None


def _describe(step: _Step, what: str) -> Sharing:
    if step.error:
        message = f"A copy that works alone fails beside another in one process: {step.error}"
        return Sharing(Oddity("shared-state", None, message, "raised"), step.seed, step.tick)
    message = (
        "Two copies in one process disturb each other: with the same seed and actions, "
        f"the {what} differs when another copy plays too."
    )
    return Sharing(Oddity("shared-state", None, message), step.seed, step.tick)


def _first_difference(expected: list[_Step], found: list[_Step]) -> tuple[_Step, str] | None:
    for old, new in zip(expected, found, strict=False):
        if what := old.difference(new):
            return new, what
    return None


def _in_turns(
    subject: Subject, worlds: tuple[int, ...], seed: int, length: int
) -> list[list[_Step]]:
    """As the sampler does it: all are made, then all are reset, then each steps in its turn."""
    copies = [_steps(subject, world, seed, _GlobalGenerators(seed + world)) for world in worlds]
    taken: list[list[_Step]] = [[] for _ in worlds]
    try:
        for _ in range(length):
            for copy, steps in zip(copies, taken, strict=True):
                steps.extend(islice(copy, 1))
    finally:
        for copy in copies:
            copy.close()
    return taken


def _steps(
    subject: Subject, world: int, seed: int, generators: "_GlobalGenerators"
) -> Generator[_Step]:
    """The making of a copy, then each of its ticks, up to its first error."""

    def unguarded() -> Generator[_Step]:
        with subject.open(world) as run:
            yield _Step(seed, 0)
            for episode in count():
                own_seed = (seed + episode + world * SEEDS // 2) % SEEDS
                course = play(run, own_seed, _SHORT_EPISODE if world else sys.maxsize)
                for tick, _ in enumerate(course):
                    yield _Step(own_seed, tick, Trace.of(run.frame))

    step = _Step(seed, 0)
    with closing(unguarded()) as steps:
        while not step.error:
            try:
                with generators.in_use():
                    step = next(steps)
            except Exception as error:
                cause = error.__cause__ or error
                step = _Step(step.seed, step.tick, error=f"{type(cause).__name__}: {cause}")
            yield step


class _GlobalGenerators:
    """One copy's own states of the global random generators.

    Copies that share only those still give sound episodes, so that must not count as shared state.
    """

    def __init__(self, seed: int) -> None:
        self.used = ""
        self._states: dict[str, Any] = {
            "random": random.Random(seed).getstate(),
            "numpy": np.random.RandomState(seed % SEEDS).get_state(),
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        access: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
            "random": (random.getstate, random.setstate),
            "numpy": (np.random.get_state, np.random.set_state),
        }
        if torch := sys.modules.get("torch"):
            access["torch"] = torch.get_rng_state, torch.set_rng_state
        outer = {name: get() for name, (get, _) in access.items()}
        for name, (_, put) in access.items():
            put(self._states.setdefault(name, outer[name]))
        try:
            yield
        finally:
            for name, (get, put) in access.items():
                before, self._states[name] = self._states[name], get()
                put(outer[name])
                if _content(before) != _content(self._states[name]):
                    self.used = name


def _content(state: Any) -> Any:
    if not isinstance(state, tuple):
        return state.numpy().tobytes()
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]
