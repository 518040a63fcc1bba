"""The gradient of `ActorCriticLearner._loss` for the commonest policies, in one compiled call.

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
from marl.policies.standard_network import StandardNetwork, flat_network

_MOST_WEIGHTS = 2**17
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""
_MOST_INPUTS = 2**26
"""The whole batch's inputs are held at once, which a microbatch size must be able to avoid."""
METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")
_NO_ENTRIES = SparseRows(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, f32), 0)


def fusable_network(policy: Policy, rows: int) -> StandardNetwork | None:
    network = flat_network(policy, _MOST_WEIGHTS)
    if network is None or not policy.spaces.action.discrete:
        return None
    held = 0 < rows * network.encoder.width <= _MOST_INPUTS
    return network if held and all(p.requires_grad for p in policy.parameters()) else None


class FusedLoss:
    """Holds one batch, ready for any number of gradient steps on rows of it."""

    def __init__(
        self,
        policy: Policy,
        network: StandardNetwork,
        batch: Batch,
        reference: Policy | None,
        critic: bool,
    ) -> None:
        assert network.critic is not None
        with torch.no_grad():
            inputs, _ = network.features(policy.layout.tensors(batch, policy.device), None)
            anchor = np.zeros((0, 0), f32)
            if reference is not None:
                anchor = reference.distribution(batch, reference(batch, value=False)).log_p.numpy()
        sparse = network.actor.sparse_form(inputs)
        self._rows = Rows(
            np.zeros((0, 0), f32) if sparse else inputs.contiguous().numpy(),
            sparse or _NO_ENTRIES,
            full_mask(mask_of(batch), len(batch), policy.spaces.action),
            batch["action"],
            batch["log_prob"],
            batch["advantage"],
            batch["target"],
            anchor,
        )
        self._with_critic = critic
        self._layers = [_Layers(network.actor), _Layers(network.critic)]

    def gradient(self, rows: Array, coefficients: Coefficients, out: Array) -> Array:
        """Write the gradient of the rows' summed loss, actor then critic.

        Returns sums over the rows: the loss, then the metrics in the order of `METRICS`.
        """
        actor, critic = (layers.loaded() for layers in self._layers)
        sums = backpropagate(actor, critic, self._with_critic, self._rows, rows, coefficients)
        blocks.store_gradient(actor, out)
        blocks.store_gradient(critic, out[self._layers[0].size :])
        return sums


class _Layers:
    def __init__(self, mlp: MLP) -> None:
        self._views = [parameter.detach().numpy().reshape(-1) for parameter in mlp.parameters()]
        self._workspace = blocks.workspace(mlp.widths, mlp.relu)
        self.size = sum(map(len, self._views))

    def loaded(self) -> Workspace:
        blocks.load(self._workspace, np.concatenate(self._views))
        return self._workspace
