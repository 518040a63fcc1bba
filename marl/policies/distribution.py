"""Action distributions: in numpy for acting, in torch for learning."""

import contextlib
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from marl.data.batch import Array
from marl.kernels import check_shape, choices, f32
from marl.kernels.autograd import as_node
from marl.kernels.choices import HALF_LOG_TAU, ILLEGAL
from marl.policies.tensors import tensor
from marl.worlds.codecs import ActionCodec

_BARRIER_ACTIONS = 4
"""More legal actions share the log barrier of this many, or bad ones would fill the policy."""
_NO_MASK, _NO_LOG_STD = np.zeros((0, 0), np.bool_), np.zeros(0, f32)


def full_mask(mask: Array | None, rows: int, codec: ActionCodec) -> Array:
    return np.ones((rows, codec.mask_width), np.bool_) if mask is None else mask


def sample_actions(
    codec: ActionCodec,
    outputs: Array,
    log_std: Array | None,
    mask: Array | None,
    epsilon: Array,
    greedy: bool,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """The columns "action", in the policy's form, and "log_prob".

    `outputs` is [rows, logits of every choice + means]. `log_std` is [means]. Without it there
    are no means, and real numbers are left at 0.
    """
    rows = len(epsilon)
    mask = full_mask(mask, rows, codec)
    means = 0 if log_std is None else codec.reals
    check_shape("the policy's logits", outputs, (rows, codec.mask_width + means))
    check_shape("the action mask", mask, (rows, codec.mask_width))
    if codec.discrete:
        probabilities = choices.choice_probabilities(outputs, mask, greedy, epsilon)
        actions, log_prob = choices.draw_choices(probabilities, rng.random(rows))
        return {"action": actions, "log_prob": log_prob}
    actions, log_prob = np.zeros(rows, codec.dtype), np.zeros(rows, np.float32)
    # One coin per row: exploring replaces the whole action, not each choice by itself.
    explores = epsilon.any()
    exploring = (rng.random(rows) < epsilon).astype(np.float64) if explores else epsilon
    by_policy, by_chance = 1 - epsilon, epsilon
    for choice, (start, size) in enumerate(zip(codec.starts, codec.sizes, strict=True)):
        logits, legal = (part[:, start : start + size].copy() for part in (outputs, mask))
        probabilities = choices.choice_probabilities(logits, legal, greedy, exploring)
        chosen, part_log_prob = choices.draw_choices(probabilities, rng.random(rows))
        actions[:, choice] = chosen
        log_prob += part_log_prob
        if explores:
            own = choices.choice_probabilities(logits, legal, greedy, np.zeros(rows))
            by_policy = by_policy * own[np.arange(rows), chosen]
            by_chance = by_chance / legal.sum(axis=1)
    if explores:
        log_prob[:] = np.log(by_policy + by_chance)
    if log_std is not None:
        noise = rng.standard_normal((rows, codec.reals), np.float32) * (not greedy)
        actions[:, len(codec.sizes) :] = outputs[:, codec.mask_width :] + noise * np.exp(log_std)
        log_prob -= (0.5 * noise**2 + log_std + HALF_LOG_TAU).sum(axis=1)
    return {"action": actions, "log_prob": log_prob}


class Distribution:
    """Independent masked categoricals, then independent Gaussians. Results are [rows]."""

    def __init__(
        self,
        codec: ActionCodec,
        outputs: Tensor,
        log_std: Tensor | None,
        mask: Array | None,
        fused: bool,
    ) -> None:
        rows = outputs.shape[0]
        check_shape("the policy's logits", outputs, (rows, codec.mask_width + codec.reals))
        if log_std is not None or codec.reals:
            check_shape("log_std", _NO_LOG_STD if log_std is None else log_std, (codec.reals,))
        if mask is not None:
            check_shape("the action mask", mask, (rows, codec.mask_width))
        self._codec, self._outputs, self._log_std, self._mask = codec, outputs, log_std, mask
        self._fused = fused

    @cached_property
    @torch.enable_grad()  # The first use may be for a log, and a later one for the loss.
    def log_p(self) -> Tensor:
        """Log-probabilities [rows, options] of every option of every choice."""
        codec = self._codec
        logits = self._outputs[:, : codec.mask_width] if codec.reals else self._outputs
        if self._mask is not None:
            logits = logits.masked_fill(tensor(self._mask == 0, logits.device), ILLEGAL)
        if len(codec.sizes) < 2:
            return logits.log_softmax(dim=1)
        parts = logits.split(codec.sizes.tolist(), dim=1)
        return torch.cat([part.log_softmax(dim=1) for part in parts], dim=1)

    @property
    def _mean(self) -> Tensor:
        return self._outputs[:, self._codec.mask_width :]

    def log_prob_and_entropy(self, actions: Array) -> tuple[Tensor, Tensor]:
        """Of actions in the policy's form, as a batch holds them: choices count from 0."""
        codec, actions, count = self._codec, np.asarray(actions), len(self._codec.sizes)
        check_shape("actions", actions, (self._outputs.shape[0], *codec.dtype.shape))
        rows = actions[:, None] if codec.discrete else actions
        chosen, reals = rows[:, :count].astype(np.int64), rows[:, count:].astype(f32)
        if self._fused and (actions.dtype.kind != "f" or (chosen == rows[:, :count]).all()):
            with contextlib.suppress(IndexError):  # The error below says which action it is.
                return self._compiled(chosen, reals)
        outside = (chosen < 0) | (chosen >= codec.sizes) | (chosen != rows[:, :count])
        if outside.any():
            raise ValueError(
                f"the action {actions[outside.any(axis=1)][0]} is outside {codec.space}; "
                "choices are whole numbers that count from 0"
            )
        return self._in_torch(chosen, reals)

    def _compiled(self, chosen: Array, reals: Array) -> tuple[Tensor, Tensor]:
        outputs, log_std = self._outputs, self._log_std
        spread = _NO_LOG_STD if log_std is None else log_std.detach().numpy().astype(f32)
        mask = _NO_MASK if self._mask is None else np.ascontiguousarray(self._mask, np.bool_)
        *both, of_log_prob, of_entropy = choices.log_prob_and_entropy(
            outputs.detach().contiguous().numpy(), spread, mask, self._codec.sizes, chosen, reals
        )

        def backward(by_log_prob: Array, by_entropy: Array) -> tuple[Array, Array | None]:
            of_outputs, of_log_std = choices.log_prob_and_entropy_backward(
                of_log_prob, of_entropy, spread, by_log_prob, by_entropy
            )
            return of_outputs, None if log_std is None else of_log_std

        def in_torch(outputs: Tensor, log_std: Tensor | None) -> tuple[Tensor, Tensor]:
            plain = Distribution(self._codec, outputs, log_std, self._mask, False)
            return plain._in_torch(chosen, reals)

        log_prob, entropy = as_node(both, backward, (outputs, log_std), in_torch)
        return log_prob, entropy

    def _in_torch(self, chosen: Array, reals: Array) -> tuple[Tensor, Tensor]:
        device = self._outputs.device
        log_prob = self.log_p.gather(1, tensor(chosen + self._codec.starts, device)).sum(dim=1)
        entropy = -(self.log_p.exp() * self.log_p).sum(dim=1)
        if self._log_std is not None:
            noise = (tensor(reals, device) - self._mean) / self._log_std.exp()
            log_prob = log_prob - (0.5 * noise**2 + self._log_std + HALF_LOG_TAU).sum(dim=1)
            entropy = entropy + (self._log_std + HALF_LOG_TAU + 0.5).sum()
        return log_prob, entropy

    def mode(self) -> Array:
        """The likeliest actions, in the policy's form."""
        parts = (
            self.log_p.split(self._codec.sizes.tolist(), dim=1) if self._codec.mask_width else ()
        )
        columns = [*(part.argmax(dim=1, keepdim=True).float() for part in parts), self._mean]
        return torch.cat(columns, dim=1).numpy(force=True)

    def log_barrier(self) -> Tensor:
        """-sum(log p) over the legal options. Its gradient lasts as p nears 0, unlike entropy's."""
        legal = full_mask(self._mask, len(self.log_p), self._codec)
        most = _BARRIER_ACTIONS * max(len(self._codec.sizes), 1)
        weights = legal * (most / np.maximum(legal.sum(axis=1, keepdims=True), most))
        return (self.log_p * tensor(-weights.astype(f32), self.log_p.device)).sum(1)

    def kl(self, other: "Distribution") -> Tensor:
        """KL(self || other), for the same rows and masks."""
        divergence = (self.log_p.exp() * (self.log_p - other.log_p)).sum(dim=1)
        if self._log_std is not None and other._log_std is not None:
            log_ratio = self._log_std - other._log_std
            gap = (self._mean - other._mean) / other._log_std.exp()
            divergence = divergence + (((2 * log_ratio).exp() + gap**2 - 1) / 2 - log_ratio).sum(1)
        return divergence
