"""Plays an env with random legal actions and reports where it breaks the lifecycle rules."""

import math
import signal
import traceback
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile, islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from marl.errors import MarlError, SettingsError
from marl.testing.findings import KINDS, CheckReport, Finding, Oddity, Place
from marl.testing.ledger import Ledger
from marl.testing.random_play import SEEDS, RandomPlay, Trace, play
from marl.testing.subject import EnvCopy, Subject
from marl.worlds.adapters.drivers import plain_id
from marl.worlds.child import Child, Exit, attempts
from marl.worlds.faults import ENV_ERRORS, BadMask, Fault, outdated_api_hint, what_it_did
from marl.worlds.source import EnvSource
from marl.worlds.trial import Verdict, try_env

_PACKAGE = Path(__file__).parents[1]
_MAX_CRASHES = 5
_SHARING_TICKS = 100
_LONGEST_TIMEOUT = 10**8


def check_env(
    env: Any,
    env_args: Mapping[str, Any] | None = None,
    ticks: int = 1000,
    seed: int = 0,
    *,
    timeout: float | None = None,
) -> CheckReport:
    """Play `ticks` ticks, over as many episodes as that takes, and report faults and notes.

    `env` is anything that a Trainer takes, or an env object. Episode n is reset with `seed + n`.
    The episodes are then played twice more, to see whether a seed determines them. Another
    process plays a few beside a second copy, to see whether the two share state.

    With `timeout`, the whole check runs in a child process. It is then a fault, and not the end
    of your program, if the env crashes or spends more than these seconds in one call.
    """
    require_run_settings(ticks, seed)
    if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout <= _LONGEST_TIMEOUT):
        raise SettingsError(f"timeout must be from 0 to {_LONGEST_TIMEOUT:,} s, not {timeout!r}")
    subject, verdict = Subject(env, env_args), Verdict()
    if not subject.made:
        # First, since a copy in this process could block the trial's, even once it is closed.
        few, patience = min(int(ticks), _SHARING_TICKS), timeout or math.inf
        verdict = try_env(subject.source, few, int(seed), seconds=math.inf, timeout=patience)
    plan = _Plan(subject.name, _arguments(subject), int(ticks), int(seed), verdict, timeout)
    if timeout is None:
        return _Check(plan, env, env_args).run()
    job = partial(_check_in_child, plan, subject.made)
    for ended in attempts(job, subject.source, silent=False):
        if isinstance(ended.reply, MarlError):
            raise ended.reply
        if ended.reply:
            return _report_of(ended, plan)
    raise SettingsError(f"env {subject.name} cannot run in a child process; leave out `timeout`")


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
    if not isinstance(seed, Integral) or not 0 <= int(seed) < SEEDS:
        raise SettingsError(f"seed must be a whole number from 0 to 2**31 - 1, not {seed!r}")


def _arguments(subject: Subject) -> str:
    source = subject.source
    named = "env" if subject.reference is None else repr(subject.reference)
    if source.mask and subject.reference:
        mask = repr(source.mask.given) if isinstance(source.mask.given, str) else "mask"
        named = f"marl.worlds.EnvSource({named}, mask={mask})"
    return f"{named}, {source.args!r}" if source.args else named


@dataclass
class _PlayedEpisode:
    seed: int
    ticks_before: int
    traces: list[Trace] = field(default_factory=list)


class _Difference(NamedTuple):
    episode: _PlayedEpisode
    tick: int
    agent: Hashable
    what: str


class _Plan(NamedTuple):
    name: str
    arguments: str
    """The text of the env and its arguments, in a call that repeats the check."""
    ticks: int
    seed: int
    verdict: Verdict
    timeout: float | None

    def finding(self, oddity: Oddity, seed: int, tick: int, ticks: int | None = None) -> Finding:
        """`ticks` is how much of the check shows it again, if not all."""
        kind, agent, message, _ = oddity
        severity, fix = KINDS[kind]
        settings = f"ticks={ticks or self.ticks}, seed={self.seed}"
        replay = f"marl.testing.check_env({self.arguments}, {settings})"
        return Finding(severity, kind, message, plain_id(agent), tick, seed, replay, fix)


