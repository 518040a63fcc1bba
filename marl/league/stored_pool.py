"""A pool in a checkpoint. Tables are columns, so that 10,000 snapshots are quick to write."""

import string
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from marl.evaluation.layout import Layout
from marl.league.competitors import Competitor, NamedPolicy
from marl.league.payoff import PayoffTable
from marl.league.pool import Pool
from marl.policies.scripted import Random

if TYPE_CHECKING:  # A report reads a pool, and needs no torch.
    from marl.policies.store import PolicyStore


def pool_to_tree(pool: Pool) -> dict[str, Any]:
    competitors = list(pool.competitors.values())
    policies = [
        (row, named) for row, competitor in enumerate(competitors) for named in competitor.policies
    ]
    sides = list(pool.layout.sides)
    return {
        "layout": pool.layout.save(),
        "steps": pool.steps,
        "games": pool.games,
        "unrated": pool.unrated,
        "no_winner": pool.no_winner,
        "rated_by": pool.rated_by,
        "recent_games": pool.recent_games,
        "entrants": {
            "name": list(pool.competitors),
            "kind": [competitor.kind for competitor in competitors],
            "line": [competitor.line for competitor in competitors],
            "steps": np.array([competitor.steps for competitor in competitors], np.int64),
            "sides": np.array([[side in e.sides for side in sides] for e in competitors], np.bool_),
        },
        "parts": {
            "entrant": np.array([row for row, _ in policies], np.int64),
            "name": [named.name for _, named in policies],
            "spaces": [named.spaces for _, named in policies],
            "team": [named.team for _, named in policies],
            "source": [_source(named) for _, named in policies],
        },
        "payoff": _payoff_to_tree(pool.payoff),
        "form": {
            name: pool.recent_results_in_order(name)
            for name, e in pool.competitors.items()
            if e.live
        },
    }


def pool_from_tree(tree: Mapping[str, Any], store: "PolicyStore | None" = None) -> Pool:
    """Loads nothing. Without a store the pool is for reading only.

    Policies that are the user's code come back with no policy, for the league to supply.
    """
    layout = tree["layout"]
    if store is None:  # A stranger's spaces may be of any size, and only playing needs them.
        layout = layout | {"teams": {team: [] for team in layout["teams"]}}
    pool = Pool(Layout.restore(layout))
    pool.no_winner, pool.rated_by = tree["no_winner"], tree["rated_by"]
    pool.recent_games = {name: np.array(own) for name, own in tree["recent_games"].items()}
    pool.steps, pool.games, pool.unrated = tree["steps"], tree["games"], tree["unrated"]
    sides = list(pool.layout.sides)
    learners: dict[tuple[str, tuple[str, ...]], str] = {}
    for name, kind, line, steps, flags in _rows(tree["entrants"], "name kind line steps sides"):
        own = tuple(side for side, plays in zip(sides, flags, strict=True) if plays)
        # A learner joins before its snapshots, which have its line and its side.
        learner, role = line and learners.setdefault((line, own), name), line.rstrip(string.digits)
        pool.add(
            Competitor(name, kind, sides=own, learner=learner, role=role, line=line, steps=steps)
        )
    players = list(pool.competitors.values())
    for row, name, spaces, team, source in _rows(tree["parts"], "entrant name spaces team source"):
        players[row].policies.append(
            NamedPolicy(name, spaces, team, Random() if source == "random" else None)
        )
        players[row].store = store if source == "store" else None
    names = tree["payoff"]["names"]
    pairs = _rows(tree["payoff"], "first second wins draws losses margin")
    pool.payoff = PayoffTable.from_json([(names[a], names[b], *rest) for a, b, *rest in pairs])
    for learner, recent in tree["form"].items():
        pool.recent_results(learner)[:, : len(players)] = recent
    return pool


def needs_code(player: Competitor) -> bool:
    """Whether the user must give it again to resume."""
    return any(_source(named) == "code" for named in player.policies)


def _source(named: NamedPolicy) -> str:
    if named.policy is None:
        return "store"
    return "random" if isinstance(named.policy, Random) else "code"


def _payoff_to_tree(payoff: PayoffTable) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    pairs = list(payoff.pairs())
    rows = [
        (numbers.setdefault(a, len(numbers)), numbers.setdefault(b, len(numbers)), *result[:3])
        for a, b, result in pairs
    ]
    counts = np.array(rows, np.int64).reshape(-1, 5).T
    return {
        "names": list(numbers),
        **dict(zip(("first", "second", "wins", "draws", "losses"), counts, strict=True)),
        "margin": np.array([result.margin for *_, result in pairs], np.float64),
    }


def _rows(table: Mapping[str, Any], names: str) -> "zip[tuple[Any, ...]]":
    columns = (table[name] for name in names.split())
    return zip(*(c.tolist() if isinstance(c, np.ndarray) else c for c in columns), strict=True)
