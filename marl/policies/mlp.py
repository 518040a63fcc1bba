"""Fully connected layers, whose forward and backward pass are compiled on the CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

from marl.kernels import Array, check_indices, check_shape, f32, gate, layers
from marl.kernels.autograd import gradient_target, torch_gradients
from marl.kernels.sparse import SparseRows, sparse_rows

MOST_WEIGHTS = 2**18
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""
_NO_GRADIENT = np.zeros(0, f32)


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
        self.whole = _Chain(self.linears, self.widths, self.relu)
        self._hidden = _Chain(self.linears[:-1], self.widths[:-1], self.relu)

    def initialise(self) -> None:
        for layer in self.linears:
            nn.init.orthogonal_(layer.weight, self.gain if layer is self.linears[-1] else 2**0.5)
            nn.init.zeros_(layer.bias)

    def sparse_form(self, inputs: Tensor) -> SparseRows | None:
        has_hidden = gate.takes(self, inputs) and len(self.widths) > 2
        return sparse_rows(inputs, self.widths[1]) if has_hidden else None

    def forward(self, inputs: Tensor, sparse: SparseRows | None = None) -> Tensor:
        return self._run(self.whole, inputs)

    def at(self, inputs: Tensor, listed: Tensor) -> Tensor:
        """Only the outputs that `listed` [rows, any] names for each row, and 0 where it has -1."""
        if self._hidden.linears:
            inputs = self._hidden.activate(self._run(self._hidden, inputs))
        weight, bias = self.linears[-1].weight, self.linears[-1].bias
        if not (gate.takes(self, inputs) and gate.suits(weight)):
            return _listed_in_torch(inputs, listed, weight, bias)
        outputs: Tensor = _CompiledListed.apply(inputs, listed, weight, bias)
        return outputs

    def _run(self, chain: "_Chain", inputs: Tensor) -> Tensor:
        compiled = self.fused and _compiled((chain,), inputs)
        return compiled[0] if compiled else chain.in_torch(inputs)

    @torch.no_grad()
    def rescale(self, scale: float, shift: float) -> None:
        """Make the output `scale * output + shift`."""
        self.linears[-1].weight.mul_(scale)
        self.linears[-1].bias.mul_(scale).add_(shift)


def run_together(mlps: Sequence[MLP], inputs: Tensor, frozen: bool = False) -> Sequence[Tensor]:
    """Each one's outputs for the same inputs. One call costs torch less than a call of each.

    With `frozen`, the gradient reaches the inputs and not the weights.
    """
    plain = gate.are_plain(mlps) and all(mlp.fused for mlp in mlps)
    if plain and (outputs := _compiled([mlp.whole for mlp in mlps], inputs, frozen)):
        return outputs
    if not frozen:
        return [mlp(inputs) for mlp in mlps]
    held = [{name: weight.detach() for name, weight in mlp.named_parameters()} for mlp in mlps]
    return [torch.func.functional_call(*pair, (inputs,)) for pair in zip(mlps, held, strict=True)]


class _Chain:
    """Some consecutive layers of an MLP. The last has no activation."""

    def __init__(self, linears: list[nn.Linear], widths: Sequence[int], relu: bool) -> None:
        self.linears, self.widths, self.relu = linears, np.array(widths, np.int64), relu
        self.shapes = [weight.shape for layer in linears for weight in layer.parameters()]
        self.size = sum(shape.numel() for shape in self.shapes)

    def weights(self) -> list[Any] | None:
        """Each weight and bias. None if a layer has a hook, or no longer has its shape."""
        found = [weight for layer in self.linears for weight in layer._parameters.values()]
        fit = [getattr(weight, "shape", None) for weight in found] == self.shapes
        return found if fit and gate.are_plain(self.linears) else None

    def activate(self, values: Tensor) -> Tensor:
        return values.relu() if self.relu else values.tanh()

    def in_torch(self, inputs: Tensor) -> Tensor:
        for layer in self.linears[:-1]:
            inputs = self.activate(layer(inputs))
        last: Tensor = self.linears[-1](inputs)
        return last


def _compiled(
    chains: Sequence[_Chain], inputs: Tensor, frozen: bool = False
) -> Sequence[Tensor] | None:
    """None if torch must do the work, which includes refusing shapes that do not fit."""
    if not (gate.suits(inputs) and inputs.dim() == 2):
        return None
    weights: list[Tensor] = []
    for chain in chains:
        if not (inputs.shape[1] == chain.shapes[0][1] and (own := chain.weights())):
            return None
        weights += own
    rows = inputs.detach().contiguous().numpy()
    sparse = layers.sparse_form(rows)
    skipped = sparse is not layers.DENSE
    if any(chain.size - skipped * chain.shapes[0].numel() > MOST_WEIGHTS for chain in chains):
        return None
    if not torch.is_grad_enabled():
        return _forward(chains, weights, rows, sparse, False)[0]
    weights = [weight.detach() for weight in weights] if frozen else weights
    outputs: Sequence[Tensor] = _CompiledChains.apply(inputs, (chains, rows, sparse), *weights)
    return outputs


def _forward(
    chains: Sequence[_Chain],
    weights: Sequence[Tensor],
    rows: Array,
    sparse: layers.Sparse,
    keep: bool,
) -> tuple[tuple[Tensor, ...], list[tuple[Any, ...]]]:
    """Each one's outputs, and the first arguments of its backward pass."""
    parameters = _flatten_dense_tensors(weights).numpy()
    if parameters.dtype != f32:
        raise TypeError(f"the inputs are float32, but the layers' weights are {parameters.dtype}")
    outputs, passes = [], []
    for chain in chains:
        network = parameters[: chain.size], chain.widths, chain.relu
        found, kept = layers.forward(*network, rows, *sparse, keep)
        outputs.append(torch.from_numpy(found))
        passes.append((*network, kept, *sparse))
        parameters = parameters[chain.size :]
    return tuple(outputs), passes


