"""SAC's loss and its gradient by compiled calls. A test holds them to torch's."""

import math
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import nn

from marl.algorithms.common.central_critic import Critic
from marl.algorithms.common.compiled_layers import MOST_WEIGHTS, NO_ROWS, CompiledLayers
from marl.algorithms.common.fused import trains_every_weight
from marl.algorithms.sac.policy import SquashedPolicy
from marl.data.batch import Array, Batch
from marl.kernels import blocks, f32, gate, soft
from marl.kernels.sparse import NO_ENTRIES
from marl.policies.mlp import MLP
from marl.policies.policy import Policy
from marl.policies.standard_network import StandardNetwork


class SoftTerms(NamedTuple):
    """What the loss of some rows needs besides the networks. Values are normalised."""

    action: Array
    """On a scale of -1 to 1."""
    earned: Array
    """A target is this plus `discount` times the value where it bootstraps."""
    discount: Array
    noise: Array
    """[rows, 2, means]: for the action where the target bootstraps, then for the row's own."""
    temperature_unit: float
    entropy: float
    """The policy's mean, which a target's entropy bonus is counted from."""
    target_entropy: float


def can_fuse(policy: Policy, critic: Critic, microbatch_size: int | None) -> bool:
    network = policy.network
    if not (type(policy) is SquashedPolicy and isinstance(network, StandardNetwork)):
        return False
    flat = not (network.memory or network.encoder.parts or critic.team or microbatch_size)
    small = sum(weight.numel() for weight in critic.heads[0].parameters()) <= MOST_WEIGHTS
    plain = gate.are_plain(policy.modules()) and trains_every_weight(policy)
    return flat and small and plain and gate.takes(policy, network.actor.linears[0].weight)


class FusedSoftLoss:
    """Holds some replayed rows, ready for a gradient on any part of them."""

    @torch.no_grad()
    def __init__(
        self, trained: nn.ModuleList, target: Critic, batch: Batch, ahead: Batch, terms: SoftTerms
    ) -> None:
        """`trained` is the policy, the critic and the temperature, in the gradient's order."""
        policy, critic = cast(Policy, trained[0]), cast(Critic, trained[1])
        network = cast(StandardNetwork, policy.network)

        def features(rows: Batch) -> Array:
            raw = network.encoder.flat_parts.flatten(*policy.layout.split_columns(rows))
            standardised: Array = network.encoder.normaliser(torch.from_numpy(raw)).numpy()
            return standardised

        self._now, self._next, self._terms = features(batch), features(ahead), terms
        self._taken = np.concatenate([self._now, terms.action], axis=1)
        self._actor = CompiledLayers(network.actor)
        self._heads = [CompiledLayers(cast(MLP, head)) for head in critic.heads]
        self._targets = [CompiledLayers(cast(MLP, head)) for head in target.heads]
        self._log_temperature = next(trained[2].parameters()).detach().numpy()

    def gradient(self, rows: Array, out: Array) -> tuple[float, float, Array]:
        """Write that of the rows' summed loss.

        Returns the heads' summed errors, the sum of their mean values, and [2, rows]: the targets
        and the log-densities.
        """
        terms, actor, every = self._terms, self._actor.loaded(), np.arange(len(rows))
        temperature = f32(math.exp(self._log_temperature[0]) * terms.temperature_unit)
        noise, width = terms.noise[rows], self._now.shape[1]

        def sample(features: Array, which: int) -> tuple[Array, Array, Array, Array]:
            logits = blocks.outputs(actor, features, NO_ENTRIES, rows)
            action, log_density = soft.sample(logits, noise[:, which].copy())
            return logits, action, log_density, np.concatenate([features[rows], action], axis=1)

        _, _, log_density, inputs = sample(self._next, 0)
        next_q = [blocks.outputs(x.loaded(), inputs, NO_ENTRIES, every) for x in self._targets]
        onward = np.minimum(*next_q)[:, 0] - temperature * (log_density + f32(terms.entropy))
        target = terms.earned[rows] + terms.discount[rows] * onward

        heads, place, error, q = [], self._actor.size, 0.0, 0.0
        for layers in self._heads:
            heads.append(layers.loaded())
            own_error, own_q = soft.regress(heads[-1], self._taken, NO_ENTRIES, rows, target)
            layers.store_gradient(out[place:])
            place, error, q = place + layers.size, error + own_error, q + own_q / 2

        # The heads' gradients are stored by now, so the actor's loss cannot add to them.
        logits, action, log_density, inputs = sample(self._now, 1)
        first, second = (blocks.outputs(head, inputs, NO_ENTRIES, every)[:, 0] for head in heads)
        slopes, share = np.zeros_like(action), (1 + np.sign(second - first)) / 2
        for head, own in zip(heads, (share, 1 - share), strict=True):
            lower = np.flatnonzero(own)
            found = np.zeros((len(lower), inputs.shape[1]), f32)
            blocks.pull(head, inputs, NO_ENTRIES, lower, own[lower, None], found)
            slopes[lower] += found[:, width:]
        pulls = soft.logit_pulls(logits, noise[:, 1].copy(), action, slopes, float(temperature))
        blocks.pull(actor, self._now, NO_ENTRIES, rows, pulls, NO_ROWS)
        self._actor.store_gradient(out)
        out[place] = -(log_density + terms.target_entropy).sum()
        return error, q, np.stack([target, log_density])
