"""How compiled functions take part in torch's backward pass.

On a minibatch, torch spends longer on a node of its graph, or on handing over a gradient for each
weight, than a kernel does on a small layer. So kernels add weights' gradients straight to a
`GradientBuffer`. Prepared networks also stay out of the graph, until `joined_to_weights`.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from marl.kernels import Array, f32

Backward = Callable[..., Sequence[Array | None]]
"""From a gradient for each output, to one for each input that needs it."""
InTorch = Callable[..., Sequence[Tensor]]
"""A kernel's outputs from its inputs, in torch, for second derivatives."""
_ENGINE: Any = torch.autograd.Variable._execution_engine
_filling: ContextVar["GradientBuffer | None"] = ContextVar("filling", default=None)


class GradientBuffer:
    """The gradients of some weights, end to end in `flat`."""

    def __init__(self, weights: Sequence[Tensor], flat: Tensor) -> None:
        self._weights, self._flat = weights, flat
        self.gradients = list(_unflatten_dense_tensors(flat, weights))
        self.starts = [0, *itertools.accumulate(weight.numel() for weight in weights)]
        self._numbers = {id(weight): number for number, weight in enumerate(weights)}
        self._leaves: dict[int, Tensor] = {}
        """By id, the outputs of the functions that stay out of torch's graph."""
        self._tape: list[tuple[Sequence[Tensor], Backward, Sequence[Tensor | None]]] = []
        self._has_nodes = False
        self._backward_pass: int | None = None
        """Torch's number for it. A user's loss may start others, whose gradient is not wanted."""

    def add_gradient(self, loss: Callable[[], Tensor]) -> Tensor:
        """Call `loss`, add the gradient of its sum, and return what it gave."""
        token = _filling.set(self)
        try:
            values = loss() if torch.is_grad_enabled() else torch.enable_grad()(loss)()
            if self._has_nodes and values.grad_fn:
                values.grad_fn.register_prehook(self._note_backward_pass)
            wanted, ones = (*self._weights, *self._leaves.values()), torch.ones_like(values)
            # This is `torch.autograd.grad(..., allow_unused=True)`, without its checks in Python.
            found = _ENGINE.run_backward((values,), (ones,), False, False, wanted, True, False)
            pairs = zip(self.gradients, found, strict=False)
            if given := [pair for pair in pairs if pair[1] is not None]:
                torch._foreach_add_(*zip(*given, strict=True))
            self._run_tape(found[len(self._weights) :])
        finally:
            _filling.reset(token)
            self._leaves, self._tape, self._has_nodes, self._backward_pass = {}, [], False, None
        return values

    def _note_backward_pass(self, gradients: Any) -> None:
        self._backward_pass = torch._C._current_graph_task_id()

    def _is_in_backward_pass(self) -> bool:
        return self._backward_pass == torch._C._current_graph_task_id()

    def _run_tape(self, of_leaves: Sequence[Tensor | None]) -> None:
        pairs = zip(self._leaves, of_leaves, strict=True)
        found = {leaf: given.contiguous().numpy() for leaf, given in pairs if given is not None}
        for outputs, backward, inputs in reversed(self._tape):
            given = [found[id(x)] if id(x) in found else np.zeros(x.shape, f32) for x in outputs]
            for leaf, gradient in zip(map(id, inputs), backward(*given), strict=True):
                if gradient is not None:
                    found[leaf] = found[leaf] + gradient if leaf in found else gradient

    def part_for(self, weights: Sequence[Tensor], size: int) -> Array | None:
        """None unless they lie here in a row, and no hook waits for their gradients."""
        first = self._numbers.get(id(weights[0]), 0)
        for number, weight in enumerate(weights, first):
            if self._numbers.get(id(weight)) != number or weight._backward_hooks:
                return None
        part = self._flat.numpy()[self.starts[first] : self.starts[first + len(weights)]]
        return part if len(part) == size and part.dtype == f32 else None


