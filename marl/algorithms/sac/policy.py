"""A policy of real actions that tanh squashes into their bounds, as SAC trains."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor
from torch.nn import functional

from marl.data.batch import Array
from marl.data.observations import Observations
from marl.errors import SettingsError
from marl.policies.distribution import Distribution
from marl.policies.inputs import Columns
from marl.policies.network import Network, NetworkSpec, Outputs
from marl.policies.network_actors import NetworkActor
from marl.policies.policy import Head, Policy
from marl.policies.standard_network import StandardNetwork
from marl.policies.tensors import tensor
from marl.settings.net import NetLike

_WIDEST = 1e6
LOWEST_LOG_STD, LOG_STD_SPAN = -5.0, 7.0
LOG_STD_SHIFT = math.log(-LOWEST_LOG_STD / (LOWEST_LOG_STD + LOG_STD_SPAN))
"""With it, an output of 0 is a deviation of 1, so a new policy's actions are about uniform."""


def squashed_sample(logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(mean + std * noise), and its log-density (Haarnoja et al. 2018a, eq. 21).

    `logits` is [rows, means + deviations], and `noise` and a are [rows, means]. On flat
    rows, training runs the same formula through `networks.PreparedNetworks`.
    """
    mean, raw = logits.chunk(2, dim=1)
    log_std = LOWEST_LOG_STD + LOG_STD_SPAN * (raw + LOG_STD_SHIFT).sigmoid()
    drawn = mean.addcmul(log_std.exp(), noise)
    # -log(1 - tanh(x)^2) = 2 log(1 + exp(2x)) - 2x - log 4, which is finite where tanh rounds to 1.
    log_density = -0.5 * noise.square() - math.log(4 * math.sqrt(math.tau)) - log_std
    log_density = log_density.add(functional.softplus(drawn, beta=2), alpha=4).sub(drawn, alpha=2)
    return drawn.tanh(), log_density.sum(dim=1)


class SoftNetwork(StandardNetwork):
    """Only the critics, which belong to the learner, train its encoder and its memory.

    The actor's gradient would move the very features that they read (Yarats et al. 2021).
    """

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.critic = None

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        state: Tensor | None,
        lengths: Array | None = None,
        value: bool = True,
    ) -> Outputs:
        features, state = self.features(inputs, state, lengths)
        return Outputs(features, self.actor(features.detach()), None, state)


class SquashedPolicy(Policy):
    """Its network gives a mean for each number of the action, then a deviation for each."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        net: NetLike | None = None,
        *,
        head: Head = "actor_critic",
        seed: int | None = 0,
    ) -> None:
        super().__init__(observation_space, action_space, net, head=head, seed=seed)
        self.log_std = None

    def make_network(self, spec: NetworkSpec) -> Network:
        codec = self.spaces.action
        if codec.mask_width or not codec.reals:
            raise SettingsError(
                "SAC follows the slope of a Q-value along real actions, so it needs a Box, "
                f"not {codec.space}; use PPO, or DQN for Discrete actions"
            )
        if not (np.abs(codec.real_bounds()).sum(axis=0) < _WIDEST).all():
            raise SettingsError(
                f"SAC squashes actions into their bounds, which {codec.space} leaves open or too "
                f"wide (beyond {_WIDEST:g} together); give it the bounds that matter, or use PPO"
            )
        spec = dataclasses.replace(spec, logits=2 * spec.logits)
        return SoftNetwork(spec) if spec.net.network is None else super().make_network(spec)

    def make_actor(self) -> "SquashedActor":
        return SquashedActor(self)

    def distribution(self, columns: Columns, outputs: Outputs) -> Distribution:
        raise SettingsError(
            "this policy's actions are squashed, so only SAC can train it; use marl.SAC, or pass "
            "policy.frozen()"
        )

    def greedy(self, outputs: Outputs, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        means = outputs.logits[:, : self.spaces.action.reals]
        radius, centre = (tensor(part, self.device) for part in (self._radius, self._centre))
        return means[:, :0].long(), centre + radius * means.tanh(), means[:, :0]

    def to_bounds(self, unit: Array, log_density: Array) -> dict[str, Array]:
        """The columns "action" and "log_prob", in the env's units, from those of -1 to 1."""
        actions = np.zeros(len(unit), self.spaces.action.dtype)
        actions[:] = self._centre + self._radius * unit
        return {"action": actions, "log_prob": log_density - np.log(self._radius).sum()}

    def to_unit(self, actions: Array) -> Array:
        unit: Array = ((actions - self._centre) / self._radius).astype(np.float32)
        return unit


class SquashedActor(NetworkActor):
    policy: SquashedPolicy

    def sample(
        self, logits: Tensor, seen: Observations, rng: np.random.Generator, greedy: bool
    ) -> dict[str, Array]:
        noise = rng.standard_normal((len(seen), logits.shape[1] // 2), np.float32) * (not greedy)
        unit, log_density = squashed_sample(logits.cpu(), torch.from_numpy(noise))
        return self.policy.to_bounds(unit.numpy(), log_density.numpy())
