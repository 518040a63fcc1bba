"""The parts of an observation that a network reads as one flat row of numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from marl.data.batch import Array
from marl.kernels import check_shape, gate
from marl.policies.tensors import FAR, caps_infinity, input_name
from marl.settings.net import Net
from marl.worlds.codecs import Path, field

_WIDE_BOX = 96


class FlatParts:
    """Choices are one-hot. Kernels and statistics read the row in numpy, and networks in torch."""

    def __init__(self, leaves: Sequence[tuple[Path, Space[Any]]], net: Net) -> None:
        self._leaves = leaves
        self._capped = any(caps_infinity(leaf, net) for _, leaf in leaves)
        self._named = [(input_name("obs", path), leaf) for path, leaf in leaves]

    def needs_scaling(self, mode: str) -> list[Array]:
        return [_needs_scaling(leaf, mode) for _, leaf in self._leaves]

    def flatten(self, frames: Sequence[Array], extras: Sequence[Array]) -> Array:
        """[rows, width], not yet standardised."""
        columns = [
            _flatten(field(obs, path), leaf) for obs in frames for path, leaf in self._leaves
        ]
        if self._capped:
            columns = [np.where(np.isinf(part), np.copysign(FAR, part), part) for part in columns]
        columns += extras
        # One record's field counts as contiguous, though torch refuses the stride that it keeps.
        if len(columns) == 1 and len(columns[0]) > 1:
            return np.ascontiguousarray(columns[0], np.float32)
        return np.concatenate([np.zeros((len(frames[0]), 0)), *columns], axis=1, dtype=np.float32)

    def flatten_tensors(
        self, frames: Sequence[Mapping[str, Tensor]], extras: Sequence[Tensor]
    ) -> Tensor:
        columns = [_flatten_tensor(obs[name], leaf) for obs in frames for name, leaf in self._named]
        columns += extras
        if not columns:
            some = next(iter(frames[0].values()))
            return some.new_zeros((some.shape[0], 0), dtype=torch.float32)
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)


def _width(leaf: Space[Any]) -> int:
    if isinstance(leaf, spaces.Discrete):
        return int(leaf.n)
    if isinstance(leaf, spaces.MultiDiscrete):
        return int(leaf.nvec.sum())
    return math.prod(leaf.shape or ())


def _needs_scaling(leaf: Space[Any], mode: str) -> Array:
    if not isinstance(leaf, spaces.Box) or mode == "never":
        return np.zeros(_width(leaf), np.bool_)
    low, high = leaf.low.ravel().astype(np.float64), leaf.high.ravel().astype(np.float64)
    unit_size = (low >= -2) & (high <= 2) & (high >= low + 0.5)
    # Wide boxes of unit size are grids and boards. Left alone, their zeros cost nothing.
    needed: Array = ~unit_size | (mode == "always" or len(low) < _WIDE_BOX)
    return needed


def _sizes(leaf: spaces.Discrete | spaces.MultiDiscrete) -> Array:
    return np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).astype(np.int64)


def _flatten(values: Array, leaf: Space[Any]) -> Array:
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return values.reshape(len(values), _width(leaf))
    options, sizes = values.astype(np.int64) - np.asarray(leaf.start, np.int64), _sizes(leaf)
    return one_hot(options.reshape(len(values), len(sizes)), sizes)


def _flatten_tensor(values: Tensor, leaf: Space[Any]) -> Tensor:
    rows = values.unsqueeze(-1).flatten(1)
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return rows
    sizes = _sizes(leaf)
    if rows.is_cpu and not gate.is_tracing():
        _check_options(rows.numpy(), sizes)
    starts = torch.from_numpy(np.cumsum(sizes) - sizes).to(rows.device)
    hot = rows.new_zeros((rows.shape[0], _width(leaf)), dtype=torch.float32)
    return hot.scatter(1, rows + starts, 1.0)


def one_hot(options: Array, sizes: Array) -> Array:
    """Options [rows, choices], counted from 0, as [rows, sum of sizes]."""
    _check_options(options, sizes)
    hot = np.zeros((len(options), sizes.sum()), np.float32)
    np.put_along_axis(hot, options + (np.cumsum(sizes) - sizes), 1.0, axis=1)
    return hot


def _check_options(options: Array, sizes: Array) -> None:
    """An option that is too large would pass for one of the next choice."""
    check_shape("the choices", options, (len(options), len(sizes)))
    if (outside := (options < 0) | (options >= sizes)).any():
        row, choice = np.argwhere(outside)[0]
        raise ValueError(
            f"an input holds option {options[row, choice]}, counted from 0, of a choice that has "
            f"{sizes[choice]} options"
        )
