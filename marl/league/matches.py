"""Games between fixed players: tournaments, and filling in a league's payoff table."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from marl.errors import SettingsError
from marl.league.equilibrium import equilibrium
from marl.league.layout import Layout, survey
from marl.league.lineups import Game, LineupCast, Member, Part, member_of
from marl.league.payoff import PayoffTable
from marl.league.ratings import Rating, fit_ratings
from marl.learners.peers import Peers
from marl.policies.store import PolicyStore, index_of
from marl.sampling.cast import family
from marl.sampling.engine import Engine
from marl.sampling.episodes import Episodes, Outcome
from marl.sampling.naming import Teams
from marl.sampling.roster import Roster, check_policies, reads_infos
from marl.sampling.threads import torch_threads
from marl.settings.base import Count, convert
from marl.settings.recipe import Naming
from marl.settings.run import RunSettings
from marl.training.evaluation import DEFAULT_MAX_TICKS
from marl.worlds import EnvSource, Worlds, open_worlds


@dataclass(frozen=True)
class Standings:
    payoff: PayoffTable
    ratings: dict[str, Rating]
    """Elo, with the first player at 0."""
    equilibrium: dict[str, float]
    """The mixture of players that is hardest to beat."""


def seatings(layout: Layout, a: Member, b: Member) -> list[Game]:
    """Each way to give `a` one team and `b` the rest, and the other way round, that they can play."""

    def can_play(member: Member, team: str) -> bool:
        return all(member.part_for(team, spaces) for spaces in layout.teams[team])

    games = [
        Game(home, {team: one if team == home else other for team in layout.teams})
        for one, other in ((a, b), (b, a))[: 1 if len(layout.teams) == 2 else 2]
        for home in layout.teams
    ]
    return [game for game in games if all(can_play(m, team) for team, m in game.members.items())]


def play(
    worlds: Worlds,
    episodes: Episodes,
    layout: Layout,
    teams: Teams,
    games: Iterable[Game],
    capacity: int,
    outcome: Outcome | None,
    max_ticks: int | None,
) -> PayoffTable:
    queue, drawn_all = iter(games), False

    def draw() -> Game | None:
        nonlocal drawn_all
        game = next(queue, None)
        drawn_all = game is None
        return game

    cast = LineupCast(Roster(episodes.seed), layout, teams, capacity, draw, outcome)
    engine = Engine(
        worlds,
        episodes,
        cast,
        teams=teams,
        max_ticks=max_ticks or DEFAULT_MAX_TICKS,
        keep_ids=True,
        keep_lives=outcome is not None,
    )
    while cast.games or not drawn_all:
        engine.tick()
    return cast.results


def _pairs(members: Sequence[Member], capacity: int) -> Iterator[tuple[Member, Member]]:
    """A block stays in the cache while everyone later passes by it once."""
    block = max(capacity // max(1, *(member.places for member in members)) - 2, 1)
    for start in range(0, len(members), block):
        for later in range(start + 1, len(members)):
            for held in range(start, min(start + block, later)):
                yield members[held], members[later]


def _members(name: str, player: Any) -> list[Member]:
    store, chosen = player if isinstance(player, tuple) and len(player) == 2 else (player, None)
    if not isinstance(store, PolicyStore):
        check_policies(player if isinstance(player, Mapping) else {name: player}, "players")
        return [member_of(name, player)]
    found: dict[str, list[Part]] = {}
    for part, entry in index_of(store).entries().items():
        learner, at, count = part.rpartition("@")
        found.setdefault(f"{family(learner)}@{count}" if at else part, []).append(
            Part(part, entry.spaces)
        )
    if unknown := [key for key in chosen or () if key not in found]:
        raise SettingsError(f"the store at {store.path} has no snapshot {unknown[0]!r}")
    return [
        Member(f"{name}/{key}", found[key], store) for key in (found if chosen is None else chosen)
    ]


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
    members = [member for name, player in players.items() for member in _members(name, player)]
    if len(members) < 2:
        raise SettingsError(f"a tournament needs two players or more, but has {len(members)}")
    capacity = min((m.store.capacity for m in members if m.store is not None), default=2)
    # Whether a stored network reads infos cannot be known without loading it.
    infos = any(
        part.policy is None or reads_infos(part.policy) for m in members for part in m.parts
    )
    worlds = open_worlds(EnvSource(env, env_args), run.num_envs, workers=run.workers, infos=infos)
    with closing(worlds), torch_threads(1):
        episodes = Episodes(run.num_envs, 0, run.num_envs, run.seed)
        naming = Teams(teams, worlds.teams)
        layout, _ = survey(worlds, episodes, naming, Peers())
        for member in members:
            if not any(seatings(layout, member, other) for other in members if other is not member):
                raise SettingsError(
                    f"{member.name!r} can play no game of {worlds.name} against the others: "
                    "check that its spaces are those of a whole team"
                )
        schedule = (
            game
            for a, b in _pairs(members, capacity)
            for game in repeated(seatings(layout, a, b), games)
        )
        payoff = play(worlds, episodes, layout, naming, schedule, capacity, outcome, run.max_ticks)
    names = [member.name for member in members]
    return Standings(payoff, fit_ratings(payoff, names), equilibrium(payoff, names))


def repeated(ways: list[Game], games: int) -> Iterator[Game]:
    """At least `games` games, equally many of each way."""
    return itertools.chain.from_iterable(itertools.repeat(ways, -(-games // max(len(ways), 1))))
