"""A league's learners, after AlphaStar: main players and two kinds of exploiter."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from marl.league.layout import Layout
from marl.league.matchmaking import PFSP, CurrentMains, Field, Forgotten, Latest, Matchmaker, Mix
from marl.settings.run import LeagueSettings

MAIN_MATCHMAKING = Mix({Latest(): 0.35, PFSP(): 0.5, Forgotten(): 0.15})
_EVIDENCE = 20
"""Recent games that an exploiter needs behind a win rate before it counts."""


@dataclass
class LeagueLearner:
    """One learner's role, and where it is in it."""

    name: str
    side: str
    line: str
    role: str
    snapshots: int = 0
    rows: int = 0
    """Its own decisions since its last snapshot."""
    first_weights: dict[str, Any] = field(default_factory=dict)
    """What an exploiter is reset to, by policy."""

    def matchmaker(self, for_mains: Matchmaker) -> Matchmaker:
        return {"main": for_mains, "main_exploiter": CurrentMains()}.get(self.role, PFSP())

    def has_succeeded(self, fields: list[Field], win_rate: float) -> bool:
        """Whether an exploiter beats its targets: each current main, or the pool as it meets it."""
        for found in fields:
            if self.role == "main_exploiter":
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
        return bool(
            rng.random() < {"main_exploiter": 1.0, "league_exploiter": 0.25}.get(self.role, 0)
        )


def learners_for(layout: Layout, settings: LeagueSettings) -> list[LeagueLearner]:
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
                found.append(LeagueLearner(name, side, line, role))
    return found
