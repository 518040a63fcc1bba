"""Play a fixed number of episodes, without learning."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.evaluation.arena import Arena, arena_for
from marl.evaluation.intervals import t_quantile, wilson_interval
from marl.evaluation.layout import PARTNERS
from marl.evaluation.partners import SharedRewards
from marl.evaluation.players import as_roster, whole_roster
from marl.evaluation.referee import Outcome, Referee, ResultWarning, game_key, won_and_drawn
from marl.evaluation.seating import Roster
from marl.sampling.episodes import Episode, LifeRecord
from marl.settings.base import Count, convert
from marl.settings.per_policy import Naming
from marl.worlds import EnvSource, Mask

Games = list[tuple[Episode, Mapping[str, float] | None]]
"""The episodes of one line-up, with their scores. None for a game that nobody could judge."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Results by policy name. Intervals are 95%, and treat episodes, not lives, as independent."""

    episodes: int
    mean_return: dict[str, float]
    """The mean return of the policy's lives."""
    return_interval: dict[str, tuple[float, float]]
    win_rate: dict[str, float]
    """The share of its games that the policy won outright. Empty unless winners can be named."""
    draw_rate: dict[str, float]
    win_interval: dict[str, tuple[float, float]]
    lives: list[LifeRecord]
    """A dict per life: world, episode, agent, policy, team, return, length and ended; its number
    `life`, its `parent`'s or None, and the ticks of the episode at which it was `born` and `died`.
    """
    distinct_games: int
    """The number of different episodes. If all are one game, intervals count it once."""
    decided_by: dict[str, int]
    """Episodes by what named the winner: "function" (your `outcome`), "env" or "rewards"."""
    episode_return: dict[str, float] = field(default_factory=dict)
    """The summed reward of the policy's agents in an episode, on average."""
    population: dict[str, float] = field(default_factory=dict)
    """The policy's living agents, on average over all ticks."""
    games: dict[str, int] = field(default_factory=dict)
    """The number of games that each win rate is based on."""
    no_winner: str = ""
    """Why the teams' summed rewards name no winner, if they were needed and do not."""
    by_team: dict[str, "Evaluation"] = field(default_factory=dict)
    """With `against`: the games on each team, with the opponent's name in brackets."""

    def __repr__(self) -> str:
        return (
            f"Evaluation(episodes={self.episodes}, mean_return={self.mean_return}, "
            f"win_rate={self.win_rate}, distinct_games={self.distinct_games}, "
            f"decided_by={self.decided_by})"
        )


def evaluate(
    env: Any,
    policies: Any,
    assign: Naming | None = None,
    *,
    against: Any = None,
    episodes: int = 100,
    seed: int = 0,
    greedy: bool = False,
    env_args: Mapping[str, Any] | None = None,
    mask: Mask | None = None,
    teams: Naming | None = None,
    outcome: Outcome | None = None,
    num_envs: int = 16,
    workers: int | None = None,
    max_ticks: int | None = None,
    inherit: bool | None = None,
) -> Evaluation:
    """`policies` and `against` are players: a policy, a dict of them, a bot, a run or its path.

    With `against`, the player has each team in turn for `episodes` episodes, and the opponent has
    the others. Episodes are truncated after `max_ticks`: by default 1,000, with a warning. With
    `inherit`, a child plays its parent's policy and joins its team. A run brings its own `assign`,
    `teams` and `inherit`.
    """
    episodes = convert("episodes", episodes, Count)
    greedy = convert("greedy", greedy, bool)
    source = EnvSource(env, env_args, mask)
    if against is None:
        roster = whole_roster(policies, assign, source)
    else:
        roster = as_roster(policies, source, assign=assign, argument="policies")
    run = {"num_envs": num_envs, "seed": seed, "max_ticks": max_ticks, "inherit": inherit}
    arena = arena_for(source, [roster], teams, outcome, workers, episodes, **run)
    if against is None:
        return play_alone(arena, roster, episodes, greedy)[0]
    opponent = as_roster(against, source, argument="against")
    return play_against(arena, roster, [opponent], episodes, greedy)[0]


def play_alone(
    arena: Arena, roster: Roster, episodes: int, greedy: bool
) -> tuple[Evaluation, list[Episode]]:
    """The player has every agent."""
    played = arena.play(arena.open_loop(roster, greedy=greedy, episodes=episodes))
    if arena.teams is None:
        played = [_each_on_its_own(episode, arena.run.inherit) for episode in played]
    referee = arena.referee(sides_swap=len(roster) == 1)
    if arena.teams is None and arena.outcome is None:
        _join_partners(played, referee)
    (games,) = _judged([played], referee)
    # Teams that share one reward are one team, which needs no winner.
    referee.warn(of_no_winner=not referee.sums.shared)
    return summarise([games], referee, warn=True), played


