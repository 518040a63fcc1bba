"""The loss of KLENT and its gradient, block by block."""

import math
from typing import NamedTuple

import numpy as np

from marl.kernels import Array, blocks, f32, inline, kernel
from marl.kernels.blocks import BLOCK, Workspace
from marl.kernels.sparse import SparseRows


class Targets(NamedTuple):
    mask: Array
    action: Array
    target: Array
    counted: Array
    old_p: Array
    old_log_p: Array


@inline
def _last(net: Workspace, buffer: Array) -> Array:
    return buffer[net.rooms[-2] :].reshape(BLOCK, net.padded[-1])


@kernel
def backpropagate(
    nets: tuple[Workspace, Workspace, Workspace],
    dense: Array,
    sparse: SparseRows,
    inputs: Array,
    data: Targets,
    rows: Array,
    entropy_coef: float,
    kl_coef: float,
) -> Array:
    """`nets` give logits, values and advantages, from the `inputs` that belong to the `rows`.

    Returns the sums of the policy loss and of the value loss.
    """
    sums, options = np.zeros(2), data.mask.shape[1]
    actor, critic, head = nets
    logits, values, advantages = (
        _last(actor, actor.values),
        _last(critic, critic.values),
        _last(head, head.values),
    )
    by_logit, by_value, by_advantage = (
        _last(actor, actor.pulls),
        _last(critic, critic.pulls),
        _last(head, head.pulls),
    )
    p, wanted, scores = np.zeros(options, f32), np.zeros(options, f32), np.zeros(options, f32)
    keep, scale = f32(kl_coef), f32(1 / (entropy_coef + kl_coef))
    for start in range(0, len(rows), BLOCK):
        block = inputs[start : start + BLOCK]
        for net in nets:
            blocks.forward(net, dense, sparse, block)
        for place in range(len(block)):
            row, mean = rows[start + place], f32(0)
            for i in range(options):
                mean += data.old_p[row, i] * advantages[place, i]
                scores[i] = (keep * data.old_log_p[row, i] + advantages[place, i]) * scale
            if data.counted[row]:
                action = data.action[row]
                error = values[place, 0] + advantages[place, action] - mean - data.target[row]
                for i in range(options):
                    by_advantage[place, i] = -error * data.old_p[row, i]
                by_advantage[place, action] += error
                by_value[place, 0] = error
                sums[1] += 0.5 * error * error
            _softmax(scores, data.mask[row], wanted)
            log_total = _softmax(logits[place], data.mask[row], p)
            for i in range(options):
                by_logit[place, i] = p[i] - wanted[i]
                sums[0] -= wanted[i] * (logits[place, i] - log_total)
        for net in nets:
            blocks.backward(net, dense, sparse, block)
    return sums


@inline
def _softmax(logits: Array, legal: Array, out: Array) -> float:
    """Returns the log of the normalising sum."""
    top, total = f32(-np.inf), f32(0)
    for i in range(len(out)):
        if legal[i] and logits[i] > top:
            top = logits[i]
    for i in range(len(out)):
        # Far smaller odds would be subnormal numbers, which slow every later product.
        out[i] = math.exp(logits[i] - top) if legal[i] and logits[i] - top > -30 else f32(0)
        total += out[i]
    for i in range(len(out)):
        out[i] /= total
    return float(top + math.log(total))
