"""What is legal once, and a bug when the env always does it. Only a whole check can tell."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from marl.testing.findings import Oddity, Place
from marl.testing.subject import Frame
from marl.testing.values import is_blank, reward_problem

_OFTEN = 3
_LONG_WAIT = 100
"""Rounds. In an env that never ends, the unobserved may never die either."""
_SHORTEST_TIME_LIMIT = 20
"""Shorter games often end by their rules after a fixed number of moves."""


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
    """A suspicion stands if it was raised often enough, and no tick spoke against it."""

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
