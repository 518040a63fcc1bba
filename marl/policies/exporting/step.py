"""One greedy decision in pure torch, from the env's own values to the env's own action."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from marl.data.batch import Array
from marl.policies.distribution import full_mask
from marl.policies.exporting.masks import MaskInputs
from marl.policies.inputs import Columns, mask_of
from marl.policies.policy import Policy
from marl.policies.targets import Targets
from marl.policies.tensors import input_name
from marl.worlds.codecs import ActionCodec
from marl.worlds.mask_forms import MaskChoice


class GreedyStep(nn.Module):
    """The module that is exported. A life's memory is one vector, "state", of zeros at birth.

    It holds the network's own state, the previous action, and the past frames followed by a 1.
    Frames with a Sequence have no fixed size, so they stay inputs.
    """

    def __init__(self, policy: Policy, mask: MaskChoice | None = None) -> None:
        super().__init__()
        self.policy, self._codec = policy, policy.spaces.action
        self.masks = MaskInputs(policy.spaces, mask, policy.pair_masks)
        shapes = policy.layout.shapes()
        self._past = [name for name in shapes if name.partition(".")[0] == "past"]
        self._past = [] if policy.spaces.obs.items else self._past
        kept = [*(["previous_action"] if "previous_action" in shapes else []), *self._past]
        self._kept: dict[str, tuple[int, ...]] = {}
        self._kept |= {"state": (policy.state_size,)} if policy.state_size else {}
        self._kept |= {name: shapes[name] for name in kept} | ({"begun": ()} if self._past else {})
        self.state_size = sum(map(math.prod, self._kept.values()))
        self.input_names = list(self.feed(policy.layout.blank(1)))
        self.output_names = [
            *(input_name("action", path) for path, _ in self._codec.leaves),
            *self.masks.names("probabilities"),
            *(["next_state"] if self.state_size else []),
        ]

    def feed(self, columns: Columns) -> dict[str, Array]:
        """The inputs by name, from an actor's columns, with the state of a newborn."""
        layout = self.policy.layout
        arrays = {k: v for k, v in layout.arrays(columns).items() if k not in self._kept}
        if (infos := arrays.pop("info_values", None)) is not None:
            arrays |= {f"info.{key}": infos[:, part] for key, part in layout.info_columns.items()}
        mask = full_mask(mask_of(columns), len(arrays.pop("mask")), self._codec)
        arrays |= self.masks.feed(mask)
        if self.state_size:
            arrays["state"] = np.zeros((len(mask), self.state_size), np.float32)
        return {name: np.array(values, order="C") for name, values in arrays.items()}

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        columns = self.columns(dict(zip(self.input_names, values, strict=True)))
        outputs = self.policy(columns, value=False)
        chosen, reals, probabilities = self.policy.greedy(outputs, columns["mask"])
        results = _as_env_actions(self._codec, chosen, reals)
        results += probabilities.split(self.masks.widths, dim=1) if self._codec.mask_width else []
        if self.state_size:
            results.append(self._next_state(columns, outputs.state, chosen, reals))
        return tuple(results)

    def columns(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The policy's input columns, from the file's inputs."""
        columns, first = dict(inputs), next(iter(inputs.values()))
        if keys := self.policy.layout.info_columns:
            columns["info_values"] = torch.cat([inputs[f"info.{key}"] for key in keys], dim=1)
        if self._codec.mask_width:
            columns["mask"] = _without_empty_places(
                self.policy.layout.targets, inputs, self.masks.read(inputs)
            )
        else:
            columns["mask"] = first.new_ones((first.shape[0], 0), dtype=torch.bool)
        if self.state_size:
            parts = inputs["state"].split([math.prod(shape) for shape in self._kept.values()], 1)
            for (name, shape), part in zip(self._kept.items(), parts, strict=True):
                columns[name] = part.reshape(-1, *shape)
        for name in self._past:  # At birth, every past frame repeats the first observation.
            now = _present(columns, name)
            begun = columns["begun"].reshape(-1, *[1] * (now.ndim - 1)) > 0
            columns[name] = torch.where(begun, columns[name], now)
        return columns

    def _next_state(
        self, columns: Mapping[str, Tensor], state: Tensor | None, chosen: Tensor, reals: Tensor
    ) -> Tensor:
        kept: dict[str, Any] = {"state": state}
        if "previous_action" in self._kept:
            hot = [
                (chosen[:, choice, None] == torch.arange(size)).float()
                for choice, size in enumerate(self._codec.sizes.tolist())
            ]
            kept["previous_action"] = torch.cat([*hot, *([reals] if self._codec.reals else [])], 1)
        for name in self._past:
            kept[name] = torch.cat([_present(columns, name), columns[name][:, :-1]], dim=1)
            kept["begun"] = torch.ones_like(columns["begun"][:, None])
        return torch.cat([kept[name].flatten(1) for name in self._kept], dim=1)


def _without_empty_places(targets: Targets, inputs: Mapping[str, Tensor], mask: Tensor) -> Tensor:
    """`Targets.legal` in torch."""
    codec, pairs = targets.codec, targets.codec.pairs
    for target in targets.parts:
        name, size = input_name("obs", target.path), int(codec.sizes[target.choice])
        present = (inputs[name] != 0).any(dim=2) if name in inputs else inputs[f"{name}.present"]
        present = functional.pad(present.float(), (0, size))[:, : target.places]
        present = functional.pad(present, (0, size - target.places), value=1.0) > 0
        starts = [int(codec.starts[target.choice])]
        if pairs and mask.shape[1] > codec.mask_width and target.choice != pairs.verb:
            first = codec.mask_width + targets.start_in_table(target)
            starts = [first + verb * pairs.shape[1] for verb in range(pairs.verbs)]
        for start in starts:
            before, flags, after = mask.split([start, size, mask.shape[1] - start - size], dim=1)
            flags = flags & (present | ~(flags & present).any(dim=1, keepdim=True))
            mask = torch.cat([before, flags, after], dim=1)
    return mask


def _present(columns: Mapping[str, Tensor], past_name: str) -> Tensor:
    """The observation's part of that name, as one frame."""
    return columns["obs" + past_name.removeprefix("past")].float()[:, None]


def _as_env_actions(codec: ActionCodec, chosen: Tensor, reals: Tensor) -> list[Tensor]:
    """`ActionCodec.to_arrays` in torch, except that whole numbers are all int64."""
    actions, choice, real = [], 0, 0
    for _, leaf in codec.leaves:
        shape = leaf.shape or ()
        if isinstance(leaf, spaces.Box):
            part = reals[:, real : (real := real + math.prod(shape))].reshape(-1, *shape)
            actions.append(_clipped(part, leaf))
        else:
            part = chosen[:, choice : (choice := choice + math.prod(shape))].reshape(-1, *shape)
            actions.append(part + _start(leaf))
    return actions


def _clipped(values: Tensor, box: spaces.Box) -> Tensor:
    low, high = (torch.tensor(np.array(side, np.float32)) for side in (box.low, box.high))
    clipped = torch.minimum(torch.maximum(values, low), high)
    if np.dtype(box.dtype).kind != "f":
        return clipped.round().long()
    return clipped.double() if box.dtype == np.float64 else clipped


def _start(leaf: Space[Any]) -> Tensor:
    return torch.tensor(np.array(getattr(leaf, "start", 0), np.int64))
