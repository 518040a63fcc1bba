"""A policy's or a team's Q-values and gradient by compiled calls. Tests hold them to torch's."""

import itertools
from collections.abc import Mapping
from typing import cast

import numpy as np
import torch

from marl.algorithms.base import Algorithm
from marl.algorithms.common.compiled_layers import MOST_WEIGHTS, NO_ROWS, CompiledLayers, Inputs
from marl.algorithms.common.fused import fusable_network
from marl.algorithms.qmix.mixers import MIXING_WIDTH, MonotonicMixer
from marl.algorithms.qmix.team_q import Drawn, TeamNetworks
from marl.algorithms.qmix.team_replay import TeamReplay
from marl.data.batch import Array, Batch
from marl.kernels import blocks, f32, mixing, pooling
from marl.kernels.sparse import NO_ENTRIES
from marl.policies.mlp import MLP
from marl.policies.policy import Policy
from marl.policies.standard_network import StandardNetwork
from marl.settings.own_code import is_built_in


def can_fuse(algo: Algorithm, policy: Policy, rows: int) -> bool:
    plain = is_built_in(algo) and algo.extra_loss is None and algo.microbatch_size is None
    return plain and not policy.state_size and fusable_network(policy, rows) is not None


def can_fuse_team(algo: Algorithm, networks: TeamNetworks, rows: int) -> bool:
    small = all(weight.numel() <= MOST_WEIGHTS for weight in networks.mixer.parameters())
    return small and all(can_fuse(algo, policy, rows) for policy in networks.policies)


class FusedQ:
    """Holds some rows of one policy, ready for any number of passes over parts of them."""

    @torch.no_grad()
    def __init__(self, policy: Policy, batch: Batch) -> None:
        network = cast(StandardNetwork, policy.network)
        raw = network.encoder.flat_parts.flatten(*policy.layout.split_columns(batch))
        self.inputs = Inputs(torch.from_numpy(raw), network.encoder.normaliser, network.actor)
        heads = (network.actor, network.critic)
        self._layers = [CompiledLayers(mlp, self.inputs.baseline) for mlp in heads if mlp]
        self._actions = network.actor.widths[-1]

    def values(self, rows: Array, value: bool = True) -> Array:
        """[rows, actions]. Without `value`, a dueling head's are right up to a shift per row."""
        self._nets = [layers.loaded() for layers in self._layers[: 1 + value]]
        dense, sparse = self.inputs.dense, self.inputs.sparse
        q, *worth = (blocks.outputs(net, dense, sparse, rows) for net in self._nets)
        if worth:
            q += worth[0] - q.mean(axis=1, keepdims=True)
        return q

    def gradient(self, rows: Array, actions: Array, pulls: Array, out: Array) -> None:
        """Write the policy's, given that of the actions' values, after `values` of these rows."""
        by_head = [np.zeros((len(rows), self._actions), f32), pulls[:, None]]
        by_head[0][np.arange(len(rows)), actions] = pulls
        if len(self._layers) > 1:
            by_head[0] -= by_head[1] / f32(self._actions)
        for layers, net, own in zip(self._layers, self._nets, by_head, strict=False):
            blocks.pull(net, self.inputs.dense, self.inputs.sparse, rows, own, NO_ROWS)
            layers.store_gradient(out)
            out = out[layers.size :]


