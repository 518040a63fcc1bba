"""The one place that says when a kernel may stand in for torch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def takes(module: Any, values: Tensor) -> bool:
    """Whether a kernel may do this module's work on a tensor."""
    return module.fused and suits(values)


def suits(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and not is_tracing()


def is_tracing() -> bool:
    """A tracer or `torch.func` cannot see into a kernel, and would take its result as constant."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def takes_weights(module: Any, weights: Iterable[Tensor]) -> bool:
    """Whether a kernel may read these weights of the module where they lie."""
    plain = (w.is_cpu and w.dtype == torch.float32 and w.is_contiguous() for w in weights)
    return module.fused and all(plain) and not is_tracing()


def replaces(module: nn.Module) -> bool:
    """Whether a kernel may read this module's weights, and never call it."""
    return is_unmodified(module) and takes_weights(module, module.parameters())


def is_unmodified(module: nn.Module) -> bool:
    """Whether it is our exact class, and nothing in it is a user's class, hook or method."""
    return type(module).__module__ == "marl.policies.policy" and are_plain(module.modules())


def are_plain(layers: Iterable[nn.Module]) -> bool:
    """Whether each does just what its class says, which pruning or a hook would change."""
    for layer in layers:
        own = vars(layer)
        if (
            not type(layer).__module__.startswith(("marl.", "torch.nn.modules."))
            or own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
            or "forward" in own
        ):
            return False
    return True


def set_fused(module: nn.Module, fused: bool) -> None:
    for part in module.modules():
        if hasattr(type(part), "fused"):
            part.fused = fused  # type: ignore[assignment]
