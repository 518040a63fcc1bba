"""A critic of one agent's own reward, which may also see its teammates and the env's state."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from marl.data.batch import Array, Batch
from marl.data.team_history import TeamHistory
from marl.data.team_records import TeamRecords
from marl.distributed.communicator import Communicator
from marl.kernels.gate import set_fused
from marl.policies.encoders import Encoder
from marl.policies.mlp import MLP
from marl.policies.normaliser import AllReduce, InputNormaliser, PopArt
from marl.policies.policy import Policy, seeded_build
from marl.policies.serialization import set_weights, weights_of
from marl.policies.tensors import tensor
from marl.worlds.spaces import Spaces


class MemberEncoders(nn.Module):
    """An encoder and an embedding for each pair of spaces that a team's members have shown."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._own_spaces, self._net = policy.spaces, policy.net
        self.width = policy.net.hidden[-1] if policy.net.hidden else 64
        self.encoders, self.embeddings = nn.ModuleDict(), nn.ModuleDict()
        self.known: dict[str, Spaces] = {}

    def add_members(self, spaces: Spaces, seed: int) -> None:
        if spaces.key in self.known:
            return
        self.known[spaces.key] = spaces
        net = (
            self._net
            if spaces == self._own_spaces
            else dataclasses.replace(self._net, encoder=None)
        )

        def build() -> nn.ModuleList:
            encoder = Encoder(spaces.obs, net, 1, np.zeros(0, np.bool_))
            embedding = MLP((encoder.width, self.width, self.width), net.activation, 1.0)
            return nn.ModuleList([encoder, embedding])

        self.encoders[spaces.key], self.embeddings[spaces.key] = seeded_build(build, seed)

    def parts_for(self, spaces: Spaces) -> tuple[Encoder, MLP]:
        return cast(Encoder, self.encoders[spaces.key]), cast(MLP, self.embeddings[spaces.key])

    def observe_members(self, records: TeamRecords, all_reduce: AllReduce) -> None:
        seen = {members.spaces.key: members.obs for members in records.members}
        for key, spaces in self.known.items():
            encoder, _ = self.parts_for(spaces)
            encoder.observe([seen.get(key, spaces.obs.blank(0))], (), all_reduce)


def new_inputs(
    records: TeamRecords, known: Container[str], comm: Communicator
) -> tuple[list[Any], int]:
    """Over all ranks: descriptions of the members' spaces that are new, and the state's width."""
    new = [m.spaces.description for m in records.members if m.spaces.key not in known]
    news = comm.gather((new, 0 if records.state is None else records.state.shape[1]))
    return [description for met, _ in news for description in met], max(w for _, w in news)


