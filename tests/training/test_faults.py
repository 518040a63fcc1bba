"""Kills, signals, failing workers and full disks."""

import os
import signal
import time
import warnings
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import pytest

import marl
from marl.evaluation import arena
from marl.evaluation.evaluate import play_alone
from marl.evaluation.seating import Roster
from marl.settings.run import RunSettings
from marl.worlds import EnvSource
from tests.training.envs import Arena, Trapped, noted_pids, set_trap
from tests.training.processes import is_running
from tests.training.runs import (
    QUICK,
    SMALL,
    assert_each_step_once,
    checkpoint_steps,
    contents,
    outcome_of,
    repeatable,
    weights,
)
from tests.worlds.envs import Counter

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals"),
    pytest.mark.filterwarnings("ignore:the running episodes"),
]
TARGET = 300


def open_league(out):
    if any(out.glob("checkpoints/[!.]*")):
        return marl.League.resume(out)
    options = SMALL | {"capacity": 2, "snapshot_every": 50, "checkpoint_every": 0}
    env_args = {"units": 2, "max_cycles": 6}
    return marl.League("churn/skirmish-v0", QUICK, env_args=env_args, out=out, **options)


def finish(out):
    warnings.simplefilter("error", UserWarning)
    with open_league(out) as league:
        league.train(None if (out / "target.json").exists() else TARGET)
        assert {name for *pair, _ in league.payoff.pairs() for name in pair} <= {
            "main",
            *league.store,
        }
        return outcome_of(league)


def finish_or_die(out, function, pattern, spared):
    """SIGKILL just before a function of `os` is used on a matching file, after sparing a few."""

    def fatal(*arguments, **options):
        nonlocal spared
        spared -= any(fnmatch(str(argument), pattern) for argument in arguments)
        if spared < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return harmless(*arguments, **options)

    harmless = getattr(os, function)
    setattr(os, function, fatal)
    finish(out)


KILLS = {
    "before the config is written": ("replace", "*/config.toml", 0),
    "between a checkpoint's files": ("replace", "*/state.safetensors", 1),
    "before a checkpoint is listed": ("rename", "*-step-*", 0),
    "while a resume cuts the logs": ("truncate", "*tfevents*", 0),
    "while a snapshot is written": ("replace", "*/pool/*", 1),
    "before a snapshot is listed": ("open", "*/index.lock", 0),
    "between a snapshot and its checkpoint": ("replace", "*/policies.safetensors", 0),
    "while a resume drops that snapshot": ("unlink", "*/pool/*.safetensors", 0),
    "while a checkpoint is pruned": ("unlink", "state.safetensors", 0),
}


@pytest.fixture(scope="module")
def unkilled(tmp_path_factory, processes):
    out = tmp_path_factory.mktemp("unkilled")
    return processes.run(partial(finish, out)).result(), repeatable(out)


def test_a_league_killed_in_every_kind_of_write_ends_as_if_it_never_was(
    tmp_path, processes, unkilled
):
    for moment, kill in KILLS.items():
        ending = processes.run(partial(finish_or_die, tmp_path, *kill))
        assert ending.code == -signal.SIGKILL, f"{moment}: {ending.trace}"
    assert processes.run(partial(finish, tmp_path)).result() == unkilled[0]
    assert repeatable(tmp_path) == unkilled[1]
    assert_each_step_once(tmp_path)
    assert not list(tmp_path.glob("checkpoints/.*")) + list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("limit", "file"), [(0, "config.toml"), (2500, "metrics.jsonl"), (9000, "safetensors")]
)
def test_a_full_disk_is_named_and_loses_no_checkpoint(tmp_path, processes, unkilled, limit, file):
    def fill_the_disk():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            finish(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    with open_league(tmp_path) as league:
        league.train(TARGET, lambda _, metrics: metrics["update"] < 3)
    before = contents(tmp_path / "checkpoints")
    error = processes.run(fill_the_disk).error
    assert isinstance(error, marl.StorageError)
    assert f"{file}: File too large" in str(error)
    assert contents(tmp_path / "checkpoints") == before
    assert processes.run(partial(finish, tmp_path)).result() == unkilled[0]
    assert_each_step_once(tmp_path)


def signalled(tmp_path, *numbers):
    def send(trainer, metrics):
        for number in numbers if metrics["update"] == 2 else ():
            os.kill(os.getpid(), number)

    # Under nohup, or in a shell's background job, the tests inherit these as ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = SMALL | {"workers": 1, "env_args": {"notes": str(tmp_path)}}
    with marl.Trainer(Arena, QUICK, out=tmp_path / "run", **options) as trainer:
        trainer.train(10_000, send)


def assert_all_end(pids):
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert pids and not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("numbers", "error"),
    [
        ([signal.SIGINT], KeyboardInterrupt()),
        ([signal.SIGTERM, signal.SIGTERM], SystemExit(128 + signal.SIGTERM)),
        ([1], SystemExit(129)),  # SIGHUP, from a terminal that closes
    ],
)
def test_ctrl_c_and_sigterm_save_and_leave_no_process(tmp_path, processes, numbers, error):
    assert repr(processes.run(partial(signalled, tmp_path, *numbers)).error) == repr(error)
    lines = repeatable(tmp_path / "run")
    assert len(lines) == 2
    assert checkpoint_steps(tmp_path / "run") == [0, lines[-1]["steps"]]
    assert_all_end(noted_pids(tmp_path))


