"""Many small networks of one shape, run in a single call."""

from collections.abc import Hashable

import numpy as np

from marl.data.batch import Array
from marl.kernels import dense
from marl.kernels.simd import NARROW, aligned_zeros
from marl.policies.policy import Policy

_MOST_WEIGHTS = 2**18
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""


def stack_key(policy: Policy) -> Hashable | None:
    """Policies with equal keys can share a Stack. None for one that needs torch."""
    net, actor = policy.net, policy.actor
    simple = policy.memory is None and not policy.encoder.parts and policy.log_std is None
    forgetful = net.frames == 1 and not len(policy.layout.scaled_extras)
    small = sum(layer.weight.numel() for layer in actor.linears) <= _MOST_WEIGHTS
    if not (simple and forgetful and small and actor.fused and policy.device.type == "cpu"):
        return None
    return (
        policy.spaces.key,
        actor.widths,
        actor.relu,
        policy.encoder.normaliser.active,
        policy.head,
    )


def _padded(values: Array) -> Array:
    padded = np.zeros((*values.shape[:-1], -(-values.shape[-1] // NARROW) * NARROW), np.float32)
    padded[..., : values.shape[-1]] = values
    return padded.ravel()


class Stack:
    """Copies of actors' weights, a row each.

    A row holds the input scaling, then each layer's bias and transposed weights, all padded to
    whole vectors.
    """

    def __init__(self, example: Policy) -> None:
        self._widths = np.array(example.actor.widths, np.int64)
        self._relu = example.actor.relu
        self._scaled = example.encoder.normaliser.active
        self._weights = np.zeros((0, 0), np.float32)
        self._places = np.zeros(0, np.int64)

    def put(self, member: int, policy: Policy) -> None:
        """Copy in a policy's weights as they are now, under a small number of the caller's."""
        parts = [policy.encoder.normaliser.scaling.numpy().ravel()]
        for layer in policy.actor.linears:
            parts += [layer.bias.detach().numpy(), layer.weight.detach().numpy().T]
        row = np.concatenate([_padded(part) for part in parts])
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
