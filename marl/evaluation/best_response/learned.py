"""A response that is trained against the player, and then tested in fresh games."""

import dataclasses
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any, cast

import numpy as np

from marl.algorithms.base import Algorithm
from marl.data.batch import Array
from marl.distributed.communicator import Communicator
from marl.evaluation.best_response.contest import Contest
from marl.evaluation.best_response.result import TeamResult, won_and_drawn
from marl.evaluation.evaluate import mean_over_lives, wilson_interval
from marl.evaluation.referee import Referee, game_key
from marl.runs.run_config import RunConfig
from marl.sampling.actor_table import AnyPolicy, PolicyBinding
from marl.sampling.assigners import Births, NamedAssigner, PolicyAssigner
from marl.sampling.episodes import Episode
from marl.sampling.quota import Quota
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.net import Net
from marl.settings.run import RunSettings
from marl.training.launch import Launch
from marl.training.learner_group import LearnerGroup
from marl.training.scheme import Scheme, TrainingAssigner
from marl.training.trainer import Trainer
from marl.worlds import EnvSource, Spaces

_RESPONSE = "response"
_FEWEST_TESTS, _MOST_TESTS = 100, 10_000
_TRAINING_GAMES_PER_TEST = 10


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped the response's training, and its handler did not raise."""


class _ResponseAssigner(PolicyAssigner):
    """One team goes to the response's own assigner, and everyone else to the player."""

    def __init__(self, loop: RolloutLoop, contest: Contest, team: str, own: NamedAssigner) -> None:
        super().__init__(loop.actors)
        self._contest, self._own, self._teams = contest, own, contest.fix_teams(loop)
        self._team = self._teams.names.index(team)
        self._bindings: dict[tuple[str, Spaces], PolicyBinding] = {}
        self.reads_ids = contest.assign is not None

    def bindings(self, births: Births) -> Array:
        numbers, own = np.zeros(len(births.who), np.int64), births.team == self._team
        if own.any():
            infos = None if births.infos is None else births.infos[own]
            part = {name: getattr(births, name)[own] for name in ("world", "team", "who")}
            numbers[own] = self._own.bindings(dataclasses.replace(births, **part, infos=infos))
        others = np.flatnonzero(~own)
        who, first, inverse = np.unique(births.who[others], return_index=True, return_inverse=True)
        teams = [self._teams.names[team] for team in births.team[others[first]]]
        names = (
            self._contest.policy_name(births.agents[agent], team, births.spaces)
            for agent, team in zip(who, teams, strict=True)
        )
        found = [self.binding_of(name, births.spaces).number for name in names]
        numbers[others] = np.array(found, np.int64)[inverse]
        return numbers

    def binding_of(self, name: str, spaces: Spaces) -> PolicyBinding:
        if (name, spaces) not in self._bindings:
            policy, greedy = self._contest.player[name], self._contest.greedy
            self._bindings[name, spaces] = self.actors.add(name, policy, spaces, greedy=greedy)
        return self._bindings[name, spaces]


class _ResponseScheme(Scheme):
    is_league = True  # It seats by team, as a league does.

    def __init__(self, contest: Contest, team: str, launch: Launch, source: EnvSource) -> None:
        super().__init__(launch, source)
        self._contest, self._team = contest, team
        self.needs_infos |= contest.needs_infos

    def make_assigner(
        self, loop: RolloutLoop, learner_group: LearnerGroup, comm: Communicator
    ) -> PolicyAssigner:
        own = TrainingAssigner(loop, learner_group, self.launch.run_config)
        own._sole = _RESPONSE
        return _ResponseAssigner(loop, self._contest, self._team, own)


class _ResponseTrainer(Trainer):
    def __init__(self, contest: Contest, team: str, run_config: RunConfig) -> None:
        self._scheme_class = cast(Any, partial(_ResponseScheme, contest, team))
        # A communicator of its own, or under torchrun it would wait for the other ranks.
        self._start(lambda: Launch(run_config, {}, None), comm=Communicator())


class _TestAssigner(Quota, _ResponseAssigner):
    pass


class _GreedyAssigner(NamedAssigner):
    def enlist(self, name: str, spaces: Spaces) -> PolicyBinding:
        return self.actors.add(name, self.policies[name], spaces, greedy=True)


def learned_response(
    contest: Contest,
    team: str,
    algo: Algorithm,
    net: Net,
    episodes: int | None,
    referee: Referee,
) -> TeamResult:
    """Train for `contest.run.steps`. By default the test has a tenth as many games as training."""
    run = dataclasses.replace(contest.run, max_ticks=contest.max_ticks)
    run_config = RunConfig(env=contest.source, algo=algo, net=net, teams=contest.teams, run=run)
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

    def test(kind: type[NamedAssigner], games: int, seed: int) -> TeamResult:
        fresh = dataclasses.replace(run, seed=run.seed + seed, num_envs=min(run.num_envs, games))
        return _summary(_play(contest, team, response, kind, fresh, games), team, referee)

    # Greedy play sheds the noise of exploring, but may get stuck. Other games than the test's
    # choose, so that the choice cannot flatter the result.
    trial = -(-episodes // 4)
    best = max((_GreedyAssigner, NamedAssigner), key=lambda kind: test(kind, trial, 1).mean_return)
    return test(best, episodes, 2)


def _play(
    contest: Contest,
    team: str,
    response: dict[str, AnyPolicy],
    kind: type[NamedAssigner],
    run: RunSettings,
    games: int,
) -> list[Episode]:
    def make_assigner(loop: RolloutLoop) -> _TestAssigner:
        return _TestAssigner(loop, contest, team, kind(loop.actors, response, None))

    infos = any(policy.needs_infos for policy in response.values())
    with closing(contest.open_loop(run, make_assigner, infos=infos)) as loop:
        return cast(Quota, loop.assigner).play(loop, games, contest.keep_alive)


def _summary(games: list[Episode], team: str, referee: Referee) -> TeamResult:
    returns = [[life["return"] for life in game.lives if life["team"] == team] for game in games]
    wins, draws = zip(*(won_and_drawn(referee.scores(game), team) for game in games), strict=True)
    # One game that is played over and over is evidence only once.
    distinct = len(set(map(game_key, games)))
    evidence = len(games) if distinct > 1 else 1
    mean, half = mean_over_lives(returns, distinct)
    won = fmean(wins)
    return TeamResult(
        mean,
        (mean - half, mean + half),
        won,
        wilson_interval(won, evidence),
        fmean(draws),
        len(games),
    )
