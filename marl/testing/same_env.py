"""Plays two envs side by side, to show that a port or a refactor changed nothing."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from pettingzoo.utils.conversions import aec_to_parallel

from marl.errors import SettingsError
from marl.testing.checker import require_run_settings
from marl.testing.random_play import RandomPlay
from marl.testing.subject import EnvCopy, Frame, Subject
from marl.testing.values import as_numbers
from marl.worlds.styles import env_style, game_method, unwrapped

Differences = Iterator[str]


def assert_same_env(
    a: Any,
    b: Any,
    env_args: Mapping[str, Any] | None = None,
    *,
    ticks: int = 1_000,
    seed: int = 0,
    tolerance: float = 1e-6,
    fresh: bool = False,
) -> None:
    """Assert that the same seeds and actions give the same episodes, or name the first difference.

    Both envs get `env_args`, and play `ticks` ticks of random legal actions, over episodes seeded
    `seed`, `seed + 1` and so on. The agents, their spaces, observations, masks, rewards and
    endings are compared, and `state()` and `outcome()` where both envs have them. Other infos
    are not. `tolerance` is both relative and absolute, and does not apply between integers.
    With `fresh`, each episode has new copies, for an env that keeps something from its last one.
    """
    __tracebackhide__ = True
    require_run_settings(ticks, seed)
    if not tolerance >= 0:
        raise SettingsError(f"tolerance must be at least 0, not {tolerance!r}")
    subjects = Subject(a, env_args), Subject(b, env_args)
    made = any(subject.made for subject in subjects)
    if made and (fresh or unwrapped(a) is unwrapped(b)):
        raise SettingsError("this comparison needs more copies of the env: pass a factory or an id")
    with _Pair(subjects, tolerance, fresh) as pair:
        episode, left = int(seed), int(ticks)
        while left > 0:
            difference = next(pair.play(episode, left), None)
            if difference is not None:
                break
            episode, left = episode + 1, left - max(pair.tick, 1)
        else:
            return
    message = (
        f"{subjects[0].name} (a) and {subjects[1].name} (b) differ at tick {pair.tick} of the "
        f"episode with seed {episode}: {difference}"
    )
    if pair.actions:
        message += f"\nThe actions of that tick were {pair.actions!r:.500}"
    if episode != seed and not fresh and not made:
        with _Pair(subjects, tolerance, fresh=True) as anew:
            if next(anew.play(episode, pair.tick), None) is None:
                message += (
                    "\nNew copies agree on this episode, so one env keeps something from an "
                    "earlier one. If that is meant, pass fresh=True."
                )
    raise AssertionError(message)


class _Pair(ExitStack):
    def __init__(self, subjects: tuple[Subject, Subject], tolerance: float, fresh: bool) -> None:
        super().__init__()
        self._subjects, self._tolerance, self._fresh = subjects, tolerance, fresh
        self._runs: list[EnvCopy] = []
        self.tick = 0
        self.actions: dict[Hashable, Any] = {}

    def play(self, seed: int, ticks: int) -> Differences:
        """One episode, of at most this many ticks."""
        self.tick, self.actions = 0, {}
        if self._fresh or not self._runs:
            self.close()
            self._runs = _alike([self.enter_context(one.open()) for one in self._subjects])
        a, b = self._runs
        # Apart, since the styles differ in whether the dead are asked for actions.
        random_play, fillers = RandomPlay([seed, 1]), RandomPlay([seed, 2])
        self._living: dict[Hashable, None] = {}
        self._on_both(lambda run: run.reset(seed))
        yield from self._compare(a, b)
        while a.frame.running and self.tick < ticks:
            self.tick += 1
            self.actions = {
                agent: random_play.action(agent, a.spaces[agent][1], a.frame.mask(agent))
                for agent in a.frame.actors
            }
            self._on_both(lambda run: run.step(self._actions_for(run, fillers)))
            yield from self._compare(a, b)

    def _on_both(self, call: Callable[[EnvCopy], Frame]) -> None:
        for side, run in zip("ab", self._runs, strict=True):
            try:
                call(run)
            except Exception as error:
                error.add_note(
                    f"Raised by env {side}, at tick {self.tick}, on {self.actions!r:.500}"
                )
                raise

    def _actions_for(self, run: EnvCopy, fillers: RandomPlay) -> dict[Hashable, Any]:
        return {
            agent: copy.deepcopy(self.actions[agent])  # an env may change what it is given
            if agent in self.actions
            else fillers.action(agent, run.spaces[agent][1])
            for agent in run.frame.wanted
        }

    def _compare(self, a: EnvCopy, b: EnvCopy) -> Differences:
        one, other = a.frame, b.frame
        before, self._living = self._living, dict.fromkeys(one.living)
        mine, theirs = _statuses(one, before), _statuses(other, before)
        for agent in mine | theirs:
            status = mine.get(agent, "is absent"), theirs.get(agent, "is absent")
            if status[0] != status[1]:
                yield f"agent {agent!r} {status[0]} in a, and {status[1]} in b"
        if one.running != other.running:
            yield f"the episode goes on in {'a' if one.running else 'b'} only"
        for agent in one.living:
            if agent not in before:
                pairs = a.spaces[agent], b.spaces[agent]
                for name, x, y in zip(("observation", "action"), *pairs, strict=True):
                    if x != y:
                        yield f"the {name} space of {agent!r} is {x} in a, and {y} in b"
        for agent in {**mine, **one.rewards, **other.rewards}:
            seen = one.obs.get(agent), other.obs.get(agent)
            if agent in mine:
                yield from self._values(f"the observation of {agent!r}", *seen)
            if mine.get(agent) == "acts":
                yield from self._masks(agent, one.mask(agent), other.mask(agent))
            paid = one.rewards.get(agent, 0.0), other.rewards.get(agent, 0.0)
            yield from self._values(f"the reward of {agent!r}", *map(np.squeeze, paid))
        for method in ("state",) if one.running else ("state", "outcome"):
            answers = _answer(a.env, method), _answer(b.env, method)
            if answers[0] is not None and answers[1] is not None:
                yield from self._values(f"{method}()", *answers)

    def _masks(self, agent: Hashable, x: Any, y: Any) -> Differences:
        given = y if x is None else x
        if (x is None or y is None) and (given is None or _allows_all(given)):
            return
        yield from self._values(f"the action mask of {agent!r}", x, y)

    def _values(self, what: str, x: Any, y: Any) -> Differences:
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            if x.keys() != y.keys():
                yield f"{what} has the keys {list(x)} in a, and {list(y)} in b"
            for key in x:
                yield from self._values(f"{what}[{key!r}]", x[key], y[key])
            return
        u, v = as_numbers(x), as_numbers(y)
        if u is not None and v is not None:
            yield from self._arrays(what, u, v)
        elif isinstance(x, tuple | list | np.ndarray) and isinstance(y, tuple | list | np.ndarray):
            if len(x) != len(y):
                yield f"{what} has {len(x)} parts in a, and {len(y)} in b"
            for index, parts in enumerate(zip(x, y, strict=True)):
                yield from self._values(f"{what}[{index}]", *parts)
        elif (u is None) != (v is None) or x != y:
            yield f"{what} is {x!r:.200} in a, and {y!r:.200} in b"

    def _arrays(self, what: str, x: np.ndarray[Any, Any], y: np.ndarray[Any, Any]) -> Differences:
        if x.shape != y.shape:
            yield f"{what} has shape {x.shape} in a, and {y.shape} in b"
        elif (wrong := x != y).any():
            if "f" in (x.dtype.kind, y.dtype.kind):
                wrong = ~np.isclose(x, y, self._tolerance, self._tolerance, equal_nan=True)
            if wrong.any():
                index = tuple(int(axis) for axis in np.unravel_index(wrong.argmax(), x.shape))
                place = f" at {list(index)}" if index else ""
                yield f"{what}{place} is {x[index]} in a, and {y[index]} in b"


def _alike(runs: list[EnvCopy]) -> list[EnvCopy]:
    """Beside a parallel env, an AEC env whose agents act in rounds is played a round at a time."""
    in_turns = [env_style(run.env) == "aec" for run in runs]
    if in_turns[0] != in_turns[1]:
        index = in_turns.index(True)
        if getattr(runs[index].env, "metadata", {}).get("is_parallelizable"):
            runs[index] = EnvCopy(aec_to_parallel(runs[index].env), runs[index].mask)
    return runs


def _statuses(frame: Frame, living_before: Mapping[Hashable, None]) -> dict[Hashable, str]:
    """A flag on an id that is not in play, as some envs repeat for their dead, is left out."""
    ended = {agent: f"is {flag}" for agent, flag in frame.flagged.items() if agent in living_before}
    return dict.fromkeys(frame.living, "waits") | dict.fromkeys(frame.actors, "acts") | ended


def _allows_all(mask: Any) -> bool:
    array = as_numbers(mask)
    return array is not None and bool(array.all())


def _answer(env: Any, method: str) -> Any:
    """None if the env does not offer the method."""
    call = game_method(env, method)
    try:
        return call() if call else None
    except NotImplementedError:
        return None
