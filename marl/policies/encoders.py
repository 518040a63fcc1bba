"""From packed observations to one feature vector per row."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.policies.mlp import MLP
from marl.policies.normaliser import InputNormaliser, Total
from marl.settings.net import Net
from marl.worlds.codecs import ObsCodec, Path, field, nest

_ENTITY_WIDTH = 64
_IMAGE_WIDTH = 128
_WIDE_BOX = 96


def tensor(array: Array, device: torch.device) -> Tensor:
    array = np.ascontiguousarray(array)
    # A field of one record, or of none, counts as contiguous though it keeps the record's stride.
    return torch.from_numpy(array.copy() if len(array) < 2 else array).to(device)


def is_image(space: Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    shape = space.shape
    return len(shape) in (2, 3, 4) and any(
        min(shape[i : i + 2]) >= 32 for i in range(len(shape) - 1)
    )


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


def _flatten(values: Array, leaf: Space[Any]) -> Array:
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return values.reshape(len(values), _width(leaf))
    sizes = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).astype(np.int64)
    return one_hot(_options(values, leaf).reshape(len(values), len(sizes)), sizes)


def _options(values: Array, leaf: spaces.Discrete | spaces.MultiDiscrete) -> Array:
    """Counted from 0."""
    options: Array = values.astype(np.int64) - leaf.start
    return options


def one_hot(options: Array, sizes: Array) -> Array:
    """Options [rows, choices], counted from 0, as [rows, sum of sizes]."""
    hot = np.zeros((len(options), sizes.sum()), np.float32)
    np.put_along_axis(hot, options + (np.cumsum(sizes) - sizes), 1.0, axis=1)
    return hot


class Encoder(nn.Module):
    """Flattens what it can, and gives images, sequences or the user's encoder their own module.

    Each method takes the observations as a list of frames, and `extras`: more flat inputs, of
    which `scaled_extras` says which columns to standardise.
    """

    def __init__(self, codec: ObsCodec, net: Net, frames: int, scaled_extras: Array) -> None:
        super().__init__()
        self._flat: list[tuple[Path, Space[Any]]] = []
        self._parts: list[tuple[Path, _ImageEncoder | _EntityEncoder | _OwnEncoder]] = []
        if net.encoder is not None:
            self._parts.append(((), _OwnEncoder(codec, net.encoder)))
        for path, leaf in codec.leaves if net.encoder is None else ():
            if path[:1] == ("action_mask",) and len(codec.leaves) > 1:
                continue
            if isinstance(leaf, spaces.Sequence):
                self._parts.append((path, _EntityEncoder(codec.items[path], net)))
            elif is_image(leaf):
                self._parts.append((path, _ImageEncoder(leaf.shape or (), frames)))
            else:
                self._flat.append((path, leaf))
        scaled = [_needs_scaling(leaf, net.normalise) for _, leaf in self._flat] * frames
        self.normaliser = InputNormaliser(np.concatenate([*scaled, scaled_extras]))
        self.parts = nn.ModuleList(part for _, part in self._parts)
        self.flat_width: int = self.normaliser.scaling.shape[1]
        self.width = self.flat_width + sum(part.width(frames) for _, part in self._parts)

    def flatten(self, frames: Sequence[Array], extras: Sequence[Array]) -> Array:
        """The flat inputs [rows, flat_width], not yet standardised."""
        columns = [_flatten(field(obs, path), leaf) for obs in frames for path, leaf in self._flat]
        columns += extras
        if len(columns) == 1:
            return np.ascontiguousarray(columns[0], np.float32)
        return np.concatenate([np.zeros((len(frames[0]), 0)), *columns], axis=1, dtype=np.float32)

    def forward(self, frames: Sequence[Array], extras: Sequence[Array]) -> Tensor:
        device = self.normaliser.scaling.device
        flat = tensor(self.normaliser.forward(self.flatten(frames, extras)), device)
        encoded = [part([field(obs, path) for obs in frames], device) for path, part in self._parts]
        return torch.cat([flat, *encoded], dim=1) if encoded else flat

    def observe(self, frames: Sequence[Array], extras: Sequence[Array], total: Total) -> None:
        """Update the running statistics."""
        if self.normaliser.active:
            self.normaliser.observe(self.flatten(frames, extras), total)
        for path, part in self._parts:
            if isinstance(part, _EntityEncoder):
                part.items.observe([part.gather(field(frames[0], path))], (), total)


class _ImageEncoder(nn.Module):
    """A small CNN. Every axis but height and width, and every frame, becomes channels."""

    def __init__(self, shape: tuple[int, ...], frames: int) -> None:
        super().__init__()
        first = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
        self._picture_axes = (first + 1, first + 2)
        sides = [((side - 4) // 4 - 2) // 2 for side in shape[first : first + 2]]
        # Pooling bounds the number of weights for large screens.
        pooled = (min(sides[0], 9), min(sides[1], 9))
        channels = frames * math.prod(shape) // (shape[first] * shape[first + 1])
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(pooled) if max(sides) > 9 else nn.Identity(),
            nn.Flatten(),
            nn.Linear(32 * math.prod(pooled), _IMAGE_WIDTH),
            nn.ReLU(),
        )

    def width(self, frames: int) -> int:
        return _IMAGE_WIDTH

    def forward(self, frames: Sequence[Array], device: torch.device) -> Tensor:
        pictures = [tensor(frame, device).movedim(self._picture_axes, (-2, -1)) for frame in frames]
        stacked = torch.cat([picture.unsqueeze(1).flatten(1, -3) for picture in pictures], dim=1)
        features: Tensor = self.layers(stacked / 255)
        return features


class _EntityEncoder(nn.Module):
    """Encodes each item of a Sequence, then pools: mean, maximum and count. Order is ignored."""

    def __init__(self, codec: ObsCodec, net: Net) -> None:
        super().__init__()
        self._codec = codec
        self.items = Encoder(codec, net, 1, np.zeros(0, np.bool_))
        self.mlp = MLP((self.items.width, _ENTITY_WIDTH, _ENTITY_WIDTH), net.activation, 1.0)

    def width(self, frames: int) -> int:
        return frames * (2 * _ENTITY_WIDTH + 1)

    def gather(self, cells: Array) -> Array:
        return np.concatenate([self._codec.blank(0), *cells])

    def forward(self, frames: Sequence[Array], device: torch.device) -> Tensor:
        pooled = []
        for cells in frames:
            owners = np.repeat(np.arange(len(cells)), [len(cell) for cell in cells])
            encoded = self.mlp(self.items([self.gather(cells)], ()))
            pooled.append(pool(encoded, tensor(owners, device), len(cells)))
        return torch.cat(pooled, dim=1)


def pool(members: Tensor, owners: Tensor, count: int) -> Tensor:
    """Members [n, width] -> [count, 2 * width + 1]: by owner, mean, maximum and log count."""
    empty = members.new_zeros(count, members.shape[1])
    heads = torch.bincount(owners, minlength=count).to(members.dtype)[:, None]
    mean = empty.index_add(0, owners, members) / heads.clamp(min=1)
    index = owners[:, None].expand_as(members)
    largest = empty.scatter_reduce(0, index, members, "amax", include_self=False)
    return torch.cat([mean, largest, heads.log1p()], dim=1)


class _OwnEncoder(nn.Module):
    """The user's module. It gets tensors shaped like the space, with a leading axis of rows."""

    def __init__(self, codec: ObsCodec, source: Callable[..., Any]) -> None:
        super().__init__()
        if codec.items:
            raise SettingsError("Net(encoder=...) cannot be used with a Sequence observation")
        self._codec = codec
        module = source
        if not isinstance(source, nn.Module):
            module = source(codec.space) if _takes_argument(source) else source()
        if not isinstance(module, nn.Module):
            raise SettingsError(f"Net(encoder=...) must give a torch module, not {module!r}")
        # A copy even of what a function gave, which may be the same module on every call.
        self.module = copy.deepcopy(module).cpu().eval()
        try:
            with torch.no_grad():
                self._width: int = self([codec.blank(2)], torch.device("cpu")).shape[1]
        except Exception as error:
            raise SettingsError(
                f"the encoder cannot read observations of {codec.space}: {error}"
            ) from error

    def width(self, frames: int) -> int:
        return frames * self._width

    def forward(self, frames: Sequence[Array], device: torch.device) -> Tensor:
        if not len(frames[0]):  # A team with nobody left. Many modules cannot take zero rows.
            return torch.zeros(0, self.width(len(frames)), device=device)
        if self.training and len(frames[0]) == 1:  # Batch norm refuses to train on one row.
            try:
                return self.eval().forward(frames, device)
            finally:
                self.train()
        encoded = [self.module(self._tensors(obs, device)) for obs in frames]
        return torch.cat([features.flatten(1) for features in encoded], dim=1)

    def _tensors(self, obs: Array, device: torch.device) -> Any:
        def convert(path: Path, leaf: Space[Any]) -> Tensor:
            values = field(obs, path)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                return tensor(_options(values, leaf), device)
            # A copy, so that an in-place layer cannot change the stored rows.
            floats = tensor(values, device).to(torch.float32, copy=True)
            return floats / 255 if is_image(leaf) else floats

        return nest(self._codec.space, (convert(*leaf) for leaf in self._codec.leaves))


def _takes_argument(factory: Callable[..., Any]) -> bool:
    """Whether the first parameter wants the space. One with a default, like a width, does not."""
    for parameter in inspect.signature(factory).parameters.values():
        named_for_it = "space" in parameter.name
        required = parameter.default is parameter.empty
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        return positional and (required or named_for_it)
    return False
