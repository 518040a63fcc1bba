"""The trial for shared state, and the choice of workers."""

import importlib
import os
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

import marl
from marl.runs.run_config import RunConfig
from marl.settings.run import RunSettings
from marl.testing import check_env
from marl.training import workers
from marl.worlds import EnvSource, open_worlds, trial
from tests.testing.simulators import Junction
from tests.training.envs import Arena
from tests.training.runs import QUICK, SMALL

SHARED = {"shares": "position"}


def chosen(env, env_args=None, given=False, **settings):
    config = RunConfig(env=env, env_args=env_args or {}, run=RunSettings(**settings))
    source = EnvSource(env, env_args)
    return workers.with_workers(config, source, given=given, timed=not given).run.workers


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)


@pytest.mark.parametrize("kind", [marl.Trainer, marl.League])
def test_too_few_workers_for_a_shared_simulator_are_refused(kind, tmp_path):
    with pytest.raises(marl.EnvError, match=r"share state(.|\n)*workers=2"):
        kind(Junction, QUICK, env_args=SHARED, workers=1, out=tmp_path / "run", **SMALL)
    assert not (tmp_path / "run").exists()


def test_worlds_that_share_a_simulator_get_a_process_each():
    class Placed(Junction):
        def process(self):
            return os.getpid()

    with (
        pytest.warns(UserWarning, match="a process of its own"),
        marl.Trainer(lambda: Placed("position"), QUICK, **SMALL) as trainer,
    ):
        assert len({*trainer.call_envs("process")} - {os.getpid()}) == 2


def test_state_that_disturbs_only_the_second_copy_is_found():
    simulator = {}

    class Brief(Arena):
        """Both copies reset before either steps, so the first never sees the other's step."""

        def reset(self, seed=None, options=None):
            simulator["steps"] = 0
            return super().reset(seed)

        def step(self, actions):
            simulator["steps"] += 1
            observations, _, *rest = super().step(actions)
            return observations, {"solo": simulator["steps"]}, *rest

    with pytest.raises(marl.EnvError, match="the reward differs"):
        chosen(Brief, {"lives": {"solo": 1}}, given=True)


def test_a_resume_tries_the_env_too(tmp_path):
    marl.Trainer(Junction, QUICK, env_args=SHARED, out=tmp_path, **SMALL | {"num_envs": 1}).close()
    with pytest.raises(marl.EnvError, match="share state"):
        marl.Trainer.resume(tmp_path, num_envs=2, workers=0)


def test_one_world_is_kept_apart_from_those_of_evaluation():
    assert chosen(Junction, SHARED, num_envs=1) == 0
    with pytest.warns(UserWarning, match="share state"):
        assert chosen(Junction, SHARED, num_envs=1, eval_every=100) == 1


def test_one_world_is_kept_apart_from_an_open_one():
    source = EnvSource(Junction, SHARED)
    with closing(open_worlds(source, 1)), pytest.warns(UserWarning, match="share state"):
        assert trial.safe_workers(source, 1, None) == 1
    assert trial.safe_workers(source, 1, None) == 0


