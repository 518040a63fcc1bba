"""Whom a short table of a league's ratings lists."""

from collections.abc import Mapping, Sequence

from marl.league.pool import Pool
from marl.league.ratings import Rating

_MOST = 10


def leaders(
    pool: Pool, ratings: Mapping[str, Rating], notable: Sequence[str] = ()
) -> dict[str, Rating]:
    """Best first: the ten best rated, ten `notable`, ten fixed opponents, and the anchor."""
    rated = [name for name in pool.competitors if name in ratings and ratings[name].games]
    ranked = sorted(rated, key=ratings.__getitem__, reverse=True)
    fixed = [name for name in ranked if pool.competitors[name].kind == "fixed"]
    # The others are rated relative to it, so it alone has no interval.
    anchor = [name for name in rated if ratings[name].low == ratings[name].high]
    chosen = {*ranked[:_MOST], *notable[:_MOST], *fixed[:_MOST], *anchor}
    return {name: ratings[name] for name in ranked if name in chosen}