def play_against(
    arena: Arena, roster: Roster, opponents: Sequence[Roster], episodes: int, greedy: bool
) -> tuple[Evaluation, list[Evaluation]]:
    """The player has each of its teams in turn. Returns all its games, and those by opponent."""
    layout, teams = arena.layout, own_teams(arena, roster)
    opponents = [opponent.without_fixed() for opponent in opponents]
    lineups = [(other, team) for other in opponents for team in teams_against(arena, other, teams)]
    played = [
        arena.play(arena.open_loop(roster, other, team, greedy=greedy, episodes=episodes))
        for other, team in lineups
    ]
    referee = arena.referee(layout, sides_swap=layout.symmetric and len(teams) == len(layout.teams))
    judged = list(zip(lineups, _judged(played, referee), strict=True))
    if referee.parted:
        return play_against(arena.restart_apart(), roster, opponents, episodes, greedy)
    referee.warn(of_no_winner=not referee.sums.shared)  # The opponent may be a partner.
    labels, results = [f"({opponent.name})" for opponent in opponents], []
    for opponent in opponents:
        own = {team: games for (other, team), games in judged if other is opponent}
        by_team = {team: summarise([games], referee, warn=True) for team, games in own.items()}
        results.append(replace(summarise([*own.values()], referee, labels), by_team=by_team))
    every = [games for _, games in judged]
    pooled = results[0] if len(results) == 1 else summarise(every, referee, labels)
    return pooled, results


def own_teams(arena: Arena, roster: Roster) -> list[str]:
    if not (teams := roster.own_teams(arena.layout)):
        raise SettingsError(
            f"{roster.name!r} can play no team of {arena.source.name}: its policies "
            f"{list(roster)} do not have the spaces of any of {list(arena.layout.teams)}"
        )
    return teams


def teams_against(arena: Arena, opponent: Roster, teams: Sequence[str]) -> list[str]:
    """Those of a player's teams in which the opponent can play all the others."""
    lacking = [
        (team, spaces)
        for team, kinds in arena.layout.teams.items()
        for spaces in kinds
        if not opponent.fitting(spaces)
    ]
    if not (able := [team for team in teams if all(team == other for other, _ in lacking)]):
        team, spaces = next(pair for pair in lacking if pair[0] != teams[0])
        raise SettingsError(
            f"the opponent {opponent.name!r} cannot play the team {team!r}: none of its policies "
            f"{list(opponent)} has {spaces}"
        )
    return able


def _each_on_its_own(episode: Episode, inherit: bool) -> Episode:
    """As in a league: where several policies play ids like player_1, each agent is a team."""
    if len(episode.returns) == 1 < len({life["policy"] for life in episode.lives}):
        episode.returns = defaultdict(float)
        teams: dict[int | None, str] = {}
        for life in sorted(episode.lives, key=lambda life: life["life"]):  # Parents come first.
            inherited = teams.get(life["parent"]) if inherit else None
            life["team"] = teams[life["life"]] = inherited or str(life["agent"])
            episode.returns[life["team"]] += life["return"]
        episode._team_of = {team: team for team in episode.returns}
        episode._count_lives()
    return episode


def _join_partners(episodes: Sequence[Episode], referee: Referee) -> None:
    """Join the teams that shared a reward in these episodes.

    With no opponent the teams seat nobody, so the random games of `find_partners` are spared.
    """
    teams = list(episodes[0].returns)
    if len(teams) < 3 or any(episode.returns.keys() != {*teams} for episode in episodes):
        return
    shared = SharedRewards(teams)
    for episode in episodes:
        shared.add(episode, referee.env_scores(episode))
    groups = [group for group in shared.partners() if len(group) < len(teams)]
    joined = {team: PARTNERS.join(group) for group in groups for team in group}
    for episode in episodes if joined else ():
        scores, returns = referee.env_scores(episode), defaultdict[str, float](float)
        for team, total in episode.returns.items():
            returns[joined.get(team, team)] += total
        for life in episode.lives:
            life["team"] = joined.get(life["team"], life["team"])
        if episode.scores is not None:
            episode.scores = {joined.get(team, team): score for team, score in scores.items()}
        episode.returns, episode._team_of = dict(returns), {}
        episode._count_lives()


