"""Packed observations as the named tensors that a network reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from marl.data.batch import Array
from marl.settings.net import Net, has_own_code
from marl.worlds.codecs import ObsCodec, Path, field

FAR = 1e4
"""What an infinite observation becomes for a network that does not standardise it."""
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


def named_arrays(codec: ObsCodec, packed: Array, root: str) -> dict[str, Array]:
    """The arrays that `named_leaves` names. Sequences are padded, here and never in storage."""
    found: dict[str, Array] = {}
    for path, _ in codec.leaves:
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
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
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
