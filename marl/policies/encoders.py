"""From observations to one feature vector per row."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.policies.entities import Entities, EntityEncoder
from marl.policies.normaliser import AllReduce, InputNormaliser
from marl.policies.patterns import PatternEncoder, is_board
from marl.policies.set_encoders import AttentionEncoder, Frames, GraphEncoder, SetEncoder
from marl.policies.tensors import FlatParts, input_name, is_image, observation_tensors
from marl.settings.net import Net
from marl.worlds.codecs import ObsCodec, Path, children, field, nest

_IMAGE_WIDTH = 128
_LEVELS = np.array([0, 1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1])
_BRIGHTEST_INPUT = 5.0


class Encoder(nn.Module):
    """Flattens what it can. An image, a sequence, a graph or an own encoder is a part by itself.

    `extras` are more flat inputs, of which `scaled_extras` says which columns to standardise.
    `lists` are the parts that are read as entities, which a target may name.
    """

    def __init__(
        self,
        codec: ObsCodec,
        net: Net,
        frames: int,
        scaled_extras: Array,
        lists: Collection[Path] = (),
    ) -> None:
        super().__init__()
        self._codec, self._net, self._lists = codec, net, lists
        # A graph is one part, though it is stored as several sequences.
        wholes = {
            path[:-1] if path[:-1] in codec.graphs else path: leaf for path, leaf in codec.leaves
        }
        wholes |= codec.graphs
        masks = [path for path in wholes if path[:1] == ("action_mask",) and len(wholes) > 1]
        read = {path: wholes[path] for path in wholes if path not in masks and net.encoder is None}
        flat = {
            path: leaf for path, leaf in read.items() if _is_flat(leaf, net) and path not in lists
        }
        self.flat_parts = FlatParts(list(flat.items()), net)
        scaled = self.flat_parts.needs_scaling(net.normalise) * frames
        self.normaliser = InputNormaliser(np.concatenate([*scaled, scaled_extras]))
        self.flat_width: int = self.normaliser.scaling.shape[1]
        self._parts = {
            path: self._part(path, read[path], frames) for path in read if path not in flat
        }
        if net.encoder is not None:
            self._parts[()] = _OwnEncoder(codec, net, net.encoder)
        self.parts = nn.ModuleList(self._parts.values())
        self.width = self.flat_width + sum(part.width(frames) for part in self._parts.values())

    def _part(self, path: Path, space: Space[Any], frames: int) -> Any:
        """A module with `width(frames)`, `forward(frames, name, flat)` and maybe `observe`."""
        net, items = self._net, self._codec.items

        def of_one(codec: ObsCodec) -> Encoder:
            return Encoder(codec, net, 1, np.zeros(0, np.bool_))

        if path in self._lists:
            return EntityEncoder(space, items.get(path), net, of_one, self.flat_width)
        if isinstance(space, spaces.Graph):
            return GraphEncoder({key: items[*path, key] for key, _ in children(space)}, net, of_one)
        if isinstance(space, spaces.Sequence) and net.attention:
            return AttentionEncoder(items[path], net, of_one, self.flat_width)
        if isinstance(space, spaces.Sequence):
            return SetEncoder(items[path], net, of_one)
        if is_image(space):
            return _ImageEncoder(space, frames, net)
        return PatternEncoder(space.shape or (), net.patterns or 0)

    def forward(
        self, frames: Frames, extras: Sequence[Tensor], lists: dict[Path, Entities] | None = None
    ) -> Tensor:
        """`lists` is filled with the entities of the newest frame."""
        flat = self.normaliser.forward(self.flat_parts.flatten_tensors(frames, extras))
        encoded, lists = [], {} if lists is None else lists
        for path, part in self._parts.items():
            if path in self._lists:
                features, lists[path] = part.read(frames, input_name("obs", path), flat)
            else:
                features = part(frames, input_name("obs", path), flat)
            encoded.append(features)
        return torch.cat([flat, *encoded], dim=1) if encoded else flat

    def encode(self, packed: Array) -> Tensor:
        """Features of packed observations, for an encoder of one frame and no extras."""
        device = self.normaliser.scaling.device
        return self.forward([observation_tensors(self._codec, packed, self._net, device)], ())

    def observe(
        self, frames: Sequence[Array], extras: Sequence[Array], all_reduce: AllReduce
    ) -> None:
        """Update the running statistics, from packed observations."""
        if self.normaliser.active:
            self.normaliser.observe(self.flat_parts.flatten(frames, extras), all_reduce)
        for path, part in self._parts.items():
            if hasattr(part, "observe"):
                part.observe(field(frames[0], path), all_reduce)


def _is_flat(space: Space[Any], net: Net) -> bool:
    has_parts = isinstance(space, spaces.Graph | spaces.Sequence)
    return not (has_parts or is_image(space) or (net.patterns and is_board(space)))


class _ImageEncoder(nn.Module):
    """A small CNN. Every axis but height and width, and every frame, becomes channels.

    Grids of small numbers are often declared as pictures, from 0 to 255, and would be too dark to
    learn from. So they are brightened, for as long as no bright value has been seen.
    """

    brightest: Tensor
    """A share of its upper bound that no pixel has exceeded. 0 until one has been seen."""

    def __init__(self, space: Space[Any], frames: int, net: Net) -> None:
        super().__init__()
        assert isinstance(space, spaces.Box)
        shape, self._tops = space.shape, np.maximum(space.high, 1)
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

    def forward(self, frames: Frames, name: str, flat: Tensor | None = None) -> Tensor:
        pictures = [frame[name].movedim(self._picture_axes, (-2, -1)) for frame in frames]
        stacked = torch.cat([picture.unsqueeze(1).flatten(1, -3) for picture in pictures], dim=1)
        stacked.div_(torch.where(self.brightest > 0, self.brightest, 1)).clamp_(
            max=_BRIGHTEST_INPUT
        )
        features: Tensor = self.layers(stacked)
        return features

    def observe(self, pictures: Array, all_reduce: AllReduce) -> None:
        if self.brightest < 1:
            # Ranks can only add up, so each says which levels it has exceeded.
            share = (pictures.max(axis=0, initial=0) / self._tops).max()
            exceeded = all_reduce((share > _LEVELS[:-1]).astype(float))
            self.brightest.clamp_(min=_LEVELS[np.count_nonzero(exceeded)])


class _OwnEncoder(nn.Module):
    """The user's module. It gets tensors shaped like the space, with a leading axis of rows."""

    def __init__(self, codec: ObsCodec, net: Net, source: Callable[..., Any]) -> None:
        super().__init__()
        if codec.items:
            raise SettingsError(
                "Net(encoder=...) cannot read a Sequence or a Graph; write a marl.Network"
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

    def forward(self, frames: Frames, name: str, flat: Tensor | None = None) -> Tensor:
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
