"""A response that is trained against the player, and then tested in fresh games."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any, cast

import numpy as np

from marl.algorithms.base import Algorithm
from marl.distributed.communicator import Communicator
from marl.evaluation.best_response.contest import Contest, TeamResult
from marl.evaluation.evaluate import mean_over_lives, teams_against, wilson_interval
from marl.evaluation.referee import Referee, game_key, won_and_drawn
from marl.evaluation.seating import Roster
from marl.runs.run_config import RunConfig
from marl.sampling.assigners import PolicyAssigner
from marl.sampling.episodes import Episode
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.net import Net
from marl.training.launch import Launch
from marl.training.learner_group import LearnerGroup
from marl.training.scheme import Scheme, TrainingAssigner
from marl.training.trainer import Trainer
from marl.worlds import EnvSource

_RESPONSE = "response"
_FEWEST_TESTS, _MOST_TESTS = 100, 10_000
_TRAINING_GAMES_PER_TEST = 10


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped the response's training, and its handler did not raise."""


class _ResponseScheme(Scheme):
    is_league = True  # It seats by team, as a league does.

    def __init__(self, contest: Contest, team: str, launch: Launch, source: EnvSource) -> None:
        super().__init__(launch, source)
        self._contest, self._team = contest, team
        self.needs_infos |= contest.player.needs_infos

    def make_assigner(
        self, loop: RolloutLoop, learner_group: LearnerGroup, comm: Communicator
    ) -> PolicyAssigner:
        own = TrainingAssigner(loop, learner_group, self.launch.run_config, _RESPONSE)
        contest = self._contest
        return contest.assigner(loop, lambda _: own, contest.player, self._team, contest.greedy)


class _ResponseTrainer(Trainer):
    def __init__(self, contest: Contest, team: str, run_config: RunConfig) -> None:
        self._scheme_class = cast(Any, partial(_ResponseScheme, contest, team))
        # A communicator of its own, or under torchrun it would wait for the other ranks.
        self._start(lambda: Launch(run_config, {}, None), comm=Communicator())


def learned_response(
    contest: Contest,
    team: str,
    algo: Algorithm,
    net: Net,
    episodes: int | None,
    referee: Referee,
) -> TeamResult:
    """Train for `contest.run.steps`. By default the test has a tenth as many games as training."""
    teams_against(contest, contest.player, [team])
    run = dataclasses.replace(contest.run, max_ticks=contest.max_ticks)
    run_config = RunConfig(
        env=contest.source, algo=algo, net=net, teams=contest.team_naming, run=run
    )
    played: list[float] = []

    def after_update(_: Trainer, metrics: Mapping[str, float]) -> None:
        played.append(metrics["episodes"])
        contest.keep_alive()

    with _ResponseTrainer(contest, team, run_config) as trainer:
        trainer.train(run.steps, after_update)
        response = {name: policy.frozen() for name, policy in trainer.policies.items()}
    if trainer.steps < run.steps:
        raise TrainingInterrupted
    if episodes is None:
        episodes = int(np.clip(sum(played) / _TRAINING_GAMES_PER_TEST, _FEWEST_TESTS, _MOST_TESTS))

    def test(greedy: bool, games: int, seed: int) -> TeamResult:
        fresh = dataclasses.replace(contest, run=dataclasses.replace(run, seed=run.seed + seed))
        options: dict[str, Any] = {"greedy": greedy, "greedy_opponent": contest.greedy}
        loop = fresh.open_loop(Roster(response), contest.player, team, episodes=games, **options)
        return _summary(fresh.play(loop), team, referee)

    # Greedy play sheds the noise of exploring, but may get stuck. Other games than the test's
    # choose, so that the choice cannot flatter the result.
    trial = -(-episodes // 4)
    greedy = max((True, False), key=lambda greedy: test(greedy, trial, 1).mean_return)
    return test(greedy, episodes, 2)


def _summary(games: list[Episode], team: str, referee: Referee) -> TeamResult:
    returns = [[life["return"] for life in game.lives if life["team"] == team] for game in games]
    wins, draws = zip(*(won_and_drawn(referee.scores(game), [team]) for game in games), strict=True)
    # One game that is played over and over is evidence only once.
    distinct = len(set(map(game_key, games)))
    evidence = len(games) if distinct > 1 else 1
    mean, half = mean_over_lives(returns, evidence)
    won = fmean(wins)
    return TeamResult(
        mean,
        (mean - half, mean + half),
        won,
        wilson_interval(won, evidence),
        fmean(draws),
        len(games),
    )
