"""Follows the lives of an env that is being checked, and says what is odd in a tick or overall."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.testing.findings import Oddity, Place, Population
from marl.testing.subject import EnvCopy, Frame, SpacePair
from marl.testing.values import fingerprint, is_blank, observation_problem, reward_problem
from marl.worlds.spaces import Spaces

_OFTEN = 3
_LONG_WAIT = 100
"""Rounds. In an env that never ends, the unobserved may never die either."""
_SHORTEST_TIME_LIMIT = 20
"""Shorter games often end by their rules after a fixed number of moves."""


class Ledger:
    def __init__(self) -> None:
        self.patterns = Patterns()
        self._counts = Population()
        self._lifetimes: Counter[int] = Counter()
        self._lives: dict[Hashable, Life] = {}
        self._past: dict[Hashable, int] = {}
        """The tick in which each id's last life ended."""
        self._observed: set[Hashable] = set()
        self._unlisted: set[Hashable] = set()
        self._held: list[tuple[Hashable, str, Any, str]] = []
        self._vetted: SpacePair | None = None

    def population(self) -> Population:
        if not (spans := self._lifetimes):
            return self._counts
        mean = sum(span * lives for span, lives in spans.items()) / spans.total()
        return replace(
            self._counts, shortest_life=min(spans), mean_life=mean, longest_life=max(spans)
        )

    def review(self, run: EnvCopy, place: Place) -> Iterator[Oddity]:
        frame, tick = run.frame, place.tick
        if tick == 0:
            self._lives, self._past, self._held, self._unlisted = {}, {}, [], set()
            self._observed = set(frame.observed)
        yield from self._review_rewards(frame)
        yield from self._review_observations(run)
        yield from self._review_listing(frame)
        yield from self._review_births(run, tick)
        yield from self._review_parents(run, tick)
        self.patterns.add(frame, self._lives, place)
        self.patterns.follow_seats(frame, self._lives, run.awaited() if tick == 0 else [])
        yield from self._review_endings(frame, tick)
        self._counts.peak = max(self._counts.peak, len(self._lives))
        self._observed = set(frame.observed)
        for agent in frame.actors:
            self._lives[agent].last_turn = tick

    def _review_rewards(self, frame: Frame) -> Iterator[Oddity]:
        for agent, reward in frame.rewards.items():
            life = self._lives.get(agent)
            if problem := reward_problem(reward):
                yield Oddity(problem[0], agent, f"The reward {problem[1]}.", "reward")
            elif (life is None or life.last_turn is None) and np.any(reward):
                state = "has not acted yet" if life or agent in frame.living else "is not alive"
                yield Oddity("stray-reward", agent, f"It was paid {reward}, but it {state}.")

    def _review_observations(self, run: EnvCopy) -> Iterator[Oddity]:
        for agent, what, value, before in self._held:
            if fingerprint(value) != before:
                message = f"step() overwrote the {what} of the tick before."
                yield Oddity("reused-buffer", agent, message)
        frame = run.frame
        self._held = [
            (agent, what, values[agent], fingerprint(values[agent]))
            for what, values in (("observation", frame.obs), ("info", frame.infos))
            for agent in frame.actors
            if agent in values
        ]
        for agent in (*frame.actors, *(agent for agent in frame.flagged if agent in self._lives)):
            obs = frame.obs.get(agent)
            if obs is not None and (problem := observation_problem(obs, run.spaces[agent][0])):
                yield Oddity(problem[0], agent, f"The observation {problem[1]}.")

    def _review_listing(self, frame: Frame) -> Iterator[Oddity]:
        for agent in frame.repeated:
            yield Oddity("duplicate-id", agent, "It is in env.agents more than once.")
        for agent in frame.lingering if frame.running else ():
            if agent in self._lives:
                message = f"It is {frame.flagged[agent]}, but still in env.agents."
                yield Oddity("lingering", agent, message)
            elif agent not in self._past or agent not in frame.were_listed:
                message = f"It joins env.agents, but is already {frame.flagged[agent]}."
                yield Oddity("lingering", agent, message)
        for agent in frame.unlisted:
            if agent in self._lives or agent in self._unlisted:
                continue
            if agent in self._past and (agent in frame.flagged or agent in self._observed):
                message = f"It ended at tick {self._past[agent]}, but is still observed."
                yield Oddity("surplus-observation", agent, message)
            elif agent in frame.flagged:
                continue  # Born and ended in one tick.
            elif agent in self._observed:
                message = "It is observed from the reset on, but is not in env.agents."
                yield Oddity("surplus-observation", agent, message)
            else:
                self._unlisted.add(agent)
                message = "It has an observation and neither flag, but is not in env.agents."
                yield Oddity("unlisted", agent, message)

    def _review_births(self, run: EnvCopy, tick: int) -> Iterator[Oddity]:
        frame = run.frame
        for agent in frame.flagged:
            if agent not in self._lives and agent not in self._past:
                self._begin(frame, agent, tick)
        for agent in [agent for agent in frame.living if agent not in self._lives]:
            self._begin(frame, agent, tick)
            self._unlisted.discard(agent)
            if agent in self._past:
                yield Oddity("returning-id", agent, "This id ended earlier in the episode.")
            if lacking := run.dicts_without(agent):
                message = f"In the tick of its birth, it is not in {' or '.join(lacking)}."
                yield Oddity("missing-entry", agent, message)
            if not run.may_exist(agent):
                yield Oddity("impossible-id", agent, "It is not in env.possible_agents.")
            if run.spaces[agent] != self._vetted:
                try:
                    Spaces(*run.spaces[agent])
                    self._vetted = run.spaces[agent]
                except SettingsError as error:
                    yield Oddity("unsupported-space", agent, f"marl cannot train it: {error}.")

    def _begin(self, frame: Frame, agent: Hashable, tick: int) -> None:
        self._lives[agent] = Life(tick, frame.parent(agent))
        self._counts.lives += 1
        self._counts.births += tick > 0

    def _review_parents(self, run: EnvCopy, tick: int) -> Iterator[Oddity]:
        for agent in run.frame.infos:
            parent, life = run.frame.parent(agent), self._lives.get(agent)
            if parent is None:
                continue
            if life is None:
                if agent not in self._past and agent not in self._unlisted:
                    self._unlisted.add(agent)
                    message = "Its info names a parent, but it is not in env.agents."
                    yield Oddity("unlisted", agent, message)
            elif life.born == tick:
                yield from self._review_parent(run, agent, parent)
            elif parent != life.parent:
                first, life.parent = life.parent, parent
                if life.last_turn is None:
                    message = f"It was listed at tick {life.born}, but names its parent only now."
                    yield Oddity("bad-parent", agent, message, "late")
                else:
                    message = (
                        f"It has lived since tick {life.born}, with the parent {first!r}, and "
                        f"now names {parent!r}. A newborn seems to have taken its id."
                    )
                    yield Oddity("duplicate-id", agent, message)

    def _review_parent(self, run: EnvCopy, agent: Hashable, parent: Hashable) -> Iterator[Oddity]:
        if parent == agent:
            yield Oddity("bad-parent", agent, "It names itself as its parent.")
        elif parent not in self._lives:
            ended = self._past.get(parent)
            why = "is no agent of this episode" if ended is None else f"ended at tick {ended}"
            yield Oddity("bad-parent", agent, f"Its parent {parent!r} {why}.")
        elif _stem(parent) != _stem(agent) or (
            {agent, parent} <= run.spaces.keys() and run.spaces[agent] != run.spaces[parent]
        ):
            message = f"Its parent {parent!r} has another id prefix or other spaces."
            yield Oddity("unlike-parent", agent, message)

    def _review_endings(self, frame: Frame, tick: int) -> Iterator[Oddity]:
        staying = set(frame.living)
        for agent in [agent for agent in self._lives if agent not in staying]:
            life, flag = self._lives.pop(agent), frame.flagged.get(agent)
            if flag is None:
                yield Oddity("silent-removal", agent, "It left env.agents with neither flag set.")
            elif flag == "truncated" and frame.running and frame.style != "aec":
                message = "It is truncated while the episode goes on."
                yield Oddity("early-truncation", agent, message)
            # An env that writes out zeros does not leave a reward out for being zero.
            unpaid = flag and life.born < tick and agent not in frame.rewards
            if unpaid and not all(map(np.any, frame.rewards.values())):
                message = "In the tick of its end, it is not in the rewards."
                yield Oddity("missing-entry", agent, message, "reward")
            self._lifetimes[tick - life.born] += 1
            self._past[agent] = tick
            self._counts.deaths += frame.running


