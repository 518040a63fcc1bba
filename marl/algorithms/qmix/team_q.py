"""A team's Q-value at replayed records: its policies' utilities, and their mixer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.qmix.mixers import Mixer
from marl.algorithms.qmix.team_replay import MemberRows, TeamReplay
from marl.data.batch import Array, Batch, table_of
from marl.kernels.gate import set_fused
from marl.policies.policy import Policy
from marl.policies.tensors import tensor


class TeamNetworks(nn.Module):
    """All that one gradient step trains."""

    def __init__(self, mixer: Mixer) -> None:
        super().__init__()
        self.utilities, self.mixer = nn.ModuleList(), mixer

    @property
    def policies(self) -> list[Policy]:
        return cast(list[Policy], list(self.utilities))

    def add_policy(self, policy: Policy, seed: int) -> None:
        self.utilities.append(policy)
        self.mixer.add_policy(policy, seed)
        set_fused(self.mixer.to(policy.device), policy.fused)

    def in_rewards(self, values: Array) -> Array:
        """Normalised values in the reward's units."""
        centre, spread = self.mixer.value_normaliser.units()
        return centre + spread * values.astype(np.float64)

    def empty_twin(self) -> "TeamNetworks":
        """With a copy of the mixer, before any policy is added."""
        return TeamNetworks(copy.deepcopy(self.mixer))


@dataclass(frozen=True)
class Drawn:
    """Some records of a TeamReplay."""

    records: Array
    window: Array
    """The index of each one's window."""
    paths: Array
    """[windows, ticks]: the records that a memory is unrolled along, or -1."""

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self.records[part], self.window[part], self.paths)


class TeamQ:
    """One pass in torch. Every mapping is by the policy's index."""

    def __init__(self, networks: TeamNetworks, replay: TeamReplay, drawn: Drawn) -> None:
        self.members, self._mixer = replay.members(drawn.records), networks.mixer
        self._device = networks.mixer.offset.device
        self._state = replay.states(drawn.records, networks.mixer.state_width)
        self._q, self._features = dict[int, Tensor](), dict[int, Tensor]()
        policies = networks.policies
        around = _surroundings(replay, drawn) if any(p.state_size for p in policies) else {}
        for index, rows in self.members.items():
            if policies[index].state_size:
                own = MemberRows(rows.batch, drawn.window[rows.owner])
                batch, lengths, place = _sequences(own, around.get(index, own))
                outputs = policies[index](batch, lengths)
            else:
                outputs, place = policies[index](rows.batch), slice(None)
            self._q[index], self._features[index] = outputs.logits[place], outputs.features[place]

    def utilities(self) -> dict[int, Array]:
        """[members, actions]."""
        return {index: q.detach().cpu().numpy() for index, q in self._q.items()}

    def forward(self, actions: Mapping[int, Array]) -> Tensor:
        """The team's normalised value [records] of these actions."""
        device = self._device
        taken = [q.gather(1, tensor(actions[i], device)[:, None])[:, 0] for i, q in self._q.items()]
        owner = np.concatenate([np.zeros(0, np.int64), *(m.owner for m in self.members.values())])
        values: Tensor = self._mixer(
            torch.cat([torch.zeros(0, device=device), *taken]),
            tensor(owner, device),
            self._features,
            tensor(self._state, device),
        )
        return values

    def values(self, actions: Mapping[int, Array]) -> Array:
        return self.forward(actions).cpu().numpy()


def _surroundings(replay: TeamReplay, drawn: Drawn) -> dict[int, MemberRows]:
    """The members all along the records' windows, each with its window as its owner."""
    windows = np.unique(drawn.window)
    which, step = np.nonzero(drawn.paths[windows] >= 0)
    records = drawn.paths[windows[which], step]
    whole = replay.is_whole(records)
    return {
        index: MemberRows(rows.batch, windows[which[whole]][rows.owner])
        for index, rows in replay.members(records[whole]).items()
    }


def _sequences(wanted: MemberRows, around: MemberRows) -> tuple[Batch, Array, Array | slice]:
    """Each decision once per window, in runs along its life; their lengths; where `wanted` are."""
    table, rows = table_of(wanted.batch)
    joined = Batch(table, np.r_[rows, table_of(around.batch)[1]])
    keys = np.stack([joined["t"], joined["life"], np.r_[wanted.owner, around.owner]])
    order = np.lexsort(keys)
    later, other_life, other_window = np.diff(keys[:, order])
    is_other = (other_life != 0) | (other_window != 0)
    is_new, begins = np.r_[True, is_other | (later > 0)], np.r_[True, is_other | (later > 1)]
    place = np.empty_like(order)
    place[order] = np.cumsum(is_new) - 1
    lengths = np.diff(np.flatnonzero(begins[is_new]), append=is_new.sum())
    return joined[order[is_new]], lengths, place[: len(rows)]
