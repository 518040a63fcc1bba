"""Fully connected layers, whose forward and backward pass are compiled on the CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from marl.kernels import Array, f32, gate, layers
from marl.kernels.sparse import SparseRows, sparse_rows

_MOST_WEIGHTS = 2**18
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""


class MLP(nn.Module):
    """Linear layers with an activation between them. `gain` scales the last one's start."""

    fused = True

    def __init__(self, widths: Sequence[int], activation: str, gain: float) -> None:
        super().__init__()
        self.widths = tuple(widths)
        self.relu = activation == "relu"
        self.gain = gain
        self.linears = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
        self.layers = nn.ModuleList(self.linears)
        self._widths = np.array(widths, np.int64)
        self._shapes = [weight.shape for weight in self.parameters()]
        self._size = sum(weight.numel() for weight in self.parameters())

    def initialise(self) -> None:
        for layer in self.linears:
            nn.init.orthogonal_(layer.weight, self.gain if layer is self.linears[-1] else 2**0.5)
            nn.init.zeros_(layer.bias)

    def sparse_form(self, inputs: Tensor) -> SparseRows | None:
        """Inputs as `forward` reads them fastest. Networks of one shape can share the result."""
        has_hidden = gate.takes(self, inputs) and len(self.widths) > 2
        return sparse_rows(inputs, self.widths[1]) if has_hidden else None

    def forward(self, inputs: Tensor, sparse: SparseRows | None = None) -> Tensor:
        compiled = _compiled((self,), inputs)
        return compiled[0] if compiled else self._in_torch(inputs)

    def _in_torch(self, inputs: Tensor) -> Tensor:
        for layer in self.linears[:-1]:
            inputs = layer(inputs).relu() if self.relu else layer(inputs).tanh()
        last: Tensor = self.linears[-1](inputs)
        return last

    @torch.no_grad()
    def rescale(self, scale: float, shift: float) -> None:
        """Make the output `scale * output + shift`."""
        self.linears[-1].weight.mul_(scale)
        self.linears[-1].bias.mul_(scale).add_(shift)


def run_together(mlps: Sequence[MLP], inputs: Tensor, frozen: bool = False) -> Sequence[Tensor]:
    """Each one's outputs for the same inputs. One call costs torch less than a call of each.

    With `frozen`, the gradient reaches the inputs and not the weights.
    """
    if gate.are_plain(mlps) and (outputs := _compiled(mlps, inputs, frozen)):
        return outputs
    if not frozen:
        return [mlp(inputs) for mlp in mlps]
    held = [{name: weight.detach() for name, weight in mlp.named_parameters()} for mlp in mlps]
    return [torch.func.functional_call(*pair, (inputs,)) for pair in zip(mlps, held, strict=True)]


def _compiled(mlps: Sequence[MLP], inputs: Tensor, frozen: bool = False) -> Sequence[Tensor] | None:
    """None if torch must do the work, which includes refusing shapes that do not fit."""
    if not (gate.suits(inputs) and inputs.dim() == 2):
        return None
    weights: list[Any] = []
    for mlp in mlps:
        if not (mlp.fused and inputs.shape[1] == mlp.widths[0] and gate.are_plain(mlp.linears)):
            return None
        own = [weight for layer in mlp.linears for weight in layer._parameters.values()]
        if [getattr(weight, "shape", None) for weight in own] != mlp._shapes:
            return None
        weights += own
    rows = inputs.detach().contiguous().numpy()
    sparse = layers.sparse_form(rows)
    skipped = 0 if sparse is layers.DENSE else rows.shape[1]
    if any(mlp._size - skipped * mlp.widths[1] > _MOST_WEIGHTS for mlp in mlps):
        return None
    if torch.is_grad_enabled():
        weights = [weight.detach() for weight in weights] if frozen else weights
        outputs: Sequence[Tensor] = _CompiledMLPs.apply(inputs, mlps, rows, sparse, *weights)
        return outputs
    return _forward(mlps, weights, rows, sparse, False)[0]


def _forward(
    mlps: Sequence[MLP], weights: Sequence[Tensor], rows: Array, sparse: layers.Sparse, keep: bool
) -> tuple[tuple[Tensor, ...], list[tuple[Any, ...]]]:
    """Each one's outputs, and the first arguments of its backward pass."""
    parameters = _flatten_dense_tensors(weights).numpy()
    if parameters.dtype != f32:
        raise TypeError(f"the inputs are float32, but the layers' weights are {parameters.dtype}")
    outputs, passes = [], []
    for mlp in mlps:
        network = parameters[: mlp._size], mlp._widths, mlp.relu
        found, kept = layers.forward(*network, rows, *sparse, keep)
        outputs.append(torch.from_numpy(found))
        passes.append((*network, kept, *sparse))
        parameters = parameters[mlp._size :]
    return tuple(outputs), passes


class _CompiledMLPs(torch.autograd.Function):
    """One node of torch's graph for all the layers of all the MLPs."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        mlps: Sequence[MLP],
        rows: Array,
        sparse: layers.Sparse,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        outputs, ctx.passes = _forward(mlps, weights, rows, sparse, True)
        ctx.inputs, ctx.mlps, ctx.weights = inputs, mlps, weights
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needs, weights = ctx.needs_input_grad, ctx.weights
        if torch.is_grad_enabled():  # The gradient is to have a gradient, which only torch gives.
            inputs = ctx.inputs.view_as(ctx.inputs)
            outputs = [mlp._in_torch(inputs) for mlp in ctx.mlps]
            return gate.torch_gradients(
                ctx, outputs, gradients, (inputs, None, None, None, *weights)
            )
        of_inputs = np.zeros(ctx.inputs.shape if needs[0] else (0, 0), f32)
        of_weights = np.empty(sum(mlp._size for mlp in ctx.mlps) if any(needs[4:]) else 0, f32)
        rest = of_weights
        for mlp, arguments, given in zip(ctx.mlps, ctx.passes, gradients, strict=True):
            layers.backward(*arguments, given.contiguous().numpy(), rest[: mlp._size], of_inputs)
            rest = rest[mlp._size :]
        found = [None] * len(weights)
        if len(of_weights):
            found = _unflatten_dense_tensors(torch.from_numpy(of_weights), weights)
        return torch.from_numpy(of_inputs) if needs[0] else None, None, None, None, *found
