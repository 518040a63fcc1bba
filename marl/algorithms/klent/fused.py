"""KLENT's passes for the commonest policies, by compiled calls. A test holds them to torch's."""

import torch

from marl.algorithms.common.compiled_layers import CompiledLayers, Inputs
from marl.data.batch import Array, Batch
from marl.kernels import blocks
from marl.kernels.klent import Targets, backpropagate
from marl.policies.mlp import MLP
from marl.policies.policy import Policy
from marl.policies.standard_network import StandardNetwork


class FusedPasses:
    """Holds the inputs of some records, for a policy's layers and a head of advantages."""

    @torch.no_grad()
    def __init__(self, policy: Policy, network: StandardNetwork, head: MLP, records: Batch) -> None:
        assert network.critic is not None
        raw = network.encoder.flat_parts.flatten(*policy.layout.split_columns(records))
        inputs = Inputs(torch.from_numpy(raw), network.encoder.normaliser, network.actor)
        self._inputs, mlps = (inputs.dense, inputs.sparse), (network.actor, network.critic, head)
        self._layers = [CompiledLayers(mlp, inputs.baseline) for mlp in mlps]

    def outputs(self, records: Array) -> list[Array]:
        """Logits, values and advantages, each [records, any]."""
        return [blocks.outputs(layers.loaded(), *self._inputs, records) for layers in self._layers]

    def gradient(
        self, records: Array, data: Targets, rows: Array, weights: tuple[float, float], out: Array
    ) -> Array:
        """Write the summed loss's gradient. Returns the sums of the policy and the value loss."""
        actor, critic, head = (layers.loaded() for layers in self._layers)
        nets, at = (actor, critic, head), 0
        sums: Array = backpropagate(nets, *self._inputs, records, data, rows, *weights)
        for layers in self._layers:
            layers.store_gradient(out[at : (at := at + layers.size)])
        return sums
