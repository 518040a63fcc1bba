"""Turns matchmakers' weights into a stream of games that spares the disk."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl.league.matchmaking import Matchmaker, probabilities
from marl.league.members import Game, Member
from marl.league.pool import Pool
from marl.settings.run import LeagueSettings

_ROWS_PER_LOAD = 8192
"""A snapshot plays for about this many decisions at least, so that loading it costs little."""


@dataclass(slots=True)
class _Slot:
    """One learner's opponents on one side."""

    side: str
    members: Sequence[Member] = ()
    odds: Any = ()
    """Their cumulative chances, as a memoryview, which bisects faster than an array."""
    held: int = 0
    """The place in `members` of the snapshot that has the slot."""
    left: int = 0
    """The games left of its quota."""


@dataclass(slots=True)
class _Learner:
    name: str
    matchmaker: Matchmaker
    teams: list[str]
    slots: list[_Slot]
    drawn: int = 0
    games: dict[tuple[str, tuple[Member, ...]], Game] = field(default_factory=dict)
    """Line-ups built since the last refresh, by home team and opponents."""


class GameScheduler:
    """Learners take turns, and each swaps teams from game to game.

    When the matchmakers want more snapshots than the cache holds, one that is drawn takes a slot
    and gets that learner's next games against stored opponents, up to a quota. The quota does not
    depend on who was drawn, so long-run shares are the matchmaker's.
    """

    def __init__(
        self,
        pool: Pool,
        matchmakers: Mapping[tuple[str, str], Matchmaker],
        settings: LeagueSettings,
        worlds: int,
        seed: Sequence[int],
    ) -> None:
        """`matchmakers` are by learner and its side."""
        layout = pool.layout
        self._pool, self._settings, self._worlds = pool, settings, worlds
        self._sides = layout.sides
        self._learners = [
            _Learner(name, matchmaker, self._sides[side], [*map(_Slot, layout.rivals_of(side))])
            for (name, side), matchmaker in matchmakers.items()
        ]
        self._places = layout.places_per_game
        self._rng = np.random.default_rng(seed)
        self._quota = self._games_per_turn = 1
        self._turn = self._turn_drawn = 0

    def refresh(self) -> None:
        """Ask the matchmakers again."""
        capacity, wanted = self._settings.capacity, set[Member]()
        for learner in self._learners:
            learner.games.clear()
            for slot in learner.slots:
                side = self._pool.side(slot.side)
                found = self._pool.field(learner.name, slot.side)
                chances = probabilities(learner.matchmaker, found)
                stays = slot.left and slot.held < len(chances) and chances[slot.held] > 0
                if not stays or side.members[slot.held] is not slot.members[slot.held]:
                    slot.left = 0
                slot.members, slot.odds = side.members, np.cumsum(chances).data
                stored = np.flatnonzero(side.stored & (chances > 0))[: capacity + 1]
                wanted.update(side.members[place] for place in stored)
        all_fit = sum(member.places for member in wanted) <= capacity
        self._quota = 1 if all_fit else self._quota_to_spare_the_disk()
        # Learners whose slots do not fit side by side take the cache in turn.
        self._games_per_turn = self._quota if len(self._learners) * self._places > capacity else 1

    def _quota_to_spare_the_disk(self) -> int:
        """Enough games that those under way fit the cache, and that they pay for a load."""
        pool, settings = self._pool, self._settings
        games_per_row = min(pool.games / max(pool.steps, 1), 1)
        worth_a_load = min(_ROWS_PER_LOAD, settings.snapshot_every / 8) * games_per_row
        return math.ceil(max(1.25 * self._worlds * self._places / settings.capacity, worth_a_load))

    def __call__(self) -> Game:
        learner = self._learners[self._turn]
        self._turn_drawn += 1
        if self._turn_drawn >= self._games_per_turn:
            self._turn, self._turn_drawn = (self._turn + 1) % len(self._learners), 0
        home = learner.teams[learner.drawn % len(learner.teams)]
        learner.drawn += 1
        opponents = tuple(map(self._opponent, learner.slots))
        game = learner.games.get((home, opponents))
        if game is None:
            members = {
                team: opponent
                for slot, opponent in zip(learner.slots, opponents, strict=True)
                for team in self._sides[slot.side]
            }
            members[home] = self._pool.entrants[learner.name].member
            game = learner.games[home, opponents] = Game(home, members)
        return game

    def _opponent(self, slot: _Slot) -> Member:
        place = bisect_right(slot.odds, self._rng.random() * slot.odds[-1])
        if slot.members[place].store is None or self._quota == 1:
            return slot.members[place]
        if not slot.left:
            slot.held, slot.left = place, self._quota
        slot.left -= 1
        return slot.members[slot.held]

    def save(self) -> dict[str, Any]:
        # The odds are kept too, since a matchmaker need not give the same weights twice.
        slots = [
            {"odds": np.array(slot.odds), "held": slot.held, "left": slot.left}
            for learner in self._learners
            for slot in learner.slots
        ]
        return {
            "rng": self._rng.bit_generator.state,
            "turn": (self._turn, self._turn_drawn),
            "pace": (self._quota, self._games_per_turn),
            "drawn": [learner.drawn for learner in self._learners],
            "slots": slots,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Call this after `refresh`."""
        self._rng.bit_generator.state = saved["rng"]
        self._turn, self._turn_drawn = saved["turn"]
        self._quota, self._games_per_turn = saved["pace"]
        for learner, drawn in zip(self._learners, saved["drawn"], strict=True):
            learner.drawn = drawn
        slots = (slot for learner in self._learners for slot in learner.slots)
        for slot, stored in zip(slots, saved["slots"], strict=True):
            if len(stored["odds"]) == len(slot.members):
                slot.odds, slot.held, slot.left = (
                    stored["odds"].data,
                    stored["held"],
                    stored["left"],
                )
