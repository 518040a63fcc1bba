"""A run's policies, and the learners of those that train."""

import dataclasses
import warnings
import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from marl.errors import SettingsError
from marl.learners.base import Learner
from marl.learners.communicator import Communicator
from marl.learners.dqn import DQNLearner
from marl.learners.on_policy import OnPolicyLearner
from marl.policies.inputs import info_sizes
from marl.policies.policy import Head, Policy, set_fused
from marl.sampling.actor_table import ActorTable, AnyPolicy, PolicyBinding
from marl.sampling.assigners import NamedAssigner, family, variant
from marl.sampling.naming import prefix
from marl.sampling.team_log import TeamLog
from marl.settings.algorithms import DQN, ActorCritic, Algorithm
from marl.settings.net import Net
from marl.settings.run_config import Naming, RunConfig, for_policy
from marl.worlds.spaces import Spaces

Newcomer = tuple[str, list[Any], dict[str, int]]
"""A policy that one rank has made: its name, its spaces and the sizes of its info inputs."""

_ENDLESS = 16
"""Prefixes left with no policy, before we conclude that the env never stops inventing them."""


def _head(algo: Algorithm) -> Head:
    if isinstance(algo, DQN):
        return "dueling_q" if algo.dueling else "q"
    return "actor_critic"


class LearnerGroup:
    """Each trainable policy has one learner and one role."""

    def __init__(
        self,
        run_config: RunConfig,
        actors: ActorTable,
        comm: Communicator,
        device: torch.device,
        worlds: int,
    ) -> None:
        self.policies: dict[str, AnyPolicy] = {}
        self.learners: dict[str, Learner[Any]] = {}
        self.bindings: dict[str, PolicyBinding] = {}
        self._run_config, self._actors, self._comm = run_config, actors, comm
        self._device, self._worlds = device, worlds
        self._newcomers: list[Newcomer] = []

    @property
    def full(self) -> bool:
        return len(self.learners) >= self._run_config.run.max_policies

    def _algo(self, name: str) -> Algorithm:
        algo: Algorithm | None = for_policy(self._run_config.algo, name)
        if algo is None:
            raise SettingsError(
                f"algo has no entry for the trainable policy {name!r}; add one, or an entry '*'"
            )
        return algo

    def prepare(self, policy: Policy) -> Policy:
        set_fused(policy.to(self._device), self._run_config.run.fused)
        return policy

    def adopt(self, name: str, policy: AnyPolicy) -> None:
        """Take in a policy as it is. A network trains unless it is frozen."""
        if isinstance(policy, Policy):
            if policy.trainable and any(policy is other for other in self.policies.values()):
                raise SettingsError(
                    f"the network {name!r} is given twice; give it once and share it with assign"
                )
            self.prepare(policy)
        self.policies[name] = policy
        if not isinstance(policy, Policy) or not policy.trainable:
            return
        algo = self._algo(name)
        if (policy.head == "actor_critic") != (_head(algo) == "actor_critic"):
            raise SettingsError(
                f"{type(algo).__name__} cannot train {name!r}, whose head is {policy.head!r}; "
                "use the algorithm that made it, or pass policy.frozen()"
            )
        kind: Any = DQNLearner if isinstance(algo, DQN) else OnPolicyLearner
        self.learners[name] = kind(name, policy, algo, self._comm, self._run_config.run.seed)
        exploration = algo.exploration if isinstance(algo, DQN) else None
        binding = self._actors.add(
            name, policy, policy.spaces, record=True, exploration=exploration
        )
        if isinstance(algo, ActorCritic) and algo.critic == "team":
            binding.team_log = TeamLog(binding.number, self._worlds, algo.critic_state)
        self.bindings[name] = binding

    def create(self, name: str, spaces: Spaces, info: Mapping[str, Any]) -> None:
        sizes = info_sizes(for_policy(self._run_config.net, name) or Net(), info)
        self._build(name, spaces, sizes)
        self._newcomers.append((name, spaces.description, sizes))

    def _build(self, name: str, spaces: Spaces, sizes: dict[str, int]) -> None:
        net = dataclasses.replace(
            for_policy(self._run_config.net, name) or Net(), info_keys=sizes or ()
        )
        # The same on every rank, whichever variant of the name each one first gave it.
        seed = zlib.crc32(f"{self._run_config.run.seed} {family(name)} {spaces.key}".encode())
        head = _head(self._algo(name))
        self.adopt(name, Policy(spaces.obs.space, spaces.action.space, net, head=head, seed=seed))

    def warn_of_unused_names(self) -> None:
        """Before the first update. A mistyped name would otherwise be ignored without a word."""
        net, league, assign = self._run_config.net, self._run_config.league, self._run_config.assign
        known = {"*", *self.policies, *map(family, self.policies)}
        bindings = self._actors.bindings.values()
        played = {
            binding.name for binding in bindings if binding.rows is None or binding.rows.length
        }
        nets = net.items() if isinstance(net, Mapping) else ()
        assigned = dict.fromkeys(assign.values()) if isinstance(assign, Mapping) else ()
        unused = {
            "assign": [name for name in assigned if name not in known],
            # In a league, an encoder may be meant for a guest, and a learner may not be drawn yet.
            "net": [name for name, n in nets if name not in known and not (league and n.encoder)],
            "policies": [name for name in self.policies if name not in played and not league],
        }
        for argument, names in unused.items():
            if names:
                warnings.warn(
                    f"{argument} has {names}, which no agent has used so far; the policies in use "
                    f"are {[name for name in self.policies if name in played]}",
                    stacklevel=2,
                )

    def take_newcomers(self) -> list[Newcomer]:
        newcomers, self._newcomers = self._newcomers, []
        return newcomers

    def agree(self, newcomers: list[list[Newcomer]]) -> None:
        """Give every rank the same policies under the same names. The lowest rank names first."""
        own = {}
        for name, _, _ in newcomers[self._comm.rank]:
            binding = self.bindings.pop(name)
            own[family(name), binding.spaces] = binding, self.learners.pop(name)
            del self.policies[name]
        for name, description, sizes in (each for made in newcomers for each in made):
            spaces = Spaces.from_description(description)
            if getattr(self.policies.get(family(name)), "spaces", spaces) == spaces:
                name = family(name)
            else:
                name = variant(family(name), spaces)
            if name in self.policies:
                continue
            if (family(name), spaces) not in own:
                self._build(name, spaces, sizes)
                continue
            binding, learner = own[family(name), spaces]
            binding.name = learner.name = name
            self.policies[name], self.bindings[name], self.learners[name] = (
                binding.policy,
                binding,
                learner,
            )


