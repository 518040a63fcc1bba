"""What SAC's networks give for replayed rows, and a compiled way to find it."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.common.central_critic import Critic
from marl.algorithms.common.prepared import PreparedMLP
from marl.algorithms.common.step import GradientStep
from marl.algorithms.sac.policy import (
    LOG_STD_SHIFT,
    LOG_STD_SPAN,
    LOWEST_LOG_STD,
    SoftNetwork,
    SquashedPolicy,
)
from marl.data.batch import Array, Batch
from marl.kernels import gate
from marl.kernels.autograd import as_node


class Replayed(NamedTuple):
    """Drawn windows, and what the loss needs of each of their rows. Values are normalised."""

    paths: Array
    """[windows, length + n_step]: their places in the replay, then -1."""
    batch: Batch
    ahead: Batch
    """The row that each target bootstraps from."""
    action: Tensor
    """On a scale of -1 to 1."""
    earned: Tensor
    """A target is this plus `discount` times the value ahead."""
    discount: Tensor
    noise: Tensor
    """[2, rows, means]: for the action ahead, then for the row's own."""


class Estimates(NamedTuple):
    """What the losses read. Q-values are [heads, rows], and log-densities are [rows]."""

    q: Tensor
    """Of the action that was taken."""
    own_q: Tensor
    """Of an action drawn from the policy. Its gradient reaches the policy, and not the critic."""
    log_density: Tensor
    next_q: Tensor
    """The target critic's, of an action drawn at the row ahead. These two have no gradient."""
    next_log_density: Tensor


def is_flat(policy: SquashedPolicy, critic: Critic) -> bool:
    """Whether the actor and the critic read only a row's standardised inputs."""
    network = policy.network
    has_layers = not isinstance(network, SoftNetwork) or network.memory or network.encoder.parts
    return not (has_layers or critic.team)


class PreparedNetworks:
    """Stands in for `SACLearner.estimates` on flat rows, where torch's dispatch takes most time."""

    def __init__(self, policy: SquashedPolicy, mlps: list[PreparedMLP], drawn: Replayed) -> None:
        self._actor, self._heads, self._targets = mlps[0], mlps[1:3], mlps[3:]
        encoder, self._noise = cast(SoftNetwork, policy.network).encoder, drawn.noise.numpy()
        self._now, self._ahead = (
            encoder(
                *policy.layout.split_tensors(policy.layout.tensors(rows, policy.device))
            ).numpy()
            for rows in (drawn.batch, drawn.ahead)
        )
        self._taken = np.concatenate([self._now, drawn.action.numpy()], axis=1)

    @classmethod
    def of(
        cls,
        policy: SquashedPolicy,
        critic: Critic,
        target: Critic,
        step: GradientStep,
        drawn: Replayed,
    ) -> Self | None:
        """None if torch must run the networks."""
        if not (is_flat(policy, critic) and gate.are_plain(policy.modules())):
            return None
        trained = PreparedMLP.of([policy.network.actor, *critic.heads], step)
        lagging = PreparedMLP.of(list(target.heads), None)
        return cls(policy, trained + lagging, drawn) if trained and lagging else None

    def estimates(self, rows: slice) -> Estimates:
        with torch.no_grad():
            *ahead, _ = self._sample(self._targets, self._ahead[rows], self._noise[0, rows])
        own_q, log_density, own_backward = self._sample(
            self._heads, self._now[rows], self._noise[1, rows]
        )
        q, head_backwards = _run_heads(self._heads, self._taken[rows])

        def backward(of_q: Array, of_own_q: Array, of_log_density: Array) -> tuple[()]:
            for head_backward, own in zip(head_backwards, of_q, strict=True):
                head_backward(own)
            own_backward(of_own_q, of_log_density)
            return ()

        trained = as_node((q, own_q, log_density), backward)
        return Estimates(*trained, *map(torch.from_numpy, ahead))

    def _sample(
        self, heads: list[PreparedMLP], features: Array, noise: Array
    ) -> tuple[Array, Array, Callable[[Array, Array], None]]:
        """Q-values and log-densities of `squashed_sample`'s actions, and the backward pass."""
        (logits, actor_backward), reals = self._actor.run(features), noise.shape[1]
        share = 0.5 + 0.5 * np.tanh((logits[:, reals:] + LOG_STD_SHIFT) / 2)  # The sigmoid.
        log_std = LOWEST_LOG_STD + LOG_STD_SPAN * share
        offset = np.exp(log_std) * noise
        drawn = logits[:, :reals] + offset
        action, size = np.tanh(drawn), np.abs(drawn)
        log_slope = 2 * (math.log(2) - size - np.log1p(np.exp(-2 * size)))
        log_density = -0.5 * (noise * noise + math.log(math.tau)) - log_std - log_slope
        inputs = np.concatenate([features, action], axis=1)
        q, head_backwards = _run_heads(heads, inputs)

        def backward(of_q: Array, of_log_density: Array) -> None:
            of_inputs, of_density = np.zeros_like(inputs), of_log_density[:, None]
            for head_backward, own in zip(head_backwards, of_q, strict=True):
                head_backward(own, of_inputs, frozen=True)
            of_drawn = of_inputs[:, -reals:] * (1 - action * action) + 2 * of_density * action
            of_raw = (of_drawn * offset - of_density) * LOG_STD_SPAN * share * (1 - share)
            actor_backward(np.concatenate([of_drawn, of_raw], axis=1))

        return q, log_density.sum(axis=1), backward


def _run_heads(heads: list[PreparedMLP], inputs: Array) -> tuple[Array, list[Callable[..., None]]]:
    passes = [head.run(inputs) for head in heads]
    return np.concatenate([q.T for q, _ in passes]), [backward for _, backward in passes]
