"""Tournaments: games between fixed players."""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, cast

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError
from marl.evaluation.arena import Arena, arena_for
from marl.evaluation.layout import Layout
from marl.evaluation.players import as_roster, name_players
from marl.evaluation.referee import Outcome, ResultWarning, game_key
from marl.evaluation.seating import Roster
from marl.league.competitors import Competitor, Game, stored_competitors
from marl.league.equilibrium import equilibrium
from marl.league.lineups import LineupAssigner, Scorer
from marl.league.opponents import fixed_competitor
from marl.league.payoff import PayoffTable
from marl.league.ratings import Rating, fit_ratings
from marl.policies.store import PolicyStore, index_of
from marl.sampling.episodes import Episode as Episode  # For `marl.league.Episode`.
from marl.sampling.episodes import Episodes
from marl.sampling.naming import Teams
from marl.sampling.rollout_loop import RolloutLoop
from marl.sampling.threads import torch_threads
from marl.settings.base import Count, convert, suggestion
from marl.settings.per_policy import Naming
from marl.worlds import EnvSource, Mask, Worlds, open_worlds


@dataclass(frozen=True)
class Standings:
    """The result of a tournament."""

    payoff: PayoffTable
    ratings: dict[str, Rating]
    """Elo, with the first player at 0."""
    equilibrium: dict[str, float]
    """The mixture of players that is hardest to beat."""
    distinct_games: int
    """The number of different games, counted separately for each pairing and seating."""
    unrated: int
    """Games that gave no result."""
    decided_by: dict[str, int]
    """Games by what named the winner: "function" (your `outcome`), "env" or "rewards"."""
    returns: dict[str, dict[str, float]] = field(default_factory=dict)
    """By player, then by the team that it played: that team's mean return in a game."""
    no_winner: str = ""
    """Why no game has a winner, if none has. There are then no payoffs and no ratings."""


def tournament(
    env: Any,
    players: Mapping[str, Any] | Sequence[Any],
    *,
    games: int = 20,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    mask: Mask | None = None,
    teams: Naming | None = None,
    outcome: Outcome | None = None,
    num_envs: int = 16,
    workers: int | None = None,
    max_ticks: int | None = None,
    inherit: bool | None = None,
) -> Standings:
    """Play every pair for at least `games` games, the same number in each seating.

    A player is a policy, a dict of them, a bot, a run or its path. A PolicyStore enters each of its
    snapshots as "<name>/<snapshot>", and `(store, [snapshots])` just those. `teams` and `inherit`
    default to those of the first run that has any.
    """
    games = convert("games", games, Count)
    source = EnvSource(env, env_args, mask)
    run = {"num_envs": num_envs, "seed": seed, "max_ticks": max_ticks, "inherit": inherit}
    opened = open_matches(source, players, 2, teams, outcome, workers, **run)
    with opened as (entered, arena, worlds):
        matches = _round_robin(arena, worlds, entered, games)
        if matches.scorer.referee.parted:
            matches = _round_robin(arena.restart_apart(), worlds, entered, games)
    names, results = [player.name for player in entered], matches.scorer.take(Communicator())
    payoff, no_winner = results.pairs, "" if results.rated_by else results.no_winner
    ratings = (
        {} if no_winner else fit_ratings(_without_repeats(payoff, matches.played, games), names)
    )
    for name, rating in ratings.items():
        rating.games = sum(payoff.result(name, other).games for other in payoff.opponents(name))
    return Standings(
        payoff=payoff,
        ratings=ratings,
        equilibrium={} if no_winner else equilibrium(payoff, names),
        distinct_games=sum(map(len, matches.played.values())),
        unrated=results.unrated,
        decided_by=matches.scorer.referee.decided_by,
        returns={
            n: {t: fmean(own) for t, own in sorted(matches.returns[n].items())} for n in names
        },
        no_winner=no_winner,
    )


