"""The policies at work, each in a numbered role."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.policies.policy import Policy
from marl.policies.scripted import Random, Scripted
from marl.policies.stack import stack_key
from marl.sampling.crews import Crew, NetworkCrew, RandomCrew, ScriptCrew, Sight, StackCrew
from marl.sampling.exploration import Explorer
from marl.sampling.lives import Lives, grown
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
class Role:
    """One policy playing agents of one pair of spaces."""

    number: int
    name: str | None
    """None for the random play of agents that have no policy."""
    policy: AnyPolicy
    spaces: Spaces
    crew: Crew
    explorer: Explorer | None = None
    rows: RowTable | None = None
    """Only for roles whose decisions are collected."""
    team_log: TeamLog | None = None
    totals: Array = field(default_factory=lambda: np.zeros(6))
    """Since last cleared: births, ended lives, their returns and lengths, deaths, agent-ticks."""


class Roster:
    """Sends each agent that must act to its role's crew."""

    def __init__(self, seed: int, rank: int = 0, *, greedy: bool = False) -> None:
        self.lives = Lives()
        self.rng = np.random.default_rng([seed, rank, 3])
        self.roles: dict[int, Role] = {}
        self.recording: list[Role] = []
        self.exploring: list[Role] = []
        self._seed, self._greedy = seed + (rank << 64), greedy
        self._stacks: dict[Hashable, StackCrew] = {}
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
    ) -> Role:
        number = next(free for free in range(len(self.roles) + 1) if free not in self.roles)
        role = Role(number, name, policy, spaces, self._crew_for(name, policy))
        if exploration is None and isinstance(policy, Policy) and not self._greedy:
            epsilon = policy.evaluation_epsilon
            role.explorer = Explorer(EpsilonGreedy(epsilon)) if epsilon else None
        elif exploration is not None:
            if spaces.action.reals:
                raise SettingsError(
                    f"EpsilonGreedy needs discrete actions, but {name!r} has {spaces.action.space}"
                )
            # Shared, so that a per-episode draw is the same for every policy in the world.
            role.explorer = self._explorers.setdefault(id(exploration), Explorer(exploration))
        if record:
            info_columns = policy.layout.info_columns if isinstance(policy, Policy) else {}
            role.rows = RowTable(name or "", spaces, info_columns)
        self.roles[number] = role
        self._copy_weights(role)
        self._reindex()
        return role

    def remove(self, role: Role) -> None:
        """Let go of a policy that no living agent uses."""
        del self.roles[role.number]
        if isinstance(role.crew, StackCrew):
            del role.crew.members[role.number]
        self._reindex()

    def _crew_for(self, name: str | None, policy: AnyPolicy) -> Crew:
        if isinstance(policy, Random):
            return RandomCrew()
        if isinstance(policy, Scripted):
            return ScriptCrew(name or "", policy, self._seed)
        key = stack_key(policy)
        if key is None:
            return NetworkCrew(policy)
        return self._stacks.setdefault(key, StackCrew(policy))

    def _reindex(self) -> None:
        roles = [self.roles[number] for number in sorted(self.roles)]
        self.recording = [role for role in roles if role.rows is not None]
        self.exploring = [role for role in roles if role.explorer is not None]
        self._leaders = grown(self._leaders[:0], max(self.roles, default=0) + 1)
        first: dict[Crew, int] = {}
        for role in roles:
            self._leaders[role.number] = first.setdefault(role.crew, role.number)

    def _copy_weights(self, role: Role) -> None:
        if isinstance(role.crew, StackCrew) and isinstance(role.policy, Policy):
            role.crew.put(role.number, role.policy)

    def refresh(self) -> None:
        """Take up any change to the weights of policies that are not frozen."""
        for role in self.roles.values():
            if isinstance(role.policy, Policy) and role.policy.trainable:
                self._copy_weights(role)

    def act(self, sight: Sight, steps: int = 0) -> Array:
        """Decide for every agent in sight, and fill in the open rows of those that have one."""
        lives, seats = self.lives, sight.seats
        roles = lives.role[seats]
        for role in self.exploring:
            if role.explorer and role.explorer.schedule:
                lives.epsilon[seats[roles == role.number]] = role.explorer.schedule.at(steps)

        leaders = self._leaders[roles]
        if (leaders == leaders[0]).all():
            actions, log_prob = self.roles[leaders[0]].crew.act(
                sight, lives, self.rng, self._greedy
            )
        else:
            actions = np.zeros(len(seats), sight.spaces.action.dtype)
            log_prob = np.zeros(len(seats), np.float32)
            # In order of appearance, so that how roles are numbered never changes a draw.
            waiting = np.ones(len(seats), np.bool_)
            while waiting.any():
                leader = leaders[waiting.argmax()]
                served, crew = leaders == leader, self.roles[leader].crew
                waiting ^= served
                chosen = crew.act(sight.pick(served), lives, self.rng, self._greedy)
                actions[served], log_prob[served] = chosen

        for role in self.recording:
            if role.rows and role.spaces == sight.spaces:
                own = np.flatnonzero(roles == role.number)
                rows, columns = lives.row[seats[own]], role.rows.columns
                columns["action"][rows], columns["log_prob"][rows] = actions[own], log_prob[own]
                if role.explorer:
                    columns["epsilon"][rows] = lives.epsilon[seats[own]]
        lives.t[seats] += 1
        lives.earned[seats] = 0.0
        return actions
