"""How many env workers to start when the user does not say."""

import contextlib
import math
import os
import time
import warnings
from statistics import median

from marl.errors import MarlError, SettingsError
from marl.limits import usable_cores
from marl.policies.scripted import Random
from marl.sampling.assembly import open_loop
from marl.sampling.assigners import NamedAssigner
from marl.settings.run import RunSettings
from marl.worlds import EnvSource

# Rough costs in seconds. A wrong guess loses some speed, and never changes a result.
_LEARNING_A_DECISION = 15e-6
_SENDING_A_DECISION = 0.5e-6
_WAKING_A_WORKER = 100e-6
_STARTING_WORKERS = 2.0
_TIMED_TICKS, _TIMED_SECONDS = 50, 0.3


def choose_workers(source: EnvSource, run: RunSettings) -> int:
    if os.name != "posix":
        if run.worker_restarts:
            raise SettingsError("--worker-restarts needs workers, which need Linux or macOS")
        return 0
    cores = min(usable_cores(), run.num_envs)
    if run.worker_restarts:
        # Only a worker can be restarted, and timing this env here could crash us.
        return max(cores, run.ranks)
    if cores < 2 or run.ranks > 1:
        return 0
    # The trainer meets the same errors and warnings, and reports them with a checkpoint.
    with contextlib.suppress(MarlError), warnings.catch_warnings(action="ignore"):
        if timing := _time_env(source, run):
            return best_count(*timing, run, cores)
    return 0


def best_count(env_seconds: float, decisions_per_tick: float, run: RunSettings, cores: int) -> int:
    """The fewest workers within 10% of the best time. The arguments are for one world's tick."""
    ticks = run.steps / (decisions_per_tick * run.num_envs)

    def seconds(workers: int) -> float:
        stepping = env_seconds * math.ceil(run.num_envs / max(workers, 1))
        total = ticks * (stepping + workers * _WAKING_A_WORKER) + run.steps * _LEARNING_A_DECISION
        return total + (_STARTING_WORKERS + run.steps * _SENDING_A_DECISION if workers else 0)

    times = {workers: seconds(workers) for workers in range(min(cores, 1024) + 1)}
    return next(workers for workers, total in times.items() if total <= 1.1 * min(times.values()))


def _time_env(source: EnvSource, run: RunSettings) -> tuple[float, float] | None:
    """Seconds and decisions per tick of one world in random play. None for a native env."""
    one = RunSettings(num_envs=1, seed=run.seed, max_ticks=run.max_ticks)
    loop = open_loop(source, one, lambda loop: NamedAssigner(loop.actors, {"*": Random()}, None))
    with contextlib.closing(loop):
        if loop.worlds.prefixes:
            return None
        for _ in range(2):  # The first reset and step often load or compile something.
            loop.tick()
        seconds: list[float] = []
        decisions, deadline = 0, time.monotonic() + _TIMED_SECONDS
        while len(seconds) < _TIMED_TICKS and (not seconds or time.monotonic() < deadline):
            decisions += sum(len(turn.seen.seats) for turn in loop.turns)
            loop.env_seconds = 0.0
            loop.tick()
            seconds.append(loop.env_seconds)
    # The median ignores the ticks in which another process had the core.
    return (median(seconds), decisions / len(seconds)) if decisions else None
