"""The recurrent core."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from marl.data.batch import Array
from marl.data.sequences import starts_of
from marl.kernels import check_indices, check_shape, dense, f32, gate, recurrent
from marl.kernels.simd import NARROW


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
        fits = self.core.hidden_size % NARROW == 0
        if fits and gate.takes(self, rows) and gate.are_plain((self.embed, self.core)):
            self._check(rows, state, lengths)
            both: tuple[Tensor, Tensor] = _CompiledMemory.apply(  # type: ignore[no-untyped-call]
                rows, state, lengths, *self.parameters()
            )
            return both
        embedded = self.embed(rows).tanh()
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
            steps, last = self.core(embedded[None], start if is_lstm else start[0])
            remembered = steps[0]
        else:
            packed, order = _pack(embedded, lengths)
            steps, last = self.core(packed, start if is_lstm else start[0])
            remembered = steps.data[order.argsort()]
        # The present passes by the core, so a memory never makes a simple task harder.
        features = torch.cat([embedded, remembered], dim=1)
        return features, (torch.cat(last, dim=2) if is_lstm else last)[0]

    def _check(self, rows: Tensor, state: Tensor, lengths: Array | None) -> None:
        sequences = len(rows) if lengths is None else len(lengths)
        check_shape("the state", state, (sequences, self.state_size))
        for weight, shape in zip(self.parameters(), self._shapes, strict=True):
            check_shape("a weight of the memory", weight, shape)
        if lengths is not None:
            check_indices("lengths", lengths, (sequences,), len(rows) + 1, 1)
            if lengths.sum() != len(rows):
                raise ValueError(
                    f"lengths add up to {lengths.sum()}, but there are {len(rows)} rows"
                )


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
        ctx: Any, rows: Tensor, state: Tensor, lengths: Array | None, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        embed, embed_bias, of_input, of_state, input_bias, state_bias = weights
        lengths = np.ones(len(rows), np.int64) if lengths is None else lengths
        ctx.sequences = starts_of(lengths), lengths, np.argsort(-lengths, kind="stable")
        embedded, size = rows @ embed.T, len(embed)
        dense.bias_activate(embedded.numpy(), embed_bias.detach().numpy(), False)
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
        ctx.save_for_backward(rows, embedded, embed, of_input, of_state)
        return torch.from_numpy(features), torch.from_numpy(last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, embedded, embed, of_input, of_state = ctx.saved_tensors
        of_features, state_gradient = gradients[0].contiguous(), gradients[1].numpy().copy()
        size = len(embed)
        recurrent_weight = of_state.detach().contiguous().numpy()
        found = recurrent.backward(  # type: ignore[call-arg]
            of_features.numpy(), recurrent_weight, state_gradient, *ctx.sequences, ctx.kept
        )
        to_input, to_state = map(torch.from_numpy, found)
        earlier = torch.addmm(of_features[:, :size], to_input, of_input)
        embed_bias = dense.activation_gradient(earlier.numpy(), embedded.numpy(), False)
        return (
            earlier @ embed if ctx.needs_input_grad[0] else None,
            torch.from_numpy(state_gradient),
            None,
            earlier.T @ rows,
            torch.from_numpy(embed_bias),
            to_input.T @ embedded,
            to_state.T @ torch.from_numpy(ctx.kept.before)[:, :size],
            to_input.sum(0),
            to_state.sum(0),
        )
