"""Fully connected layers, whose forward and backward pass are compiled on the CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

from marl.kernels import Array, check_indices, check_shape, f32, gate, layers
from marl.kernels.autograd import as_node, gradient_target

MOST_WEIGHTS = 2**18
"""Beyond this a network falls out of the CPU's cache, and torch's products are faster."""
NO_GRADIENT, NO_INPUT_GRADIENT = np.zeros(0, f32), np.zeros((0, 0), f32)
"""Tell `layers.backward` to skip that part."""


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

    def forward(self, inputs: Tensor) -> Tensor:
        return self._run(self.whole, inputs)

    def at(self, inputs: Tensor, listed: Tensor) -> Tensor:
        """Only the outputs that `listed` [rows, any] names for each row, and 0 where it has -1."""
        if self._hidden.linears:
            inputs = self._hidden.activate(self._run(self._hidden, inputs))
        weight, bias = self.linears[-1].weight, self.linears[-1].bias

        def in_torch() -> list[Tensor]:
            return [((weight[listed] * inputs[:, None]).sum(dim=2) + bias[listed]) * (listed >= 0)]

        if not (gate.takes(self, inputs) and gate.suits(weight)):
            return in_torch()[0]
        rows, places, table, shifts = (
            each.detach().contiguous().numpy() for each in (inputs, listed, weight, bias)
        )
        check_shape("the last layer's inputs", rows, (len(places), table.shape[1]))
        check_shape("the last layer's bias", shifts, table.shape[:1])
        check_indices("the listed outputs", places, (len(rows), places.shape[-1]), len(table), -1)

        def backward(given: Array) -> list[Array | None]:
            flat, of_weights = gradient_target((weight, bias), table.size + shifts.size)
            return [layers.listed_backward(rows, places, table, given, flat), *of_weights]

        outputs = layers.listed_forward(rows, places, table, shifts)
        return as_node([outputs], backward, (inputs, weight, bias), in_torch)[0]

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
    with torch.no_grad():
        parameters = _flatten_dense_tensors(weights)
    if not gate.suits(parameters):
        return None
    rest, outputs, passes = parameters.numpy(), [], []
    for chain in chains:
        network, rest = (rest[: chain.size], chain.widths, chain.relu), rest[chain.size :]
        found, kept = layers.forward(*network, rows, *sparse, torch.is_grad_enabled())
        outputs.append(found)
        passes.append((*network, kept, *sparse))
    trained = [] if frozen or not any(weight.requires_grad for weight in weights) else weights

    def backward(*gradients: Array) -> list[Array | None]:
        of_inputs = np.zeros(rows.shape, f32) if inputs.requires_grad else NO_INPUT_GRADIENT
        rest, of_weights = (
            gradient_target(trained, len(parameters)) if trained else (NO_GRADIENT, ())
        )
        for chain, arguments, given in zip(chains, passes, gradients, strict=True):
            layers.backward(*arguments, given, rest[: chain.size], of_inputs)
            rest = rest[chain.size :]
        return [of_inputs if inputs.requires_grad else None, *of_weights]

    return as_node(
        outputs, backward, (inputs, *trained), lambda: [chain.in_torch(inputs) for chain in chains]
    )
