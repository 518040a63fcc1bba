"""The gradient of `OnPolicyLearner._loss` for the commonest policies, in one compiled call.

Torch spends longer dispatching a small network's operations than doing them. A test holds this
path to the plain one.
"""

import numpy as np
import torch

from marl.data.batch import Array, Batch
from marl.kernels import blocks, f32
from marl.kernels.actor_critic import Coefficients, Rows, backpropagate
from marl.kernels.blocks import Workspace
from marl.kernels.sparse import SparseRows
from marl.policies.distribution import full_mask
from marl.policies.inputs import mask_of
from marl.policies.mlp import MLP
from marl.policies.policy import Policy

_MOST_WEIGHTS = 2**17
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""
_MOST_INPUTS = 2**26
"""The whole batch's inputs are held at once, which a microbatch size must be able to avoid."""
_NO_ENTRIES = SparseRows(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, f32), 0)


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
        self._rows = Rows(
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
        sums = backpropagate(actor, critic, self._with_critic, self._rows, rows, coefficients)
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
