"""Which networks get a GPU, and GPUs that torch counts but cannot use."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import marl
from marl.distributed.communicator import Communicator
from marl.distributed.devices import Devices, choose_device

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


@pytest.fixture
def old_driver(monkeypatch):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)


def test_auto_passes_over_it_and_says_why(old_driver):
    with pytest.warns(UserWarning, match="on the CPU.*GPU 0.*too old"):
        assert choose_device("auto", Communicator()).type == "cpu"


def test_asking_for_it_is_refused_with_the_cause(old_driver):
    with pytest.raises(marl.SettingsError, match=r"GPU 0.*too old.*device='cpu'"):
        choose_device("cuda", Communicator())


@pytest.mark.filterwarnings("error")
def test_auto_says_nothing_where_there_is_no_gpu():
    assert choose_device("auto", Communicator()).type == "cpu"


FLAT, BOARD = Box(-1, 1, (20,)), Box(0, 1, (9, 9, 2), np.int8)


@pytest.mark.parametrize(
    ("space", "net", "device"),
    [
        (FLAT, {"hidden": (256, 256)}, "cpu"),
        (FLAT, {"recurrent": "lstm"}, "cpu"),
        (BOARD, {"patterns": 64}, "cpu"),
        (FLAT, {"hidden": (512, 512)}, "cuda"),
        (FLAT, {"recurrent": "lstm", "memory_size": 512}, "cuda"),
        (Box(0, 255, (32, 32, 3), np.uint8), {"hidden": (8,)}, "cuda"),
    ],
)
def test_auto_gives_a_gpu_only_to_large_networks_and_convolutions(space, net, device, monkeypatch):
    monkeypatch.setattr("marl.distributed.devices._gpu_fault", lambda index: None)
    policy = marl.Policy(space, Discrete(4), marl.Net(**net))
    found = [Devices(name, Communicator()).for_network(policy) for name in ("auto", "cpu", "cuda")]
    assert [each.type for each in found] == [device, "cpu", "cuda"]


def test_a_run_tries_the_gpu_only_for_a_large_network(old_driver, recwarn):
    marl.Trainer("churn/rps-v0").close()
    assert not recwarn.list
    marl.Trainer("churn/rps-v0", net=marl.Net(hidden=(512, 512, 64))).close()
    assert ["too old" in str(each.message) for each in recwarn] == [True]