def test_a_killed_parent_leaves_no_worker_and_no_lock(tmp_path, processes):
    assert processes.run(partial(signalled, tmp_path, signal.SIGKILL)).code == -signal.SIGKILL
    assert_all_end(noted_pids(tmp_path))
    with marl.Trainer.resume(tmp_path / "run", workers=0) as trainer:
        assert (trainer.steps, trainer.target) == (0, 10_000)
        trainer.train(1)
    assert_each_step_once(tmp_path / "run")


def test_a_second_ctrl_c_breaks_into_a_stuck_env_and_still_saves(tmp_path):
    def stick():
        while trainer.steps:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

    trainer = marl.Trainer(Counter, QUICK, env_args={"on_step": stick}, out=tmp_path, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(1000)
    assert checkpoint_steps(tmp_path) == [0, trainer.steps]


def test_the_callers_own_handler_hears_of_the_signal_after_the_save(tmp_path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(checkpoint_steps(tmp_path)))
    try:
        with marl.Trainer(Counter, QUICK, out=tmp_path, **SMALL) as trainer:
            trainer.train(1000, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [[0, trainer.steps]]


def trapped(tmp_path, **options):
    env_args = {"trap": str(tmp_path / "trap"), "notes": str(tmp_path)}
    return marl.Trainer(Trapped, QUICK, env_args=env_args, out=tmp_path / "run", **SMALL | options)


def spring(tmp_path, fault, *at_updates):
    def callback(trainer, metrics):
        if metrics["update"] in at_updates:
            set_trap(Path(tmp_path, "trap"), fault)

    return callback


@pytest.mark.parametrize(
    ("workers", "fault", "cause"),
    [
        (0, "raise", "ZeroDivisionError: the trap"),
        (1, "raise", "ZeroDivisionError: the trap"),
        (1, "die", "SIGKILL"),
        (1, "hang", "sigwait|in step"),
    ],
)
def test_a_failing_env_stops_with_a_checkpoint_and_the_cause(tmp_path, workers, fault, cause):
    timeout = 3 if fault == "hang" else 300
    trainer = trapped(tmp_path, workers=workers, timeout=timeout)
    with pytest.raises(marl.EnvError, match=cause):
        trainer.train(10_000, spring(tmp_path, fault, 2))
    if workers:
        assert_all_end(noted_pids(tmp_path))
    with marl.Trainer.resume(tmp_path / "run", workers=0) as resumed:
        assert outcome_of(resumed) == outcome_of(trainer)
        assert resumed.train(1)["update"] == 3


def test_workers_are_replaced_up_to_the_limit(tmp_path):
    trainer = trapped(tmp_path, workers=1, worker_restarts=1)
    with pytest.warns(UserWarning, match="restart 1 of 1"):
        assert trainer.train(200, spring(tmp_path, "die", 2))["steps"] >= 200
    with pytest.raises(marl.EnvError, match="all 1 restarts are used up"):
        trainer.train(10_000, spring(tmp_path, "die", 9))
    assert len(noted_pids(tmp_path)) == 2
    assert weights(marl.load(tmp_path / "run")) == weights(trainer.policies)


def test_an_evaluation_plays_another_episode_for_one_that_is_lost_with_its_worker(tmp_path):
    steady = {"red": marl.Scripted(lambda obs, info: 1)}
    source = EnvSource(Trapped, {"trap": str(tmp_path / "trap")})
    run = RunSettings(num_envs=2, workers=1, worker_restarts=1)
    set_trap(tmp_path / "trap", "die")
    with pytest.warns(UserWarning) as heard:
        result, _ = play_alone(arena.Arena(source=source, run=run), Roster(steady), 2, False)
    assert "restart 1 of 1" in str(heard[0].message)
    assert result.episodes == 2 and result.mean_return == {"red": 4}


def test_a_failing_bot_loses_no_learning(tmp_path):
    bot = {"blue": marl.Scripted(lambda obs, info: 1 // (trainer.steps < 64))}
    trainer = marl.Trainer(Arena, QUICK, policies=bot, out=tmp_path, **SMALL)
    with pytest.raises(ZeroDivisionError):
        trainer.train(1000)
    assert checkpoint_steps(tmp_path) == [0, trainer.steps]