def _round_robin(arena: Arena, worlds: Worlds, entered: list[Competitor], games: int) -> "_Matches":
    episodes = Episodes(arena.run.num_envs, 0, arena.run.num_envs, arena.run.seed)
    layout = arena.layout_in(worlds, episodes)
    for player in entered:
        if not any(_seatings(layout, player, other) for other in entered if other is not player):
            raise SettingsError(
                f"{player.name!r} can play no game of {worlds.name} against the others: "
                "check that its spaces are those of a whole team, and that someone "
                "can play the other teams"
            )
    pairs = pairs_in_cache_order(entered)
    swap = all(player.can_play(team, layout.teams) for player in entered for team in layout.teams)
    return play_games(
        worlds,
        episodes,
        layout,
        (game for a, b in pairs for game in repeated(_seatings(layout, a, b), games)),
        capacity=capacity_for(entered),
        teams=layout.naming,
        scorer=Scorer(arena.referee(layout, sides_swap=swap), whole_games=True),
        max_ticks=arena.max_ticks,
        keep_lives=True,
        inherit=arena.run.inherit,
    )


def _without_repeats(payoff: PayoffTable, played: dict[Game, set[int]], games: int) -> PayoffTable:
    """A pair that plays one game over and over in each seating has shown only that game."""
    by_pair: dict[frozenset[str], list[int]] = {}
    for game, keys in played.items():
        by_pair.setdefault(frozenset(p.name for p in game.players.values()), []).append(len(keys))
    rows, repeating = [], []
    for a, b, result in payoff.pairs():
        distinct = by_pair[frozenset((a, b))]
        repeats = -(-games // len(distinct)) if max(distinct) == 1 else 1
        rows.append(
            [a, b, *(-(-count // repeats) for count in result[:3]), result.margin / repeats]
        )
        if repeats > 1:
            repeating.append(f"{a!r} and {b!r}")
    if repeating:
        others = f" (as did {len(repeating) - 1:,} more pairs)" if len(repeating) > 1 else ""
        warnings.warn(
            f"{repeating[0]} played only 1 distinct game in each seating{others}, so the "
            "ratings count that game once",
            ResultWarning,
            stacklevel=3,
        )
    return PayoffTable.from_json(rows)


class _Matches(LineupAssigner):
    played: dict[Game, set[int]]
    """The distinct games of each line-up."""
    returns: dict[str, dict[str, list[float]]]
    """By competitor and team."""

    def record(self, world: int, game: Game, episode_of: Callable[[int], Episode]) -> None:
        episode = episode_of(world)
        self.scorer.record(game, episode)
        self.played.setdefault(game, set()).add(game_key(episode))
        for team in () if episode.broken else game.players.keys() & episode.returns.keys():
            self.returns[game.players[team].name][team].append(episode.returns[team])


def play_games(
    worlds: Worlds,
    episodes: Episodes,
    layout: Layout,
    games: Iterator[Game],
    *,
    capacity: int,
    teams: Naming | None,
    scorer: Scorer,
    max_ticks: int,
    keep_lives: bool,
    inherit: bool,
) -> _Matches:
    """Play each game to its end. The worlds are left ready for another call."""
    naming = Teams(teams, worlds.teams)

    def make_assigner(loop: RolloutLoop) -> _Matches:
        return _Matches(loop.actors, layout, naming, capacity, lambda: next(games, None), scorer)

    loop = RolloutLoop(
        worlds,
        episodes,
        make_assigner,
        teams=naming,
        max_ticks=max_ticks,
        inherit=inherit,
        keep_ids=True,
        keep_lives=keep_lives,
    )
    assigner = cast(_Matches, loop.assigner)
    assigner.played, assigner.returns = {}, defaultdict(lambda: defaultdict(list))
    with closing(assigner):
        while assigner.games or assigner.has_next_game():
            loop.tick()
    return assigner


def repeated(ways: list[Game], games: int) -> Iterable[Game]:
    """At least `games` games, equally many of each way."""
    return itertools.chain.from_iterable(itertools.repeat(ways, -(-games // max(len(ways), 1))))


def _seatings(layout: Layout, a: Competitor, b: Competitor) -> list[Game]:
    """Each way that they can play with one team to `a` and the rest to `b`, or the reverse."""
    lineups = [
        (home, {team: one if team == home else other for team in layout.teams})
        for one, other in ((a, b), (b, a))[: 1 if len(layout.teams) == 2 else 2]
        for home in layout.teams
    ]
    return [
        Game(home, players)
        for home, players in lineups
        if all(player.can_play(team, layout.teams) for team, player in players.items())
    ]


def capacity_for(players: Sequence[Competitor]) -> int:
    """That of their smallest store, but enough for any two of them to meet."""
    smallest = min((each.store.capacity for each in players if each.store is not None), default=2)
    return max(smallest, 2 * max(player.places for player in players))


def pairs_in_cache_order(players: Sequence[Competitor]) -> Iterator[tuple[Competitor, Competitor]]:
    """Every pair, in an order that keeps a block of players cached while it meets the others."""
    block = max(capacity_for(players) // max(1, *(player.places for player in players)) - 2, 1)
    for start in range(0, len(players), block):
        for later in range(start + 1, len(players)):
            for held in range(start, min(start + block, later)):
                yield players[held], players[later]


@contextmanager
def open_matches(
    source: EnvSource,
    players: Any,
    fewest: Literal[1, 2],
    teams: Naming | None,
    outcome: Outcome | None,
    workers: int | None,
    **run: Any,
) -> Iterator[tuple[list[Competitor], Arena, Worlds]]:
    """Enter a user's players, of which there must be at least `fewest`, and open their worlds."""
    entered, rosters = _enter_players(players, source)
    if len(entered) < fewest:
        needed = "one player" if fewest == 1 else "two players"
        raise SettingsError(f"players must hold {needed} or more, but has {len(entered)}")
    arena = arena_for(source, rosters, teams, outcome, workers, **run)
    infos = any(map(_reads_infos, entered)) or any(roster.needs_infos for roster in rosters)
    worlds = open_worlds(source, arena.run.num_envs, workers=arena.run.workers, infos=infos)
    with closing(worlds), torch_threads(1):
        yield entered, arena, worlds


def _enter_players(players: Any, source: EnvSource) -> tuple[list[Competitor], list[Roster]]:
    named = name_players(players)
    if not all(isinstance(name, str) for name in named):
        raise SettingsError(f"players must be a list, or a dict by name, not {players!r}")
    entered, rosters = [], []
    for name, player in named.items():
        store, chosen = player if isinstance(player, tuple) and len(player) == 2 else (player, None)
        if isinstance(store, PolicyStore):
            entered += _snapshots(name, store, chosen)
        else:
            rosters.append(as_roster(player, source, name=name, argument=f"players[{name!r}]"))
            entered.append(fixed_competitor(rosters[-1]))
    for name, count in Counter(player.name for player in entered).items():
        if count > 1:
            raise SettingsError(f"two players are both named {name!r}")
    return entered, rosters


def _snapshots(name: str, store: PolicyStore, chosen: Any) -> list[Competitor]:
    found = stored_competitors(index_of(store).entries())
    chosen = list(found if chosen is None else [chosen] if isinstance(chosen, str) else chosen)
    for key in chosen:
        if key not in found:
            hint = suggestion(key, found)
            raise SettingsError(f"the store at {store.path} has no snapshot {key!r}{hint}")
    return [Competitor(f"{name}/{key}", "snapshot", found[key], store) for key in chosen]


def _reads_infos(player: Competitor) -> bool:
    if player.store is None:
        return False
    entries = index_of(player.store).entries()
    return any(entries[named.name].infos for named in player.policies)
