"""Games between fixed players, and tournaments of them."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError
from marl.evaluation.referee import (
    DEFAULT_MAX_TICKS,
    Outcome,
    Referee,
    ResultWarning,
    check_outcome,
    game_key,
)
from marl.league.equilibrium import equilibrium
from marl.league.layout import Layout, find_layout
from marl.league.lineups import LineupAssigner
from marl.league.opponents import fixed_player
from marl.league.payoff import PayoffTable
from marl.league.players import Game, Player, stored_players
from marl.league.ratings import Rating, fit_ratings
from marl.policies.store import PolicyStore, index_of
from marl.sampling.actor_table import check_policies
from marl.sampling.episodes import Episode, Episodes
from marl.sampling.naming import Teams
from marl.sampling.rollout_loop import RolloutLoop
from marl.sampling.threads import torch_threads
from marl.settings.base import Count, convert, suggestion
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource, Worlds, open_worlds
from marl.worlds.mask_choice import Mask


@dataclass(frozen=True)
class Standings:
    """The result of a tournament."""

    payoff: PayoffTable
    ratings: dict[str, Rating]
    """Elo, with the first player at 0."""
    equilibrium: dict[str, float]
    """The mixture of players that is hardest to beat."""
    distinct_games: int
    """Games that were no repeat of another with the same players in the same seats."""
    unrated: int
    """Games that gave no result."""
    decided_by: dict[str, int]
    """Games by what named the winner: "function" (your `outcome`), "env" or "rewards"."""


def tournament(
    env: Any,
    players: Mapping[str, Any],
    *,
    games: int = 20,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    mask: Mask | None = None,
    teams: Naming | None = None,
    outcome: Outcome | None = None,
    num_envs: int = 16,
    workers: int = 0,
    max_ticks: int | None = None,
    inherit: bool = False,
) -> Standings:
    """Play every pair for at least `games` games, the same number in each seating.

    A player is a policy, a bot, or a dict of policies such as `marl.load` gives. A PolicyStore
    enters each of its snapshots as "<name>/<snapshot>", and `(store, [snapshots])` just those.
    """
    games = convert("games", games, Count)
    run = RunSettings(
        num_envs=num_envs, workers=workers, seed=seed, max_ticks=max_ticks, inherit=inherit
    )
    check_outcome(outcome)
    entered = _entries(players)
    capacity = min((m.store.capacity for m in entered if m.store is not None), default=2)
    infos = any(map(_reads_infos, entered))
    worlds = open_worlds(
        EnvSource(env, env_args, mask), run.num_envs, workers=run.workers, infos=infos
    )
    with closing(worlds), torch_threads(1):
        episodes = Episodes(run.num_envs, 0, run.num_envs, run.seed)
        layout, _ = find_layout(worlds, episodes, Teams(teams, worlds.teams), Communicator())
        for player in entered:
            if not any(_seatings(layout, player, m) for m in entered if m is not player):
                raise SettingsError(
                    f"{player.name!r} can play no game of {worlds.name} against the others: "
                    "check that its spaces are those of a whole team, and that someone "
                    "can play the other teams"
                )
        pairs = _pairs(entered, capacity)
        referee = Referee(worlds.name, outcome, None if run.max_ticks else DEFAULT_MAX_TICKS)
        matches = play(
            worlds,
            episodes,
            layout,
            (game for a, b in pairs for game in repeated(_seatings(layout, a, b), games)),
            capacity=max(capacity, 2 * max(player.places for player in entered)),
            teams=teams,
            referee=referee,
            max_ticks=run.max_ticks or DEFAULT_MAX_TICKS,
            keep_lives=True,
            inherit=run.inherit,
        )
    names = [player.name for player in entered]
    payoff, unrated = matches.scorer.take(Communicator())
    ratings = fit_ratings(_without_repeats(payoff, matches.played, games), names)
    for name, rating in ratings.items():
        rating.games = sum(payoff.result(name, other).games for other in payoff.opponents(name))
    distinct = sum(map(len, matches.played.values()))
    shares = equilibrium(payoff, names)
    return Standings(payoff, ratings, shares, distinct, unrated, dict(referee.decided_by))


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
    """Notes how many distinct games each line-up gave."""

    played: dict[Game, set[int]]

    def record(self, world: int, game: Game, episode_of: Callable[[int], Episode]) -> None:
        episode = episode_of(world)
        self.scorer.record(game, episode)
        self.played.setdefault(game, set()).add(game_key(episode))


def play(
    worlds: Worlds,
    episodes: Episodes,
    layout: Layout,
    games: Iterator[Game],
    *,
    capacity: int,
    teams: Naming | None,
    referee: Referee,
    max_ticks: int,
    keep_lives: bool,
    inherit: bool,
) -> _Matches:
    """Play each game to its end. The worlds are left ready for another call."""
    naming = Teams(teams, worlds.teams)

    def make_assigner(loop: RolloutLoop) -> _Matches:
        return _Matches(loop.actors, layout, naming, capacity, lambda: next(games, None), referee)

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
    assigner.played = {}
    with closing(assigner):
        while assigner.games or assigner.has_next_game():
            loop.tick()
    return assigner


def repeated(ways: list[Game], games: int) -> Iterable[Game]:
    """At least `games` games, equally many of each way."""
    return itertools.chain.from_iterable(itertools.repeat(ways, -(-games // max(len(ways), 1))))


def _seatings(layout: Layout, a: Player, b: Player) -> list[Game]:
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


def _pairs(players: Sequence[Player], capacity: int) -> Iterator[tuple[Player, Player]]:
    """A block stays in the cache while everyone later passes by it once."""
    block = max(capacity // max(1, *(player.places for player in players)) - 2, 1)
    for start in range(0, len(players), block):
        for later in range(start + 1, len(players)):
            for held in range(start, min(start + block, later)):
                yield players[held], players[later]


def _entries(players: Mapping[str, Any]) -> list[Player]:
    if not isinstance(players, Mapping) or not all(isinstance(name, str) for name in players):
        raise SettingsError(f"players must be a dict from names to players, not {players!r}")
    entered: dict[str, Player] = {}
    for player in (player for entry in players.items() for player in _players_of(*entry)):
        if entered.setdefault(player.name, player) is not player:
            raise SettingsError(f"two players are both named {player.name!r}")
    if len(entered) < 2:
        raise SettingsError(f"a tournament needs two players or more, but has {len(entered)}")
    return list(entered.values())


def _players_of(name: str, player: Any) -> list[Player]:
    store, chosen = player if isinstance(player, tuple) and len(player) == 2 else (player, None)
    if not isinstance(store, PolicyStore):
        check_policies(player if isinstance(player, Mapping) else {name: player}, "players")
        return [fixed_player(name, player)]
    found = stored_players(index_of(store).entries())
    chosen = list(found if chosen is None else [chosen] if isinstance(chosen, str) else chosen)
    for key in chosen:
        if key not in found:
            hint = suggestion(key, found)
            raise SettingsError(f"the store at {store.path} has no snapshot {key!r}{hint}")
    return [Player(f"{name}/{key}", "snapshot", found[key], store) for key in chosen]


def _reads_infos(player: Player) -> bool:
    if player.store is None:
        return any(part.policy and part.policy.needs_infos for part in player.parts)
    entries = index_of(player.store).entries()
    return any(entries[part.name].infos for part in player.parts)
