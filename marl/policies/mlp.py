"""Fully connected layers, with a fused path on the CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from marl.kernels import dense, gate
from marl.kernels.sparse import SparseRows, sparse_rows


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

    def initialise(self) -> None:
        for layer in self.linears:
            nn.init.orthogonal_(layer.weight, self.gain if layer is self.linears[-1] else 2**0.5)
            nn.init.zeros_(layer.bias)

    def sparse_form(self, inputs: Tensor) -> SparseRows | None:
        """Inputs as `forward` reads them fastest. Networks of one shape can share the result."""
        has_hidden = gate.takes(self, inputs) and len(self.widths) > 2
        return sparse_rows(inputs, self.widths[1]) if has_hidden else None

    def forward(self, inputs: Tensor, sparse: SparseRows | None = None) -> Tensor:
        if gate.takes(self, inputs) and gate.are_plain(self.linears):
            weights = [part for layer in self.linears for part in (layer.weight, layer.bias)]
            outputs: Tensor = _FusedMLP.apply(inputs, sparse, self.relu, *weights)
            return outputs
        for layer in self.linears[:-1]:
            inputs = layer(inputs).relu() if self.relu else layer(inputs).tanh()
        last: Tensor = self.linears[-1](inputs)
        return last

    @torch.no_grad()
    def rescale(self, scale: float, shift: float) -> None:
        """Make the output `scale * output + shift`."""
        self.linears[-1].weight.mul_(scale)
        self.linears[-1].bias.mul_(scale).add_(shift)


class _FusedMLP(torch.autograd.Function):
    """Torch does the matrix products, and one kernel per layer does everything between them."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, sparse: SparseRows | None, relu: bool, *weights: Tensor
    ) -> Tensor:
        layers = [inputs]
        for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            first = len(layers) == 1
            layers.append(sparse.times(weight) if sparse and first else layers[-1] @ weight.T)
            dense.bias_activate(layers[-1].numpy(), bias.detach().numpy(), relu)
        ctx.relu, ctx.sparse = relu, sparse
        ctx.save_for_backward(*layers, *weights[::2])
        return torch.addmm(weights[-1], layers[-1], weights[-2].T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, gradient = ctx.saved_tensors, gradients[0]
        layers, weights = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        found = [gradient.T @ layers[-1], gradient.sum(0)]
        for depth in range(len(layers) - 1, 0, -1):
            gradient = gradient @ weights[depth]
            bias = dense.activation_gradient(gradient.numpy(), layers[depth].numpy(), ctx.relu)
            if ctx.sparse and depth == 1:
                weight = ctx.sparse.weight_gradient(gradient)
            else:
                weight = gradient.T @ layers[depth - 1]
            found = [weight, torch.from_numpy(bias), *found]
        return gradient @ weights[0] if ctx.needs_input_grad[0] else None, None, None, *found