class TeamView(MemberEncoders):
    """For each row, the mean of its living teammates' embeddings, their count, and the state's.

    The agent itself is left out. So its view is the same whether or not it still counts as a
    member, as at the last observation of a life that is truncated alone.
    """

    def __init__(self, policy: Policy, seed: int) -> None:
        super().__init__(policy)
        self.history, self._seed, self._state_width = TeamHistory(), seed, 0
        self.state = nn.Sequential()
        self.outputs = 2 * self.width + 1

    def take_in(self, records: TeamRecords, comm: Communicator) -> bool:
        """Keep the records, and learn their statistics. Returns whether layers were added."""
        self.history.add(records)
        grew = self._extend(*new_inputs(records, self.known, comm))
        self.observe_members(records, comm.all_reduce_sum)
        if self._state_width:
            none = np.zeros((0, self._state_width), np.float32)
            normaliser = cast(InputNormaliser, self.state[0])
            normaliser.observe(
                none if records.state is None else records.state, comm.all_reduce_sum
            )
        return grew

    def _extend(self, descriptions: list[Any], state_width: int) -> bool:
        before = len(self.known), self._state_width
        for spaces in map(Spaces.from_description, descriptions):
            self.add_members(spaces, self._seed + 1)
        if state_width and not self._state_width:
            self._state_width, widths = state_width, (state_width, self.width, self.width)
            self.state.append(InputNormaliser(np.ones(state_width, np.bool_)))
            self.state.append(
                seeded_build(lambda: MLP(widths, self._net.activation, 1.0), self._seed + 2)
            )
        return before != (len(self.known), self._state_width)

    def forward(self, batch: Batch, device: torch.device) -> Tensor:
        """A row decided before the critic was made, as at a league's reset, sees nobody."""
        numbers, record = np.unique(batch["record"], return_inverse=True)
        embedded = [torch.zeros(0, self.width, device=device)]
        owners, lives = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        states = torch.zeros(len(numbers), self.width, device=device)
        for spaces, entries in self.history.tables.items():
            rows, owner = entries.of(numbers)
            obs = entries["obs"].take(rows, axis=0)
            if spaces is None:
                states = states.index_add(0, tensor(owner, device), self.state(tensor(obs, device)))
                continue
            encoder, embedding = self.parts_for(spaces)
            embedded.append(embedding(encoder.encode(obs)))
            owners.append(owner)
            lives.append(entries["life"][rows])
        members, owner = torch.cat(embedded), np.concatenate(owners)
        own = _own_entries(record, batch["life"], owner, np.concatenate(lives))

        # One sum per record, less the row's own part, so the cost is linear in the team's size.
        sums = torch.zeros_like(states).index_add(0, tensor(owner, device), members)
        members = torch.cat([members, members.new_zeros(1, self.width)])
        count = np.bincount(owner, minlength=len(numbers))[record] - (own < len(owner))
        heads, at = tensor(count.astype(np.float32)[:, None], device), tensor(record, device)
        others = sums.index_select(0, at) - members.index_select(0, tensor(own, device))
        return torch.cat(
            [others / heads.clamp(min=1), heads.log1p(), states.index_select(0, at)], 1
        )

    def save(self, with_history: bool) -> dict[str, Any]:
        """All but the weights."""
        history = (self.history if with_history else TeamHistory()).save()
        spaces = [spaces.description for spaces in self.known.values()]
        return {"spaces": spaces, "state_width": self._state_width, "history": history}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._extend(saved["spaces"], saved["state_width"])
        self.history.restore(saved["history"])


def _own_entries(record: Array, life: Array, owners: Array, lives: Array) -> Array:
    """For each row, the member with its record and its life. If none has, the number of members."""
    if not len(owners):
        return np.zeros(len(record), np.int64)
    span = max(lives.max(), life.max()) + 2
    keys, wanted = owners * span + lives, record * span + life
    order = np.argsort(keys)
    found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[found] == wanted, found, len(keys))


class Critic(nn.Module):
    """Heads on the policy's features, on the team's view if it is central, and on any actions."""

    def __init__(self, policy: Policy, central: bool, seed: int, heads: int, actions: int) -> None:
        super().__init__()
        self.team = TeamView(policy, seed) if central else None
        inputs = policy.feature_width + (self.team.outputs if self.team else 0) + actions
        widths = (inputs, *policy.net.hidden, 1)
        self.heads = seeded_build(
            lambda: nn.ModuleList(MLP(widths, policy.net.activation, 0.0) for _ in range(heads)),
            seed,
        )
        self.value_normaliser = PopArt()
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """Take the policy's device and use of kernels. Call it again after layers were added."""
        set_fused(self.to(policy.device), policy.fused)

    def inputs(self, features: Tensor, batch: Batch) -> Tensor:
        if self.team is None:
            return features
        return torch.cat([features, self.team(batch, features.device)], dim=1)

    def forward(
        self, inputs: Tensor, actions: Tensor | None = None, frozen: bool = False
    ) -> Tensor:
        """Normalised values [heads, rows]. With `frozen`, the heads' weights get no gradient."""
        inputs = inputs if actions is None else torch.cat([inputs, actions], dim=1)
        heads = cast(list[MLP], list(self.heads))
        values = [head.frozen_call(inputs) if frozen else head(inputs) for head in heads]
        return torch.cat(values, dim=1).T

    def observe_targets(self, targets: Array, all_reduce: AllReduce) -> None:
        """Change the units of values to suit these targets, keeping every value as it is."""
        change = self.value_normaliser.observe(targets, all_reduce)
        for head in self.heads:
            cast(MLP, head).rescale(*change)

    def save(self, with_history: bool = True) -> dict[str, Any]:
        return {"team": self.team and self.team.save(with_history), "weights": weights_of(self)}

    def restore(self, saved: Mapping[str, Any]) -> None:
        if self.team:
            self.team.restore(saved["team"])
        set_weights(self, saved["weights"])
