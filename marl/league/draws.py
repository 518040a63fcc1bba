"""Turns matchmakers' weights into a stream of games that spares the disk."""

import bisect
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl.league.lineups import Game, Member
from marl.league.matchmaking import Matchmaker, probabilities
from marl.league.pool import Entrant, Pool


class Draws:
    """Learners take turns, and each swaps teams from game to game.

    A snapshot that is drawn takes a slot, and gets that learner's next `quota` games against
    stored opponents; then the slot is redrawn. The quota does not depend on who was drawn, so
    long-run shares are the matchmaker's.
    """

    def __init__(self, pool: Pool, matchmakers: Mapping[str, Matchmaker], seed: list[int]) -> None:
        self.quota = 1
        self._pool, self._matchmakers = pool, matchmakers
        self._learners = [pool.entrants[name] for name in matchmakers]
        self._rng = np.random.default_rng(seed)
        self._drawn = 0
        self._slots: dict[tuple[str, str], tuple[str, int]] = {}
        """By learner and opposing side: the snapshot, and the games left of its quota."""
        self._odds: dict[tuple[str, str], tuple[list[Entrant], Any]] = {}
        self._sides = pool.layout.sides
        self._rivals = {side: pool.layout.rivals_of(side) for side in self._sides}

    def refresh(self) -> None:
        """Ask the matchmakers again."""
        for learner in self._learners:
            name = learner.member.name
            for side in self._rivals[learner.sides[0]]:
                entrants, field = self._pool.field(learner, side)
                chances = probabilities(self._matchmakers[name], field)
                self._odds[name, side] = entrants, memoryview(np.cumsum(chances))

    def __call__(self) -> Game:
        turn, which = divmod(self._drawn, len(self._learners))
        self._drawn += 1
        learner = self._learners[which]
        members = {}
        for side in self._rivals[learner.sides[0]]:
            members |= dict.fromkeys(self._sides[side], self._opponent(learner.member.name, side))
        own_teams = self._sides[learner.sides[0]]
        home = own_teams[turn % len(own_teams)]
        members[home] = learner.member
        return Game(home, members)

    def _opponent(self, learner: str, side: str) -> Member:
        entrants, odds = self._odds[learner, side]
        member = entrants[bisect.bisect_right(odds, self._rng.random() * odds[-1])].member
        if member.store is None:
            return member
        name, left = self._slots.get((learner, side), ("", 0))
        if not left or name not in self._pool.entrants:
            name, left = member.name, self.quota
        self._slots[learner, side] = name, left - 1
        return self._pool.entrants[name].member

    def save(self) -> dict[str, Any]:
        odds = {key: np.array(odds) for key, (_, odds) in self._odds.items()}
        state = self._rng.bit_generator.state
        return {
            "rng": state,
            "drawn": self._drawn,
            "slots": self._slots,
            "odds": odds,
            "quota": self.quota,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = saved["rng"]
        self._drawn, self._slots, self.quota = saved["drawn"], saved["slots"], saved["quota"]
        for key, odds in saved["odds"].items():
            if len(odds) == len(self._odds[key][0]):
                self._odds[key] = self._odds[key][0], memoryview(odds)
