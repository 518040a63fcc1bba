"""The input columns of a policy, and the tensors that its network gets from them."""

from collections.abc import Mapping
from itertools import product
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from marl.data.batch import Array
from marl.data.observations import Observations
from marl.errors import SettingsError
from marl.policies.distribution import full_mask
from marl.policies.extra_inputs import (
    AgentId,
    ExtraInput,
    Infos,
    InfoValues,
    PastFrames,
    PreviousAction,
    PreviousReward,
    RecurrentState,
    info_sizes,
)
from marl.policies.legal_actions import LISTED
from marl.policies.targets import Targets
from marl.policies.tensors import as_input, input_name, named_arrays, named_leaves, tensor
from marl.settings.net import Net
from marl.worlds.spaces import Spaces


class Columns(Protocol):
    """A Batch, or a dict with the same column names."""

    def __getitem__(self, name: str, /) -> Array: ...
    def __contains__(self, name: str, /) -> bool: ...


def mask_of(columns: Columns) -> Array | None:
    """Rows have masks only once the env has given one."""
    if "mask" not in columns:
        return None
    return columns["mask"]


class InputLayout:
    """Acting and learning both go through it, so they agree."""

    def __init__(self, spaces: Spaces, net: Net) -> None:
        self.spaces, self._net, self._frames = spaces, net, net.frames
        infos = InfoValues(info_sizes(net, dict.fromkeys(net.info_keys, 0)))
        self.info_columns = infos.columns
        wanted = {
            PastFrames(net.frames - 1): net.frames > 1,
            infos: bool(net.info_keys),
            PreviousAction(spaces.action): net.previous_action,
            PreviousReward(): net.previous_reward,
            AgentId(): net.agent_id,
        }
        self.extras: list[ExtraInput] = [extra for extra in wanted if wanted[extra]]
        self._flat = [extra.name for extra in self.extras if len(extra.scaled)]
        scaled = np.concatenate([np.zeros(0, np.bool_), *(extra.scaled for extra in self.extras)])
        self.scaled_extras: Array = scaled & (net.normalise != "never")
        self._roots = ("obs", "past") if net.frames > 1 else ("obs",)
        self._leaves = {root: dict(named_leaves(spaces.obs, root)) for root in self._roots}
        self.targets = Targets(spaces, net.targets)
        for root, path in product(self._roots, self.targets.boxes if net.network is None else ()):
            self._leaves[root][input_name(root, path)] = None  # Its encoder converts the real rows.

    def add_state(self, size: int) -> None:
        self.extras += [RecurrentState(size)] if size else []

    def at_birth(self, obs: Array, infos: Infos) -> dict[str, Array]:
        return {"obs": obs} | {extra.name: extra.at_birth(obs, infos) for extra in self.extras}

    def blank(self, rows: int) -> dict[str, Array]:
        return self.at_birth(self.spaces.obs.blank(rows), ())

    def read(self, seen: Observations) -> dict[str, Array]:
        return {extra.name: extra.read(seen) for extra in self.extras}

    def remember(self, seen: Observations, columns: Mapping[str, Array]) -> None:
        """After a decision, given its inputs, "action" and, with a memory, "next_state"."""
        for extra in self.extras:
            if (values := extra.after_acting(columns)) is not None:
                seen.remember(extra.name, values)

    def legal(self, columns: Columns) -> Array | None:
        """The rows' mask, less the targets that name no item."""
        mask = mask_of(columns)
        if not (self.targets.parts and "obs" in columns):
            return mask
        return self.targets.legal(np.asarray(columns["obs"]), mask)

    def arrays(self, columns: Columns) -> dict[str, Array]:
        """The network's inputs by name, as yet in the env's own dtypes and units."""
        by_name = self._frames == 1 or all(name in columns for name in self._leaves["past"])
        needed = self._flat if by_name else ["past", *self._flat]
        if missing := [name for name in needed if name not in columns]:
            raise SettingsError(
                f"the network reads {missing}, which these rows lack; only its own actor adds them"
            )
        found: dict[str, Array] = {}
        for root in self._roots:
            packed = columns[root] if root in columns else None  # noqa: SIM401
            if packed is None or isinstance(packed, Tensor):  # Its parts were given by name.
                found |= {name: columns[name] for name in self._leaves[root]}
            else:
                found |= named_arrays(
                    self.spaces.obs, np.asarray(packed), root, LISTED not in columns
                )
        found |= {name: columns[name] for name in self._flat}
        if LISTED in columns:
            found[LISTED] = columns[LISTED]
        if (mask := mask_of(columns)) is None:  # Only then: len() fixes a traced batch's size.
            rows = len(next(iter(found.values())) if found else columns["obs"])
            mask = full_mask(None, rows, self.spaces.action)
        width = self.spaces.action.mask_width  # Without any table of pairs.
        return found | {"mask": mask[:, :width] if mask.shape[-1] > width else mask}

    def tensors(self, columns: Columns, device: torch.device) -> dict[str, Tensor]:
        inputs = {name: tensor(values, device) for name, values in self.arrays(columns).items()}
        for leaves in self._leaves.values():
            for name, leaf in leaves.items():
                if name in inputs:
                    inputs[name] = as_input(inputs[name], leaf, self._net)
        return inputs

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: values.shape[1:] for name, values in self.arrays(self.blank(1)).items()}

    def split_columns(self, columns: Columns) -> tuple[list[Array], list[Array]]:
        """Packed frames, newest first, and the flat extras."""
        past = columns["past"].swapaxes(0, 1) if self._frames > 1 else ()
        return [columns["obs"], *past], [columns[name] for name in self._flat]

    def split_tensors(
        self, inputs: Mapping[str, Tensor]
    ) -> tuple[list[Mapping[str, Tensor]], list[Tensor]]:
        """The same of tensors. Each frame's parts are named as the observation's are."""
        past = [
            {
                "obs" + name.removeprefix("past"): inputs[name][:, i]
                for name in self._leaves["past"]
                if name in inputs
            }
            for i in range(self._frames - 1)
        ]
        return [inputs, *past], [inputs[name] for name in self._flat]