def _judged(played: Sequence[Sequence[Episode]], referee: Referee) -> list[Games]:
    scores = iter(referee.judge([episode for episodes in played for episode in episodes]))
    return [[(episode, next(scores)) for episode in episodes] for episodes in played]


def summarise(
    lineups: Sequence[Games], referee: Referee, left_out: Sequence[str] = (), warn: bool = False
) -> Evaluation:
    """Each mean is over the line-ups in which the policy played. With `warn`, repeats are named."""
    returns: dict[str, list[list[float]]] = defaultdict(list)
    results: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    episodes_of, ticks_of, lived, evidence = (Counter[str]() for _ in range(4))
    decided_by, distinct = Counter[str](), 0
    for games in lineups:
        names: dict[str, None] = {}
        for episode, scores in games:
            lives_of: dict[str, list[LifeRecord]] = defaultdict(list)
            for life in episode.lives:
                if life["policy"] is not None and life["policy"] not in left_out:
                    lives_of[life["policy"]].append(life)
            decided_by[referee.way(episode)] += bool(scores)
            for name, lives in lives_of.items():
                names[name], teams = None, {life["team"] for life in lives}
                returns[name].append([life["return"] for life in lives])
                lived[name] += sum(life["died"] - life["born"] for life in lives)
                # A game that nobody could judge was not won either.
                if scores is None or teams & scores.keys():
                    results[name].append(won_and_drawn(scores or {}, teams))
        distinct += (own := len({game_key(episode) for episode, _ in games}))
        for name in names:
            episodes_of[name] += len(games)
            ticks_of[name] += sum(episode.ticks for episode, _ in games)
            evidence[name] += len(games) if own > 1 else 1
    episodes = [episode for games in lineups for episode, _ in games]
    if warn and distinct == 1 < len(episodes):
        warnings.warn(
            f"the {len(episodes)} episodes were only 1 distinct game, so the intervals count it "
            "once; for more evidence, vary the start or sample the actions",
            ResultWarning,
            stacklevel=4,
        )
    results = results if decided_by.total() else {}
    means = {name: mean_over_lives(own, evidence[name]) for name, own in returns.items()}
    wins = {name: fmean(won for won, _ in own) for name, own in results.items()}
    return Evaluation(
        episodes=len(episodes),
        mean_return={name: mean for name, (mean, _) in means.items()},
        return_interval={name: (mean - half, mean + half) for name, (mean, half) in means.items()},
        win_rate=wins,
        draw_rate={name: fmean(drawn for _, drawn in own) for name, own in results.items()},
        win_interval={
            name: wilson_interval(rate, min(len(results[name]), evidence[name]))
            for name, rate in wins.items()
        },
        lives=_numbered_through(lineups),
        distinct_games=distinct,
        decided_by=dict(+decided_by),
        episode_return={n: sum(map(sum, own)) / episodes_of[n] for n, own in returns.items()},
        population={name: lived[name] / max(ticks_of[name], 1) for name in returns},
        games={name: len(own) for name, own in results.items()},
        no_winner=referee.no_winner,
    )


def _numbered_through(lineups: Sequence[Games]) -> list[LifeRecord]:
    """Each line-up counts its lives and episodes from 0. Here it goes on from the one before."""
    lives: list[LifeRecord] = []
    next_life = next_episode = 0
    for games in lineups:
        own = [life.copy() for episode, _ in games for life in episode.lives]
        for life in own:
            life["life"] += next_life
            life["episode"] += next_episode
            if life["parent"] is not None:
                life["parent"] += next_life
        next_life = max((life["life"] + 1 for life in own), default=next_life)
        next_episode = max((life["episode"] + 1 for life in own), default=next_episode)
        lives += own
    return lives


def mean_over_lives(by_episode: list[list[float]], evidence: int) -> tuple[float, float]:
    """The mean and its interval's half-width, by the delta method for a ratio of sums.

    `evidence` is the number of episodes that count, where the others repeat them.
    """
    totals, counts = np.array([[sum(values), len(values)] for values in by_episode]).T
    mean, episodes = float(totals.sum() / counts.sum()), min(len(by_episode), evidence)
    if episodes < 2:
        return mean, math.inf
    error = np.std(totals - mean * counts) / counts.mean() / math.sqrt(episodes - 1)
    return mean, float(t_quantile(episodes) * error)