def _stem(agent: Hashable) -> str:
    """The leading word of an id such as "prey_3". Ids of other forms say nothing of their kind."""
    word, underscore, _ = agent.partition("_") if isinstance(agent, str) else ("", "", "")
    return word if underscore and word.isalpha() else ""


@dataclass
class Life:
    born: int
    parent: Hashable = None
    last_turn: int | None = None
    """The tick of its latest observation."""
    rounds_unseen: int = 0


@dataclass
class _Suspicion:
    oddity: Oddity
    place: Place
    least: int
    count: int = 0


class Patterns:
    """What is legal once, and a bug when the env always does it.

    A suspicion stands if it was raised often enough, and no tick spoke against it.
    """

    def __init__(self) -> None:
        self._suspicions: dict[Hashable, _Suspicion] = {}
        self._refuted: set[Hashable] = set()
        self._lengths: Counter[int] = Counter()
        self._place = Place(0, 0)
        self._anyone_paid = False
        self._unmoved: dict[Hashable, None] = {}
        """The starting agents of this episode that have not acted yet."""

    def conclusions(self) -> Iterator[tuple[Oddity, Place, int]]:
        """The suspicions that stand, each with its first place and its count."""
        longest = max(self._lengths, default=0)
        episodes = self._lengths.total()
        # The longest episodes of a game with no time limit are seldom equally long.
        if self._lengths[longest] < min(episodes, max(_OFTEN, episodes / 4)):
            self._refuted.add(("time limit", longest))
        self._refuted.update(("time limit", ticks) for ticks in self._lengths if ticks < longest)
        for key, found in self._suspicions.items():
            if key not in self._refuted and found.count >= found.least:
                oddity = found.oddity
                if oddity.kind == "idle-seat" and not self._anyone_paid:
                    message = f"{oddity.message} Nobody is ever paid, either."
                    oddity = Oddity("cut-short", oddity.agent, message)
                yield oddity, found.place, found.count

    def add(self, frame: Frame, lives: Mapping[Hashable, Life], place: Place) -> None:
        """`lives` still has those that end in this tick, and their turns before it."""
        self._place = place
        self._follow_waiting(frame, lives)
        older = {agent for agent, life in lives.items() if life.born < place.tick}
        for agent in lives if place.tick else ():
            if agent not in older:
                self._follow_birth(frame, agent, older)
        if not frame.running:
            self._follow_ending(frame, lives)

    def follow_seats(
        self, frame: Frame, lives: Mapping[Hashable, Life], awaited: list[Hashable]
    ) -> None:
        """Look for a starting agent whose turn never comes. `awaited` may not be in `lives` yet."""
        if self._place.tick == 0:
            self._unmoved = dict.fromkeys([*frame.living, *awaited])
        self._anyone_paid = self._anyone_paid or any(
            reward_problem(reward) or np.any(reward) for reward in frame.rewards.values()
        )
        for agent in self._unmoved.keys() & frame.actors:
            del self._unmoved[agent]
            self._refuted.add(("seat", agent))
        if not frame.running:
            for agent in self._unmoved:
                # One that whole rounds pass over is never-observed.
                if agent not in lives or not lives[agent].rounds_unseen:
                    message = "Every episode ends before this agent has acted."
                    self._suspect(("seat", agent), Oddity("idle-seat", agent, message), _OFTEN)

    def _suspect(self, key: Hashable, oddity: Oddity, least: int = 1) -> None:
        self._suspicions.setdefault(key, _Suspicion(oddity, self._place, least)).count += 1

    def _follow_waiting(self, frame: Frame, lives: Mapping[Hashable, Life]) -> None:
        turns = [turn for agent in frame.actors if (turn := lives[agent].last_turn) is not None]
        if any(turn < self._place.tick - 1 for turn in turns) or frame.style == "aec":
            self._refuted.add("late")  # Waiting is this env's way.
        actors, living, previous_turn = set(frame.actors), set(frame.living), max(turns, default=-1)
        for agent, life in lives.items():
            if life.last_turn is not None:
                continue
            unseen = "unseen newborn" if life.born else "unseen founder"
            if agent in actors:
                if waited := self._place.tick - life.born:
                    self._refuted.add(unseen)
                if waited and life.born:
                    message = f"It was listed at tick {life.born}, but is first observed now."
                    self._suspect("late", Oddity("late-observation", agent, message))
                continue
            life.rounds_unseen += previous_turn >= life.born
            if life.rounds_unseen == _LONG_WAIT or (life.rounds_unseen and agent not in living):
                lacks = "a turn" if frame.style == "aec" else "an observation"
                message = f"It was listed at tick {life.born}, but never got {lacks}, or acted."
                self._suspect(unseen, Oddity("never-observed", agent, message))

    def _follow_birth(self, frame: Frame, agent: Hashable, older: set[Hashable]) -> None:
        if agent in frame.flagged:
            message = "Every newborn is flagged in the tick of its birth, so none ever acts."
            self._suspect("stillborn", Oddity("stillborn", agent, message), _OFTEN)
            return
        self._refuted.add("stillborn")
        if (obs := frame.obs.get(agent)) is None:
            return
        # Zeros may be an ordinary observation in this env.
        others = (frame.obs[other] for other in frame.actors if other in older)
        if is_blank(obs) and not any(map(is_blank, others)):
            message = "Every newborn's first observation is all zeros."
            self._suspect("blank", Oddity("placeholder-observation", agent, message), _OFTEN)
        else:
            self._refuted.add("blank")

    def _follow_ending(self, frame: Frame, lives: Mapping[Hashable, Life]) -> None:
        ticks = self._place.tick
        self._lengths[ticks] += 1
        if any(frame.flagged.get(agent) == "truncated" for agent in lives):
            self._refuted.add(("time limit", ticks))
        elif frame.flagged and ticks >= _SHORTEST_TIME_LIMIT:
            message = f"No episode lasts over {ticks} ticks, and there everyone is terminated."
            self._suspect(("time limit", ticks), Oddity("terminated-on-time", None, message), 2)
