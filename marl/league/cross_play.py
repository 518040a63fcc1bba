"""What each pairing of players earns together in a cooperative game."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.evaluation.arena import Arena
from marl.evaluation.evaluate import mean_over_lives
from marl.evaluation.layout import Layout
from marl.league.competitors import Competitor, Game
from marl.league.lineups import Scorer
from marl.league.matches import (
    capacity_for,
    open_matches,
    pairs_in_cache_order,
    play_games,
    repeated,
)
from marl.sampling.episodes import Episode, Episodes
from marl.settings.base import Count, convert
from marl.settings.per_policy import Naming
from marl.terminal import number, printable
from marl.worlds import EnvSource, Mask, Worlds

_Pairing = tuple[str, str]


@dataclass(frozen=True, repr=False)
class CrossPlay:
    """`returns[a][b]` is for games in which `a` holds one seat and `b` holds all the others.

    A pairing is left out if the two cannot fill the seats.
    """

    returns: dict[str, dict[str, float]]
    """The team's mean return, over every seat that `a` can take."""
    intervals: dict[str, dict[str, tuple[float, float]]]
    """95%, by Student's t."""
    games: dict[str, dict[str, int]]
    by_seat: dict[str, dict[str, dict[str, float]]]
    """The returns again, by the seat that `a` held."""

    def __repr__(self) -> str:
        def cell(a: str, b: str) -> str:
            if b not in self.returns[a]:
                return "-"
            mean, (_, high) = self.returns[a][b], self.intervals[a][b]
            return f"{number(mean)} +- {high - mean:.2g}"

        names = list(self.returns)
        rows = [["", *map(printable, names)]]
        rows += [[printable(a), *(cell(a, b) for b in names)] for a in names]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join(["The team's return for each pairing, with 95% intervals", *lines])


def cross_play(
    env: Any,
    players: Mapping[str, Any] | Sequence[Any],
    *,
    games: int = 40,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    mask: Mask | None = None,
    teams: Naming | None = None,
    num_envs: int = 16,
    workers: int | None = None,
    max_ticks: int | None = None,
    inherit: bool | None = None,
) -> CrossPlay:
    """Pair every player with each other one and with itself, for at least `games` games.

    Players take any form that `marl.league.tournament` takes. The team's return is all that a game
    paid, divided by the agents that it starts with: where all get one reward, it is that reward.
    """
    games = convert("games", games, Count)
    source = EnvSource(env, env_args, mask)
    run = {"num_envs": num_envs, "seed": seed, "max_ticks": max_ticks, "inherit": inherit}
    with open_matches(source, players, 1, teams, None, workers, **run) as (entered, arena, worlds):
        arena, count = replace(arena, finds_partners=False), arena.run.num_envs
        layout = arena.layout_in(worlds, Episodes(count, 0, count, arena.run.seed))
        table = play_pairings(arena, worlds, layout, entered, games)
    for name in (name for name, row in table.returns.items() if not row):
        raise SettingsError(
            f"{name!r} can play no game of {worlds.name}: check that its spaces are those of one "
            f"of the seats {list(layout.teams)}, and that someone can play the others"
        )
    return table


def play_pairings(
    arena: Arena,
    worlds: Worlds,
    layout: Layout,
    players: Sequence[Competitor],
    games: int,
) -> CrossPlay:
    """In the arena's number of worlds, which are open already."""
    pairs = [*((player, player) for player in players), *pairs_in_cache_order(players)]
    if len(layout.teams) > 2:  # With two seats, both orders of a pair are the same games.
        pairs = [own for a, b in pairs for own in dict.fromkeys([(a, b), (b, a)])]
    scorer, count = _TeamReturns(arena), arena.run.num_envs
    play_games(
        worlds,
        Episodes(count, 0, count, arena.run.seed),
        layout,
        (game for a, b in pairs for game in repeated(_seatings(layout, a, b), games)),
        capacity=capacity_for(players),
        teams=arena.teams,
        scorer=scorer,
        max_ticks=arena.max_ticks,
        keep_lives=True,
        inherit=arena.run.inherit,
    )
    if scorer.cut and not arena.run.max_ticks:
        words = f"{scorer.cut} episodes were cut at {arena.max_ticks} ticks; set max_ticks"
        scorer.referee.warn_once("cut", words)
    return _summary([player.name for player in players], layout, scorer.returns)


def _seatings(layout: Layout, a: Competitor, b: Competitor) -> list[Game]:
    own, others = _seats(layout, a), _seats(layout, b)
    return [
        Game(home, {team: a if team == home else b for team in layout.teams})
        for home in own
        if {*others, home} == layout.teams.keys()
    ]


def _seats(layout: Layout, player: Competitor) -> list[str]:
    """A script fits any spaces, so one that is named after some seats takes only these."""
    if player.sides:
        return [team for side in player.sides for team in layout.sides[side]]
    able = [team for team in layout.teams if player.can_play(team, layout.teams)]
    named = {named.team for named in player.policies}
    return [team for team in able if team in named] if named <= layout.teams.keys() else able


class _TeamReturns(Scorer):
    def __init__(self, arena: Arena) -> None:
        super().__init__(arena.referee())
        self.returns: dict[Game, list[float]] = defaultdict(list)
        self.cut, self._keep_alive = 0, arena.keep_alive

    def record(self, game: Game, episode: Episode) -> None:
        self._keep_alive()
        self.cut += episode.cut
        if not episode.broken:
            founders = sum(not life["born"] for life in episode.lives)
            self.returns[game].append(sum(episode.returns.values()) / max(founders, 1))


def _summary(names: list[str], layout: Layout, played: Mapping[Game, list[float]]) -> CrossPlay:
    pooled: dict[_Pairing, list[float]] = defaultdict(list)
    seated: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for game, returns in played.items():
        other = next(team for team in layout.teams if team != game.home)
        a, b = game.players[game.home].name, game.players[other].name
        views = (
            [(game.home, a, b), (other, b, a)] if len(layout.teams) == 2 else [(game.home, a, b)]
        )
        for view in views:
            seated[view] += returns
        for pairing in {view[1:] for view in views}:
            pooled[pairing] += returns
    means = {pair: mean_over_lives([*np.c_[own]], len(own)) for pair, own in pooled.items()}

    def by_name(cells: Mapping[_Pairing, Any]) -> dict[str, dict[str, Any]]:
        return {a: {b: cells[a, b] for b in names if (a, b) in cells} for a in names}

    return CrossPlay(
        returns=by_name({pair: mean for pair, (mean, _) in means.items()}),
        intervals=by_name({pair: (m - half, m + half) for pair, (m, half) in means.items()}),
        games=by_name({pair: len(own) for pair, own in pooled.items()}),
        by_seat={
            seat: by_name({key[1:]: fmean(own) for key, own in seated.items() if key[0] == seat})
            for seat in layout.teams
        },
    )