def as_node(
    outputs: Sequence[Array],
    backward: Backward,
    inputs: Sequence[Tensor | None] = (),
    in_torch: InTorch | None = None,
) -> Sequence[Tensor]:
    """A kernel's outputs as tensors, whose gradient `backward` takes to the inputs.

    Without inputs, it is called only by `GradientBuffer.add_gradient`, for weights that it knows.
    """
    needed = [id(each) for each in inputs if each is not None and each.requires_grad]
    if not torch.is_grad_enabled() or (inputs and not needed):
        return [torch.from_numpy(output) for output in outputs]
    buffer = _filling.get()
    if buffer is None or not all(map(buffer._leaves.__contains__, needed)):
        if buffer:
            buffer._has_nodes = True
        tensors: Sequence[Tensor] = _Node.apply((outputs, backward, in_torch), *inputs)  # type: ignore[no-untyped-call]
        return tensors
    leaves = [torch.from_numpy(output).requires_grad_() for output in outputs]
    buffer._leaves.update(zip(map(id, leaves), leaves, strict=True))
    buffer._tape.append((leaves, backward, inputs))
    return leaves


def joined_to_weights(
    outputs: Sequence[Tensor], weights: Sequence[Tensor], in_torch: InTorch
) -> Sequence[Tensor]:
    """Copies of a prepared network's outputs, from which torch's graph leads to its weights.

    A user's loss may ask for that gradient itself. `in_torch` gives the outputs from the weights.
    """
    buffer, inputs = _filling.get(), (*outputs, *weights)

    def from_weights(*inputs: Tensor) -> Sequence[Tensor]:
        return in_torch(*inputs[len(outputs) :])

    def backward(*given: Array) -> list[Array | None]:
        if buffer and buffer._is_in_backward_pass():
            return [*given, *[None] * len(weights)]
        with torch.enable_grad():
            found = differentiable_gradients(from_weights, inputs, [*map(torch.from_numpy, given)])
        return [None if each is None else each.detach().numpy() for each in found]

    return as_node(
        [each.numpy(force=True).copy() for each in outputs], backward, inputs, from_weights
    )


class WeightGradient:
    """Where a kernel's backward pass adds some weights' gradient. Make it in the forward pass."""

    def __init__(self, weights: Sequence[Tensor], size: int) -> None:
        self._weights, self._size = weights, size
        # A weight that is frozen now gets no gradient, even if it is thawed before `target`.
        self._all_trained = all(weight.requires_grad for weight in weights)

    def target(self) -> tuple[Array, Sequence[Array | None]]:
        """A flat array to add the gradient to, and what `Backward` returns for the weights."""
        weights, buffer = self._weights, self._all_trained and _filling.get()
        if buffer and buffer._is_in_backward_pass():
            part = buffer.part_for(weights, self._size)
            if part is not None:
                return part, [None] * len(weights)
        flat, ends = np.zeros(self._size, f32), itertools.accumulate(w.numel() for w in weights)
        pairs = zip(weights, ends, strict=True)
        return flat, [flat[end - w.numel() : end].reshape(w.shape) for w, end in pairs]


def differentiable_gradients(
    in_torch: InTorch, inputs: Sequence[Tensor | None], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """The inputs' gradients, given the outputs', as tensors that have a gradient in turn."""
    # Through views, or an input that is tied to another, or made from one, would count twice.
    views = [None if each is None else each.view_as(each) for each in inputs]
    needed = [view for view in views if view is not None and view.requires_grad]
    pairs = zip(in_torch(*views), gradients, strict=True)
    outputs, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    found = torch.autograd.grad(outputs, needed, given, create_graph=True, allow_unused=True)
    by_view = dict(zip(map(id, needed), found, strict=True))
    return [by_view.get(id(view)) for view in views]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, ctx.run_backward, ctx.in_torch = given
        ctx.save_for_backward(*inputs)
        return tuple(map(torch.from_numpy, outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            found = ctx.run_backward(*(each.contiguous().numpy() for each in gradients))
            return None, *(None if each is None else torch.from_numpy(each) for each in found)
        if ctx.in_torch is None:
            raise RuntimeError("this compiled function has no second derivative; set fused=False")
        # Torch refuses saved tensors that have changed since. The kernels above keep copies.
        return None, *differentiable_gradients(ctx.in_torch, ctx.saved_tensors, gradients)
