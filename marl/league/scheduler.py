"""Turns matchmakers' weights into a stream of games that seldom loads a snapshot."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl.league.competitors import Competitor, Game
from marl.league.lookahead import LOOKAHEAD
from marl.league.matchmaking import Matchmaker, lookahead_share, probabilities
from marl.league.pool import Pool
from marl.settings.run import LeagueSettings

_ROWS_PER_LOAD = 8192
"""A snapshot plays for about this many decisions at least, so that loading it costs little."""


@dataclass(slots=True)
class _Slot:
    """One learner's opponents on one side."""

    side: str
    players: Sequence[Competitor] = ()
    odds: Any = ()
    """Their cumulative chances, as a memoryview, which bisects faster than an array."""
    owed: dict[int, int] = field(default_factory=dict)
    """The snapshots that are held, by place in `players`, and the games that each is still owed."""
    ahead: dict[Competitor, float] = field(default_factory=dict)
    """For the learner or its counterpart: the chance that a draw of it becomes its lookahead."""


@dataclass(slots=True)
class _Schedule:
    """The games that one learner starts."""

    learner: Competitor
    matchmaker: Matchmaker
    teams: list[str]
    slots: list[_Slot]
    stride: int
    """What each game adds to `progress`. It is inverse to the learner's share of games."""
    progress: int = 0
    drawn: int = 0
    games: dict[tuple[str, tuple[Competitor, ...]], Game] = field(default_factory=dict)
    """Line-ups built since the last refresh, by home team and opponents."""


def _stride(learner: Competitor, settings: LeagueSettings) -> int:
    if learner.main:
        return round(1000 * settings.mains / (1 - settings.exploiter_share))
    exploiters = settings.main_exploiters + settings.league_exploiters
    return round(1000 * exploiters / settings.exploiter_share)