class _Progress(NamedTuple):
    """A child's reply: the report so far, and the call of the env that is under way, if any."""

    report: CheckReport
    method: str = ""
    seed: int = 0
    tick: int = 0


def _check_in_child(plan: _Plan, made: bool, source: EnvSource, child: Child) -> None:
    try:
        child.reply(_Progress(_Check(plan, source.make() if made else source, None, child).run()))
    except MarlError as error:
        child.reply(error)


def _report_of(ended: Exit, plan: _Plan) -> CheckReport:
    progress: _Progress = ended.reply
    if progress.method:
        if ended.hung:
            problem = f"did not return from {progress.method}() within {plan.timeout:g} seconds"
        elif ended.status < 0:
            problem = f"crashed in {progress.method}(): {signal.strsignal(-ended.status)}"
        else:
            problem = f"ended its process in {progress.method}(), with exit code {ended.status}"
        oddity = Oddity("hung" if ended.hung else "crashed", None, f"The env {problem}.")
        progress.report.findings.insert(0, plan.finding(oddity, progress.seed, progress.tick))
    return progress.report


class _Check:
    def __init__(
        self, plan: _Plan, env: Any, env_args: Mapping[str, Any] | None, child: Child | None = None
    ) -> None:
        self._subject = Subject(env, env_args, self._add_failed_close, self._before_call)
        self._plan, self._child, self._ticks, self._seed = plan, child, plan.ticks, plan.seed
        self._ledger = Ledger()
        self._episodes: list[_PlayedEpisode] = []
        self._findings: dict[tuple[str, str], Finding] = {}
        self._played = self._crashes = 0
        self._place = plan.seed, 0
        """The seed and tick that are being played."""

    def run(self) -> CheckReport:
        verdict = self._plan.verdict
        with self._subject.open() as run:
            while self._played < self._ticks and self._crashes < _MAX_CRASHES:
                self._inspect_episode(run)
            # In reverse, each episode follows another history than it did the first time.
            after_others = None if self._crashes else self._repeat(run, self._episodes[::-1])
        for oddity, place, count in self._ledger.patterns.conclusions():
            self._add(oddity, self._episodes[place.episode].seed, place.tick, count=count)
        if not self._crashes:
            fails = bool(verdict.sharing and verdict.sharing.fails)
            one_copy = self._subject.made or verdict.cut_short or fails
            self._judge_repeats(after_others, one_copy)
            self._judge_sharing(verdict)
            self._judge_coverage()
        return self._report()

    def _before_call(self, method: str) -> None:
        if self._child and self._plan.timeout:
            self._child.reply(_Progress(self._report(), method, *self._place))
            self._child.end_after(self._plan.timeout)

    def _report(self) -> CheckReport:
        return CheckReport(
            env=self._plan.name,
            seed=self._seed,
            ticks=self._played,
            episodes=len(self._episodes),
            population=self._ledger.population(),
            findings=sorted(self._findings.values(), key=lambda finding: finding.severity),
        )

    def _inspect_episode(self, run: EnvCopy) -> None:
        number = len(self._episodes)
        episode = _PlayedEpisode((self._seed + number) % SEEDS, self._played)
        self._episodes.append(episode)
        course = play(run, episode.seed, self._ticks - self._played)
        while True:
            tick = len(episode.traces)
            ticks, self._place = episode.ticks_before + max(tick, 1), (episode.seed, tick)
            try:
                bad_masks = next(course, None)
            except ENV_ERRORS as error:
                self._crashes += 1
                self._add(_crash(error, run, episode.seed, tick), episode.seed, tick, ticks)
                return
            if bad_masks is None:
                return
            self._played += tick > 0
            reviewed = self._ledger.review(run, Place(number, tick))
            for oddity in (*reviewed, *bad_masks, *run.oddities):
                self._add(oddity, episode.seed, tick, ticks)
            run.oddities.clear()
            episode.traces.append(Trace.of(run.frame))

    def _add_failed_close(self, failure: str) -> None:
        self._add(Oddity("raised", None, failure, "close"), self._seed, 0)

    def _add(
        self, oddity: Oddity, seed: int, tick: int, ticks: int | None = None, count: int = 1
    ) -> None:
        if known := self._findings.get(key := (oddity.kind, oddity.cause)):
            known.count += count
        else:
            self._findings[key] = self._plan.finding(oddity, seed, tick, ticks)
            self._findings[key].count = count

    def _repeat(self, run: EnvCopy, episodes: list[_PlayedEpisode]) -> _Difference | None:
        """Play the episodes again, up to the first difference in more than the ids."""
        renamed = None
        for episode in episodes:
            course = play(run, episode.seed, len(episode.traces) - 1)
            for tick, first in enumerate(episode.traces):
                self._place = episode.seed, tick
                try:
                    next(course)
                except ENV_ERRORS as error:
                    return _Difference(episode, tick, None, f"outcome (it raised {error!r})")
                if found := first.difference(Trace.of(run.frame)):
                    if found[1] != "id":
                        return _Difference(episode, tick, *found)
                    renamed = renamed or _Difference(episode, tick, *found)
        return renamed

    def _judge_repeats(self, after_others: _Difference | None, one_copy: bool) -> None:
        if one_copy:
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
        self._add(Oddity(kind, agent, message), episode.seed, tick)

    def _judge_sharing(self, verdict: Verdict) -> None:
        if any(kind == "unsupported-space" for kind, _ in self._findings):
            return  # The trial plays as training does, so it could not start.
        if found := verdict.sharing:
            self._add(Oddity("shared-state", None, found.message), found.seed, found.tick)
        elif verdict.cut_short:
            message = "The trial of two copies in another process hung or crashed."
            self._add(Oddity("untried-sharing", None, message), self._seed, 0)
        elif library := verdict.global_generator:
            message = f"It seeds or draws from the global generator of {library}."
            self._add(Oddity("global-generator", None, message), self._seed, 0)

    def _judge_coverage(self) -> None:
        population = self._ledger.population()
        counts = {"birth": population.births, "death": population.deaths}
        if unseen := " and no ".join(event for event, count in counts.items() if not count):
            message = (
                f"These {self._played:,} ticks had no {unseen} during an episode, so the check "
                "says nothing about those."
            )
            self._add(Oddity("no-churn", None, message), self._seed, 0)