class _CompiledChains(torch.autograd.Function):
    """One node of torch's graph for all the layers of all the MLPs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, given: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.chains, rows, sparse = given
        outputs, ctx.passes = _forward(ctx.chains, weights, rows, sparse, True)
        ctx.inputs, ctx.weights = inputs, weights
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needs, inputs, weights = ctx.needs_input_grad, ctx.inputs, ctx.weights
        if torch.is_grad_enabled():
            outputs = [chain.in_torch(inputs) for chain in ctx.chains]
            return torch_gradients(ctx, outputs, gradients, (inputs, None, *weights))
        of_inputs = np.zeros(inputs.shape if needs[0] else (0, 0), f32)
        rest, of_weights = _NO_GRADIENT, (None,) * len(weights)
        if any(needs[2:]):
            rest, of_weights = gradient_target(weights, sum(chain.size for chain in ctx.chains))
        for chain, arguments, given in zip(ctx.chains, ctx.passes, gradients, strict=True):
            layers.backward(*arguments, given.contiguous().numpy(), rest[: chain.size], of_inputs)
            rest = rest[chain.size :]
        return torch.from_numpy(of_inputs) if needs[0] else None, None, *of_weights


def _listed_in_torch(inputs: Tensor, listed: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ((weight[listed] * inputs[:, None]).sum(dim=2) + bias[listed]) * (listed >= 0)


class _CompiledListed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        inputs, listed, weight, bias = (each.detach().contiguous().numpy() for each in tensors)
        check_shape("the last layer's inputs", inputs, (len(listed), weight.shape[1]))
        check_shape("the last layer's bias", bias, weight.shape[:1])
        check_indices("the listed outputs", listed, (len(inputs), listed.shape[-1]), len(bias), -1)
        ctx.arrays = inputs, listed.copy(), weight
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(layers.listed_forward(inputs, listed, weight, bias))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return torch_gradients(ctx, [_listed_in_torch(*tensors)], gradients, tensors)
        flat, of_weights = gradient_target(tensors[2:], sum(each.numel() for each in tensors[2:]))
        of_inputs = layers.listed_backward(*ctx.arrays, gradients[0].contiguous().numpy(), flat)
        return torch.from_numpy(of_inputs), None, *of_weights
