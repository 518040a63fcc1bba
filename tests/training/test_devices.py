"""GPUs that torch counts, but cannot use."""

import pytest
import torch

import marl
from marl.distributed.communicator import Communicator
from marl.distributed.devices import choose_device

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
