"""A run's policies, and the learners of those that train."""

import dataclasses
import warnings
import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from marl.errors import SettingsError
from marl.learners.base import Learner
from marl.learners.dqn import DQNLearner
from marl.learners.on_policy import OnPolicyLearner
from marl.learners.peers import Peers
from marl.policies.inputs import info_sizes
from marl.policies.policy import Head, Policy, set_fused
from marl.sampling.cast import NamedCast, family, variant
from marl.sampling.naming import prefix
from marl.sampling.roster import AnyPolicy, Role, Roster
from marl.sampling.team_log import TeamLog
from marl.settings.algorithms import DQN, ActorCritic, Algorithm
from marl.settings.net import Net
from marl.settings.recipe import Naming, Recipe, for_policy
from marl.worlds.spaces import Spaces

Newcomer = tuple[str, list[Any], dict[str, int]]
"""A policy that one rank has made: its name, its spaces and the sizes of its info inputs."""

_ENDLESS = 16
"""Prefixes left with no policy, before we conclude that the env never stops inventing them."""


def _head(algo: Algorithm) -> Head:
    if isinstance(algo, DQN):
        return "dueling_q" if algo.dueling else "q"
    return "actor_critic"


class Squad:
    """Each trainable policy has one learner and one role."""

    def __init__(
        self, recipe: Recipe, roster: Roster, peers: Peers, device: torch.device, worlds: int
    ) -> None:
        self.policies: dict[str, AnyPolicy] = {}
        self.learners: dict[str, Learner[Any]] = {}
        self.roles: dict[str, Role] = {}
        self._recipe, self._roster, self._peers = recipe, roster, peers
        self._device, self._worlds = device, worlds
        self._newcomers: list[Newcomer] = []

    @property
    def full(self) -> bool:
        return len(self.learners) >= self._recipe.run.max_policies

    def _algo(self, name: str) -> Algorithm:
        algo: Algorithm | None = for_policy(self._recipe.algo, name)
        if algo is None:
            raise SettingsError(
                f"algo has no entry for the trainable policy {name!r}; add one, or an entry '*'"
            )
        return algo

    def prepare(self, policy: Policy) -> Policy:
        set_fused(policy.to(self._device), self._recipe.run.fused)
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
        self.learners[name] = kind(name, policy, algo, self._peers, self._recipe.run.seed)
        exploration = algo.exploration if isinstance(algo, DQN) else None
        role = self._roster.add(name, policy, policy.spaces, record=True, exploration=exploration)
        if isinstance(algo, ActorCritic) and algo.critic == "team":
            role.team_log = TeamLog(role.number, self._worlds, algo.critic_state)
        self.roles[name] = role

    def create(self, name: str, spaces: Spaces, info: Mapping[str, Any]) -> None:
        sizes = info_sizes(for_policy(self._recipe.net, name) or Net(), info)
        self._build(name, spaces, sizes)
        self._newcomers.append((name, spaces.description, sizes))

    def _build(self, name: str, spaces: Spaces, sizes: dict[str, int]) -> None:
        net = dataclasses.replace(
            for_policy(self._recipe.net, name) or Net(), info_keys=sizes or ()
        )
        # The same on every rank, whichever variant of the name each one first gave it.
        seed = zlib.crc32(f"{self._recipe.run.seed} {family(name)} {spaces.key}".encode())
        head = _head(self._algo(name))
        self.adopt(name, Policy(spaces.obs.space, spaces.action.space, net, head=head, seed=seed))

    def warn_of_unused_names(self) -> None:
        """Before the first update. A mistyped name would otherwise be ignored without a word."""
        net, league, assign = self._recipe.net, self._recipe.league, self._recipe.assign
        known = {"*", *self.policies, *map(family, self.policies)}
        roles = self._roster.roles.values()
        played = {role.name for role in roles if role.rows is None or role.rows.length}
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
        for name, _, _ in newcomers[self._peers.rank]:
            role = self.roles.pop(name)
            own[family(name), role.spaces] = role, self.learners.pop(name)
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
            role, learner = own[family(name), spaces]
            role.name = learner.name = name
            self.policies[name], self.roles[name], self.learners[name] = role.policy, role, learner


class TrainingCast(NamedCast):
    """Makes a trainable policy for each new name."""

    def __init__(self, roster: Roster, squad: Squad, assign: Naming | None) -> None:
        super().__init__(roster, squad.policies, assign)
        self._squad, self._sole = squad, None
        self._unserved: set[str] = set()

    def stand_in(self, agent: Hashable, spaces: Spaces, reason: str) -> Role:
        """Among endless names those that train die out, so newcomers join a learner that fits."""
        if len(self._unserved) < _ENDLESS:
            self._unserved.add(prefix(agent))
        elif role := next((r for r in self._squad.roles.values() if r.spaces == spaces), None):
            return role
        return super().stand_in(agent, spaces, reason)

    def create(self, name: str, spaces: Spaces, info: Mapping[str, Any]) -> bool:
        if not self._squad.full:
            self._squad.create(name, spaces, info)
        return name in self.policies

    def enlist(self, name: str, spaces: Spaces) -> Role:
        return self._squad.roles.get(name) or super().enlist(name, spaces)

    def why_missing(self, name: str) -> str:
        return f"{name!r} would be more than max_policies={len(self._squad.learners)} policies"
