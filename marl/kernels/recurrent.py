"""The time loop of a GRU or an LSTM, forward and backward, with torch's order of gates.

Rows lie sequence after sequence. Sequences of like length run together, a block at a time.
"""

from typing import NamedTuple

import numpy as np

from marl.kernels import Array, f32, inline, kernel
from marl.kernels.dense import tanh
from marl.kernels.layers import BLOCK, multiply


class Unrolled(NamedTuple):
    """What the backward pass needs, a row per decision."""

    gates: Array
    """[rows, 4 * size]. A GRU's r, z, n and n's recurrent term; an LSTM's i, f, g and o."""
    before: Array
    """[rows, state size]: the state that each step began with."""


@inline
def _sigmoid(x: np.float32) -> np.float32:
    return f32(0.5) + f32(0.5) * tanh(f32(0.5) * x)


@kernel
def _gru_step(from_input: Array, from_state: Array, state: Array, gates: Array) -> None:
    size = len(state)
    for i in range(2 * size):
        gates[i] = _sigmoid(from_input[i] + from_state[i])
    z, n, term = gates[size:], gates[2 * size :], gates[3 * size :]
    new_input, new_state = from_input[2 * size :], from_state[2 * size :]
    for i in range(size):
        term[i] = new_state[i]
    for i in range(size):
        n[i] = tanh(new_input[i] + gates[i] * new_state[i])
    for i in range(size):
        state[i] = n[i] + z[i] * (state[i] - n[i])


@kernel
def _lstm_step(from_input: Array, from_state: Array, state: Array, gates: Array) -> None:
    size = len(state) // 2
    for i in range(4 * size):
        gates[i] = from_input[i] + from_state[i]
    f, g, o, cell = gates[size:], gates[2 * size :], gates[3 * size :], state[size:]
    for i in range(2 * size):
        gates[i] = _sigmoid(gates[i])
    for i in range(size):
        g[i] = tanh(g[i])
    for i in range(size):
        o[i] = _sigmoid(o[i])
    for i in range(size):
        cell[i] = f[i] * cell[i] + gates[i] * g[i]
    for i in range(size):
        state[i] = o[i] * tanh(cell[i])


@inline
def _copy(target: Array, source: Array) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def forward(
    from_inputs: Array,
    weight: Array,
    bias: Array,
    states: Array,
    starts: Array,
    lengths: Array,
    order: Array,
    features: Array,
    kept: Unrolled,
) -> None:
    """Take `states` [sequences, state size] to their ends, and write each step's output.

    `from_inputs` is [rows, gates], `weight` the recurrent one as [size, gates], and `order` the
    sequences, longest first. The outputs go into the last columns of `features`.
    """
    size, width = weight.shape
    state, from_state = np.zeros((BLOCK, states.shape[1]), f32), np.zeros((BLOCK, width), f32)
    for first in range(0, len(order), BLOCK):
        block = order[first : first + BLOCK]
        running = len(block)
        for place in range(running):
            _copy(state[place], states[block[place]])
        for step in range(lengths[block[0]]):
            while lengths[block[running - 1]] <= step:
                running -= 1
            strides = np.int64(0), state.shape[1], np.int64(1)
            multiply(from_state, bias, state, weight, (running, size, width), strides)
            for place in range(running):
                row = starts[block[place]] + step
                _copy(kept.before[row], state[place])
                if width == 4 * size:
                    _lstm_step(from_inputs[row], from_state[place], state[place], kept.gates[row])
                else:
                    _gru_step(from_inputs[row], from_state[place], state[place], kept.gates[row])
                _copy(features[row, size:], state[place, :size])
        for place in range(len(block)):
            _copy(states[block[place]], state[place])


