"""The gradient of `ActorCriticLearner._loss` for the commonest policies, by compiled calls.

Torch spends longer dispatching a small network's operations than doing them. A test holds this
path to the plain one.
"""

import numpy as np
import torch

from marl.algorithms.common.compiled_layers import (
    MOST_INPUTS,
    MOST_WEIGHTS,
    NO_ROWS,
    CompiledLayers,
    Inputs,
)
from marl.data.batch import Array, Batch
from marl.data.sequences import Sequences, spans
from marl.kernels import gate
from marl.kernels.actor_critic import Coefficients, Rows, backpropagate
from marl.kernels.sparse import NO_ENTRIES
from marl.policies.distribution import full_mask
from marl.policies.inputs import mask_of
from marl.policies.policy import Policy
from marl.policies.standard_network import StandardNetwork

METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")


def fusable_network(policy: Policy, rows: int) -> StandardNetwork | None:
    network = policy.network
    if not (isinstance(network, StandardNetwork) and gate.replaces(policy)):
        return None
    plain = policy.spaces.action.discrete and not network.encoder.parts
    small = sum(layer.weight.numel() for layer in network.actor.linears) <= MOST_WEIGHTS
    held = 0 < rows * network.encoder.width <= MOST_INPUTS
    return network if plain and small and held and trains_every_weight(policy) else None


def trains_every_weight(policy: Policy) -> bool:
    """A kernel writes every layer's gradient, and a step's buffer has no room for a frozen one."""
    weights = policy.parameters()
    return all(w.requires_grad and w.is_contiguous() and not w._backward_hooks for w in weights)


class FusedLoss:
    """Holds one batch, ready for any number of gradient steps on its rows or its sequences."""

    @torch.no_grad()
    def __init__(
        self,
        policy: Policy,
        network: StandardNetwork,
        units: Batch | Sequences,
        reference: Policy | None,
        critic: bool,
    ) -> None:
        assert network.critic is not None
        self._sequences = units if isinstance(units, Sequences) else None
        batch, lengths = (units, None) if isinstance(units, Batch) else (units.batch, units.lengths)
        anchor = NO_ROWS
        if reference is not None:
            outputs = reference(batch, lengths, value=False)
            anchor = reference.distribution(batch, outputs).log_p.numpy()
        self._memory, encoder = network.memory, network.encoder
        raw = torch.from_numpy(encoder.flat_parts.flatten(*policy.layout.split_columns(batch)))
        dense, sparse, baseline = NO_ROWS, NO_ENTRIES, None
        if self._sequences is None:
            inputs = Inputs(raw, encoder.normaliser, network.actor)
            dense, sparse, baseline = inputs.dense, inputs.sparse, inputs.baseline
        else:
            self._inputs = encoder.normaliser(raw).numpy()
            self._states = self._sequences.start_state
        self._rows = Rows(
            dense,
            sparse,
            full_mask(mask_of(batch), len(batch), policy.spaces.action),
            batch["action"],
            batch["log_prob"],
            batch["advantage"],
            batch["target"],
            anchor,
        )
        self._with_critic = critic
        self._layers = [CompiledLayers(mlp, baseline) for mlp in (network.actor, network.critic)]

    def gradient(self, chosen: Array, coefficients: Coefficients, out: Array) -> tuple[Array, int]:
        """Write the gradient of these rows' or sequences' summed loss: memory, actor, critic.

        Returns sums over the rows (the loss, then `METRICS`), and the number of rows.
        """
        actor, critic = (layers.loaded() for layers in self._layers)
        both, at = (actor, critic, self._with_critic), 0
        if self._sequences is None or self._memory is None:
            rows, sums = chosen, backpropagate(*both, self._rows, chosen, coefficients, NO_ROWS)
        else:
            lengths = self._sequences.lengths[chosen]
            rows = spans(self._sequences.offsets[chosen], lengths)
            inputs, states = map(torch.from_numpy, (self._inputs[rows], self._states[chosen]))
            with torch.enable_grad():
                features, _ = self._memory(inputs, states, lengths)
            data = self._rows._replace(dense=features.detach().numpy())
            pulls = np.zeros_like(data.dense)
            sums = backpropagate(*both, data, rows, coefficients, pulls)
            weights = list(self._memory.parameters())
            for part in torch.autograd.grad(features, weights, torch.from_numpy(pulls)):
                out[at : (at := at + part.numel())] = part.numpy().reshape(-1)
        for layers in self._layers:
            layers.store_gradient(out[at : (at := at + layers.size)])
        return sums, len(rows)
