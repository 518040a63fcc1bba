"""Games between fixed players, and tournaments of them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from marl.errors import SettingsError
from marl.league.equilibrium import equilibrium
from marl.league.layout import Layout, find_layout
from marl.league.lineups import LineupAssigner
from marl.league.members import Game, Member, member_of, stored_players
from marl.league.payoff import PayoffTable
from marl.league.ratings import Rating, fit_ratings
from marl.learners.communicator import Communicator
from marl.policies.store import PolicyStore, index_of
from marl.sampling.actor_table import ActorTable, check_policies, reads_infos
from marl.sampling.episodes import Episodes, Outcome
from marl.sampling.naming import Teams
from marl.sampling.rollout_loop import RolloutLoop
from marl.sampling.threads import torch_threads
from marl.settings.base import Count, convert, suggestion
from marl.settings.run import RunSettings
from marl.settings.run_config import Naming
from marl.training.evaluation import DEFAULT_MAX_TICKS
from marl.worlds import EnvSource, Worlds, open_worlds


@dataclass(frozen=True)
class Standings:
    """The result of a tournament."""

    payoff: PayoffTable
    ratings: dict[str, Rating]
    """Elo, with the first player at 0."""
    equilibrium: dict[str, float]
    """The mixture of players that is hardest to beat."""


def tournament(
    env: Any,
    players: Mapping[str, Any],
    *,
    games: int = 20,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    teams: Naming | None = None,
    outcome: Outcome | None = None,
    num_envs: int = 16,
    workers: int = 0,
    max_ticks: int | None = None,
) -> Standings:
    """Play every pair for at least `games` games, the same number in each seating.

    A player is a policy, a bot, or a dict of policies such as `marl.load` gives. A PolicyStore
    enters each of its snapshots as "<name>/<snapshot>", and `(store, [snapshots])` just those.
    """
    games = convert("games", games, Count)
    run = RunSettings(num_envs=num_envs, workers=workers, seed=seed, max_ticks=max_ticks)
    check_outcome(outcome)
    members = _entries(players)
    capacity = min((m.store.capacity for m in members if m.store is not None), default=2)
    infos = any(map(_reads_infos, members))
    worlds = open_worlds(EnvSource(env, env_args), run.num_envs, workers=run.workers, infos=infos)
    with closing(worlds), torch_threads(1):
        episodes = Episodes(run.num_envs, 0, run.num_envs, run.seed)
        layout, _ = find_layout(worlds, episodes, Teams(teams, worlds.teams), Communicator())
        for member in members:
            if not any(_seatings(layout, member, m) for m in members if m is not member):
                raise SettingsError(
                    f"{member.name!r} can play no game of {worlds.name} against the others: "
                    "check that its spaces are those of a whole team"
                )
        pairs = _pairs(members, capacity)
        payoff = play(
            worlds,
            episodes,
            layout,
            (game for a, b in pairs for game in repeated(_seatings(layout, a, b), games)),
            capacity=max(capacity, 2 * max(member.places for member in members)),
            teams=teams,
            outcome=outcome,
            max_ticks=run.max_ticks,
        )
    names = [member.name for member in members]
    return Standings(payoff, fit_ratings(payoff, names), equilibrium(payoff, names))


def check_outcome(outcome: object) -> None:
    if outcome is not None and not callable(outcome):
        raise SettingsError(f"outcome must be a function of an episode, not {outcome!r}")


def play(
    worlds: Worlds,
    episodes: Episodes,
    layout: Layout,
    games: Iterator[Game],
    *,
    capacity: int,
    teams: Naming | None,
    outcome: Outcome | None,
    max_ticks: int | None,
) -> PayoffTable:
    """Play each game to its end. The worlds are left ready for another call."""
    naming, actors = Teams(teams, worlds.teams), ActorTable(episodes.seed)
    assigner = LineupAssigner(actors, layout, naming, capacity, lambda: next(games, None), outcome)
    loop = RolloutLoop(
        worlds,
        episodes,
        assigner,
        teams=naming,
        max_ticks=max_ticks or DEFAULT_MAX_TICKS,
        keep_ids=True,
        keep_lives=outcome is not None,
    )
    with closing(assigner):
        while assigner.games or assigner.has_next_game():
            loop.tick()
    return assigner.results


def repeated(ways: list[Game], games: int) -> Iterable[Game]:
    """At least `games` games, equally many of each way."""
    return itertools.chain.from_iterable(itertools.repeat(ways, -(-games // max(len(ways), 1))))


def _seatings(layout: Layout, a: Member, b: Member) -> list[Game]:
    """Each way that they can play with one team to `a` and the rest to `b`, or the reverse."""
    lineups = [
        (home, {team: one if team == home else other for team in layout.teams})
        for one, other in ((a, b), (b, a))[: 1 if len(layout.teams) == 2 else 2]
        for home in layout.teams
    ]
    return [
        Game(home, members)
        for home, members in lineups
        if all(member.can_play(layout.teams[team]) for team, member in members.items())
    ]


def _pairs(members: Sequence[Member], capacity: int) -> Iterator[tuple[Member, Member]]:
    """A block stays in the cache while everyone later passes by it once."""
    block = max(capacity // max(1, *(member.places for member in members)) - 2, 1)
    for start in range(0, len(members), block):
        for later in range(start + 1, len(members)):
            for held in range(start, min(start + block, later)):
                yield members[held], members[later]


def _entries(players: Mapping[str, Any]) -> list[Member]:
    if not isinstance(players, Mapping) or not all(isinstance(name, str) for name in players):
        raise SettingsError(f"players must be a dict from names to players, not {players!r}")
    members: dict[str, Member] = {}
    for member in (member for entry in players.items() for member in _members(*entry)):
        if members.setdefault(member.name, member) is not member:
            raise SettingsError(f"two players are both named {member.name!r}")
    if len(members) < 2:
        raise SettingsError(f"a tournament needs two players or more, but has {len(members)}")
    return list(members.values())


def _members(name: str, player: Any) -> list[Member]:
    store, chosen = player if isinstance(player, tuple) and len(player) == 2 else (player, None)
    if not isinstance(store, PolicyStore):
        check_policies(player if isinstance(player, Mapping) else {name: player}, "players")
        return [member_of(name, player)]
    found = stored_players(index_of(store).entries())
    chosen = list(found if chosen is None else [chosen] if isinstance(chosen, str) else chosen)
    for key in chosen:
        if key not in found:
            hint = suggestion(key, found)
            raise SettingsError(f"the store at {store.path} has no snapshot {key!r}{hint}")
    return [Member(f"{name}/{key}", found[key], store) for key in chosen]


def _reads_infos(member: Member) -> bool:
    if member.store is None:
        return any(part.policy and reads_infos(part.policy) for part in member.parts)
    entries = index_of(member.store).entries()
    return any(entries[part.name].infos for part in member.parts)
