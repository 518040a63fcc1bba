"""`eval_every`: evaluation during training, and the best checkpoint."""

import contextlib
import dataclasses
import itertools
import random
import time
import warnings
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from marl.errors import SettingsError
from marl.evaluation.evaluate import Evaluation, play_episodes
from marl.evaluation.referee import Outcome
from marl.policies.policy import Policy, seeded
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.assigners import family, sole_name
from marl.sampling.births import Birth, with_birth
from marl.sampling.naming import prefix
from marl.sampling.starters import Starters
from marl.settings.run import RunSettings
from marl.training.best import BestCheckpoint
from marl.training.eval_opponents import Opponent, find_opponents
from marl.training.hooks import Hook, Metrics
from marl.training.rank_sync import RankSync
from marl.training.scheme import Scheme

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

_RIVAL = "(opponent) "
_RESULTS = {"return": "mean_return", "win_rate": "win_rate", "draw_rate": "draw_rate"}


class PeriodicEvaluation(Hook):
    """Copies of the policies play in new worlds, with the same seeds each time.

    It keeps no state, since the steps say when it is due and the best checkpoint has its score.
    """

    every_rank = True

    def __init__(self, scheme: Scheme, rank_sync: RankSync, best: BestCheckpoint | None) -> None:
        self._scheme, self._best = scheme, best
        self._opponents: Mapping[str, Opponent] = {}
        self._rank_sync, self._config = rank_sync, scheme.launch.run_config
        run = self._config.run
        seed = zlib.crc32(f"{run.seed} evaluation".encode())
        self._run = dataclasses.replace(run, seed=seed, ranks=1)
        # After the numbers of the training worlds, and of a league's extra games.
        self._first_world = 2 * run.num_envs
        self._steps, self._has_played = 0, False

    def start(self, trainer: "Trainer") -> None:
        self._steps = trainer.steps
        self._rank_sync.on_first_rank(lambda: self._find_opponents(trainer.policies))

    def _find_opponents(self, policies: Mapping[str, AnyPolicy]) -> None:
        """Now, so that a mistake does not wait for the first evaluation."""
        source = self._scheme.source
        with own_random_streams(self._run.seed):
            self._opponents = find_opponents(self._scheme.launch, source)
            if self._opponents and len(self._starters.teams) < 2:
                raise SettingsError(f"eval_against is set, but {source.name} has only one agent")
            if self._opponents:
                self._try_opponents(policies)

    def _try_opponents(self, policies: Mapping[str, AnyPolicy]) -> None:
        """A few ticks against random play. Two teams' turns put an opponent on every team."""
        ticks = 2 * len(self._starters.teams)
        brief = dataclasses.replace(self._run, eval_episodes=1, max_ticks=ticks)
        teams = self._trained_teams(_trainable(self._scheme.evaluated(policies)))[:2]
        with warnings.catch_warnings(action="ignore"):
            for opponent, team in itertools.product(self._opponents, teams):
                self._play_as(team, {}, opponent, brief, outcome=None)

    def after_update(self, trainer: "Trainer", metrics: Metrics) -> Metrics:
        before, self._steps, every = self._steps, trainer.steps, self._run.eval_every
        assert every is not None
        if self._steps // every == before // every and not before < self._run.steps <= self._steps:
            return {}
        started = time.perf_counter()
        results, score = self._rank_sync.on_first_rank(lambda: self._evaluate(trainer.policies))
        if self._best and results:
            self._best.offer(score, trainer.steps, trainer.policies)
        return {**results, "time/eval": time.perf_counter() - started}

    def _evaluate(self, policies: Mapping[str, AnyPolicy]) -> tuple[Metrics, list[float]]:
        """The metrics, and the score by which checkpoints are compared."""
        own = self._scheme.evaluated(policies)
        trained = _trainable(own)
        with contextlib.ExitStack() as stack:
            stack.enter_context(own_random_streams(self._run.seed))
            if self._has_played:  # The same warnings would come every time.
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            self._has_played = True
            copies = {name: p.frozen() if isinstance(p, Policy) else p for name, p in own.items()}
            play = self._against_opponents if self._opponents else self._together
            metrics = play(copies, trained)
            return metrics, self._score(metrics, trained)

    def _score(self, metrics: Metrics, trained: list[str]) -> list[float]:
        """The return breaks a tie of win rates."""
        score = []
        for result in dict.fromkeys([self._run.eval_metric, "return"]):
            keys = [key for name in trained if (key := f"eval/{name}/{result}") in metrics]
            if not keys:
                warnings.warn(f"the evaluation gave no {result} to judge by", stacklevel=2)
            score.append(fmean(metrics[key] for key in keys) if keys else 0.0)
        return score

    def _together(self, policies: dict[str, AnyPolicy], trained: list[str]) -> Metrics:
        config = self._config
        result = self._play(policies, config.assign, config.teams, self._run, config.outcome)
        totals: dict[tuple[int, int], float] = defaultdict(float)
        for life in result.lives:
            totals[life["world"], life["episode"]] += life["return"]
        all_trained = all(life["policy"] in trained for life in result.lives)
        cancels = max(map(abs, totals.values()), default=0) < 1e-6
        if all_trained and cancels and any(life["return"] for life in result.lives):
            warnings.warn(
                "in evaluation the policies play each other and their returns add up to 0, which "
                "cannot show progress or the best checkpoint; set eval_against",
                stacklevel=2,
            )
        # One policy on every team wins as often as it loses, which says nothing.
        wanted = _RESULTS if len(result.win_rate) > 1 else ["return"]
        return {
            f"eval/{name}/{metric}": values[name]
            for name in trained
            for metric in wanted
            if name in (values := getattr(result, _RESULTS[metric]))
        } | {"eval/episode_return": sum(totals.values()) / result.episodes}

    def _against_opponents(self, policies: dict[str, AnyPolicy], trained: list[str]) -> Metrics:
        """Each team with a trainable policy takes its turn, and the opponent plays all others."""
        found: dict[str, list[float]] = defaultdict(list)
        for opponent in self._opponents:
            for team in self._trained_teams(trained):
                result = self._play_as(team, policies, opponent, self._run, self._config.outcome)
                for metric, field in _RESULTS.items():
                    for name in [name for name in trained if name in getattr(result, field)]:
                        value = getattr(result, field)[name]
                        found[f"eval/{name}/{metric}"].append(value)
                        found[f"eval/{name}/against/{opponent}/{metric}"].append(value)
        return {key: fmean(values) for key, values in found.items()}

    def _trained_teams(self, trained: list[str]) -> list[str]:
        families, starters = {family(name) for name in trained}, self._starters
        teams = [t for agent, t in starters.agents.items() if self._own_name(agent) in families]
        return list(dict.fromkeys(teams or starters.teams))

    def _play_as(
        self,
        team: str,
        policies: dict[str, AnyPolicy],
        opponent: str,
        run: RunSettings,
        outcome: Outcome | None,
    ) -> Evaluation:
        parts, starters = self._opponents[opponent], self._starters

        def name_of(agent: Hashable) -> str:
            if starters.team_of(agent) == team:
                return self._own_name(agent)
            names = (
                sole_name(parts),
                self._own_name(agent),
                starters.team_of(agent),
                prefix(agent),
            )
            if (name := next((name for name in names if name in parts), None)) is None:
                raise SettingsError(
                    f"the opponent {opponent!r} has the policies {list(parts)}, and none is named "
                    f"after the team or the policy of {agent!r}"
                )
            return _RIVAL + name

        def name_by_birth(agent: Hashable, birth: Birth) -> Any:
            assert by_birth is not None
            return by_birth(agent, birth) if starters.team_of(agent) == team else name_of(agent)

        by_birth = with_birth(self._config.assign)
        rivals = {_RIVAL + name: policy for name, policy in parts.items()}
        teams = starters.team_of if starters.solo else self._config.teams
        assign = name_by_birth if by_birth else name_of
        return self._play(policies | rivals, assign, teams, run, outcome)

    def _own_name(self, agent: Hashable) -> str:
        """The policy that plays this agent in training, or "" if its id alone does not tell."""
        if with_birth(self._config.assign):
            return ""
        return self._scheme.policy_name(agent, self._starters.team_of(agent))

    def _play(
        self,
        policies: dict[str, AnyPolicy],
        assign: Any,
        teams: Any,
        run: RunSettings,
        outcome: Outcome | None,
    ) -> Evaluation:
        return play_episodes(
            self._scheme.source,
            run,
            policies,
            assign,
            episodes=run.eval_episodes,
            greedy=run.eval_greedy,
            teams=teams,
            outcome=outcome,
            first_world=self._first_world,
            in_training=self._rank_sync.keep_alive,
        )

    @cached_property
    def _starters(self) -> Starters:
        return Starters(
            self._scheme.source, self._config.teams, self._run.num_envs, self._first_world
        )


def _trainable(policies: Mapping[str, AnyPolicy]) -> list[str]:
    return [name for name, p in policies.items() if isinstance(p, Policy) and p.trainable]


@contextlib.contextmanager
def own_random_streams(seed: int) -> Iterator[None]:
    """Envs and bots may draw from the global streams, which training's envs may use too."""
    pythons, numpys = random.getstate(), np.random.get_state()
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded(seed, gpu):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
