"""The device of each network, on each rank."""

import warnings

import torch
from torch import nn

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError

_CPU = torch.device("cpu")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PRODUCTS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_MOST_WEIGHTS_ON_CPU = 2**19
"""An actor and a critic that the compiled CPU kernels still take."""


class Devices:
    """With "auto", a small network stays on the CPU, and a GPU is not woken before it is needed."""

    def __init__(self, setting: str, comm: Communicator) -> None:
        self._setting, self._comm = setting, comm
        # Ranks must choose together, and they may meet their networks at different times.
        at_once = setting != "auto" or comm.size > 1
        self._best = choose_device(setting, comm) if at_once else None

    def for_network(self, network: nn.Module) -> torch.device:
        if self._setting == "auto" and is_small(network):
            return _CPU
        self._best = self._best or choose_device(self._setting, self._comm)
        return self._best


def is_small(network: nn.Module) -> bool:
    """A table that is only looked up costs little, and a convolution uses each weight often."""
    layers = list(network.modules())
    products = [layer for layer in layers if isinstance(layer, _PRODUCTS)]
    weights = sum(each.numel() for layer in products for each in layer.parameters(recurse=False))
    return weights <= _MOST_WEIGHTS_ON_CPU and not any(isinstance(x, _CONVOLUTIONS) for x in layers)


def choose_device(setting: str, comm: Communicator) -> torch.device:
    """One GPU per rank of a machine. "auto" takes the CPU unless every rank's GPU works."""
    if setting == "cpu":
        return _CPU
    index = int(setting.partition(":")[2] or 0) + comm.local_rank
    fault = _gpu_fault(index)
    if setting == "auto":
        faults, counts = zip(*comm.gather((fault, torch.cuda.device_count())), strict=True)
        if cause := next(filter(None, faults), None):
            if any(counts) and comm.writes:
                warnings.warn(f"training on the CPU, since a rank needs {cause}", stacklevel=2)
            return _CPU
    elif fault:
        raise SettingsError(f"device={setting!r} needs {fault}; use device='cpu'")
    return torch.device("cuda", index)


def _gpu_fault(index: int) -> str | None:
    if index >= (count := torch.cuda.device_count()):
        return f"GPU {index}, but torch finds {count} CUDA GPUs here"
    # Torch also counts a GPU whose driver is too old, that it has no kernels for, or that is full.
    try:
        torch.ones(1, device=torch.device("cuda", index)).sum().item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return f"GPU {index}, which torch cannot use: {' '.join(str(error).split())}"
    return None
