import pytest

import marl
from marl.testing import check_env
from marl.testing.sharing import find_sharing
from marl.testing.subject import Subject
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
    subject = Subject(Junction, {"noise": noise})
    assert not any(find_sharing(subject, 20, seed) for seed in range(5))