def test_an_env_that_needs_a_thread_of_the_program_delays_it_little(monkeypatch):
    monkeypatch.setattr(trial, "BLOCKED_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as server, pytest.warns(UserWarning, match="not known whether"):
        server.submit(int).result()
        assert chosen(lambda: server.submit(Junction).result(), given=True) == 0


def test_a_module_that_is_being_imported_is_not_imported_again_by_a_worker(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "from marl.worlds import EnvSource, open_worlds\n"
        "import os\n"
        f"assert os.getpid() == {os.getpid()}\n"
        "def make(): return CartPoleEnv()\n"
        "worlds = open_worlds(EnvSource(make), 1, workers=1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with closing(importlib.import_module("eager").worlds) as worlds:
        assert worlds.call("close") == [None]


def test_an_env_that_cannot_be_pickled_is_tried_and_the_program_sees_nothing_of_it():
    lock, made = threading.Lock(), []

    def make(shares):
        with lock:
            made.append(Junction(shares))
        return made[-1]

    assert chosen(partial(make, "")) == 0
    with pytest.raises(marl.EnvError, match="num_envs=1"):
        chosen(partial(make, "position"))
    assert not made


def test_the_trial_adds_nothing_to_the_envs_own_log(tmp_path):
    assert trial.try_env(EnvSource(Arena, {"notes": tmp_path}), 20, 0, seconds=60).played
    assert not list(tmp_path.iterdir())


def test_a_new_interpreter_gives_the_same_verdict_as_a_fork(monkeypatch):
    source = EnvSource(Junction, SHARED)
    forked = trial.try_env(source, 20, 0, seconds=60).sharing
    monkeypatch.delattr(os, "fork")
    assert forked and trial.try_env(source, 20, 0, seconds=60).sharing == forked


def test_the_trial_leaves_the_programs_sockets_alone():
    ours, simulators = socket.socketpair()

    def make():
        ours.send(b"quit")
        return Junction()

    with ours, simulators, pytest.warns(UserWarning, match="not known whether"):
        assert chosen(make) == 0
        ours.send(b"first")
        assert simulators.recv(100) == b"first"


def test_the_verdict_is_remembered_for_the_same_arguments(monkeypatch):
    tried, try_env = [], trial.try_env
    monkeypatch.setattr(trial, "try_env", lambda *a, **k: tried.append(a) or try_env(*a, **k))
    for port in (11, 11, 12):
        chosen(Junction, {"port": port})
    chosen("churn/rps-v0")
    assert len(tried) == 2


@pytest.mark.parametrize("second_copy", ["blocks", "crashes"])
def test_copies_that_block_or_crash_each_other_get_a_verdict(second_copy, monkeypatch):
    monkeypatch.setattr(trial, "BLOCKED_SECONDS", 0.5)
    licence = threading.Lock()

    class Licensed(Junction):
        def __init__(self):
            super().__init__()
            if not licence.acquire(blocking=second_copy == "blocks"):
                os._exit(3)

        def close(self):
            licence.release()

    with pytest.raises(marl.EnvError, match="blocks or crashes beside another"):
        chosen(Licensed)
    assert [fault.kind for fault in check_env(Licensed, ticks=5).faults] == ["shared-state"]


def test_copies_that_block_each_other_late_in_an_episode_get_a_verdict(monkeypatch):
    monkeypatch.setattr(trial, "BLOCKED_SECONDS", 0.5)
    solver = threading.Lock()

    class Solving(Junction):
        def step(self, actions):
            if self.tick == 2:
                solver.acquire()
            return super().step(actions)

        def reset(self, seed=None, options=None):
            if getattr(self, "tick", 0) > 2:
                solver.release()
            return super().reset(seed)

        close = reset

    with pytest.raises(marl.EnvError, match="blocks or crashes beside another"):
        chosen(Solving)


def test_a_factory_that_returns_one_object_is_refused_for_that():
    env = Junction()
    with pytest.raises(marl.SettingsError, match="same object"):
        marl.Trainer(lambda: env, QUICK, **SMALL)


@pytest.mark.parametrize(
    ("env_seconds", "steps", "cores", "expected"),
    [(1e-3, 10**6, 4, 4), (0.1, 10**6, 64, 16), (5e-6, 10**7, 4, 0), (1e-3, 1000, 4, 0)],
    ids=["slow", "one-per-world", "fast", "short-run"],
)
def test_workers_start_only_where_they_pay(env_seconds, steps, cores, expected):
    assert workers.best_count(env_seconds, 2, RunSettings(steps=steps), cores) == expected


def slow_env():
    from gymnasium.envs.classic_control import CartPoleEnv

    class Slow(CartPoleEnv):
        def __init__(self, log=None):
            super().__init__()

        def step(self, action):
            time.sleep(0.003)
            return super().step(action)

    return Slow


def test_workers_are_chosen_by_timing_the_env(two_cores, monkeypatch):
    slow = slow_env()
    assert chosen(slow) == chosen(lambda: slow(), {}) == 2
    assert chosen(slow, ranks=2) == chosen(slow, given=True) == chosen("churn/rps-v0") == 0
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    assert (chosen(slow), chosen(slow, worker_restarts=1)) == (0, 1)
    monkeypatch.setattr(workers, "os", SimpleNamespace(name="nt"))
    with pytest.raises(marl.SettingsError, match="worker_restarts needs workers"):
        chosen(slow, worker_restarts=1)


def test_envs_that_the_program_can_reach_stay_in_its_process(two_cores):
    slow, made, level = slow_env(), [], 1

    class Steered(slow):
        level = 1

    assert chosen(slow, {"log": []}) == 0

    class Drawing(slow):
        def step(self, action):
            return super().step(random.randrange(2))

    assert chosen(Steered) == chosen(Drawing) == 0
    assert chosen(lambda: made.append(slow()) or made[-1]) == 0
    assert chosen(lambda: slow(level)) == 0
    assert chosen(lambda: slow(SHARED)) == 0
    assert chosen(EnvSource(slow, {"log": []})) == 2


def test_ranks_work_under_a_default_socket_timeout():
    socket.setdefaulttimeout(600)
    try:
        with marl.Trainer(Arena, QUICK, ranks=2, **SMALL) as trainer:
            assert trainer.train(1)["update"] == 1
    finally:
        socket.setdefaulttimeout(None)
