import os
import signal
import threading
import time

import numpy as np
import pytest

import marl
from marl.testing import check_env
from tests.testing.simulators import Junction


@pytest.mark.parametrize("shares", ["position", "goal", "port"])
def test_copies_that_share_state_fail_with_the_remedy(shares):
    (fault,) = check_env(Junction, {"shares": shares}, ticks=20).faults
    assert fault.kind == "shared-state"
    assert "--workers" in fault.fix and "PerWorld" in fault.fix
    assert ("port 5005 is in use" in fault.message) == (shares == "port")


def test_a_port_for_each_world_mends_it():
    assert check_env(Junction, {"shares": "port", "port": marl.PerWorld(5005)}, ticks=20).ok


@pytest.mark.parametrize("noise", [0.0, 0.02, 0.5])
def test_an_env_that_ignores_its_seed_is_not_accused_of_sharing(noise):
    for seed in range(5):
        report = check_env(Junction, {"noise": noise}, ticks=20, seed=seed)
        assert "shared-state" not in {finding.kind for finding in report.findings}


LICENCE = threading.Lock()


def test_a_lock_that_is_never_released_does_not_hang_the_check(monkeypatch):
    monkeypatch.setattr("marl.worlds.trial.BLOCKED_SECONDS", 0.5)

    def make():
        LICENCE.acquire()
        return Junction()

    (fault,) = check_env(make, ticks=5).faults
    assert fault.kind == "shared-state" and "blocks" in fault.message


def test_a_trial_that_crashes_is_noted():
    parent = os.getpid()
    report = check_env(lambda: Junction() if os.getpid() == parent else os._exit(1), ticks=5)
    assert "untried-sharing" in {note.kind for note in report.notes}


def test_sharing_is_found_beside_unseeded_noise():
    class Noisy(Junction):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, {"light": np.random.default_rng().random()}, *rest

    faults = check_env(Noisy, {"shares": "position"}, ticks=20).faults
    assert "shared-state" in {fault.kind for fault in faults}


def test_copies_that_only_know_their_place_share_nothing():
    seats = []

    class Seated(Junction):
        def __init__(self):
            super().__init__()
            self.seat = len(seats)
            seats.append(self)

        def observe(self):
            return {"light": super().observe()["light"] + self.seat}

        def close(self):
            seats.remove(self)

    assert check_env(Seated, ticks=20).ok


ENDINGS = {
    "exit code 0": lambda: os._exit(0),
    "Killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "within 1 seconds": lambda: time.sleep(100),
}


@pytest.mark.parametrize(
    ("method", "words"),
    [("close", "exit code 0"), ("step", "Killed"), ("step", "within 1 seconds")],
)
def test_with_a_timeout_a_crash_or_a_hang_is_a_fault_beside_those_before(method, words):
    class Failing(Junction):
        def reset(self, seed=None, options=None):
            self.fails = seed == 15  # Later than the trial looks.
            return super().reset(seed)

        def step(self, actions):
            if method == "step" and self.fails and self.tick == 3:
                ENDINGS[words]()
            observations, _, *rest = super().step(actions)
            return observations, {"light": "none"}, *rest

        def close(self):
            if method == "close":
                ENDINGS[words]()

    last, earlier = check_env(Failing, ticks=200, timeout=1).faults
    assert last.kind == ("hung" if "within" in words else "crashed")
    assert f"{method}()" in last.message and words in last.message
    assert method == "close" or (last.seed, last.tick) == (15, 4)
    assert earlier.kind == "bad-reward"


def test_a_timeout_changes_neither_a_report_nor_an_error():
    for env in (Junction, Junction()):
        assert check_env(env, ticks=30, timeout=30) == check_env(env, ticks=30)
    with pytest.raises(marl.SettingsError, match="no setting 'prot'"):
        check_env(Junction, {"prot": 1}, timeout=30)
