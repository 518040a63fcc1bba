"""Packed observations as a network reads them: as named tensors, or as one flat row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from marl.data.batch import Array
from marl.kernels import check_shape, gate
from marl.settings.net import Net, has_own_code
from marl.worlds.codecs import CHOICES, ObsCodec, Path, field

FAR = 1e4
"""What an infinite observation becomes for a network that does not standardise it."""
_WIDE_BOX = 96
_CPU = torch.device("cpu")


def tensor(array: Array | Tensor, device: torch.device) -> Tensor:
    if isinstance(array, Tensor):
        return array.to(device)
    array = np.ascontiguousarray(array)
    # A field of one record, or of none, counts as contiguous though it keeps the record's stride.
    found = torch.from_numpy(array.copy() if len(array) < 2 else array)
    return found if device == _CPU else found.to(device)


def is_image(space: Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    shape = space.shape
    return len(shape) in (2, 3, 4) and any(
        min(shape[i : i + 2]) >= 32 for i in range(len(shape) - 1)
    )


def input_name(root: str, path: Path) -> str:
    return ".".join([root, *map(str, path)])


def named_leaves(codec: ObsCodec, root: str) -> Iterator[tuple[str, Space[Any] | None]]:
    """Each tensor's name and space. A Sequence has "items", and "present", which has no space."""
    for path, leaf in codec.leaves:
        name = input_name(root, path)
        if path in codec.items:
            yield from named_leaves(codec.items[path], f"{name}.items")
            yield f"{name}.present", None
        else:
            yield name, leaf


def is_mask(codec: ObsCodec, path: Path) -> bool:
    """Whether this part of an observation is its action mask, and not its only part."""
    return path == ("action_mask",) and len(codec.leaves) > 1


def named_arrays(codec: ObsCodec, packed: Array, root: str, mask: bool = True) -> dict[str, Array]:
    """The arrays that `named_leaves` names. Sequences are padded, here and never in storage."""
    found: dict[str, Array] = {}
    for path, _ in codec.leaves:
        if not mask and is_mask(codec, path):
            continue
        name, values = input_name(root, path), field(packed, path)
        if path in codec.items:
            items, present = _padded(codec.items[path], values)
            found |= named_arrays(codec.items[path], items, f"{name}.items")
            found[f"{name}.present"] = present
        else:
            found[name] = values
    return found


def _padded(codec: ObsCodec, cells: Array) -> tuple[Array, Array]:
    counts = np.fromiter(map(len, cells.flat), np.int64, cells.size).reshape(cells.shape)
    present = np.arange(counts.max(initial=1)) < counts[..., None]
    blank = codec.blank(present.size)
    items = blank.reshape(*present.shape, *blank.shape[1:])
    items[present] = np.concatenate([codec.blank(0), *cells.flat])
    return items, present


def caps_infinity(leaf: Space[Any], net: Net) -> bool:
    """Whether this part may be infinite, and no normaliser would clip it."""
    return (
        (net.normalise == "never" or has_own_code(net))
        and isinstance(leaf, spaces.Box)
        and np.dtype(leaf.dtype).kind == "f"
        and not leaf.is_bounded()
    )


def as_input(values: Tensor, leaf: Space[Any] | None, net: Net) -> Tensor:
    """Choices become int64 and count from 0. The rest become float32, images from 0 to 1."""
    if leaf is None:
        return values
    if isinstance(leaf, CHOICES):
        start = np.asarray(leaf.start, np.int64)
        return (
            values.long() - torch.tensor(start).to(values.device) if start.any() else values.long()
        )
    values = values.float()
    if isinstance(leaf, spaces.Box) and is_image(leaf):
        if net.pixel_max or leaf.high.min() == leaf.high.max():
            return values / (net.pixel_max or max(int(leaf.high.flat[0]), 1))
        return values / tensor(np.maximum(leaf.high, 1), values.device)
    if caps_infinity(leaf, net):
        return torch.where(values.isinf(), values.sign() * FAR, values)
    return values


def observation_tensors(
    codec: ObsCodec, packed: Array, net: Net, device: torch.device
) -> dict[str, Tensor]:
    arrays = named_arrays(codec, packed, "obs")
    return {
        name: as_input(tensor(arrays[name], device), leaf, net)
        for name, leaf in named_leaves(codec, "obs")
    }


class FlatParts:
    """Choices are one-hot. Kernels and statistics read the row in numpy, and networks in torch."""

    def __init__(self, leaves: Sequence[tuple[Path, Space[Any]]], net: Net) -> None:
        self._leaves = [(path, leaf, _width(leaf)) for path, leaf in leaves]
        self._capped = any(caps_infinity(leaf, net) for _, leaf in leaves)
        self._named = [(input_name("obs", path), leaf) for path, leaf in leaves]

    def needs_scaling(self, mode: str) -> list[Array]:
        return [_needs_scaling(leaf, mode) for _, leaf, _ in self._leaves]

    def flatten(self, frames: Sequence[Array], extras: Sequence[Array]) -> Array:
        """[rows, width], not yet standardised."""
        columns = [
            _flatten(field(obs, path), leaf, width)
            for obs in frames
            for path, leaf, width in self._leaves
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


def _flatten(values: Array, leaf: Space[Any], width: int) -> Array:
    if not isinstance(leaf, CHOICES):
        return values.reshape(len(values), width)
    options, sizes = values.astype(np.int64) - np.asarray(leaf.start, np.int64), _sizes(leaf)
    return one_hot(options.reshape(len(values), len(sizes)), sizes)


def _flatten_tensor(values: Tensor, leaf: Space[Any]) -> Tensor:
    rows = values.unsqueeze(-1).flatten(1)
    if not isinstance(leaf, CHOICES):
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
