import os
import threading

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
    monkeypatch.setattr("marl.worlds.trial._BLOCKED_SECONDS", 0.5)

    def make():
        LICENCE.acquire()
        return Junction()

    (fault,) = check_env(make, ticks=5).faults
    assert fault.kind == "shared-state" and "blocks" in fault.message


def test_a_trial_that_crashes_is_noted():
    parent = os.getpid()
    report = check_env(lambda: Junction() if os.getpid() == parent else os._exit(1), ticks=5)
    assert "untried-sharing" in {note.kind for note in report.notes}
