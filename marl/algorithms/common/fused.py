"""Which policies the block kernels take."""

from marl.algorithms.common.compiled_layers import MOST_INPUTS, MOST_WEIGHTS
from marl.kernels import gate
from marl.policies.policy import Policy
from marl.policies.standard_network import StandardNetwork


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
