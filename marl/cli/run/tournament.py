"""marl tournament."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl.cli.commands import Tournament
from marl.cli.output import ratings_table, show, show_json, stdout_kept_clean
from marl.cli.run.evidence import caveats, evidence_line
from marl.cli.stored_run import StoredRun
from marl.errors import SettingsError
from marl.league.matches import Standings, tournament
from marl.league.pool import Pool
from marl.policies.policy import Policy
from marl.policies.scripted import Random
from marl.policies.store import PolicyStore
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.assigners import family, variant
from marl.terminal import percent, table
from marl.training.eval_opponents import env_bots


def run(options: Tournament) -> int:
    with stdout_kept_clean(), caveats(keep=options.json) as notes:
        runs = [StoredRun(path, options) for path in options.runs]
        first = runs[0]
        _check_comparable(runs)
        first.require_separate_worlds(options.num_envs, options.workers)
        standings = tournament(
            first.source,
            _players(runs, options),
            games=options.games,
            seed=options.seed,
            teams=first.teams,
            num_envs=options.num_envs,
            workers=options.workers,
            max_ticks=first.max_ticks,
            inherit=first.inherit,
        )
    names = sorted(standings.ratings, key=lambda name: -standings.ratings[name])
    if options.json:
        show_json(_plain(standings, names) | {"notes": notes})
    else:
        _show(standings, names)
    return 0


def _check_comparable(runs: Sequence[StoredRun]) -> None:
    first, *others = runs
    for folder, count in Counter(stored.path.resolve() for stored in runs).items():
        if count > 1:
            raise SettingsError(f"{folder} is given twice")
    for other in others:
        if other.env != first.env:
            raise SettingsError(
                f"{first.path} was trained on {first.env}, but {other.path} on {other.env}; "
                "name the env to play on with --env"
            )
        if other.env_args != first.env_args:
            warnings.warn(
                f"{other.path} was trained with the env_args {other.env_args}, but plays with "
                f"{first.env_args}",
                stacklevel=2,
            )


def _players(runs: Sequence[StoredRun], options: Tournament) -> dict[str, Any]:
    """Random play comes first, since the first player is rated 0."""
    players: dict[str, Any] = {"random": Random()} if options.random else {}
    players |= _bots(runs[0]) if options.bots else {}
    names = [stored.path.resolve().name for stored in runs]
    if len({*names, *players}) < len(names) + len(players):
        names = [str(stored.path.resolve()) for stored in runs]
    for name, stored in zip(names, runs, strict=True):
        players[name] = _final_player(stored)
        if options.snapshots and (stored.path / "ancestors").is_dir():
            store = PolicyStore(stored.path / "ancestors")
            players[f"{name}/ancestors"] = store, _generations(store, options.snapshots)
        elif options.snapshots and stored.pool is None:
            warnings.warn(f"{stored.path} is not a league, so it has no snapshots", stacklevel=2)
        elif options.snapshots and stored.pool is not None:
            store = PolicyStore(stored.path / "pool", net=stored.net)
            players[f"{name}/pool"] = store, _spread(stored.pool, store, options.snapshots)
    return players


def _bots(stored: StoredRun) -> dict[str, Any]:
    """Bots that are named after teams each play only their own, so they enter as one player."""
    bots = env_bots(stored.env)
    if bots and bots.keys() == set(stored.starters.teams):
        return {"bots": bots}
    return {f"bot/{name}": bot for name, bot in bots.items()}


def _final_player(stored: StoredRun) -> dict[str, AnyPolicy]:
    """A team is played by the part named after it, which `assign` may have called otherwise."""
    if stored.layout is not None:
        return stored.policies
    parts: dict[str, AnyPolicy] = {}
    for agent, team in stored.starters.agents.items():
        for name, policy in stored.policies.items():
            plays_it = stored.policy_of(agent) in (name, family(name))
            if not (isinstance(policy, Policy) and plays_it):
                continue
            if parts.setdefault(variant(team, policy.spaces), policy) is not policy:
                raise SettingsError(
                    f"{stored.path} has several policies with equal spaces in the team {team!r}, "
                    "but a tournament gives a team one; use marl eval"
                )
    return parts | {name: p for name, p in stored.policies.items() if name not in parts}


def _spread(pool: Pool, store: PolicyStore, count: int) -> list[str]:
    """Snapshots of each side's first main, from its first to its last."""
    chosen = []
    for side in pool.layout.sides:
        own = [p.name for p in pool.side(side).players if p.line == "main" and p.name in store]
        chosen += _evenly(own, count)
    return chosen


def _generations(store: PolicyStore, count: int) -> list[str]:
    """Ancestors of each policy, from a founder to the latest."""
    by_policy: dict[str, list[str]] = {}
    for name in store:
        by_policy.setdefault(name.rpartition("@")[0], []).append(name)
    return [name for names in by_policy.values() for name in _evenly(names, count)]


def _evenly(names: Sequence[str], count: int) -> list[str]:
    places = np.linspace(0, len(names) - 1, min(count, len(names))).round().astype(int)
    return [names[place] for place in places]


def _plain(standings: Standings, names: Sequence[str]) -> dict[str, Any]:
    ratings, payoff = standings.ratings, standings.payoff
    return {
        "ratings": {
            name: {
                "elo": float(ratings[name]),
                "interval": [ratings[name].low, ratings[name].high],
                "games": ratings[name].games,
            }
            for name in names
        },
        "payoff": {
            a: {b: payoff.result(a, b)._asdict() for b in names if payoff.result(a, b).games}
            for a in names
        },
        "equilibrium": standings.equilibrium,
        "distinct_games": standings.distinct_games,
        "decided_by": standings.decided_by,
        "unrated": standings.unrated,
    }


def _show(standings: Standings, names: Sequence[str]) -> None:
    def cell(a: str, b: str) -> str:
        result = standings.payoff.result(a, b)
        return percent(result.win_rate if result.games else None)

    places = [str(place + 1) for place in range(len(names))]
    rows = ([n, a, *(cell(a, b) for b in names)] for n, a in zip(places, names, strict=True))
    shares = sorted(standings.equilibrium.items(), key=lambda pair: -pair[1])
    show(
        ratings_table({name: standings.ratings[name] for name in names}),
        "",
        "Each row's win rate against each column, with a draw as half a win:",
        "",
        table(["", "player", *places], rows, names=2),
        "",
        "Equilibrium, the mixture that is hardest to beat: "
        + ", ".join(f"{name} {percent(share)}" for name, share in shares if share >= 0.005),
        evidence_line(standings.distinct_games, standings.decided_by)
        + (f" Unrated: {standings.unrated:,}." if standings.unrated else ""),
    )
