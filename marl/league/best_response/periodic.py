"""`exploit_every`: a league measures its main players against a best response."""

import dataclasses
import time
import warnings
import zlib
from contextlib import ExitStack
from statistics import fmean
from typing import TYPE_CHECKING

from marl.errors import SettingsError
from marl.league.best_response.contest import Contest
from marl.league.best_response.exploit import ResponseFinder
from marl.league.best_response.learned import TrainingInterrupted
from marl.league.game_kind import find_game_kind
from marl.settings.run import RunSettings
from marl.training.hooks import Hook, Metrics
from marl.training.periodic_evaluation import own_random_streams
from marl.training.rank_sync import RankSync
from marl.training.scheme import Scheme

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

_ABOUT_THE_WORLDS = ("num_envs", "workers", "worker_restarts", "timeout", "max_ticks", "inherit")


class PeriodicExploit(Hook):
    """It plays copies in worlds of its own, so training goes exactly as it would without it."""

    every_rank = True

    def __init__(self, scheme: Scheme, rank_sync: RankSync) -> None:
        self._scheme, self._rank_sync, self._config = scheme, rank_sync, scheme.launch.run_config
        assert self._config.league and self._config.league.exploit_every
        self._every, steps = self._config.league.exploit_every, self._config.league.exploit_steps
        seed = zlib.crc32(f"{self._config.run.seed} exploit".encode())
        kept = {name: getattr(self._config.run, name) for name in _ABOUT_THE_WORLDS}
        self._run = RunSettings(steps=steps, seed=seed, device=self._config.run.device, **kept)
        self._finder: ResponseFinder | None = None
        if scheme.source.differs_by_world:
            raise SettingsError(
                "exploit_every needs more worlds, which PerWorld would give the training worlds' "
                "values; leave it out, and run `marl exploit` afterwards"
            )

    def start(self, trainer: "Trainer") -> None:
        self._steps = trainer.steps

    def after_update(self, trainer: "Trainer", metrics: Metrics) -> Metrics:
        before, self._steps = self._steps, trainer.steps
        if self._steps // self._every == before // self._every:
            return {}
        started = time.perf_counter()
        results = self._rank_sync.on_first_rank(lambda: self._measure(trainer))
        return {**results, "time/exploit": time.perf_counter() - started}

    def _measure(self, trainer: "Trainer") -> Metrics:
        source, config = self._scheme.source, self._config
        with ExitStack() as stack:
            stack.enter_context(own_random_streams(self._run.seed))
            if self._finder:  # The same warnings would come every time.
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            self._finder = self._finder or ResponseFinder(
                find_game_kind(source, config.teams, self._run)
            )
            contest = Contest(
                source=source,
                run=self._run,
                layout=self._finder.kind.layout,
                player=self._scheme.evaluated(trainer.policies),
                greedy=False,
                teams=config.teams,
                outcome=config.outcome,
                keep_alive=self._rank_sync.keep_alive,
            )
            try:
                found = self._finder.run(contest)
            except TrainingInterrupted:  # The league has the signal too, and stops by itself.
                return {}
            results = {"return": found.mean_return, "win_rate": found.win_rate}
            if found.exact:
                greedy = self._finder.run(dataclasses.replace(contest, greedy=True))
                results["return_against_greedy"] = greedy.mean_return
        metrics = {"exploit/exact": float(found.exact)}
        for name, by_team in results.items():
            metrics[f"exploit/{name}"] = fmean(by_team.values())
            metrics |= {f"exploit/as/{team}/{name}": value for team, value in by_team.items()}
        return metrics
