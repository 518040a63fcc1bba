"""Which inputs of an ONNX file hold the action mask."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from marl.data.batch import Array
from marl.policies.tensors import input_name
from marl.worlds.codecs import RULED_OUT, Pairs, Path, leaves
from marl.worlds.mask_forms import MaskChoice
from marl.worlds.masks import MASK_NAMES
from marl.worlds.spaces import Spaces


class _ActionPart(NamedTuple):
    path: Path
    options: int
    binary: bool
    """A MultiBinary has two options for each bit, but the env's mask has one value."""


class MaskInputs:
    """The mask is read from the observation if that holds it, and is otherwise an input.

    marl orders a Dict's parts by key, which need not be the env's order. So each part of a Dict
    action has an input and an output of its own, and nobody has to know an order.
    """

    def __init__(
        self, policy_spaces: Spaces, choice: MaskChoice | None, paired: bool = False
    ) -> None:
        """With `paired`, or a table in the observation, the mask is a table of legal pairs."""
        self._codec = codec = policy_spaces.action
        self._parts, sizes = list[_ActionPart](), iter(codec.sizes.tolist())
        for path, leaf in codec.leaves:
            if not isinstance(leaf, spaces.Box):
                options = sum(next(sizes) for _ in range(math.prod(leaf.shape or ())))
                self._parts.append(_ActionPart(path, options, isinstance(leaf, spaces.MultiBinary)))
        self._by_part = len(self._parts) > 1 and _has_dict(codec.space)
        self.widths = (
            [part.options for part in self._parts] if self._by_part else [codec.mask_width]
        )
        self.key, self._in_obs = self._find(policy_spaces.obs.space, choice)
        """The observation's key for the mask, or None; and each part's inputs under that key."""
        self.input_names = [] if self.key and self._by_part else self.names("mask")
        table_key = self._find_table(policy_spaces.obs.space, choice)
        self.pairs = codec.pairs if paired or table_key else None
        if self.pairs:
            self.key, self.input_names = table_key, [] if table_key else ["mask"]
        self.is_optional = bool(self.key and self.input_names)
        """Whether the input "mask" only overrides the observation's, in rows that have a true."""

    def names(self, root: str) -> list[str]:
        """Of the inputs or outputs that have a value for each option, `widths` of them each."""
        if self._by_part:
            return [input_name(root, part.path) for part in self._parts]
        return [root] if self._parts else []

    def feed(self, mask: Array) -> dict[str, Array]:
        if self.pairs:
            return dict.fromkeys(self.input_names, self.pairs.tables(mask))
        pieces = np.split(mask, np.cumsum(self.widths)[:-1], axis=1)
        given = [np.zeros_like(mask)] if self.is_optional else pieces
        return dict(zip(self.input_names, given, strict=False))

    def read(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """As `ActionCodec.pack_masks` gives it."""
        if self.pairs:
            return self._read_pairs(inputs, self.pairs)
        flags = self._read_flags(inputs).split(self._codec.sizes.tolist(), dim=1)
        # As in training, a choice with no legal option is free.
        return torch.cat([each | ~each.any(dim=1, keepdim=True) for each in flags], dim=1)

    def _read_pairs(self, inputs: Mapping[str, Tensor], pairs: Pairs) -> Tensor:
        tables = inputs[input_name("obs", (self.key,)) if self.key else "mask"]
        tables = _flags(tables.flatten(1), False).view(tables.shape)
        if tables.shape[1:] != pairs.shape:
            tables = tables.transpose(1, 2)
        parts = tables.split(pairs.other_sizes.tolist(), dim=2)
        verbs = torch.stack([part.any(dim=2) for part in parts], dim=2).all(dim=2)
        empty, start = ~verbs.any(dim=1, keepdim=True), pairs.verb_options.start
        free = torch.ones_like(tables[:, 0])
        flags = [free[:, :start], verbs | empty, free[:, start:]]
        return torch.cat([*flags, tables.flatten(1) | empty], dim=1)

    def _read_flags(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if self.key is None:
            return torch.cat([inputs[name] for name in self.input_names], dim=1)
        flags = [
            _flags(torch.cat([inputs[name].flatten(1) for name in names], dim=1), part.binary)
            for part, names in zip(self._parts, self._in_obs, strict=True)
        ]
        observed = torch.cat(flags, dim=1)
        if not self.is_optional:
            return observed
        return inputs["mask"] | (observed & ~inputs["mask"].any(dim=1, keepdim=True))

    def _find_table(self, obs: Space[object], choice: MaskChoice | None) -> str | None:
        """The first key that training would read, if it holds the legal pairs of two choices."""
        if not (isinstance(obs, spaces.Dict) and self._codec.pairs and len(self._codec.sizes) == 2):
            return None
        key = next(
            (key for key in ([choice.key] if choice else MASK_NAMES) if key in obs.spaces), None
        )
        with suppress(ValueError):
            if key is not None and (shape := obs[key].shape):
                mask = self._codec.pack_masks([np.ones(shape)])
                return key if mask.shape[1] > self._codec.mask_width else None
        return None

    def _find(
        self, obs: Space[object], choice: MaskChoice | None
    ) -> tuple[str | None, list[list[str]]]:
        """The first key that training would read, if its space has flags for every option."""
        if not (isinstance(obs, spaces.Dict) and self._parts) or (
            choice and choice.form == "indices"
        ):
            return None, []
        keys = [choice.key] if choice else MASK_NAMES
        key = next((key for key in keys if key in obs.spaces), None)
        if key is None:
            return None, []
        declared = "mask" in key or bool(choice and choice.form == "flags")
        found = []
        for part in self._parts:
            own = [(p, s) for p, s in leaves(obs[key]) if p[: len(part.path)] == part.path]
            size = sum(math.prod(space.shape or ()) for _, space in own)
            fits = size * (2 if part.binary else 1) == part.options
            if not (fits and all(_holds_flags(space, declared) for _, space in own)):
                return None, []
            found.append([input_name("obs", (key, *path)) for path, _ in own])
        return key, found


def _has_dict(space: Space[object]) -> bool:
    if isinstance(space, spaces.Tuple):
        return any(map(_has_dict, space.spaces))
    return isinstance(space, spaces.Dict)


def _holds_flags(space: Space[object], declared: bool) -> bool:
    """Under a name such as "legal_moves", values above 1 would be a list of actions."""
    if isinstance(space, spaces.Box):
        return bool(space.shape) and (declared or bool((space.high <= 1).all()))
    if isinstance(space, spaces.MultiDiscrete):
        return declared or bool((space.nvec <= 2).all())
    return isinstance(space, spaces.MultiBinary)


def _flags(values: Tensor, binary: bool) -> Tensor:
    """`ActionCodec.pack_masks` in torch, for one part of the action."""
    values = values.float()
    if binary:
        return torch.stack([values != 1, values != 0], dim=2).flatten(1)
    ruled_out = values <= RULED_OUT
    return ~ruled_out & (ruled_out.any(dim=1, keepdim=True) | (values != 0))
