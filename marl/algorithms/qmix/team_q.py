"""A team's Q-value at replayed records: its policies' utilities, and their mixer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.common.step import GradientStep
from marl.algorithms.dqn.q_values import PreparedQ
from marl.algorithms.qmix.mixers import Mixer, MonotonicMixer
from marl.algorithms.qmix.prepared_mixer import PreparedMixer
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


class Utilities(NamedTuple):
    """One policy's forward pass over its members at some records."""

    rows: Batch
    owner: Array
    """The index of each member's record among those."""
    q: Tensor
    """[members, actions]."""
    features: Any
    """A tensor, or the `FlatInputs` of a prepared policy."""


class TeamQ:
    """The networks on any slice of some drawn records, whose members are gathered once.

    Every mapping is by the policy's index.
    """

    def __init__(
        self,
        networks: TeamNetworks,
        replay: TeamReplay,
        drawn: Drawn,
        at_once: bool,
        step: GradientStep | None = None,
    ) -> None:
        """`at_once` allows all members' inputs in memory together. Only `step` gets a gradient."""
        self._policies, self._replay, self._drawn = networks.policies, replay, drawn
        self._recurrent = any(policy.state_size for policy in self._policies)
        self._members, self._mixer = replay.members(drawn.records), networks.mixer
        state = replay.states(drawn.records, self._mixer.state_width)
        self._state = self._mixer.state_normaliser(tensor(state, self._mixer.offset.device))
        self._prepared_mixer = PreparedMixer.of(self._mixer, step)
        # QMIX's mixer in torch cannot read a prepared policy's features. VDN's reads none.
        needs_tensors = isinstance(self._mixer, MonotonicMixer) and not self._prepared_mixer
        self._prepared = {
            index: PreparedQ.of(self._policies[index], rows.batch, step)
            for index, rows in self._members.items()
            if at_once and not needs_tensors
        }

    @property
    def is_prepared(self) -> bool:
        """Whether every policy is, so that one pass over all records takes little memory."""
        return all(map(self._prepared.get, self._members))

    def utilities(self, part: slice) -> dict[int, Utilities]:
        start, stop, _ = part.indices(len(self._drawn.records))
        found, window = {}, self._drawn.window[part]
        around = _surroundings(self._replay, self._drawn.paths, window) if self._recurrent else {}
        for index, members in self._members.items():
            span = slice(*members.owner.searchsorted((start, stop)).tolist())
            rows, owner, policy = (
                members.batch[span],
                members.owner[span] - start,
                self._policies[index],
            )
            if not len(rows):
                continue
            if prepared := self._prepared.get(index):
                found[index] = Utilities(rows, owner, *prepared(span))
            elif policy.state_size:
                own = MemberRows(rows, window[owner])
                sequences, lengths, at = _sequences(own, around.get(index, own))
                outputs = policy(sequences, lengths)
                found[index] = Utilities(rows, owner, outputs.logits[at], outputs.features[at])
            else:
                outputs = policy(rows)
                found[index] = Utilities(rows, owner, outputs.logits, outputs.features)
        return found

    def values(
        self, part: slice, utilities: Mapping[int, Utilities], actions: Mapping[int, Array]
    ) -> Tensor:
        """The team's normalised values [records] of these joint actions."""
        state, prepared = self._state[part], self._prepared_mixer
        q, chosen = [own.q for own in utilities.values()], [actions[index] for index in utilities]
        owner = np.concatenate([np.zeros(0, np.int64), *(own.owner for own in utilities.values())])
        features = {index: own.features for index, own in utilities.items()}
        if prepared:
            return prepared(q, chosen, owner, features, state.numpy())
        taken = (own[np.arange(len(at)), at] for own, at in zip(q, chosen, strict=True))
        joined = torch.cat([state.new_zeros(0), *taken])
        values: Tensor = self._mixer(joined, tensor(owner, state.device), features, state)
        return values


def _surroundings(replay: TeamReplay, paths: Array, window: Array) -> dict[int, MemberRows]:
    """The members all along the records' windows, each with its window as its owner."""
    windows = np.unique(window)
    which, step = np.nonzero(paths[windows] >= 0)
    records = paths[windows[which], step]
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
