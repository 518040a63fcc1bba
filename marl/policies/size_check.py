"""Bounds the memory that a stored network takes by the weights that are stored with it.

Its settings and spaces are a few bytes that can ask for any amount.
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from marl.data.batch import Array
from marl.settings.net import Net
from marl.worlds.spaces import rebuild

_SPARE_INPUTS = 2**16
_SPARE_WEIGHTS = 2**20
_PIXELS_PER_WEIGHT = 16
"""An image is pooled, so it may have more values than its network has weights."""
_SMALLEST_TENSOR = 1024
"""What a tensor counts as at least, for the objects around it."""
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class TooLarge(Exception):
    """The stored weights are too few for the network that is described."""


def check_inputs(spaces: list[Any], net: Net, weights: Mapping[str, Array]) -> None:
    """Before the spaces are made, as their bounds are arrays."""
    observation, *others = map(_width, spaces)
    infos = sum(net.info_keys.values()) if isinstance(net.info_keys, dict) else 0
    stored = sum(values.size for values in weights.values())
    if net.frames * observation + sum(others) + infos > stored + _SPARE_INPUTS:
        raise TooLarge(f"{stored:,} weights are too few for its spaces and inputs")


def space_text(space: Mapping[str, Any]) -> str:
    """A stored space for a message. A large one is not made, as it may be a stranger's."""
    if _width(space) <= _SPARE_INPUTS:
        return str(rebuild(dict(space)))
    return f"a {space['type']} of {space.get('shape', 'many values')}"


def _width(space: Mapping[str, Any] | None) -> float:
    """About how many weights a described space needs at least."""
    if space is None:
        return 0
    if np.dtype(space.get("dtype", int)).kind not in "biuf":
        raise ValueError(f"a space has the dtype {space['dtype']!r}")
    match space["type"]:
        case "Dict":
            return sum(_width(part) for _, part in space["items"])
        case "Tuple":
            return sum(map(_width, space["items"]))
        case "Sequence":
            return _width(space["item"])
        case "Graph":
            return _width(space["nodes"]) + _width(space["edges"])
        case "Discrete":
            return abs(int(space["n"]))
        case "MultiDiscrete":
            return int(np.abs(np.asarray(space["nvec"], float)).sum())
    shape = [max(abs(int(side)), 1) for side in space["shape"]]
    is_image = (
        (space["type"], space.get("dtype")) == ("Box", "uint8")
        and len(shape) <= 4
        and any(min(pair) >= 32 for pair in pairwise(shape))
    )
    return math.prod(shape) / (_PIXELS_PER_WEIGHT if is_image else 1)


class WeightBudget(TorchFunctionMode):
    """Stops the building of a network before it takes much more memory than the stored one.

    Torch's meta device would take none, but an encoder that is run to find its width needs values.
    """

    def __init__(self, weights: Mapping[str, Array]) -> None:
        super().__init__()
        self._stored = sum(values.size for values in weights.values())
        self._left = 2 * (self._stored + _SMALLEST_TENSOR * len(weights)) + _SPARE_WEIGHTS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            size = torch.empty(*args, **kwargs | {"device": "meta"}).numel()
            self._left -= max(size, _SMALLEST_TENSOR)
            if self._left < 0:
                raise TooLarge(f"its settings ask for far more than {self._stored:,} weights")
        return func(*args, **kwargs)
