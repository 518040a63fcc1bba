"""Ways to get actions. A crew makes one call for all the agents that it serves in a tick."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from marl.data.batch import Array
from marl.data.lives import Lives
from marl.errors import SettingsError
from marl.policies.distribution import sample_actions
from marl.policies.policy import Policy
from marl.policies.scripted import Scripted
from marl.policies.stack import Stack
from marl.worlds.codecs import ActionCodec
from marl.worlds.spaces import Spaces


@dataclass(slots=True)
class Observations:
    """What some agents with the same spaces see. Every array is indexed the same way."""

    spaces: Spaces
    seats: Array
    obs: Array
    mask: Array | None
    infos: Array | None

    def pick(self, chosen: Array) -> "Observations":
        """The agents where `chosen` is true. No copy is made if that is all of them."""
        if chosen.all():
            return self
        index = np.flatnonzero(chosen)
        return Observations(
            self.spaces,
            self.seats[index],
            self.obs.take(index, axis=0),
            None if self.mask is None else self.mask.take(index, axis=0),
            None if self.infos is None else self.infos[index],
        )


class Actor(ABC):
    def inputs(self, seen: Observations, lives: Lives) -> dict[str, Array]:
        """The columns that a decision is made from. Both the row and the network get these."""
        return {"obs": seen.obs} if seen.mask is None else {"obs": seen.obs, "mask": seen.mask}

    @abstractmethod
    def act(
        self, seen: Observations, lives: Lives, rng: np.random.Generator, greedy: bool
    ) -> tuple[Array, Array]:
        """Actions in the policy's form, and their log-probabilities."""


def random_actions(
    codec: ActionCodec, mask: Array | None, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    level = np.zeros((count, codec.mask_width), np.float32)
    actions, log_prob = sample_actions(codec, level, None, mask, np.zeros(count), False, rng)
    if codec.reals:
        actions[:, len(codec.sizes) :] = codec.random_reals(count, rng)
    return actions, log_prob


class RandomActor(Actor):
    def act(
        self, seen: Observations, lives: Lives, rng: np.random.Generator, greedy: bool
    ) -> tuple[Array, Array]:
        return random_actions(seen.spaces.action, seen.mask, len(seen.seats), rng)


def run_script(scripted: Scripted, seat: int, obs: Any, info: Any, lives: Lives, seed: int) -> Any:
    """One action in the env's own form."""
    if not scripted.makes_scripts:
        return scripted.act(obs, info)
    if seat not in lives.scripts:
        rng: Any = np.random.default_rng([seed, lives.life[seat], 2])
        lives.scripts[seat] = scripted.act(lives.agent[seat], rng)
    return lives.scripts[seat](obs, info)


class ScriptActor(Actor):
    def __init__(self, name: str, scripted: Scripted, seed: int) -> None:
        self._name, self._scripted, self._seed = name, scripted, seed

    def act(
        self, seen: Observations, lives: Lives, rng: np.random.Generator, greedy: bool
    ) -> tuple[Array, Array]:
        spaces, count = seen.spaces, len(seen.seats)
        assert seen.infos is not None
        # Each script gets its own dict, so that one that edits it cannot change the row's.
        chosen = [
            run_script(
                self._scripted,
                seat,
                spaces.obs.unpack(seen.obs, row),
                dict(info),
                lives,
                self._seed,
            )
            for row, (seat, info) in enumerate(zip(seen.seats.tolist(), seen.infos, strict=True))
        ]
        try:
            actions = spaces.action.from_env(chosen)
        except ValueError as error:
            raise SettingsError(f"an action of the script {self._name!r} {error}") from None
        epsilon = lives.epsilon[seen.seats]
        if epsilon.any():
            exploring = rng.random(count) < epsilon
            actions[exploring] = random_actions(spaces.action, seen.mask, count, rng)[0][exploring]
        return actions, np.zeros(count, np.float32)


class NetworkActor(Actor):
    """Runs one policy in torch, and keeps what its lives remember."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def inputs(self, seen: Observations, lives: Lives) -> dict[str, Array]:
        policy, seats, columns = self._policy, seen.seats, super().inputs(seen, lives)
        undecided = lives.t[seats] == 0
        for name, start in policy.layout.at_birth(seen.obs[undecided], policy.state_size).items():
            memory = lives.memory(name, start)
            memory[seats[undecided]] = start
            columns[name] = memory[seats]
        if policy.net.previous_reward:
            earned = np.where(undecided, 0.0, lives.earned[seats])
            columns["previous_reward"] = earned[:, None].astype(np.float32)
        if policy.net.info_keys:
            assert seen.infos is not None
            columns["info_values"] = policy.layout.info_values(list(seen.infos))
        return columns

    @torch.no_grad()
    def act(
        self, seen: Observations, lives: Lives, rng: np.random.Generator, greedy: bool
    ) -> tuple[Array, Array]:
        policy, columns = self._policy, self.inputs(seen, lives)
        outputs, log_std = policy(columns, value=False), policy.action_log_std()
        actions, log_prob = sample_actions(
            policy.spaces.action,
            outputs.logits.cpu().numpy(),
            None if log_std is None else log_std.cpu().numpy(),
            seen.mask,
            lives.epsilon[seen.seats],
            greedy or policy.head != "actor_critic",
            rng,
        )
        remembered = policy.layout.after_acting(columns, actions)
        if outputs.state is not None:
            remembered["state"] = outputs.state.cpu().numpy()
        for name, values in remembered.items():
            lives.memory(name, values)[seen.seats] = values
        return actions, log_prob


class StackActor(Actor):
    """Runs any number of small feed-forward policies of one shape in a single kernel call."""

    def __init__(self, example: Policy) -> None:
        self._stack = Stack(example)
        self.members: dict[int, Policy] = {}
        """By role."""

    def put(self, binding: int, policy: Policy) -> None:
        self.members[binding] = policy
        self._stack.put(binding, policy)

    def act(
        self, seen: Observations, lives: Lives, rng: np.random.Generator, greedy: bool
    ) -> tuple[Array, Array]:
        any_member = next(iter(self.members.values()))
        inputs = any_member.encoder.flatten([seen.obs], ())
        logits = self._stack.logits(inputs, lives.binding[seen.seats])
        greedy = greedy or any_member.head != "actor_critic"
        epsilon = lives.epsilon[seen.seats]
        return sample_actions(seen.spaces.action, logits, None, seen.mask, epsilon, greedy, rng)
