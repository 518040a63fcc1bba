"""Play a fixed number of episodes, without learning."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, cast

import numpy as np

from marl.evaluation.referee import DEFAULT_MAX_TICKS, Outcome, Referee, ResultWarning, game_key
from marl.sampling.actor_table import AnyPolicy, check_policies, need_infos
from marl.sampling.assembly import open_loop
from marl.sampling.assigners import NamedAssigner
from marl.sampling.episodes import Episode, LifeRecord
from marl.sampling.quota import Quota
from marl.sampling.threads import torch_threads
from marl.settings.base import Count, convert
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource
from marl.worlds.mask_choice import Mask


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Results by policy name. Intervals are 95%, and treat episodes, not lives, as independent."""

    episodes: int
    mean_return: dict[str, float]
    """Over the policy's lives."""
    return_interval: dict[str, tuple[float, float]]
    win_rate: dict[str, float]
    """The share of its games that the policy's team won outright. Empty unless teams compete."""
    draw_rate: dict[str, float]
    win_interval: dict[str, tuple[float, float]]
    lives: list[LifeRecord]
    """A dict per life: world, episode, agent, policy, team, return, length and ended; its number
    `life`, its `parent`'s or None, and the ticks of the episode at which it was `born` and `died`.
    """
    distinct_games: int
    """Episodes that were no repeat of another. If all are one game, intervals count it once."""
    decided_by: dict[str, int]
    """Episodes by what named the winner: "function" (your `outcome`), "env" or "rewards"."""

    def __repr__(self) -> str:
        return (
            f"Evaluation(episodes={self.episodes}, mean_return={self.mean_return}, "
            f"win_rate={self.win_rate}, distinct_games={self.distinct_games}, "
            f"decided_by={self.decided_by})"
        )


class _QuotaAssigner(Quota, NamedAssigner):
    pass


def evaluate(
    env: Any,
    policies: Mapping[str, AnyPolicy],
    assign: Naming | None = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    greedy: bool = False,
    env_args: Mapping[str, Any] | None = None,
    mask: Mask | None = None,
    teams: Naming | None = None,
    outcome: Outcome | None = None,
    num_envs: int = 16,
    workers: int = 0,
    max_ticks: int | None = None,
    inherit: bool = False,
) -> Evaluation:
    """Episodes are truncated after `max_ticks`: by default 1,000, with a warning if that bites.

    With `inherit`, a child plays its parent's policy and joins its team.
    """
    episodes = convert("episodes", episodes, Count)
    greedy = convert("greedy", greedy, bool)
    outcome = convert("outcome", outcome, Callable[..., Any] | None)
    run = RunSettings(
        num_envs=num_envs, workers=workers, seed=seed, max_ticks=max_ticks, inherit=inherit
    )
    check_policies(policies)
    return play_episodes(
        EnvSource(env, env_args, mask),
        run,
        policies,
        assign,
        episodes=episodes,
        greedy=greedy,
        teams=teams,
        outcome=outcome,
    )


def play_episodes(
    source: EnvSource,
    run: RunSettings,
    policies: Mapping[str, AnyPolicy],
    assign: Naming | None,
    *,
    episodes: int,
    greedy: bool,
    teams: Naming | None,
    outcome: Outcome | None,
    first_world: int = 0,
    in_training: Callable[[], Any] | None = None,
) -> Evaluation:
    """`in_training` is called at every tick. With it, an agent may have no policy as yet."""
    count = min(run.num_envs, episodes)
    loop = open_loop(
        source,
        replace(run, num_envs=count, max_ticks=run.max_ticks or DEFAULT_MAX_TICKS),
        lambda loop: _QuotaAssigner(loop.actors, dict(policies), assign),
        infos=need_infos(policies, assign),
        first_world=first_world,
        greedy=greedy,
        track_teams=True,
        teams=teams,
        keep_lives=True,
    )
    assigner = cast(_QuotaAssigner, loop.assigner)
    assigner.refuses_missing = in_training is None
    with closing(loop), torch_threads(1):
        finished = assigner.play(loop, episodes, in_training or (lambda: None))
    referee = Referee(loop.worlds.name, outcome, None if run.max_ticks else DEFAULT_MAX_TICKS)
    finished.sort(key=lambda episode: (episode.world, episode.number))
    return _summarise(finished, referee, split_one_team=teams is None, inherit=run.inherit)


