"""Masked choices: their probabilities, draws from them, and their gradients."""

import math

import numpy as np

from marl.kernels import Array, f32, kernel


@kernel
def choice_probabilities(logits: Array, mask: Array, greedy: bool, epsilon: Array) -> Array:
    """Probabilities [rows, options]: softmax or argmax over the legal ones, mixed with uniform."""
    result = np.zeros(logits.shape, np.float64)
    for row in range(len(logits)):
        best, legal, total = -1, 0, 0.0
        for i in range(logits.shape[1]):
            if mask[row, i]:
                legal += 1
                if best < 0 or logits[row, i] > logits[row, best]:
                    best = i
        for i in range(logits.shape[1]):
            if mask[row, i]:
                odds = f32(i == best) if greedy else math.exp(logits[row, i] - logits[row, best])
                result[row, i] = odds
                total += result[row, i]
        scale, floor = (1 - epsilon[row]) / total, epsilon[row] / legal
        for i in range(logits.shape[1]):
            if mask[row, i]:
                result[row, i] = result[row, i] * scale + floor
    return result


@kernel
def draw_choices(probabilities: Array, uniform: Array) -> tuple[Array, Array]:
    """One option per row, and its log-probability. Never an option of probability 0."""
    choice, log_prob = np.zeros(len(uniform), np.int64), np.empty(len(uniform), f32)
    for row in range(len(uniform)):
        left = uniform[row]
        for i in range(probabilities.shape[1]):
            if probabilities[row, i] > 0:
                choice[row] = i
                left -= probabilities[row, i]
                if left < 0:
                    break
        log_prob[row] = math.log(probabilities[row, choice[row]])
    return choice, log_prob


@kernel
def categorical_forward(logits: Array, mask: Array, action: Array) -> tuple[Array, ...]:
    """Per row: the action's log-probability and the entropy; and p and log p, for the gradient."""
    rows, options = logits.shape
    log_prob, entropy = np.empty(rows, f32), np.empty(rows, f32)
    p, log_p = np.zeros((rows, options), f32), np.zeros((rows, options), f32)
    for row in range(rows):
        top, total, surprise = f32(-np.inf), f32(0), f32(0)
        for i in range(options):
            if mask[row, i] and logits[row, i] > top:
                top = logits[row, i]
        for i in range(options):
            if mask[row, i]:
                p[row, i] = math.exp(logits[row, i] - top)
                total += p[row, i]
        log_total = f32(math.log(total))
        for i in range(options):
            if mask[row, i]:
                p[row, i] /= total
                log_p[row, i] = logits[row, i] - top - log_total
                surprise -= p[row, i] * log_p[row, i]
        log_prob[row], entropy[row] = log_p[row, action[row]], surprise
    return log_prob, entropy, p, log_p


@kernel
def categorical_backward(
    p: Array, log_p: Array, entropy: Array, action: Array, by_log_prob: Array, by_entropy: Array
) -> Array:
    gradient = np.empty(p.shape, f32)
    for row in range(len(p)):
        for i in range(p.shape[1]):
            pull = by_log_prob[row] + by_entropy[row] * (log_p[row, i] + entropy[row])
            gradient[row, i] = -p[row, i] * pull
        gradient[row, action[row]] += by_log_prob[row]
    return gradient
