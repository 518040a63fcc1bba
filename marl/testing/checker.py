"""Plays an env with random legal actions and reports where it breaks the lifecycle rules."""

import traceback
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import dropwhile
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from marl.errors import SettingsError
from marl.testing.findings import KINDS, CheckReport, Finding
from marl.testing.ledger import Ledger, Oddity
from marl.testing.random_play import RandomPlay
from marl.testing.subject import Frame, Run, Subject
from marl.testing.values import fingerprint
from marl.worlds.adapters.drivers import plain_id
from marl.worlds.faults import Fault

_PACKAGE = Path(__file__).parents[1]
_SEEDS = 2**31
_MAX_CRASHES = 5
_COMPARED = ("observation", "reward", "flag")


def check_env(
    env: Any, env_args: Mapping[str, Any] | None = None, ticks: int = 1000, seed: int = 0
) -> CheckReport:
    """Play `ticks` ticks, over as many episodes as that takes, and report faults and notes.

    `env` is anything that a Trainer takes, or an env object. Episode n is reset with `seed + n`.
    The episodes are then played twice more, to see whether a seed fixes their course.
    """
    require_run_settings(ticks, seed)
    return _Check(Subject(env, env_args), env_args, int(ticks), int(seed)).report()


def assert_env_ok(
    env: Any, env_args: Mapping[str, Any] | None = None, ticks: int = 1000, seed: int = 0
) -> CheckReport:
    """`check_env` for a test: a fault raises AssertionError with the whole report."""
    __tracebackhide__ = True
    report = check_env(env, env_args, ticks, seed)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def require_run_settings(ticks: Any, seed: Any) -> None:
    if not isinstance(ticks, Integral) or int(ticks) < 1:
        raise SettingsError(f"ticks must be a whole number of at least 1, not {ticks!r}")
    if not isinstance(seed, Integral) or not 0 <= int(seed) < _SEEDS:
        raise SettingsError(f"seed must be a whole number from 0 to 2**31 - 1, not {seed!r}")


class _Trace(NamedTuple):
    """What one tick must repeat: for each agent, fingerprints of what `_COMPARED` names."""

    agents: list[Hashable]
    values: list[tuple[str, str, str | None]]

    @classmethod
    def of(cls, frame: Frame) -> "_Trace":
        agents = [*frame.living, *frame.flagged]
        parts = (frame.obs, frame.rewards)
        prints = ([fingerprint(part.get(agent)) for agent in agents] for part in parts)
        return cls(agents, list(zip(*prints, map(frame.flagged.get, agents), strict=True)))


@dataclass
class _Episode:
    seed: int
    ticks_before: int
    traces: list[_Trace] = field(default_factory=list)


class _Difference(NamedTuple):
    episode: _Episode
    tick: int
    agent: Hashable
    what: str


def _play(run: Run, seed: int, ticks: int) -> Iterator[list[Oddity]]:
    """Stops after the reset and each step, with the masks that could not be used."""
    random_play = RandomPlay(seed)
    run.reset(seed)
    for tick in range(ticks + 1):
        frame, actions = run.frame, {}
        bad_masks: list[Oddity] = []
        for agent in frame.wanted if frame.running else ():
            space = run.spaces[agent][1]
            mask = frame.mask(agent)
            try:
                actions[agent] = random_play.action(agent, space, mask)
            except ValueError as error:
                bad_masks.append(("bad-mask", agent, f"The action mask {error}."))
                actions[agent] = random_play.action(agent, space)
        yield bad_masks
        if not frame.running or tick == ticks:
            return
        run.step(actions)


