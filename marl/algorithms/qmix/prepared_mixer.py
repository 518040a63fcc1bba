"""The forward and backward pass of QMIX's mixer, compiled. Tests hold it to torch's.

`made` is the hypernetwork's output [records, 3 * width + 1], laid out as the mixer says.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from marl.algorithms.common.prepared import FlatInputs, PreparedMLP
from marl.algorithms.common.step import GradientStep
from marl.algorithms.qmix.mixers import MIXING_WIDTH, Mixer, MonotonicMixer
from marl.kernels import Array, check_indices, check_shape, f32, gate, kernel, pooling
from marl.kernels.autograd import as_node

_POOLED = 2 * MIXING_WIDTH + 1


class PreparedMixer:
    """Stands in for a MonotonicMixer during one update."""

    def __init__(self, mixer: Mixer, mlps: list[PreparedMLP], of_offset: Array) -> None:
        self._offset, self._of_offset, self._mlps = mixer.offset.detach().numpy(), of_offset, mlps

    @classmethod
    def of(cls, mixer: Mixer, step: GradientStep | None) -> Self | None:
        """None if torch must run the mixer. Without a step, the values have no gradient."""
        if not isinstance(mixer, MonotonicMixer):
            return None
        mlps = PreparedMLP.of([*mixer.embeddings, mixer.hypernetwork], step)
        if mlps is None or not gate.takes(mixer.state_normaliser, mixer.offset):
            return None
        of_offset = step.gradient_of([mixer.offset], 1) if step else np.zeros(1, f32)
        return None if of_offset is None else cls(mixer, mlps, of_offset)

    def __call__(
        self,
        q: Sequence[Tensor],
        actions: Sequence[Array],
        owners: Array,
        features: Mapping[int, Any],
        state: Array,
    ) -> Tensor:
        """`Mixer.forward` of the Q-values of these actions. Features may be `FlatInputs`."""
        places = [(np.arange(len(own)), own) for own in actions]
        by_policy = [own.detach().numpy()[at] for own, at in zip(q, places, strict=True)]
        taken = np.concatenate([np.zeros(0, f32), *by_policy])
        passes = [
            self._mlps[index].run(
                own if isinstance(own, FlatInputs) else own.detach().contiguous().numpy()
            )
            for index, own in features.items()
        ]
        parts = [own for own, _ in passes]
        embedded = np.concatenate([np.zeros((0, MIXING_WIDTH), f32), *parts])
        check_shape("the members' utilities", taken, (len(embedded),))
        check_indices("the members' records", owners, taken.shape, len(state))
        context = np.zeros((len(state), _POOLED + state.shape[1]), f32)
        context[:, _POOLED:] = state
        counts = pooling.forward(embedded, owners, context)
        made, hypernetwork_backward = self._mlps[-1].run(context)
        mixing = taken, owners, counts, embedded, made
        values, hidden = _mix(*mixing)

        def backward(of_values: Array) -> list[Array]:
            self._of_offset += of_values.sum()
            of_taken, of_embedded, of_made = _mix_backward(*mixing, hidden, of_values)
            of_context = np.zeros_like(context)
            hypernetwork_backward(of_made, of_context)
            of_embedded += pooling.backward(embedded, owners, context, counts, of_context)
            for (_, embedding_backward), own in zip(
                passes, _split_like(parts, of_embedded), strict=True
            ):
                embedding_backward(own)
            of_q = [np.zeros(own.shape, f32) for own in q]
            for own, at, given in zip(of_q, places, _split_like(parts, of_taken), strict=True):
                own[at] = given
            return of_q

        return as_node([values + self._offset], backward, q)[0]


def _split_like(parts: list[Array], joined: Array) -> list[Array]:
    ends = itertools.accumulate(map(len, parts))
    return [joined[end - len(part) : end] for part, end in zip(parts, ends, strict=True)]


@kernel
def _mix(
    utilities: Array, owners: Array, counts: Array, embedded: Array, made: Array
) -> tuple[Array, Array]:
    """`monotonic_mix` plus the output's bias [records], and the hidden layer [records, width]."""
    width = embedded.shape[1]
    values, hidden = np.empty(len(made), f32), made[:, width : 2 * width].copy()
    for row in range(len(utilities)):
        own, shared, sums = embedded[row], made[owners[row]], hidden[owners[row]]
        share = utilities[row] / f32(counts[owners[row]])
        for i in range(width):
            sums[i] += share * abs(own[i] + shared[i])
    for record in range(len(made)):
        units, weights, total = hidden[record], made[record, 2 * width :], f32(0)
        for i in range(width):
            units[i] = units[i] if units[i] >= 0 else math.exp(units[i]) - f32(1)
            total += units[i] * abs(weights[i])
        values[record] = total / f32(math.sqrt(width)) + weights[width]
    return values, hidden


@kernel
def _mix_backward(
    utilities: Array,
    owners: Array,
    counts: Array,
    embedded: Array,
    made: Array,
    hidden: Array,
    of_values: Array,
) -> tuple[Array, Array, Array]:
    """The gradients of `utilities`, `embedded` and `made`, given that of the values."""
    width, of_made = embedded.shape[1], np.zeros(made.shape, f32)
    of_utilities, of_embedded = np.empty(len(utilities), f32), np.empty(embedded.shape, f32)
    for record in range(len(made)):
        units, weights = hidden[record], made[record, 2 * width :]
        of_bias, of_weights = of_made[record, width:], of_made[record, 2 * width :]
        of_sum = of_values[record] / f32(math.sqrt(width))
        for i in range(width):
            of_bias[i] = of_sum * abs(weights[i]) * min(units[i] + f32(1), f32(1))
            of_weights[i] = of_sum * units[i] * np.sign(weights[i])
        of_weights[width] = of_values[record]
    for row in range(len(utilities)):
        own, shared, of_own = embedded[row], made[owners[row]], of_embedded[row]
        of_shared, of_sums = of_made[owners[row]], of_made[owners[row], width:]
        part, total = f32(1) / f32(counts[owners[row]]), f32(0)
        for i in range(width):
            total += of_sums[i] * abs(own[i] + shared[i])
            of_own[i] = of_sums[i] * utilities[row] * part * np.sign(own[i] + shared[i])
        for i in range(width):
            of_shared[i] += of_own[i]
        of_utilities[row] = total * part
    return of_utilities, of_embedded, of_made