def _crash(error: BaseException, run: EnvCopy, seed: int, tick: int) -> Oddity:
    actors = run.frame.actors
    agent = actors[0] if len(actors) == 1 else None
    if isinstance(error, Fault):
        agent = agent if error.agent is None else error.agent
        if isinstance(error, BadMask):
            return Oddity("bad-mask", agent, f"It cannot be used: {error}.")
        return Oddity("broken-api", agent, f"The env broke its API: {error}.")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = list(dropwhile(lambda frame: _PACKAGE in Path(frame.filename).parents, frames))
    lines = [*traceback.format_list(theirs or frames[-1:]), *traceback.format_exception_only(error)]
    trace = "".join(lines).rstrip()
    if wanting := _left_without_action(error, run, seed, tick):
        message = f"At tick {tick - 1} it {wanting[1]}, so it got no action. Then the env raised:\n"
        return Oddity("missing-action", wanting[0], message + trace)
    if outdated_api_hint(error):
        return Oddity("broken-api", agent, f"The env {what_it_did(error)}.\n{trace}")
    return Oddity("raised", agent, f"The env raised:\n{trace}", f"{frames[-1]}")


def _left_without_action(
    error: BaseException, run: EnvCopy, seed: int, tick: int
) -> tuple[Hashable, str] | None:
    """The agent for want of whose action a step raised, and why it had none."""
    frame = run.frame
    if frame.style == "aec":
        return None
    actors = set(frame.actors)
    passed_over = {
        agent: "was in env.agents but had no observation"
        for agent in frame.living
        if agent not in actors
    } | {
        agent: "had an observation but was not in env.agents"
        for agent in frame.unlisted
        if agent not in frame.flagged
    }
    if not passed_over:
        return None
    # The error may have another cause, so see whether the same step works with those actions.
    try:
        course = play(run, seed, tick)
        list(islice(course, tick))
        random_play = RandomPlay(seed)
        run.extra_actions = {
            agent: random_play.action(agent, run.action_space(agent)) for agent in passed_over
        }
        next(course)
    except ENV_ERRORS:
        return None
    finally:
        run.extra_actions = {}
    named = [item for item in passed_over.items() if repr(item[0]) in str(error)]
    return next(iter(named or passed_over.items()))