class _Check:
    def __init__(
        self, subject: Subject, env_args: Mapping[str, Any] | None, ticks: int, seed: int
    ) -> None:
        self._subject, self._env_args, self._ticks, self._seed = subject, env_args, ticks, seed
        self._ledger = Ledger()
        self._episodes: list[_Episode] = []
        self._findings: dict[tuple[str, str], Finding] = {}
        self._played = self._crashes = 0

    def report(self) -> CheckReport:
        with self._subject.open() as run:
            while self._played < self._ticks and self._crashes < _MAX_CRASHES:
                self._inspect_episode(run)
            # In reverse, each episode follows another history than it did the first time.
            after_others = None if self._crashes else self._repeat(run, self._episodes[::-1])
        if not self._crashes:
            self._judge_repeats(after_others)
        return CheckReport(
            env=self._subject.name,
            seed=self._seed,
            ticks=self._played,
            episodes=len(self._episodes),
            population=self._ledger.population(),
            findings=sorted(self._findings.values(), key=lambda finding: finding.severity),
        )

    def _inspect_episode(self, run: Run) -> None:
        episode = _Episode((self._seed + len(self._episodes)) % _SEEDS, self._played)
        self._episodes.append(episode)
        course = _play(run, episode.seed, self._ticks - self._played)
        while True:
            tick = len(episode.traces)
            try:
                bad_masks = next(course, None)
            except Exception as error:
                self._crashes += 1
                self._add_crash(error, run, episode, tick)
                return
            if bad_masks is None:
                return
            self._played += tick > 0
            for oddity in (*self._ledger.review(run, tick), *bad_masks):
                self._add(oddity, episode, tick)
            episode.traces.append(_Trace.of(run.frame))

    def _add_crash(self, error: Exception, run: Run, episode: _Episode, tick: int) -> None:
        actors = run.frame.actors
        agent = actors[0] if len(actors) == 1 else None
        if isinstance(error, Fault):
            agent = agent if error.agent is None else error.agent
            self._add(("broken-api", agent, f"The env broke its API: {error}."), episode, tick)
            return
        frames = traceback.extract_tb(error.__traceback__)
        theirs = list(dropwhile(lambda frame: _PACKAGE in Path(frame.filename).parents, frames))
        lines = [
            *traceback.format_list(theirs or frames[-1:]),
            *traceback.format_exception_only(error),
        ]
        message = "The env raised:\n" + "".join(lines).rstrip()
        self._add(("raised", agent, message), episode, tick, f"{frames[-1]}")

    def _add(self, oddity: Oddity, episode: _Episode, tick: int, variant: str = "") -> None:
        kind, agent, message = oddity
        # Observations and rewards share a kind, but not a cause.
        key = kind, variant or ("reward" if message.startswith("The reward") else "")
        if key in self._findings:
            self._findings[key].count += 1
            return
        severity, fix = KINDS[kind]
        repeated = kind in ("ignored-seed", "state-leak", "unrepeatable-ids")
        ticks = self._ticks if repeated else episode.ticks_before + max(tick, 1)
        env = "env" if self._subject.reference is None else repr(self._subject.reference)
        env_args = f", {dict(self._env_args)!r}" if self._env_args else ""
        replay = f"marl.testing.check_env({env}{env_args}, ticks={ticks}, seed={self._seed})"
        self._findings[key] = Finding(
            severity, kind, message, plain_id(agent), tick, episode.seed, replay, fix
        )

    def _repeat(self, run: Run, episodes: list[_Episode]) -> _Difference | None:
        """Play the episodes again, up to the first difference in more than the ids."""
        renamed = None
        for episode in episodes:
            course = _play(run, episode.seed, len(episode.traces) - 1)
            for tick, first in enumerate(episode.traces):
                try:
                    next(course)
                except Exception as error:
                    return _Difference(episode, tick, None, f"outcome (it raised {error!r})")
                again = _Trace.of(run.frame)
                if len(again.agents) != len(first.agents):
                    return _Difference(episode, tick, None, "number of agents")
                for agent, new_id, old, new in zip(
                    first.agents, again.agents, first.values, again.values, strict=True
                ):
                    for what, before, after in zip(_COMPARED, old, new, strict=True):
                        if before != after:
                            return _Difference(episode, tick, agent, what)
                    if agent != new_id:
                        renamed = renamed or _Difference(episode, tick, agent, "id")
        return renamed

    def _judge_repeats(self, after_others: _Difference | None) -> None:
        if self._subject.made:
            # With only one copy, a leak and an ignored seed look the same.
            cause = "The env ignores its seed, or keeps state across resets"
            self._add_difference("ignored-seed", after_others, cause)
            return
        with self._subject.open() as run:
            in_a_copy = self._repeat(run, self._episodes)
        self._add_difference("ignored-seed", in_a_copy, "A second copy of the env went another way")
        if in_a_copy is None or in_a_copy.what == "id":
            self._add_difference("state-leak", after_others, "An episode depends on earlier ones")

    def _add_difference(self, kind: str, difference: _Difference | None, cause: str) -> None:
        if difference is None:
            return
        episode, tick, agent, what = difference
        if what == "id":
            kind, cause = "unrepeatable-ids", "Episodes repeat, but their ids do not"
        message = f"{cause}: with the same seed and actions, the {what} differs."
        self._add((kind, agent, message), episode, tick)