class GameScheduler:
    """Learners take turns by their shares, and each swaps teams from game to game.

    Every other team gets an opponent of its own.

    When the matchmakers want more snapshots than the cache holds, each slot holds as many as fit,
    and they share its games against stored opponents. While a slot has room, the snapshot that is
    drawn is owed a quota of games. Neither the quota nor the room depends on who was drawn, so
    long-run shares are the matchmaker's.
    """

    def __init__(
        self,
        pool: Pool,
        matchmakers: Mapping[Competitor, Matchmaker],
        settings: LeagueSettings,
        worlds: int,
        seed: Sequence[int],
    ) -> None:
        layout = pool.layout
        self._pool, self._settings, self._worlds = pool, settings, worlds
        self._sides = layout.sides
        self._schedules = [
            _Schedule(
                learner,
                matchmaker,
                self._sides[side],
                [*map(_Slot, layout.rivals_of(side))],
                _stride(learner, settings),
            )
            for learner, matchmaker in matchmakers.items()
            for side in learner.sides
        ]
        self.lookaheads = {
            main.name: Competitor(main.name + LOOKAHEAD, "lookahead", learner=main.name)
            for main in matchmakers
        }
        self._places = layout.places_per_game
        self._seats = len(layout.teams) - 1 if layout.symmetric else 1
        """The teams that one slot fills in a game."""
        self._rng = np.random.default_rng(seed)
        self._quota = self._room = self._games_per_turn = 1
        self._turn = self._turn_drawn = 0

    def refresh(self) -> None:
        """Ask the matchmakers again."""
        capacity, wanted, places = self._settings.capacity, set[Competitor](), 0
        for schedule in self._schedules:
            schedule.games.clear()
            for slot in schedule.slots:
                side = self._pool.side(slot.side)
                found = self._pool.field(schedule.learner.name, slot.side)
                chances = probabilities(schedule.matchmaker, found)
                slot.owed = {
                    place: games
                    for place, games in slot.owed.items()
                    if place < len(chances) and chances[place] > 0
                    if side.players[place] is slot.players[place]
                }
                slot.players, slot.odds = side.players, np.cumsum(chances).data
                if share := lookahead_share(schedule.matchmaker, found):
                    own = np.flatnonzero(found.live & found.own)
                    slot.ahead = {side.players[place]: share / chances[place] for place in own}
                stored = np.flatnonzero(side.stored & (chances > 0))[: capacity + 1]
                wanted.update(side.players[place] for place in stored)
                places += len(self._pool.layout.spaces_of(slot.side)) if len(stored) else 0
        all_fit = sum(player.places for player in wanted) <= capacity
        games = 1 if all_fit else self._games_per_load()
        self._quota = 1 if all_fit else games * self._seats
        # Snapshots that are owed no more games keep their places until their last games end.
        leaving = math.ceil(self._worlds * self._places / games)
        self._room = max((capacity - leaving) // max(places, 1), 1)
        # Learners whose slots do not fit side by side take the cache in turn.
        self._games_per_turn = games if len(self._schedules) * self._places > capacity else 1

    def _games_per_load(self) -> int:
        """Games per loaded snapshot: enough to fit running games in the cache and repay a load."""
        pool, settings = self._pool, self._settings
        games_per_row = min(pool.games / max(pool.steps, 1), 1)
        worth_a_load = min(_ROWS_PER_LOAD, settings.snapshot_every / 8) * games_per_row
        # Several seats can differ only if several snapshots are held, so fewer may be leaving.
        slack = 1.25 if self._seats == 1 else 2.5
        return math.ceil(max(slack * self._worlds * self._places / settings.capacity, worth_a_load))

    def __call__(self) -> Game:
        schedule = self._schedules[self._turn]
        home = schedule.teams[schedule.drawn % len(schedule.teams)]
        schedule.drawn += 1
        schedule.progress += schedule.stride
        self._turn_drawn += 1
        if self._turn_drawn >= self._games_per_turn:
            self._turn, self._turn_drawn = self._next_turn(), 0
        if self._seats == 1:
            opponents = tuple(map(self._opponent, schedule.slots))
        else:
            opponents = self._opponents_by_seat(*schedule.slots)
        game = schedule.games.get((home, opponents))
        if game is None:
            drawn, teams = iter(opponents), self._pool.layout.teams
            players = {team: schedule.learner if team == home else next(drawn) for team in teams}
            game = schedule.games[home, opponents] = Game(home, players)
        return game

    def _next_turn(self) -> int:
        """The learner that is furthest behind its share; among equals, the first."""
        progress = [schedule.progress for schedule in self._schedules]
        return progress.index(min(progress))

    def _opponents_by_seat(self, slot: _Slot) -> tuple[Competitor, ...]:
        """Each is drawn on its own. One that the cache has no room for repeats the last stored."""
        opponents, stored, room = [], list[Competitor](), self._settings.capacity
        for _ in range(self._seats):
            opponent = self._opponent(slot)
            if opponent.store is not None and opponent not in stored:
                if opponent.places <= room or not stored:
                    room -= opponent.places
                    stored.append(opponent)
                opponent = stored[-1]
            opponents.append(opponent)
        return tuple(opponents)

    def _opponent(self, slot: _Slot) -> Competitor:
        place = bisect_right(slot.odds, self._rng.random() * slot.odds[-1])
        if (chance := slot.ahead.get(slot.players[place])) and self._rng.random() < chance:
            return self.lookaheads[slot.players[place].name]
        if slot.players[place].store is None or self._quota == 1:
            return slot.players[place]
        owed = slot.owed
        # Without the second limit, a favourite's games would pile up faster than they are played.
        if len(owed) < self._room and sum(owed.values()) < self._room * self._quota:
            owed[place] = owed.get(place, 0) + self._quota
        # At random. Taken in turn, each snapshot would always meet the learner in one team.
        place = [*owed][int(self._rng.random() * len(owed)) if len(owed) > 1 else 0]
        owed[place] -= 1
        if not owed[place]:
            del owed[place]
        return slot.players[place]

    def save(self) -> dict[str, Any]:
        # The odds are kept too, since a matchmaker need not give the same weights twice.
        slots = [
            {"odds": np.array(slot.odds), "owed": list(slot.owed.items())}
            for schedule in self._schedules
            for slot in schedule.slots
        ]
        return {
            "rng": self._rng.bit_generator.state,
            "turn": (self._turn, self._turn_drawn),
            "pace": (self._quota, self._games_per_turn),
            "room": self._room,
            "drawn": [schedule.drawn for schedule in self._schedules],
            "progress": [schedule.progress for schedule in self._schedules],
            "slots": slots,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Call this after `refresh`."""
        self._rng.bit_generator.state = saved["rng"]
        self._turn, self._turn_drawn = saved["turn"]
        self._quota, self._games_per_turn = saved["pace"]
        self._room = saved["room"]
        counts = zip(self._schedules, saved["drawn"], saved["progress"], strict=True)
        for schedule, drawn, progress in counts:
            schedule.drawn, schedule.progress = drawn, progress
        slots = (slot for schedule in self._schedules for slot in schedule.slots)
        for slot, stored in zip(slots, saved["slots"], strict=True):
            if len(stored["odds"]) == len(slot.players):
                slot.odds = stored["odds"].data
                slot.owed = {place: games for place, games in stored["owed"] if games}
