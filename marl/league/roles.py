"""A league's learners, after AlphaStar: main players and two kinds of exploiter."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl.league.layout import Layout
from marl.league.matchmaking import PFSP, CurrentMains, Field, Forgotten, Latest, Matchmaker, Mix
from marl.league.payoff import PayoffTable
from marl.league.players import Player
from marl.settings.run import LeagueSettings

MAIN_MATCHMAKING = Mix({Latest(): 0.35, PFSP(): 0.5, Forgotten(): 0.15})
_EVIDENCE = 20
"""Recent games that an exploiter needs behind a win rate before it counts."""
_RESET_CHANCE = {"main": 0.0, "main_exploiter": 1.0, "league_exploiter": 0.25}


@dataclass
class LeagueLearner:
    """How far a live player has come in its role."""

    player: Player
    snapshots: int = 0
    rows: int = 0
    """Its own decisions since its last snapshot."""
    first_weights: dict[str, Any] = field(default_factory=dict)
    """What an exploiter is reset to, by policy."""
    last_games: list[PayoffTable] = field(default_factory=list)
    """An exploiter's games, by update: the fewest of the latest that are evidence enough."""

    @property
    def name(self) -> str:
        return self.player.name

    def matchmaker(self, for_mains: Matchmaker) -> Matchmaker:
        return {"main": for_mains, "main_exploiter": CurrentMains()}.get(self.player.role, PFSP())

    def note_games(self, results: PayoffTable) -> None:
        if own := [row for row in results.to_json() if self.name in row[:2]]:
            self.last_games.append(PayoffTable.from_json(own))
        counts = [sum(result.games for *_, result in table.pairs()) for table in self.last_games]
        while sum(counts[1:]) >= _EVIDENCE:
            del counts[0], self.last_games[0]

    def has_succeeded(self, fields: list[Field], win_rate: float) -> bool:
        """Whether an exploiter beats each current main, or else the pool as it meets it."""
        for found in fields:
            if self.player.role == "main_exploiter":
                targets = found.live & found.main
                rates, games = found.win_rate[targets], found.games[targets]
            else:
                games = found.games[~found.live].sum(keepdims=True)
                rates = (found.win_rate * found.games)[~found.live].sum() / np.maximum(games, 1)
            if not ((rates >= win_rate) & (games >= _EVIDENCE)).all():
                return False
        return True

    def is_reset(self, rng: np.random.Generator) -> bool:
        """Whether it starts again after a snapshot."""
        return bool(rng.random() < _RESET_CHANCE[self.player.role])


def live_players(layout: Layout, settings: LeagueSettings) -> list[Player]:
    """The first main of a side has the side's name, and the others `<side>.<role>`."""
    counts = {
        "main": settings.mains,
        "main_exploiter": settings.main_exploiters,
        "league_exploiter": settings.league_exploiters,
    }
    found = []
    for side in layout.sides:
        for role, count in counts.items():
            for line in (f"{role}{number if number > 1 else ''}" for number in range(1, count + 1)):
                name = line if layout.symmetric else side if line == "main" else f"{side}.{line}"
                found.append(
                    Player(name, "live", sides=(side,), learner=name, role=role, line=line)
                )
    return found