@kernel
def _gru_backward(
    gradient: Array, gates: Array, before: Array, to_input: Array, to_state: Array
) -> None:
    size = len(gradient)
    z, n, term = gates[size:], gates[2 * size :], gates[3 * size :]
    of_z, of_n, of_term = to_input[size:], to_input[2 * size :], to_state[2 * size :]
    for i in range(size):
        of_n[i] = gradient[i] * (f32(1) - z[i]) * (f32(1) - n[i] * n[i])
    for i in range(size):
        of_z[i] = gradient[i] * (before[i] - n[i]) * z[i] * (f32(1) - z[i])
    for i in range(size):
        to_input[i] = of_n[i] * term[i] * gates[i] * (f32(1) - gates[i])
    _copy(to_state, to_input[: 2 * size])
    for i in range(size):
        of_term[i] = of_n[i] * gates[i]
    for i in range(size):
        gradient[i] *= z[i]


@kernel
def _lstm_backward(
    gradient: Array, gates: Array, before: Array, to_input: Array, to_state: Array
) -> None:
    size = len(gradient) // 2
    f, g, o, cell = gates[size:], gates[2 * size :], gates[3 * size :], before[size:]
    of_f, of_g, of_o = to_input[size:], to_input[2 * size :], to_input[3 * size :]
    of_cell = gradient[size:]
    for i in range(size):
        of_o[i] = tanh(f[i] * cell[i] + gates[i] * g[i])
    for i in range(size):
        of_cell[i] += gradient[i] * o[i] * (f32(1) - of_o[i] * of_o[i])
    for i in range(size):
        of_o[i] *= gradient[i] * o[i] * (f32(1) - o[i])
    for i in range(size):
        to_input[i] = of_cell[i] * g[i] * gates[i] * (f32(1) - gates[i])
    for i in range(size):
        of_f[i] = of_cell[i] * cell[i] * f[i] * (f32(1) - f[i])
    for i in range(size):
        of_g[i] = of_cell[i] * gates[i] * (f32(1) - g[i] * g[i])
    for i in range(size):
        gradient[i], of_cell[i] = f32(0), of_cell[i] * f[i]
    _copy(to_state, to_input)


@kernel
def backward(
    feature_gradient: Array,
    weight: Array,
    state_gradient: Array,
    starts: Array,
    lengths: Array,
    order: Array,
    kept: Unrolled,
) -> tuple[Array, Array]:
    """The gradients [rows, gates] of the gates' input terms and of their recurrent terms.

    `weight` is [gates, size]. `state_gradient` goes from the last states' gradient to the first's.
    """
    width, size = weight.shape
    to_input = np.empty((len(feature_gradient), width), f32)
    to_state = np.empty((len(feature_gradient), width), f32)
    gradient = np.zeros((BLOCK, state_gradient.shape[1]), f32)
    packed, through = np.zeros((BLOCK, width), f32), np.zeros((BLOCK, size), f32)
    zeros = np.zeros(size, f32)
    for first in range(0, len(order), BLOCK):
        block, running = order[first : first + BLOCK], 0
        for place in range(len(block)):
            _copy(gradient[place], state_gradient[block[place]])
        for step in range(lengths[block[0]] - 1, -1, -1):
            while running < len(block) and lengths[block[running]] > step:
                running += 1
            for place in range(running):
                row, own = starts[block[place]] + step, gradient[place]
                output = feature_gradient[row, size:]
                for i in range(size):
                    own[i] += output[i]
                if width == 4 * size:
                    _lstm_backward(
                        own, kept.gates[row], kept.before[row], to_input[row], packed[place]
                    )
                else:
                    _gru_backward(
                        own, kept.gates[row], kept.before[row], to_input[row], packed[place]
                    )
                _copy(to_state[row], packed[place])
            strides = np.int64(0), width, np.int64(1)
            multiply(through, zeros, packed, weight, (running, width, size), strides)
            for place in range(running):
                own, added = gradient[place], through[place]
                for i in range(size):
                    own[i] += added[i]
        for place in range(len(block)):
            _copy(state_gradient[block[place]], gradient[place])
    return to_input, to_state
