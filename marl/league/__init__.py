"""Self-play leagues: matchmaking, payoffs, ratings and tournaments."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl.league.league import League
    from marl.league.matches import Standings, tournament
    from marl.league.matchmaking import (
        PFSP,
        CurrentMains,
        Equilibrium,
        Field,
        Forgotten,
        Latest,
        Matchmaker,
        Mix,
        Recent,
        Uniform,
    )
    from marl.league.payoff import PayoffTable
    from marl.league.ratings import Rating, fit_ratings
    from marl.sampling.episodes import Episode

__all__ = [
    "PFSP",
    "CurrentMains",
    "Episode",
    "Equilibrium",
    "Field",
    "Forgotten",
    "Latest",
    "League",
    "Matchmaker",
    "Mix",
    "PayoffTable",
    "Rating",
    "Recent",
    "Standings",
    "Uniform",
    "fit_ratings",
    "tournament",
]

# Imported on first use, so that reading a matchmaker from a flag needs no torch.
_HOMES = {
    "Episode": "sampling.episodes",
    "League": "league.league",
    "PayoffTable": "league.payoff",
    "Rating": "league.ratings",
    "Standings": "league.matches",
    "fit_ratings": "league.ratings",
    "tournament": "league.matches",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'marl.league' has no attribute {name!r}")
    return getattr(importlib.import_module(f"marl.{_HOMES.get(name, 'league.matchmaking')}"), name)
