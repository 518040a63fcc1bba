"""The gradient of `OnPolicyLearner._loss` for the commonest policies, in one compiled call.

Torch spends longer dispatching a small network's operations than doing them. A test holds this
path to the plain one.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from marl.data.batch import Array, Batch
from marl.policies import blocks
from marl.policies.blocks import BLOCK, Workspace
from marl.policies.distribution import full_mask
from marl.policies.inputs import mask_of
from marl.policies.kernels import f32, kernel
from marl.policies.mlp import MLP
from marl.policies.policy import Policy
from marl.policies.sparse import SparseRows

_MOST_WEIGHTS = 2**17
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""
_MOST_INPUTS = 2**26
"""The whole batch's inputs are held at once, which a microbatch size must be able to avoid."""
_NO_ENTRIES = SparseRows(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, f32), 0)


class Coefficients(NamedTuple):
    clip: float
    """Infinite for A2C, which weighs no row by its ratio."""
    entropy: float
    value: float
    kl: float


class _Rows(NamedTuple):
    dense: Array
    sparse: SparseRows
    mask: Array
    action: Array
    log_prob: Array
    advantage: Array
    target: Array
    reference: Array
    """Log-probabilities [rows, actions] of the policy that the KL term pulls towards, or empty."""


def can_fuse(policy: Policy, rows: int) -> bool:
    plain = policy.memory is None and not policy.encoder.parts and policy.spaces.action.discrete
    parameters = list(policy.parameters())
    small = sum(layer.weight.numel() for layer in policy.actor.linears) <= _MOST_WEIGHTS
    usual = all(p.requires_grad and p.is_cpu and p.dtype == torch.float32 for p in parameters)
    held = 0 < rows * policy.encoder.width <= _MOST_INPUTS
    return policy.actor.fused and plain and small and usual and held


class FusedLoss:
    """Holds one batch, ready for any number of gradient steps on rows of it."""

    def __init__(
        self, policy: Policy, batch: Batch, reference: Policy | None, critic: bool
    ) -> None:
        assert policy.critic is not None
        with torch.no_grad():
            inputs, _ = policy.features(batch)
            anchor = np.zeros((0, 0), f32)
            if reference is not None:
                anchor = reference.distribution(batch, reference(batch, value=False)).log_p.numpy()
        sparse = policy.actor.sparse_form(inputs)
        self._rows = _Rows(
            np.zeros((0, 0), f32) if sparse else inputs.numpy(),
            sparse or _NO_ENTRIES,
            full_mask(mask_of(batch), len(batch), policy.spaces.action),
            batch["action"],
            batch["log_prob"],
            batch["advantage"],
            batch["target"],
            anchor,
        )
        self._with_critic = critic
        self._networks = [_Network(policy.actor), _Network(policy.critic)]

    def gradient(self, rows: Array, coefficients: Coefficients, out: Array) -> Array:
        """Write the gradient of the rows' summed loss, actor then critic.

        Returns sums over the rows: the loss, then the metrics in `OnPolicyLearner`'s order.
        """
        actor, critic = (network.loaded() for network in self._networks)
        sums = _run(actor, critic, self._with_critic, self._rows, rows, coefficients)
        blocks.store_gradient(actor, out)
        blocks.store_gradient(critic, out[self._networks[0].size :])
        return sums


class _Network:
    def __init__(self, mlp: MLP) -> None:
        self._views = [parameter.detach().numpy().reshape(-1) for parameter in mlp.parameters()]
        self._workspace = blocks.workspace(mlp.widths, mlp.relu)
        self.size = sum(map(len, self._views))

    def loaded(self) -> Workspace:
        blocks.load(self._workspace, np.concatenate(self._views))
        return self._workspace


@kernel
def _run(
    actor: Workspace,
    critic: Workspace,
    with_critic: bool,
    data: _Rows,
    rows: Array,
    c: Coefficients,
) -> Array:
    sums = np.zeros(6)
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        blocks.forward(actor, data.dense, data.sparse, block)
        _policy_loss(actor, data, block, c, sums)
        blocks.backward(actor, data.dense, data.sparse, block)
        if with_critic:
            blocks.forward(critic, data.dense, data.sparse, block)
            for row in range(len(block)):
                at = critic.rooms[-2] + row * critic.padded[-1]
                error = critic.values[at] - data.target[block[row]]
                critic.pulls[at] = c.value * error
                sums[0] += c.value * 0.5 * error * error
                sums[2] += 0.5 * error * error
            blocks.backward(critic, data.dense, data.sparse, block)
    return sums


@kernel
def _policy_loss(actor: Workspace, data: _Rows, block: Array, c: Coefficients, sums: Array) -> None:
    options, anchored, mask = actor.widths[-1], len(data.reference) > 0, data.mask
    logits = actor.values[actor.rooms[-2] :].reshape(BLOCK, actor.padded[-1])
    pulls = actor.pulls[actor.rooms[-2] :].reshape(BLOCK, actor.padded[-1])
    p = np.zeros(options, f32)
    for place in range(len(block)):
        row, top, total = block[place], f32(-np.inf), f32(0)
        for i in range(options):
            if mask[row, i] and logits[place, i] > top:
                top = logits[place, i]
        for i in range(options):
            p[i] = math.exp(logits[place, i] - top) if mask[row, i] else f32(0)
            total += p[i]
        log_total, entropy, kl = top + f32(math.log(total)), f32(0), f32(0)
        for i in range(options):
            if mask[row, i]:
                p[i] /= total
                entropy -= p[i] * (logits[place, i] - log_total)
                if anchored:
                    kl += p[i] * (logits[place, i] - log_total - data.reference[row, i])

        advantage, log_prob = data.advantage[row], logits[place, data.action[row]] - log_total
        log_ratio = log_prob - data.log_prob[row]
        ratio = math.exp(min(log_ratio, f32(20)))
        clipped = (ratio - 1) * np.sign(advantage) > c.clip
        weight = advantage if c.clip == np.inf else f32(0) if clipped else advantage * ratio
        for i in range(options):
            if mask[row, i]:
                log_p = logits[place, i] - log_total
                pull = weight + c.entropy * (log_p + entropy)
                if anchored:
                    pull += c.kl * (log_p - data.reference[row, i] - kl)
                pulls[place, i] = p[i] * pull
        pulls[place, data.action[row]] -= weight

        sums[0] += c.kl * kl - weight * log_prob - c.entropy * entropy
        sums[1] -= advantage * (min(max(ratio, 1 - c.clip), 1 + c.clip) if clipped else ratio)
        sums[3] += entropy
        sums[4] += ratio - 1 - log_ratio
        sums[5] += abs(ratio - 1) > c.clip