class FusedTeamQ:
    """What `TeamQ` does, and the gradient of any run of its records."""

    @torch.no_grad()
    def __init__(self, networks: TeamNetworks, replay: TeamReplay, drawn: Drawn) -> None:
        self.members, mixer = replay.members(drawn.records), networks.mixer
        self._networks, self._offset = networks, mixer.offset.detach().numpy()
        self._q = {i: FusedQ(networks.policies[i], rows.batch) for i, rows in self.members.items()}
        state = replay.states(drawn.records, mixer.state_width)
        self._state = mixer.state_normaliser(torch.from_numpy(state)).numpy()
        self._hypernetwork, self._places = None, dict[int | str, int]()
        if isinstance(mixer, MonotonicMixer):
            self._hypernetwork = CompiledLayers(mixer.hypernetwork)
            self._embeddings = {
                index: CompiledLayers(cast(MLP, mixer.embeddings[index]), q.inputs.baseline)
                for index, q in self._q.items()
            }

    def utilities(self) -> dict[int, Array]:
        """[members, actions], up to a shift per member."""
        return {
            index: self._q[index].values(np.arange(len(rows.owner)), value=False)
            for index, rows in self.members.items()
        }

    def values(self, actions: Mapping[int, Array], part: slice = slice(None)) -> Array:
        """Of a run of the records. What `gradient` needs of the pass is kept."""
        start, stop, _ = part.indices(len(self._state))
        self._rows, taken, owners = {}, [np.zeros(0, f32)], [np.zeros(0, np.int64)]
        for index, members in self.members.items():
            rows = self._rows[index] = np.arange(*members.owner.searchsorted((start, stop)))
            taken.append(self._q[index].values(rows)[np.arange(len(rows)), actions[index][rows]])
            owners.append(members.owner[rows] - start)
        self._taken, self._owners = np.concatenate(taken), np.concatenate(owners)
        if self._hypernetwork is None:
            return np.asarray(np.bincount(self._owners, self._taken, stop - start) + self._offset)
        self._nets, embedded = {}, [np.zeros((0, MIXING_WIDTH), f32)]
        for index, rows in self._rows.items():
            self._nets[index], inputs = self._embeddings[index].loaded(), self._q[index].inputs
            embedded.append(blocks.outputs(self._nets[index], inputs.dense, inputs.sparse, rows))
        self._embedded, self._every = np.concatenate(embedded), np.arange(stop - start)
        self._context = np.zeros((stop - start, 2 * MIXING_WIDTH + 1 + self._state.shape[1]), f32)
        self._context[:, 2 * MIXING_WIDTH + 1 :] = self._state[part]
        self._counts = pooling.forward(self._embedded, self._owners, self._context)
        self._net = self._hypernetwork.loaded()
        made = blocks.outputs(self._net, self._context, NO_ENTRIES, self._every)
        self._mixing = self._taken, self._owners, self._counts, self._embedded, made
        values, self._hidden = mixing.forward(*self._mixing)
        return np.asarray(values + self._offset)

    def gradient(self, actions: Mapping[int, Array], pulls: Array, out: Array) -> None:
        """Write that of all the networks, given that of the last `values`."""
        out[:], pulls, places = 0, pulls.astype(f32), self._places or self._find_places()
        out[places["offset"]] = pulls.sum()
        of_taken, of_embedded = pulls[self._owners], None
        if self._hypernetwork:
            of_taken, of_embedded, of_made = mixing.backward(*self._mixing, self._hidden, pulls)
            of_context = np.zeros_like(self._context)
            blocks.pull(self._net, self._context, NO_ENTRIES, self._every, of_made, of_context)
            self._hypernetwork.store_gradient(out[places["hypernetwork"] :])
            of_embedded += pooling.backward(
                self._embedded, self._owners, self._context, self._counts, of_context
            )
        at = 0
        for index, rows in self._rows.items():
            own, q = slice(at, at := at + len(rows)), self._q[index]
            q.gradient(rows, actions[index][rows], of_taken[own], out[places[index] :])
            if of_embedded is not None:
                dense, sparse = q.inputs.dense, q.inputs.sparse
                blocks.pull(self._nets[index], dense, sparse, rows, of_embedded[own], NO_ROWS)
                self._embeddings[index].store_gradient(out[places[f"embeddings.{index}"] :])

    def _find_places(self) -> dict[int | str, int]:
        """Where each policy's gradient starts, by its index, and each part of the mixer's."""
        named = dict(self._networks.named_parameters())
        starts = itertools.accumulate((weight.numel() for weight in named.values()), initial=0)
        for name, start in zip(named, starts, strict=False):
            owner, _, part = name.partition(".layers.")[0].partition(".")
            self._places.setdefault(part if owner == "mixer" else int(part.split(".")[0]), start)
        return self._places
