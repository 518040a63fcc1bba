"""The one place that says when a kernel may stand in for torch."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def takes(module: Any, values: Tensor) -> bool:
    """Whether a kernel may do this module's work on a tensor."""
    return module.fused and suits(values)  # type: ignore[no-any-return]


def suits(values: Tensor) -> bool:
    """A tracer cannot see into a kernel, and would record its result as a constant."""
    watched = torch.jit.is_tracing() or torch.compiler.is_compiling()  # type: ignore[attr-defined,no-untyped-call]
    return values.is_cpu and values.dtype == torch.float32 and not watched


def replaces(module: nn.Module) -> bool:
    """Whether a kernel may read this module's weights, and never call it."""
    return is_unmodified(module) and all(
        takes(module, weight) and weight.is_contiguous() for weight in module.parameters()
    )


def is_unmodified(module: nn.Module) -> bool:
    """Whether it is our exact class, and nothing in it is a user's class, hook or method."""
    return type(module).__module__ == "marl.policies.policy" and are_plain(module.modules())


def are_plain(layers: Iterable[nn.Module]) -> bool:
    """Whether each does just what its class says, which pruning or a hook would change."""
    return not any(
        not type(layer).__module__.startswith(("marl.", "torch.nn.modules."))
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in vars(layer)
        for layer in layers
    )


def set_fused(module: nn.Module, fused: bool) -> None:
    for part in module.modules():
        if hasattr(type(part), "fused"):
            part.fused = fused  # type: ignore[assignment]


def torch_gradients(
    ctx: Any, outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """What a compiled function's `backward` returns, from its outputs computed again in torch.

    For `create_graph=True`, as in a gradient penalty: a kernel's result has no graph.
    """
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    needed = [each for each, needs in zip(inputs, ctx.needs_input_grad, strict=True) if needs]
    results, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(results, needed, given, create_graph=True, allow_unused=True))
    return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)
