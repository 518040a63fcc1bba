"""A team's Q-value at replayed records: its policies' utilities, and their mixer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
from torch import Tensor, nn

from marl.algorithms.qmix.mixers import Mixer, joined
from marl.algorithms.qmix.team_replay import MemberRows, TeamReplay
from marl.data.batch import Array, Batch, table_of
from marl.kernels.gate import set_fused
from marl.policies.policy import Policy
from marl.policies.tensors import tensor


class TeamNetworks(nn.Module):
    """The policies and their mixer, which one gradient step trains together."""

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

    def in_rewards(self, values: Tensor) -> Array:
        """Convert normalised values to the reward's units."""
        centre, spread = self.mixer.value_normaliser.units()
        return centre + spread * values.cpu().numpy().astype(np.float64)

    def empty_twin(self) -> "TeamNetworks":
        """Networks with a copy of the mixer. Call it before any policy is added."""
        return TeamNetworks(copy.deepcopy(self.mixer))


@dataclass(frozen=True)
class Drawn:
    """Some records of a TeamReplay."""

    records: Array
    window: Array
    """The index of each record's window."""
    paths: Array
    """[windows, ticks]: the records that a memory is unrolled along, or -1."""


@dataclass(frozen=True)
class TeamBatch:
    """Drawn records with their members and states, gathered once for many passes."""

    replay: TeamReplay
    drawn: Drawn
    members: dict[int, MemberRows]
    """By the policy's index."""
    state: Array

    @classmethod
    def of(cls, replay: TeamReplay, drawn: Drawn, networks: TeamNetworks) -> Self:
        state = replay.states(drawn.records, networks.mixer.state_width)
        return cls(replay, drawn, replay.members(drawn.records), state)

    def __getitem__(self, part: slice) -> Self:
        start, stop, _ = part.indices(len(self.state))
        members = {}
        for index, rows in self.members.items():
            first, end = rows.owner.searchsorted((start, stop))
            if end > first:
                members[index] = MemberRows(rows.batch[first:end], rows.owner[first:end] - start)
        drawn = Drawn(self.drawn.records[part], self.drawn.window[part], self.drawn.paths)
        return type(self)(self.replay, drawn, members, self.state[part])


class TeamQ:
    """One forward pass of the policies, ready to mix the utilities of any joint actions."""

    def __init__(self, networks: TeamNetworks, batch: TeamBatch) -> None:
        self.batch, self._mixer, policies = batch, networks.mixer, networks.policies
        self._q, self._features = dict[int, Tensor](), dict[int, Tensor]()
        recurrent = any(policy.state_size for policy in policies)
        around = _surroundings(batch.replay, batch.drawn) if recurrent else {}
        for index, rows in batch.members.items():
            if policies[index].state_size:
                own = MemberRows(rows.batch, batch.drawn.window[rows.owner])
                sequences, lengths, place = _sequences(own, around.get(index, own))
                outputs = policies[index](sequences, lengths)
                self._q[index], self._features[index] = (
                    outputs.logits[place],
                    outputs.features[place],
                )
            else:
                outputs = policies[index](rows.batch)
                self._q[index], self._features[index] = outputs.logits, outputs.features

    def utilities(self) -> dict[int, Array]:
        """[members, actions], by the policy's index."""
        return {index: q.detach().cpu().numpy() for index, q in self._q.items()}

    def values(self, actions: Mapping[int, Array] | None = None) -> Tensor:
        """The team's normalised values [records] of these actions, by default the stored ones."""
        members, device = self.batch.members, self._mixer.offset.device
        actions = actions or {index: rows.batch["action"] for index, rows in members.items()}
        taken = [q.gather(1, tensor(actions[i][:, None], device)) for i, q in self._q.items()]
        owner = np.concatenate([np.zeros(0, np.int64), *(rows.owner for rows in members.values())])
        values: Tensor = self._mixer(
            joined(taken, 1, device).squeeze(1),
            tensor(owner, device),
            self._features,
            tensor(self.batch.state, device),
        )
        return values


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


def _sequences(wanted: MemberRows, around: MemberRows) -> tuple[Batch, Array, Array]:
    """The sequences to unroll: each decision once per window, in order along its life.

    Returns their rows, their lengths, and the place of each `wanted` row among them.
    """
    table, rows = table_of(wanted.batch)
    both = Batch(table, np.r_[rows, table_of(around.batch)[1]])
    keys = np.stack([both["t"], both["life"], np.r_[wanted.owner, around.owner]])
    order = np.lexsort(keys)
    later, other_life, other_window = np.diff(keys[:, order])
    is_other = (other_life != 0) | (other_window != 0)
    is_new, begins = np.r_[True, is_other | (later > 0)], np.r_[True, is_other | (later > 1)]
    place = np.empty_like(order)
    place[order] = np.cumsum(is_new) - 1
    lengths = np.diff(np.flatnonzero(begins[is_new]), append=is_new.sum())
    return both[order[is_new]], lengths, place[: len(rows)]
