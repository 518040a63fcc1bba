"""How the backward pass of a compiled function hands its gradients to torch."""

import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from marl.kernels import Array, f32

_filling: ContextVar[tuple["GradientBuffer", Any] | None] = ContextVar("filling", default=None)


class GradientBuffer:
    """The gradients of some weights, end to end in `flat`.

    Kernels add to it directly. Passing a tensor for each weight through torch would cost a small
    network more than its arithmetic.
    """

    def __init__(self, weights: Sequence[Tensor], flat: Tensor) -> None:
        self._weights, self._flat, sizes = weights, flat, [weight.numel() for weight in weights]
        self.gradients = list(_unflatten_dense_tensors(flat, weights))
        self._numbers = {id(weight): number for number, weight in enumerate(weights)}
        self._starts = [0, *itertools.accumulate(sizes)]

    def add_gradient(self, loss: Tensor) -> None:
        """Of a loss that is one number."""
        token = _filling.set((self, loss.grad_fn))
        try:
            found = torch.autograd.grad(loss, self._weights, allow_unused=True)
        finally:
            _filling.reset(token)
        if pairs := [
            pair for pair in zip(self.gradients, found, strict=True) if pair[1] is not None
        ]:
            torch._foreach_add_(*zip(*pairs, strict=True))

    def part_for(self, weights: Sequence[Tensor], size: int) -> Array | None:
        """None unless they lie here in a row, and no hook waits for their gradients."""
        first = self._numbers.get(id(weights[0]), 0)
        for number, weight in enumerate(weights, first):
            if self._numbers.get(id(weight)) != number or weight._backward_hooks:
                return None
        part = self._flat.numpy()[self._starts[first] : self._starts[first + len(weights)]]
        return part if len(part) == size and part.dtype == f32 else None


def gradient_target(weights: Sequence[Tensor], size: int) -> tuple[Array, Sequence[Tensor | None]]:
    """A flat array to add these weights' gradient to, and what `backward` returns for them."""
    buffer, root = _filling.get() or (None, None)
    # A user's backward pass may start another one, whose gradient is not the loss's.
    if buffer and torch._C._will_engine_execute_node(root):  # type: ignore[attr-defined]
        part = buffer.part_for(weights, size)
        if part is not None:
            return part, [None] * len(weights)
    flat = np.zeros(size, f32)
    return flat, _unflatten_dense_tensors(torch.from_numpy(flat), weights)


def torch_gradients(
    ctx: Any, outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """What `backward` returns, from the function's outputs computed again in torch.

    For `create_graph=True`, as in a gradient penalty: a kernel's result has no graph.
    """
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    needed = [each for each, needs in zip(inputs, ctx.needs_input_grad, strict=True) if needs]
    results, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(results, needed, given, create_graph=True, allow_unused=True))
    return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)
