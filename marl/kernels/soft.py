"""The parts of SAC's gradient that lie between its networks."""

import math

import numpy as np

from marl.kernels import Array, blocks, f32, inline, kernel
from marl.kernels.blocks import BLOCK, Workspace
from marl.kernels.sparse import SparseRows

LOWEST_LOG_STD, HIGHEST_LOG_STD = -5.0, 2.0
LOG_STD_SHIFT = math.log(-LOWEST_LOG_STD / HIGHEST_LOG_STD)
"""With it, an output of 0 is a deviation of 1, so a new policy's actions are about uniform."""
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


@inline
def _log_std(raw: float) -> tuple[float, float]:
    """And its slope."""
    share, span = 1 / (1 + math.exp(-raw - LOG_STD_SHIFT)), HIGHEST_LOG_STD - LOWEST_LOG_STD
    return LOWEST_LOG_STD + span * share, span * share * (1 - share)


@kernel
def sample(logits: Array, noise: Array) -> tuple[Array, Array]:
    """As `policies.squashed.squashed_sample`."""
    rows, reals = noise.shape
    action, log_density = np.empty((rows, reals), f32), np.zeros(rows, f32)
    for row in range(rows):
        for i in range(reals):
            log_std, _ = _log_std(logits[row, reals + i])
            drawn = logits[row, i] + math.exp(log_std) * noise[row, i]
            tail = math.exp(-2 * abs(drawn))
            action[row, i] = math.copysign((1 - tail) / (1 + tail), drawn)
            log_slope = 2 * (math.log(2 / (1 + tail)) - abs(drawn))
            log_density[row] -= 0.5 * noise[row, i] ** 2 + _HALF_LOG_TAU + log_std + log_slope
    return action, log_density


@kernel
def logit_pulls(
    logits: Array, noise: Array, action: Array, slopes: Array, temperature: float
) -> Array:
    """The gradient of temperature * log-density - Q, given Q's `slopes` along the action."""
    rows, reals = noise.shape
    pulls = np.empty((rows, 2 * reals), f32)
    for row in range(rows):
        for i in range(reals):
            log_std, slope = _log_std(logits[row, reals + i])
            own = action[row, i]
            pull = 2 * temperature * own - slopes[row, i] * (1 - own * own)
            pulls[row, i] = pull
            pulls[row, reals + i] = (pull * math.exp(log_std) * noise[row, i] - temperature) * slope
    return pulls


@kernel
def regress(
    net: Workspace, dense: Array, sparse: SparseRows, rows: Array, target: Array
) -> tuple[float, float]:
    """Add the gradient of half the squared errors. Returns their sum, and that of the outputs."""
    loss, total = 0.0, 0.0
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        blocks.forward(net, dense, sparse, block)
        for row in range(len(block)):
            at = net.rooms[-2] + row * net.padded[-1]
            net.pulls[at] = net.values[at] - target[start + row]
            loss, total = loss + 0.5 * net.pulls[at] ** 2, total + net.values[at]
        blocks.backward(net, dense, sparse, block)
    return loss, total
