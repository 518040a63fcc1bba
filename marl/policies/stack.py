"""Many small networks of one shape, run in a single call."""

import numpy as np

from marl.data.batch import Array
from marl.kernels import dense
from marl.kernels.layers import NARROWEST
from marl.kernels.simd import NARROW, aligned_zeros
from marl.policies.mlp import MLP
from marl.policies.standard_network import StandardNetwork


def _padded(values: Array) -> Array:
    padded = np.zeros((*values.shape[:-1], -(-values.shape[-1] // NARROW) * NARROW), np.float32)
    padded[..., : values.shape[-1]] = values
    return padded.ravel()


def packed(layers: MLP, scaling: Array, scaled: bool) -> Array:
    """One row of a Stack."""
    if layers.plain_weights() is None:
        raise ValueError("a layer has a hook, or weights of another shape than it was made with")
    baseline = np.zeros_like(scaling[:1])
    if scaled and layers.widths[0] >= NARROWEST:
        baseline = dense.standardise(baseline, scaling)
    parts = [np.concatenate([scaling, baseline]).ravel()]
    for layer in layers.linears:
        parts += [layer.bias.detach().numpy(), layer.weight.detach().numpy().T]
    parts[1] = parts[1] + baseline[0] @ parts[2]
    return np.concatenate([_padded(part) for part in parts])


class Stack:
    """Copies of actors' weights, a row each.

    A row holds the input scaling, then each layer's bias and transposed weights, all padded to
    whole vectors. For wide inputs, what zeros are standardised to is in the first bias, so that
    they can still be skipped.
    """

    def __init__(self, example: StandardNetwork) -> None:
        self._widths = np.array(example.actor.widths, np.int64)
        self._relu = example.actor.relu
        self._scaled = example.encoder.normaliser.active
        self.shape = example.actor.widths, self._relu, self._scaled
        """Networks of the same spaces and shape can share a stack."""
        self._weights = np.zeros((0, 0), np.float32)
        self._places = np.zeros(0, np.int64)

    def put(self, member: int, network: StandardNetwork) -> None:
        """Copy in a network's weights as they are now, under a small number of the caller's."""
        if network.actor.widths != self.shape[0]:
            raise ValueError(f"a stack of {self.shape[0]} cannot hold {network.actor.widths}")
        scaling = network.encoder.normaliser.scaling.numpy()
        row = packed(network.actor, scaling, self._scaled)
        if member >= len(self._places):
            self._places = np.r_[self._places, np.full(member + 1 - len(self._places), -1)]
        if self._places[member] < 0:
            self._places[member] = self._places.max() + 1
        place = self._places[member]
        if place >= len(self._weights):
            grown = aligned_zeros(2 * place + 1, len(row))
            grown.ravel()[: self._weights.size] = self._weights.ravel()
            self._weights = grown
        self._weights[place] = row

    def logits(self, inputs: Array, members: Array) -> Array:
        return dense.stacked_forward(
            inputs, self._places[members], self._weights, self._widths, self._relu, self._scaled
        )
