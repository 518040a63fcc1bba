"""From observations to one feature vector per row."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.policies.flat_parts import FlatParts
from marl.policies.mlp import MLP
from marl.policies.normaliser import InputNormaliser, Total
from marl.policies.patterns import PatternEncoder, is_board
from marl.policies.tensors import input_name, is_image, observation_tensors
from marl.settings.net import Net
from marl.worlds.codecs import ObsCodec, Path, field, nest

Frames = Sequence[Mapping[str, Tensor]]
"""The latest observations, newest first, each as tensors named "obs" or "obs.<key>"."""
_ENTITY_WIDTH = 64
_IMAGE_WIDTH = 128
_LEVELS = np.array([0, 1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1])
_BRIGHTEST_INPUT = 5.0


class Encoder(nn.Module):
    """Flattens what it can, and gives images, sequences or the user's encoder their own module.

    `extras` are more flat inputs, of which `scaled_extras` says which columns to standardise.
    """

    def __init__(self, codec: ObsCodec, net: Net, frames: int, scaled_extras: Array) -> None:
        super().__init__()
        self._codec, self._net, flat = codec, net, []
        self._parts: list[
            tuple[Path, _ImageEncoder | _EntityEncoder | _OwnEncoder | PatternEncoder]
        ] = []
        if net.encoder is not None:
            self._parts.append(((), _OwnEncoder(codec, net, net.encoder)))
        for path, leaf in codec.leaves if net.encoder is None else ():
            if path[:1] == ("action_mask",) and len(codec.leaves) > 1:
                continue
            if isinstance(leaf, spaces.Sequence):
                self._parts.append((path, _EntityEncoder(codec.items[path], net)))
            elif is_image(leaf):
                self._parts.append((path, _ImageEncoder(leaf, frames, net)))
            elif net.patterns and is_board(leaf):
                self._parts.append((path, PatternEncoder(leaf.shape or (), net.patterns)))
            else:
                flat.append((path, leaf))
        self.flat_parts = FlatParts(flat, net)
        scaled = self.flat_parts.needs_scaling(net.normalise) * frames
        self.normaliser = InputNormaliser(np.concatenate([*scaled, scaled_extras]))
        self.parts = nn.ModuleList(part for _, part in self._parts)
        self.flat_width: int = self.normaliser.scaling.shape[1]
        self.width = self.flat_width + sum(part.width(frames) for _, part in self._parts)

    def forward(self, frames: Frames, extras: Sequence[Tensor]) -> Tensor:
        flat = self.normaliser.forward(self.flat_parts.flatten_tensors(frames, extras))
        encoded = [part(frames, input_name("obs", path)) for path, part in self._parts]
        return torch.cat([flat, *encoded], dim=1) if encoded else flat

    def encode(self, packed: Array) -> Tensor:
        """Features of packed observations, for an encoder of one frame and no extras."""
        device = self.normaliser.scaling.device
        return self.forward([observation_tensors(self._codec, packed, self._net, device)], ())

    def observe(self, frames: Sequence[Array], extras: Sequence[Array], total: Total) -> None:
        """Update the running statistics, from packed observations."""
        if self.normaliser.active:
            self.normaliser.observe(self.flat_parts.flatten(frames, extras), total)
        for path, part in self._parts:
            if isinstance(part, _EntityEncoder):
                part.items.observe([part.gather(field(frames[0], path))], (), total)
            elif isinstance(part, _ImageEncoder):
                part.observe(field(frames[0], path), total)


class _ImageEncoder(nn.Module):
    """A small CNN. Every axis but height and width, and every frame, becomes channels.

    Grids of small numbers are often declared as pictures, from 0 to 255, and would be too dark to
    learn from. So they are brightened, for as long as no bright value has been seen.
    """

    brightest: Tensor
    """A share of the top value that no input has exceeded. 0 until one has been seen."""

    def __init__(self, space: Space[Any], frames: int, net: Net) -> None:
        super().__init__()
        assert isinstance(space, spaces.Box)
        shape, self._top = space.shape, max(int(space.high.max()), 1)
        self.register_buffer("brightest", torch.tensor(1.0 if net.pixel_max else 0.0))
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

    def forward(self, frames: Frames, name: str) -> Tensor:
        pictures = [frame[name].movedim(self._picture_axes, (-2, -1)) for frame in frames]
        stacked = torch.cat([picture.unsqueeze(1).flatten(1, -3) for picture in pictures], dim=1)
        stacked.div_(torch.where(self.brightest > 0, self.brightest, 1)).clamp_(
            max=_BRIGHTEST_INPUT
        )
        features: Tensor = self.layers(stacked)
        return features

    def observe(self, pictures: Array, total: Total) -> None:
        if self.brightest < 1:
            # Ranks can only add up, so each says which levels it has exceeded.
            exceeded = total((pictures.max(initial=0) / self._top > _LEVELS[:-1]).astype(float))
            self.brightest.clamp_(min=_LEVELS[np.count_nonzero(exceeded)])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict.setdefault(f"{prefix}brightest", torch.tensor(1.0))  # As in format 1.
        super()._load_from_state_dict(state_dict, prefix, *rest)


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

    def forward(self, frames: Frames, name: str) -> Tensor:
        pooled, root = [], f"{name}.items"
        for frame in frames:
            present = frame[f"{name}.present"]
            owners, places = present.nonzero(as_tuple=True)
            items = {
                "obs" + key.removeprefix(root): values[owners, places]
                for key, values in frame.items()
                if key.startswith(root)
            }
            pooled.append(pool(self.mlp(self.items([items], ())), owners, present.shape[0]))
        return torch.cat(pooled, dim=1)


def pool(members: Tensor, owners: Tensor, count: int) -> Tensor:
    """Members [n, width] -> [count, 2 * width + 1]: by owner, mean, maximum and log count."""
    empty = members.new_zeros(count, members.shape[1])
    heads = empty[:, :1].index_add(0, owners, torch.ones_like(members[:, :1]))
    mean = empty.index_add(0, owners, members) / heads.clamp(min=1)
    index = owners[:, None].expand_as(members)
    largest = empty.scatter_reduce(0, index, members, "amax", include_self=False)
    return torch.cat([mean, largest, heads.log1p()], dim=1)


class _OwnEncoder(nn.Module):
    """The user's module. It gets tensors shaped like the space, with a leading axis of rows."""

    def __init__(self, codec: ObsCodec, net: Net, source: Callable[..., Any]) -> None:
        super().__init__()
        if codec.items:
            raise SettingsError(
                "Net(encoder=...) cannot read a Sequence observation; write a marl.Network"
            )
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
                blank = observation_tensors(codec, codec.blank(2), net, torch.device("cpu"))
                self._width: int = self([blank], "obs").shape[1]
        except Exception as error:
            raise SettingsError(
                f"the encoder cannot read observations of {codec.space}: {error}"
            ) from error

    def width(self, frames: int) -> int:
        return frames * self._width

    def forward(self, frames: Frames, name: str) -> Tensor:
        some = next(iter(frames[0].values()))
        if some.shape[0] == 0:  # A team with nobody left. Many modules cannot take zero rows.
            return torch.zeros(0, self.width(len(frames)), device=some.device)
        if self.training and some.shape[0] == 1:  # Batch norm refuses to train on one row.
            try:
                return self.eval().forward(frames, name)
            finally:
                self.train()
        encoded = [self.module(self._nested(frame, name)) for frame in frames]
        return torch.cat([features.flatten(1) for features in encoded], dim=1)

    def _nested(self, frame: Mapping[str, Tensor], name: str) -> Any:
        # Copies, so that an in-place layer cannot change the stored rows.
        leaves = (frame[input_name(name, path)].clone() for path, _ in self._codec.leaves)
        return nest(self._codec.space, leaves)


def _takes_argument(factory: Callable[..., Any]) -> bool:
    """Whether the first parameter wants the space. One with a default, like a width, does not."""
    for parameter in inspect.signature(factory).parameters.values():
        named_for_it = "space" in parameter.name
        required = parameter.default is parameter.empty
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        return positional and (required or named_for_it)
    return False
