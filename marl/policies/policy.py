"""A network for one pair of spaces."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from marl.data.batch import Array
from marl.data.sequences import starts_of
from marl.errors import SettingsError
from marl.kernels import choices
from marl.policies.distribution import Distribution, full_mask
from marl.policies.encoders import Encoder, tensor
from marl.policies.inputs import Columns, InputLayout, mask_of
from marl.policies.memory import Memory
from marl.policies.mlp import MLP
from marl.policies.normaliser import PopArt, Total
from marl.settings.net import Net
from marl.worlds.codecs import find_mask
from marl.worlds.spaces import Spaces

Head = Literal["actor_critic", "q", "dueling_q"]
Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Outputs:
    """One forward pass, a row per decision."""

    features: Tensor
    """What the actor and the critic read."""
    logits: Tensor
    """Logits then Gaussian means; for DQN, normalised Q-values."""
    value: Tensor | None
    """The critic's normalised value, if it was asked for."""
    state: Tensor | None
    """A recurrent policy's state after each sequence."""


class Policy(nn.Module):
    """A torch module that acts for any number of agents with these spaces.

    Trainers make these. Make one yourself to start from a seed or weights of your own; for DQN,
    give `head="dueling_q"` or `"q"`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        net: Net | None = None,
        *,
        head: Head = "actor_critic",
        seed: int | None = 0,
    ) -> None:
        """With `seed=None` the weights are left for the caller to load."""
        super().__init__()
        net = net or Net()
        self.spaces = Spaces(observation_space, action_space)
        if head not in ("actor_critic", "q", "dueling_q"):
            raise SettingsError(f"head must be 'actor_critic', 'q' or 'dueling_q', not {head!r}")
        if head != "actor_critic" and not self.spaces.action.discrete:
            raise SettingsError(f"DQN needs Discrete actions, not {action_space}; use PPO or A2C")
        self.net, self.head = net, head
        self.trainable = True
        self.evaluation_epsilon = 0.0
        self.layout = InputLayout(self.spaces, net)
        seeded_build(lambda: self._build(net), seed)

    def _build(self, net: Net) -> Self:
        self.encoder = Encoder(self.spaces.obs, net, net.frames, self.layout.scaled_extras)
        self.memory = None
        if net.recurrent:
            self.memory = Memory(self.encoder.width, net.memory_size, net.recurrent)
        widths = ((self.memory or self.encoder).width, *net.hidden)
        # Values start at exactly 0, so that rewards of any scale outweigh them at once.
        gain = 0.01 if self.head == "actor_critic" else 0.0
        self.actor = MLP((*widths, self.layout.action_width), net.activation, gain)
        self.critic = None if self.head == "q" else MLP((*widths, 1), net.activation, 0.0)
        self.value_normaliser = PopArt()
        reals = self.spaces.action.reals
        self.log_std = nn.Parameter(torch.zeros(reals)) if reals else None
        if reals:
            self._measure_action_bounds()
        return self

    def _measure_action_bounds(self) -> None:
        low, high = self.spaces.action.real_bounds()
        bounded = np.isfinite(low) & np.isfinite(high) & (np.abs(high) + np.abs(low) < 1e6)
        # Where a side is open, start inside the other: a clipped action teaches nothing.
        inside = np.minimum(np.maximum(0.0, low + 1), high - 1)
        low, high = np.where(bounded, low, inside - 1), np.where(bounded, high, inside + 1)
        options = self.spaces.action.mask_width
        self._centre = np.r_[np.zeros(options), (low + high) / 2].astype(np.float32)
        self._radius = np.r_[np.ones(options), np.where(high > low, (high - low) / 2, 1.0)].astype(
            np.float32
        )

    @property
    def observation_space(self) -> Space[Any]:
        return self.spaces.obs.space

    @property
    def action_space(self) -> Space[Any]:
        return self.spaces.action.space

    @property
    def device(self) -> torch.device:
        return self.value_normaliser.count.device

    @property
    def state_size(self) -> int:
        return self.memory.state_size if self.memory else 0

    def frozen(self) -> Self:
        """A copy that no trainer changes."""
        shared = (self.spaces, self.net, self.layout)
        twin = copy.deepcopy(self, {id(part): part for part in shared})
        twin.trainable = False
        return twin.requires_grad_(False).eval()

    def features(
        self, columns: Columns, lengths: Array | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        features = self.encoder(*self.layout.split(columns))
        if self.memory is None:
            return features, None
        if state is None:
            stored = columns["state"]
            state = tensor(stored if lengths is None else stored[starts_of(lengths)], self.device)
        remembered: tuple[Tensor, Tensor] = self.memory(features, state, lengths)
        return remembered

    def forward(
        self,
        columns: Columns,
        lengths: Array | None = None,
        *,
        state: Tensor | None = None,
        value: bool = True,
    ) -> Outputs:
        """Run a Batch. With `lengths`, its rows are sequences, unrolled from their first states."""
        features, state = self.features(columns, lengths, state)
        sparse = self.actor.sparse_form(features)
        logits = self.actor(features, sparse)
        values = self.critic(features, sparse)[:, 0] if value and self.critic else None
        if self.head == "dueling_q" and values is not None:
            logits = logits + (values - logits.mean(dim=1))[:, None]
        if self.log_std is not None:
            logits = logits * tensor(self._radius, self.device) + tensor(self._centre, self.device)
        return Outputs(features, logits, values, state)

    def values(self, columns: Columns) -> Tensor:
        """The critic's normalised values alone, each row from its own stored state."""
        assert self.critic is not None
        features, _ = self.features(columns)
        values: Tensor = self.critic(features, self.critic.sparse_form(features))[:, 0]
        return values

    def action_log_std(self) -> Tensor | None:
        """In the action's own units. The network works in units of half the space's width."""
        if self.log_std is None:
            return None
        return self.log_std + tensor(np.log(self._radius[-len(self.log_std) :]), self.device)

    def distribution(self, columns: Columns, outputs: Outputs) -> Distribution:
        codec, mask = self.spaces.action, mask_of(columns)
        return Distribution(codec, outputs.logits, self.action_log_std(), mask, self.actor.fused)

    def observe_inputs(self, columns: Columns, total: Total) -> None:
        if self.encoder.normaliser.active or self.encoder.parts:
            # A table gets its input columns with its first row, which a rank may not have had.
            rows = (
                columns if len(columns["t"]) else self._first_inputs(self.spaces.obs.blank(0), [])
            )
            self.encoder.observe(*self.layout.split(rows), total)

    def _first_inputs(self, obs: Array, infos: list[Mapping[str, Any]]) -> dict[str, Array]:
        return self.layout.at_birth(obs, self.state_size) | {
            "obs": obs,
            "info_values": self.layout.info_values(infos),
            "previous_reward": np.zeros((len(obs), 1), np.float32),
        }

    def observe_targets(self, targets: Array, total: Total) -> None:
        """Change the units of values to suit these targets, keeping every value as it is."""
        scale, shift = self.value_normaliser.observe(targets, total)
        if self.critic:
            self.critic.rescale(scale, shift)
        if self.head != "actor_critic":
            self.actor.rescale(scale, 0.0 if self.critic else shift)

    @torch.no_grad()
    def probabilities(self, obs: Any, info: Mapping[str, Any] | None = None) -> Array:
        """The chance of each Discrete action, as a life's first decision."""
        codec = self.spaces.action
        if not codec.discrete:
            raise SettingsError(f"probabilities() needs Discrete actions, not {codec.space}")
        info = info or {}
        try:
            packed = self.spaces.obs.pack([obs])
        except ValueError as error:
            raise SettingsError(f"the observation {error}") from None
        logits = self(self._first_inputs(packed, [info]), value=False).logits.cpu().numpy()
        mask = full_mask(codec.pack_masks([find_mask(obs, info)]), 1, codec)
        epsilon = np.full(1, self.evaluation_epsilon)
        chances: Array = choices.choice_probabilities(
            logits, mask, self.head != "actor_critic", epsilon
        )[0]
        return chances


def seeded_build(build: Callable[[], Module], seed: int | None) -> Module:
    """Make a module without moving the caller's random stream. None skips careful initialising."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed((seed or 0) % 2**63)
        module = build()
        for part in module.modules() if seed is not None else ():
            if isinstance(part, MLP):
                part.initialise()
    return module.eval()


def set_fused(module: nn.Module, fused: bool) -> None:
    for part in module.modules():
        if isinstance(part, MLP):
            part.fused = fused
