"""Self-play leagues: matchmaking, payoffs, ratings and tournaments."""

from typing import TYPE_CHECKING

from marl.lazy import lazy_names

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
    "league.league": ["League"],
    "league.matches": ["Standings", "tournament"],
    "league.matchmaking": [
        "PFSP",
        "CurrentMains",
        "Equilibrium",
        "Field",
        "Forgotten",
        "Latest",
        "Matchmaker",
        "Mix",
        "Recent",
        "Uniform",
    ],
    "league.payoff": ["PayoffTable"],
    "league.ratings": ["Rating", "fit_ratings"],
    "sampling.episodes": ["Episode"],
}
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
