"""The recurrent core."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from marl.data.batch import Array
from marl.data.sequences import starts_of


class Memory(nn.Module):
    """A GRU or an LSTM whose whole state is one vector per life."""

    def __init__(self, inputs: int, size: int, kind: str) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, size)
        self.core = (nn.LSTM if kind == "lstm" else nn.GRU)(size, size)
        self.state_size = 2 * size if kind == "lstm" else size
        self.width = 2 * size

    def forward(self, rows: Tensor, state: Tensor, lengths: Array | None) -> tuple[Tensor, Tensor]:
        """Rows lie sequence after sequence; without `lengths`, each is a sequence of its own.

        Takes one state per sequence. Returns features per row, and each sequence's last state.
        """
        embedded = self.embed(rows).tanh()
        is_lstm = isinstance(self.core, nn.LSTM)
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


def _pack(rows: Tensor, lengths: Array) -> tuple[PackedSequence, Tensor]:
    """Order rows by step, longest sequence first, as torch wants them. No padding is made."""
    longest_first = np.argsort(-lengths, kind="stable")
    steps = np.arange(lengths.max())[:, None]
    running = steps < lengths[longest_first]
    order = torch.from_numpy((starts_of(lengths)[longest_first] + steps)[running]).to(rows.device)
    sizes, sequences = torch.from_numpy(running.sum(axis=1)), torch.from_numpy(longest_first)
    return PackedSequence(rows[order], sizes, sequences.to(rows.device)), order
