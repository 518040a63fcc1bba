"""From the members' utilities to their team's value, for any number of members in any order.

On the CPU, QMIX runs the same layers through `prepared_mixer.py`.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from marl.policies.mlp import MLP
from marl.policies.normaliser import InputNormaliser, PopArt
from marl.policies.policy import Policy, seeded_build
from marl.policies.set_encoders import pool

MIXING_WIDTH = 32
_HIDDEN = 64


def additive_mix(utilities: Tensor, owner: Tensor, teams: int) -> Tensor:
    """Q_tot [teams] = the sum of Q_i over the team's members (Sunehag et al. 2018, section 3).

    `utilities` and `owner`, the index of each member's team, are [members].
    """
    return utilities.new_zeros(teams).index_add(0, owner, utilities)


def monotonic_mix(
    utilities: Tensor, owner: Tensor, weights: Tensor, bias: Tensor, output: Tensor
) -> Tensor:
    """Q_tot [teams] = |output| . elu(mean of Q_i |weights_i| + bias) / sqrt(width).

    No rise in a Q_i can lower it (Rashid et al. 2018, section 4). The paper sums over a fixed team;
    a mean keeps one scale at any size. `weights` is [members, width], and `bias` and `output` are
    [teams, width].
    """
    heads = additive_mix(utilities.new_ones(len(owner)), owner, len(bias))
    hidden = bias.index_add(0, owner, (utilities / heads[owner])[:, None] * weights.abs())
    mixed: Tensor = (functional.elu(hidden) * output.abs()).sum(dim=1) / bias.shape[1] ** 0.5
    return mixed


class Mixer(nn.Module):
    """VDN's: the sum, plus one constant. Like every mixer, it starts at exactly 0."""

    def __init__(self, state_width: int) -> None:
        super().__init__()
        self.state_width, self.value_normaliser = state_width, PopArt()
        self.state_normaliser = InputNormaliser(np.ones(state_width, np.bool_))
        self.offset = nn.Parameter(torch.zeros(1))

    def add_policy(self, policy: Policy, seed: int) -> None:
        return

    def forward(
        self, utilities: Tensor, owner: Tensor, features: Mapping[int, Tensor], state: Tensor
    ) -> Tensor:
        """Normalised values [records]. `utilities` and `owner` are [members], policy by policy.

        `features` has each policy's [members, width], and `state` [records, state_width] has been
        through `state_normaliser`.
        """
        return additive_mix(utilities, owner, len(state)) + self.offset

    @torch.no_grad()
    def rescale(self, scale: float, shift: float, policies: list[Policy]) -> None:
        """Make every value `scale * value + shift`."""
        self.offset.mul_(scale).add_(shift)
        for policy in policies:
            policy.network.rescale_values(scale, 0.0)


class MonotonicMixer(Mixer):
    """QMIX's. Its weights come from each member's features, their pool and the state.

    The hypernetwork gives, side by side: a part of every member's weights, the hidden layer's
    bias, the output's weights and the output's bias.
    """

    def __init__(self, state_width: int) -> None:
        super().__init__(state_width)
        self.embeddings = nn.ModuleList()
        widths = (2 * MIXING_WIDTH + 1 + state_width, _HIDDEN, 3 * MIXING_WIDTH + 1)
        self.hypernetwork = MLP(widths, "relu", 1.0)
        self.hypernetwork.initialise()
        with torch.no_grad():
            last = self.hypernetwork.linears[-1].weight
            last[MIXING_WIDTH : 2 * MIXING_WIDTH] = last[-1] = 0

    def add_policy(self, policy: Policy, seed: int) -> None:
        widths = (policy.feature_width, _HIDDEN, MIXING_WIDTH)
        self.embeddings.append(seeded_build(lambda: MLP(widths, "relu", 1.0), seed))

    def forward(
        self, utilities: Tensor, owner: Tensor, features: Mapping[int, Tensor], state: Tensor
    ) -> Tensor:
        # Detached, so that an encoder or a memory learns only what its own utility needs.
        parts = [self.embeddings[index](own.detach()) for index, own in features.items()]
        embedded = torch.cat([state.new_zeros(0, MIXING_WIDTH), *parts])
        pooled = pool(embedded, owner, len(state), self.hypernetwork.fused)
        context = torch.cat([pooled, state], dim=1)
        shared, bias, output, last = self.hypernetwork(context).split(MIXING_WIDTH, dim=1)
        mixed = monotonic_mix(
            utilities, owner, embedded + shared.index_select(0, owner), bias, output
        )
        values: Tensor = mixed + last.squeeze(1) + self.offset
        return values

    @torch.no_grad()
    def rescale(self, scale: float, shift: float, policies: list[Policy]) -> None:
        super().rescale(scale, shift, [])
        last = self.hypernetwork.linears[-1]
        last.weight[2 * MIXING_WIDTH :] *= scale
        last.bias[2 * MIXING_WIDTH :] *= scale
