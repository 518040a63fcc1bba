"""How many env workers a run gets."""

import dataclasses
import math
import os

from marl.distributed import ranks
from marl.errors import SettingsError
from marl.limits import usable_cores
from marl.runs.run_config import RunConfig
from marl.settings.run import RunSettings
from marl.settings.variables import shares_a_variable
from marl.training.launch import Launch
from marl.worlds import EnvSource
from marl.worlds.child import pickled
from marl.worlds.trial import needs_own_processes, remembered_verdict

# Rough costs in seconds. A wrong guess loses some speed, and never changes a result.
_LEARNING_A_DECISION = 15e-6
_SENDING_A_DECISION = 0.5e-6
_PACKING_A_TICK = 100e-6
"""The trial pays this for one world, and a run only once for all."""
_WAKING_A_WORKER = 100e-6
_STARTING_WORKERS = 2.0


def choose_workers(launch: Launch, source: EnvSource) -> None:
    """Settle the launch's number of workers. A resume changes it only to keep worlds apart."""
    config, given = launch.run_config, "workers" in launch.settings_given
    if (size := ranks.torchrun_size()) == 1:
        timed = not given and launch.checkpoint is None
        launch.run_config = with_workers(config, source, given=given, timed=timed)
        launch.same_worlds &= launch.run_config.run == config.run
    elif ranks.first_on_machine():  # It tries the env for all ranks, and so can only refuse it.
        config = dataclasses.replace(config, run=dataclasses.replace(config.run, ranks=size))
        with_workers(config, source, given=True, timed=False)


def with_workers(config: RunConfig, source: EnvSource, *, given: bool, timed: bool) -> RunConfig:
    """The config with workers that keep its worlds apart, and if `timed` as many as pay.

    A number that was `given` stays, or is refused.
    """
    run, league = config.run, config.league
    opens_more = run.eval_every or (league and (league.payoff_games or league.exploit_every))
    crowded = run.num_envs > (run.workers if opens_more else max(run.workers, run.ranks))
    workers = run.workers
    if crowded and needs_own_processes(source, run.num_envs, run.timeout, may_choose=not given):
        workers = run.num_envs
    elif timed:
        workers = _workers_that_pay(config, source)
    return dataclasses.replace(config, run=dataclasses.replace(run, workers=workers))


def _workers_that_pay(config: RunConfig, source: EnvSource) -> int:
    run = config.run
    if os.name != "posix":
        if run.worker_restarts:
            raise SettingsError("worker_restarts needs workers, which need Linux or macOS")
        return 0
    cores = min(usable_cores(), run.num_envs)
    if run.worker_restarts:  # Only a worker can be restarted.
        return max(cores, run.ranks)
    if cores < 2 or run.ranks > 1 or _is_within_reach(config) or pickled(source) is None:
        return 0
    verdict = remembered_verdict(source, run.timeout)
    if not verdict.decisions_per_tick:
        return 0
    # The program's seed for a global generator would not reach a worker.
    if verdict.global_generator and not isinstance(config.env, EnvSource):
        return 0
    env_seconds = max(verdict.tick_seconds - _PACKING_A_TICK, 0)
    return best_count(env_seconds, verdict.decisions_per_tick, run, cores)


def best_count(env_seconds: float, decisions_per_tick: float, run: RunSettings, cores: int) -> int:
    """The fewest workers within 10% of the best time. The arguments are for one world's tick."""
    ticks = run.steps / (decisions_per_tick * run.num_envs)

    def seconds(workers: int) -> float:
        stepping = env_seconds * math.ceil(run.num_envs / max(workers, 1))
        total = ticks * (stepping + workers * _WAKING_A_WORKER) + run.steps * _LEARNING_A_DECISION
        return total + (_STARTING_WORKERS + run.steps * _SENDING_A_DECISION if workers else 0)

    times = {workers: seconds(workers) for workers in range(min(cores, 1024) + 1)}
    return next(workers for workers, total in times.items() if total <= 1.1 * min(times.values()))


def _is_within_reach(config: RunConfig) -> bool:
    """Whether the user's program can watch or steer its envs through a variable that they share.

    Workers would get copies of that variable, so they are not started unasked. An EnvSource is
    made from flags or a config file, and no program holds its arguments.
    """
    if isinstance(config.env, EnvSource):
        return False
    return shares_a_variable((config.env, config.mask, *config.env_args.values()), set())
