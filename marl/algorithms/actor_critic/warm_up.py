"""Holds a policy's actions as they are while its critic catches up."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from marl.policies.policy import Policy

_PROBE_ROWS = 3


@contextlib.contextmanager
def actions_held(policy: Policy) -> Iterator[None]:
    """Freeze all weights but those that serve only the value, and keep the input statistics."""
    statistics = [(buffer, buffer.clone()) for buffer in policy.network.buffers()]
    frozen = _acting_weights(policy)
    for weight in frozen:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(True)
        for buffer, before in statistics:
            buffer.copy_(before)


@torch.enable_grad()
def _acting_weights(policy: Policy) -> list[Tensor]:
    """Torch's graph tells, so that a network of the user's own needs no declaration."""
    weights: list[Tensor] = [weight for weight in policy.parameters() if weight.requires_grad]
    state = torch.zeros(_PROBE_ROWS, policy.state_size, device=policy.device)
    outputs = policy(policy.layout.blank(_PROBE_ROWS), state=state if policy.state_size else None)

    def feed(output: Tensor | None) -> list[bool]:
        if output is None or not output.requires_grad:
            return [False] * len(weights)
        found = torch.autograd.grad(output.sum(), weights, retain_graph=True, allow_unused=True)
        return [gradient is not None for gradient in found]

    uses = zip(weights, feed(outputs.logits), feed(outputs.value), strict=True)
    return [weight for weight, for_logits, for_value in uses if for_logits or not for_value]
