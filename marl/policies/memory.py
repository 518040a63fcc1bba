"""The recurrent core."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from marl.data.batch import Array
from marl.data.sequences import starts_of
from marl.kernels import check_indices, check_shape, dense, f32, gate, recurrent
from marl.kernels.autograd import InTorch, differentiable_gradients
from marl.kernels.simd import NARROW

Layer = Callable[..., Any]


class Memory(nn.Module):
    """A GRU or an LSTM whose whole state is one vector per life."""

    fused = True

    def __init__(self, inputs: int, size: int, kind: str) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, size)
        self.core = (nn.LSTM if kind == "lstm" else nn.GRU)(size, size)
        self.state_size = 2 * size if kind == "lstm" else size
        self.width = 2 * size
        self._shapes = [weight.shape for weight in self.parameters()]

    def forward(self, rows: Tensor, state: Tensor, lengths: Array | None) -> tuple[Tensor, Tensor]:
        """Rows lie sequence after sequence; without `lengths`, each is a sequence of its own.

        Takes one state per sequence. Returns features per row, and each sequence's last state.
        """
        if lengths is not None:
            lengths = _checked_lengths(lengths, len(rows))
        weights = list(self.parameters())
        if not (gate.takes(self, rows) and self._is_plain(weights)):
            return self._in_torch(self.embed, self.core, rows, state, lengths)
        lengths = np.ones(len(rows), np.int64) if lengths is None else lengths
        check_shape("the state", state, (len(lengths), self.state_size))
        in_torch = partial(self._with_weights, lengths)
        both: tuple[Tensor, Tensor] = _CompiledMemory.apply(  # type: ignore[no-untyped-call]
            lengths, in_torch, rows, state, *weights
        )
        return both

    def _is_plain(self, weights: Sequence[Tensor]) -> bool:
        """Whether the kernel's sizes suit it, and it has no hook and no tied or replaced layer."""
        shapes_fit = [weight.shape for weight in weights] == self._shapes
        parts = self.embed, self.core
        return shapes_fit and self.core.hidden_size % NARROW == 0 and gate.are_plain(parts)

    def _with_weights(
        self, lengths: Array, rows: Tensor, state: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        named = dict(zip(dict(self.core.named_parameters()), weights[2:], strict=True))
        return self._in_torch(
            lambda rows: functional.linear(rows, *weights[:2]),
            lambda *given: torch.func.functional_call(self.core, named, given),
            rows,
            state,
            lengths,
        )

    def _in_torch(
        self, embed: Layer, core: Layer, rows: Tensor, state: Tensor, lengths: Array | None
    ) -> tuple[Tensor, Tensor]:
        embedded = embed(rows).tanh()
        is_lstm = isinstance(self.core, nn.LSTM)
        if lengths is None and torch.compiler.is_compiling():
            # One cell is exported as plain products, and many times faster than a loop over time.
            if is_lstm:
                after = torch.lstm_cell(embedded, state.chunk(2, dim=1), *self.core.parameters())
                return torch.cat([embedded, after[0]], dim=1), torch.cat(after, dim=1)
            state = torch.gru_cell(embedded, state, *self.core.parameters())
            return torch.cat([embedded, state], dim=1), state
        start = tuple(part[None].contiguous() for part in state.chunk(2 if is_lstm else 1, dim=1))
        if lengths is None:
            steps, last = core(embedded[None], start if is_lstm else start[0])
            remembered = steps[0]
        else:
            packed, order = _pack(embedded, lengths)
            steps, last = core(packed, start if is_lstm else start[0])
            remembered = steps.data[order.argsort()]
        # The present passes by the core, so a memory never makes a simple task harder.
        features = torch.cat([embedded, remembered], dim=1)
        return features, (torch.cat(last, dim=2) if is_lstm else last)[0]


def _checked_lengths(given: Array, rows: int) -> Array:
    lengths = np.array(given)  # A copy, since the backward pass reads it too.
    check_indices("lengths", lengths, (len(lengths),), rows + 1, 1)
    if lengths.sum() != rows:
        raise ValueError(f"lengths add up to {lengths.sum()}, but there are {rows} rows")
    return lengths


def _pack(rows: Tensor, lengths: Array) -> tuple[PackedSequence, Tensor]:
    """Order rows by step, longest sequence first, as torch wants them. No padding is made."""
    longest_first = np.argsort(-lengths, kind="stable")
    steps = np.arange(lengths.max())[:, None]
    running = steps < lengths[longest_first]
    order = torch.from_numpy((starts_of(lengths)[longest_first] + steps)[running]).to(rows.device)
    sizes, sequences = torch.from_numpy(running.sum(axis=1)), torch.from_numpy(longest_first)
    return PackedSequence(rows[order], sizes, sequences.to(rows.device)), order


class _CompiledMemory(torch.autograd.Function):
    """Torch does the products over all rows, and one kernel the steps in time."""

    @staticmethod
    def forward(
        ctx: Any, lengths: Array, in_torch: InTorch, rows: Tensor, state: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        embed, embed_bias, of_input, of_state, input_bias, state_bias = weights
        ctx.in_torch = in_torch
        ctx.sequences = starts_of(lengths), lengths, np.argsort(-lengths, kind="stable")
        embedded, size = torch.addmm(embed_bias, rows, embed.T), len(embed)
        dense.activate(embedded.view(-1).numpy(), embedded.numel(), False)
        features, last = np.empty((len(rows), 2 * size), f32), state.detach().numpy().copy()
        features[:, :size] = embedded.numpy()
        ctx.kept = recurrent.Unrolled(
            np.empty((len(rows), 4 * size), f32), np.empty((len(rows), last.shape[1]), f32)
        )
        recurrent.forward(  # type: ignore[call-arg]
            torch.addmm(input_bias, embedded, of_input.T).numpy(),
            of_state.detach().T.contiguous().numpy(),
            state_bias.detach().numpy(),
            last,
            *ctx.sequences,
            features,
            ctx.kept,
        )
        ctx.save_for_backward(embedded, rows, state, *weights)
        return torch.from_numpy(features), torch.from_numpy(last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        embedded, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, *differentiable_gradients(ctx.in_torch, inputs, gradients)
        rows, _, embed, _, of_input, of_state, _, _ = inputs
        of_features, state_gradient = gradients[0].contiguous(), gradients[1].numpy().copy()
        size = len(embed)
        recurrent_weight = of_state.detach().contiguous().numpy()
        found = recurrent.backward(  # type: ignore[call-arg]
            of_features.numpy(), recurrent_weight, state_gradient, *ctx.sequences, ctx.kept
        )
        to_input, to_state = map(torch.from_numpy, found)
        earlier = torch.addmm(of_features[:, :size], to_input, of_input)
        dense.through_activation(earlier.view(-1).numpy(), embedded.view(-1).numpy(), False)
        return (
            None,
            None,
            earlier @ embed if ctx.needs_input_grad[2] else None,
            torch.from_numpy(state_gradient),
            earlier.T @ rows,
            earlier.sum(0),
            to_input.T @ embedded,
            to_state.T @ torch.from_numpy(ctx.kept.before)[:, :size],
            to_input.sum(0),
            to_state.sum(0),
        )
