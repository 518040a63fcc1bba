"""The policies at work, each in a numbered role."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from marl.data.batch import Array
from marl.data.lives import Lives, grown
from marl.errors import SettingsError
from marl.policies.policy import Policy
from marl.policies.scripted import Random, Scripted
from marl.policies.stack import stack_key
from marl.sampling.actors import (
    Actor,
    NetworkActor,
    Observations,
    RandomActor,
    ScriptActor,
    StackActor,
)
from marl.sampling.exploration import Explorer
from marl.sampling.rows import RowTable
from marl.sampling.team_log import TeamLog
from marl.settings.exploration import EpsilonGreedy
from marl.worlds.spaces import Spaces

AnyPolicy = Policy | Scripted | Random


def check_policies(policies: object, argument: str = "policies") -> None:
    if not hasattr(policies, "items"):
        raise SettingsError(f"{argument} must be a dict from names to policies, not {policies!r}")
    for name, policy in policies.items():
        if not isinstance(name, str) or not name:
            raise SettingsError(f"{argument} must have text for names, not {name!r}")
        if not isinstance(policy, AnyPolicy):
            hint = "; wrap a function in marl.Scripted(...)" if callable(policy) else ""
            raise SettingsError(f"{argument}[{name!r}] is not a policy: {policy!r}{hint}")


def fits(policy: AnyPolicy, spaces: Spaces) -> bool:
    return not isinstance(policy, Policy) or policy.spaces == spaces


def reads_infos(policy: AnyPolicy) -> bool:
    return isinstance(policy, Scripted) or (
        isinstance(policy, Policy) and bool(policy.net.info_keys)
    )


@dataclass(eq=False)
class PolicyBinding:
    """One policy playing agents of one pair of spaces."""

    number: int
    name: str | None
    """None for the random play of agents that have no policy."""
    policy: AnyPolicy
    spaces: Spaces
    actor: Actor
    explorer: Explorer | None = None
    rows: RowTable | None = None
    """Only for roles whose decisions are collected."""
    team_log: TeamLog | None = None
    totals: Array = field(default_factory=lambda: np.zeros(6))
    """Since last cleared: births, ended lives, their returns and lengths, deaths, agent-ticks."""


class ActorTable:
    """Sends each agent that must act to its role's crew."""

    def __init__(self, seed: int, rank: int = 0, *, greedy: bool = False) -> None:
        self.lives = Lives()
        self.rng = np.random.default_rng([seed, rank, 3])
        self.bindings: dict[int, PolicyBinding] = {}
        self.recording: list[PolicyBinding] = []
        self.exploring: list[PolicyBinding] = []
        self._seed, self._greedy = seed + (rank << 64), greedy
        self._stacks: dict[Hashable, StackActor] = {}
        self._explorers: dict[int, Explorer] = {}
        self._leaders = np.zeros(0, np.int64)
        """For each role, the first role that shares its crew."""

    def add(
        self,
        name: str | None,
        policy: AnyPolicy,
        spaces: Spaces,
        *,
        record: bool = False,
        exploration: EpsilonGreedy | None = None,
    ) -> PolicyBinding:
        number = next(free for free in range(len(self.bindings) + 1) if free not in self.bindings)
        binding = PolicyBinding(number, name, policy, spaces, self._actor_for(name, policy))
        if exploration is None and isinstance(policy, Policy) and not self._greedy:
            epsilon = policy.evaluation_epsilon
            binding.explorer = Explorer(EpsilonGreedy(epsilon)) if epsilon else None
        elif exploration is not None:
            if spaces.action.reals:
                raise SettingsError(
                    f"EpsilonGreedy needs discrete actions, but {name!r} has {spaces.action.space}"
                )
            # Shared, so that a per-episode draw is the same for every policy in the world.
            binding.explorer = self._explorers.setdefault(id(exploration), Explorer(exploration))
        if record:
            info_columns = policy.layout.info_columns if isinstance(policy, Policy) else {}
            binding.rows = RowTable(name or "", spaces, info_columns)
        self.bindings[number] = binding
        self._copy_weights(binding)
        self._reindex()
        return binding

    def remove(self, binding: PolicyBinding) -> None:
        """Let go of a policy that no living agent uses."""
        del self.bindings[binding.number]
        if isinstance(binding.actor, StackActor):
            del binding.actor.members[binding.number]
        self._reindex()

    def _actor_for(self, name: str | None, policy: AnyPolicy) -> Actor:
        if isinstance(policy, Random):
            return RandomActor()
        if isinstance(policy, Scripted):
            return ScriptActor(name or "", policy, self._seed)
        key = stack_key(policy)
        if key is None:
            return NetworkActor(policy)
        return self._stacks.setdefault(key, StackActor(policy))

    def _reindex(self) -> None:
        bindings = [self.bindings[number] for number in sorted(self.bindings)]
        self.recording = [binding for binding in bindings if binding.rows is not None]
        self.exploring = [binding for binding in bindings if binding.explorer is not None]
        self._leaders = grown(self._leaders[:0], max(self.bindings, default=0) + 1)
        first: dict[Actor, int] = {}
        for binding in bindings:
            self._leaders[binding.number] = first.setdefault(binding.actor, binding.number)

    def _copy_weights(self, binding: PolicyBinding) -> None:
        if isinstance(binding.actor, StackActor) and isinstance(binding.policy, Policy):
            binding.actor.put(binding.number, binding.policy)

    def refresh(self) -> None:
        """Take up any change to the weights of policies that are not frozen."""
        for binding in self.bindings.values():
            if isinstance(binding.policy, Policy) and binding.policy.trainable:
                self._copy_weights(binding)

    def act(self, seen: Observations, steps: int = 0) -> Array:
        """Decide for every agent in sight, and fill in the open rows of those that have one."""
        lives, seats = self.lives, seen.seats
        bindings = lives.binding[seats]
        for binding in self.exploring:
            if binding.explorer and binding.explorer.schedule:
                lives.epsilon[seats[bindings == binding.number]] = binding.explorer.schedule.at(
                    steps
                )

        leaders = self._leaders[bindings]
        if (leaders == leaders[0]).all():
            actions, log_prob = self.bindings[leaders[0]].actor.act(
                seen, lives, self.rng, self._greedy
            )
        else:
            actions = np.zeros(len(seats), seen.spaces.action.dtype)
            log_prob = np.zeros(len(seats), np.float32)
            # In order of appearance, so that how roles are numbered never changes a draw.
            waiting = np.ones(len(seats), np.bool_)
            while waiting.any():
                leader = leaders[waiting.argmax()]
                served, actor = leaders == leader, self.bindings[leader].actor
                waiting ^= served
                chosen = actor.act(seen.pick(served), lives, self.rng, self._greedy)
                actions[served], log_prob[served] = chosen

        for binding in self.recording:
            if binding.rows and binding.spaces == seen.spaces:
                own = np.flatnonzero(bindings == binding.number)
                rows, columns = lives.row[seats[own]], binding.rows.columns
                columns["action"][rows], columns["log_prob"][rows] = actions[own], log_prob[own]
                if binding.explorer:
                    columns["epsilon"][rows] = lives.epsilon[seats[own]]
        lives.t[seats] += 1
        lives.earned[seats] = 0.0
        return actions