class TrainingAssigner(NamedAssigner):
    """Makes a trainable policy for each new name."""

    def __init__(
        self, actors: ActorTable, learner_group: LearnerGroup, assign: Naming | None
    ) -> None:
        super().__init__(actors, learner_group.policies, assign)
        self._learner_group, self._sole = learner_group, None
        self._unserved: set[str] = set()

    def stand_in(self, agent: Hashable, spaces: Spaces, reason: str) -> PolicyBinding:
        """Among endless names those that train die out, so newcomers join a learner that fits."""
        if len(self._unserved) < _ENDLESS:
            self._unserved.add(prefix(agent))
        elif binding := next(
            (r for r in self._learner_group.bindings.values() if r.spaces == spaces), None
        ):
            return binding
        return super().stand_in(agent, spaces, reason)

    def create(self, name: str, spaces: Spaces, info: Mapping[str, Any]) -> bool:
        if not self._learner_group.full:
            self._learner_group.create(name, spaces, info)
        return name in self.policies

    def enlist(self, name: str, spaces: Spaces) -> PolicyBinding:
        return self._learner_group.bindings.get(name) or super().enlist(name, spaces)

    def why_missing(self, name: str) -> str:
        return (
            f"{name!r} would be more than max_policies={len(self._learner_group.learners)} policies"
        )
