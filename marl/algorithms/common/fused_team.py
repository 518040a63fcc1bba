"""A team critic's values and gradient by compiled calls. A test holds them to torch's."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from marl.algorithms.common.compiled_layers import (
    MOST_INPUTS,
    MOST_WEIGHTS,
    NO_ROWS,
    CompiledLayers,
    Inputs,
)
from marl.data.batch import Array
from marl.data.team_records import TeamRecords
from marl.kernels import blocks, f32, gate, pooling
from marl.kernels.blocks import Workspace
from marl.kernels.sparse import NO_ENTRIES
from marl.policies.encoders import Encoder
from marl.policies.mlp import MLP

if TYPE_CHECKING:
    from marl.algorithms.common.team_critic import TeamCritic


def can_fuse(critic: "TeamCritic", records: TeamRecords) -> bool:
    encoders = [critic.parts_for(members.spaces)[0] for members in records.members]
    inputs = sum(len(m.obs) * e.width for m, e in zip(records.members, encoders, strict=True))
    layers = [module for module in critic.modules() if isinstance(module, MLP)]
    small = all(sum(w.numel() for w in mlp.parameters()) <= MOST_WEIGHTS for mlp in layers)
    flat = not any(isinstance(part, Encoder) and part.parts for part in critic.modules())
    usable = gate.takes(critic.head, critic.head.linears[0].weight)
    return usable and small and flat and inputs <= MOST_INPUTS


class FusedTeamCritic:
    """Holds one rollout's records, ready for any number of passes over them."""

    @torch.no_grad()
    def __init__(self, critic: "TeamCritic", records: TeamRecords) -> None:
        self._members, self._width = records.members, critic.width
        self._inputs, self._embeddings, self._places = [], [], []
        sizes = np.cumsum([0, *(weight.numel() for weight in critic.parameters())]).tolist()
        place_of = dict(zip(map(id, critic.parameters()), sizes, strict=False))
        for members in records.members:
            encoder, embedding = critic.parts_for(members.spaces)
            raw = torch.from_numpy(encoder.flat_parts.flatten([members.obs], ()))
            self._inputs.append(Inputs(raw, encoder.normaliser, embedding))
            self._embeddings.append(CompiledLayers(embedding, self._inputs[-1].baseline))
            self._places.append(place_of[id(next(embedding.parameters()))])
        self._head = CompiledLayers(critic.head)
        self._head_place = place_of[id(next(critic.head.parameters()))]
        self._state = np.zeros((len(records.next), 0), f32)
        if critic.state_normaliser.active and records.state is not None:
            self._state = critic.state_normaliser(torch.from_numpy(records.state)).numpy()

    def values(self, chosen: Array) -> Array:
        """Of these records. What `gradient` needs of the pass is kept."""
        self._nets: list[Workspace] = [layers.loaded() for layers in self._embeddings]
        picked = [members.rows_of(chosen) for members in self._members]
        self._rows = [rows for rows, _ in picked]
        self._owners = np.concatenate([np.zeros(0, np.int64), *(owners for _, owners in picked)])
        self._embedded = np.concatenate(
            [np.zeros((0, self._width), f32)]
            + [
                blocks.outputs(net, inputs.dense, inputs.sparse, rows)
                for net, inputs, rows in zip(self._nets, self._inputs, self._rows, strict=True)
            ]
        )
        self._pooled = np.zeros((len(chosen), 2 * self._width + 1 + self._state.shape[1]), f32)
        self._pooled[:, 2 * self._width + 1 :] = self._state[chosen]
        self._counts = pooling.forward(self._embedded, self._owners, self._pooled)
        self._head_net, self._every = self._head.loaded(), np.arange(len(chosen))
        values: Array = blocks.outputs(self._head_net, self._pooled, NO_ENTRIES, self._every)[:, 0]
        return values

    def gradient(self, chosen: Array, target: Array, weight: float, out: Array) -> float:
        """Write that of `weight` times the records' summed squared errors. Returns that sum."""
        error = self.values(chosen) - target
        pooled_pulls, pulls = np.zeros_like(self._pooled), (f32(weight) * error)[:, None]
        blocks.pull(self._head_net, self._pooled, NO_ENTRIES, self._every, pulls, pooled_pulls)
        pulls = pooling.backward(
            self._embedded, self._owners, self._pooled, self._counts, pooled_pulls
        )
        out[:] = 0
        self._head.store_gradient(out[self._head_place :])
        for kind, (inputs, rows) in enumerate(zip(self._inputs, self._rows, strict=True)):
            own, pulls = pulls[: len(rows)], pulls[len(rows) :]
            blocks.pull(self._nets[kind], inputs.dense, inputs.sparse, rows, own, NO_ROWS)
            self._embeddings[kind].store_gradient(out[self._places[kind] :])
        return 0.5 * float(error @ error)