def _summarise(
    episodes: list[Episode], referee: Referee, split_one_team: bool, inherit: bool
) -> Evaluation:
    returns: dict[str, list[list[float]]] = defaultdict(list)
    results: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for episode in episodes:
        earned: dict[str, list[float]] = defaultdict(list)
        for life in episode.lives:
            if life["policy"] is not None:
                earned[life["policy"]].append(life["return"])
        for name, values in earned.items():
            returns[name].append(values)
        if split_one_team and len(episode.returns) == 1:
            episode = _each_on_its_own(episode, inherit)
        for name, result in _results(episode, referee.scores(episode)).items():
            results[name].append(result)
    referee.warn()
    distinct = len(set(map(game_key, episodes)))
    if distinct == 1 < len(episodes):
        warnings.warn(
            f"the {len(episodes)} episodes were only 1 distinct game, so the intervals count it "
            "once; for more evidence, vary the start or sample the actions",
            ResultWarning,
            stacklevel=3,
        )
    means = {name: mean_over_lives(values, distinct) for name, values in returns.items()}
    wins = {name: fmean(won for won, _ in games) for name, games in results.items()}
    return Evaluation(
        episodes=len(episodes),
        mean_return={name: mean for name, (mean, _) in means.items()},
        return_interval={name: (mean - half, mean + half) for name, (mean, half) in means.items()},
        win_rate=wins,
        draw_rate={name: fmean(drawn for _, drawn in games) for name, games in results.items()},
        win_interval={
            name: wilson_interval(rate, len(results[name]) if distinct > 1 else 1)
            for name, rate in wins.items()
        },
        lives=[life for episode in episodes for life in episode.lives],
        distinct_games=distinct,
        decided_by=dict(referee.decided_by),
    )


def _each_on_its_own(episode: Episode, inherit: bool) -> Episode:
    """As in a league: where several policies play ids like player_1, each agent is a team."""
    if len({life["policy"] for life in episode.lives}) > 1:
        episode.returns = defaultdict(float)
        teams: dict[int | None, str] = {}
        for life in sorted(episode.lives, key=lambda life: life["life"]):  # Parents come first.
            inherited = teams.get(life["parent"]) if inherit else None
            life["team"] = teams[life["life"]] = inherited or str(life["agent"])
            episode.returns[life["team"]] += life["return"]
        episode._team_of = {team: team for team in episode.returns}
    return episode


def _results(episode: Episode, scores: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """For each policy: the share of its teams that won, and the share that drew for first."""
    if not scores:
        return {}
    top = max(scores.values())
    best = {team for team, score in scores.items() if score == top}
    teams_of: dict[str, set[str]] = defaultdict(set)
    for life in episode.lives:
        if life["policy"] is not None:
            teams_of[life["policy"]].add(life["team"])
    shares = {name: len(own & best) / len(own) for name, own in teams_of.items()}
    # A tie among one policy's own teams is no draw with another policy.
    leaders = {life["policy"] for life in episode.lives if life["team"] in best}
    won = len(best) == 1 or len(leaders) == 1 < len({life["policy"] for life in episode.lives})
    return {name: (share, 0.0) if won else (0.0, share) for name, share in shares.items()}


def mean_over_lives(by_episode: list[list[float]], distinct: int) -> tuple[float, float]:
    """The mean and its interval's half-width, by the delta method for a ratio of sums."""
    from scipy.special import stdtrit

    totals, counts = np.array([[sum(values), len(values)] for values in by_episode]).T
    mean, episodes = float(totals.sum() / counts.sum()), len(by_episode)
    if min(episodes, distinct) < 2:
        return mean, math.inf
    error = np.std(totals - mean * counts, ddof=1) / counts.mean() / math.sqrt(episodes)
    return mean, float(stdtrit(episodes - 1, 0.975) * error)


def wilson_interval(rate: float, games: int) -> tuple[float, float]:
    pull = 1.96**2 / games
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))
