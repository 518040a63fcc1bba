"""Which policy plays an agent. Training, evaluation, leagues and `Player` all ask a Roster."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from marl.data.batch import Array
from marl.data.genealogy import prefix
from marl.errors import SettingsError
from marl.evaluation.layout import SHARED_SIDE, Layout
from marl.policies.policy import Policy
from marl.sampling.actor_table import ActorTable, AnyPolicy, Controller, fits
from marl.sampling.assigners import Births, PolicyAssigner, family
from marl.sampling.naming import Birth, Teams, check_naming, chosen_name, with_birth
from marl.settings.base import suggestion
from marl.settings.per_policy import Naming
from marl.worlds import Spaces

UNNAMED = "player"


@dataclass(frozen=True, eq=False)
class Roster(Mapping[str, AnyPolicy]):
    """One player's policies by name, and the rule that gives each agent one of them."""

    policies: Mapping[str, AnyPolicy]
    assign: Naming | None = None
    _: KW_ONLY
    name: str = UNNAMED
    by_team: bool = True
    """Whether policies are named after teams, as in a league, or after id prefixes."""
    strict: bool = False
    """Whether only names count. Otherwise any policy that fits plays an agent that has none."""
    fixed: frozenset[str] = frozenset()
    """The bots and frozen networks that it was trained beside."""
    teams: Naming | None = None
    inherit: bool = False
    """With `teams`: as it was trained."""
    reference: str | None = None
    """Text that gives this player again, from any working directory."""
    nested: Mapping[str, "Roster"] = field(default_factory=dict)
    """Players of several policies that go by one name here. Their policies are "name/policy"."""

    def __post_init__(self) -> None:
        check_naming(self.assign, "assign")

    def __getitem__(self, name: str) -> AnyPolicy:
        return self.policies[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.policies)

    def __len__(self) -> int:
        return len(self.policies)

    @cached_property
    def _assign_by_birth(self) -> Callable[[Hashable, Birth], Any] | None:
        return with_birth(self.assign)

    @property
    def needs_birth(self) -> bool:
        return bool(self._assign_by_birth) or any(r.needs_birth for r in self.nested.values())

    @property
    def needs_infos(self) -> bool:
        return self.needs_birth or any(policy.needs_infos for policy in self.values())

    @property
    def reads_ids(self) -> bool:
        """Whether more of an id than its prefix matters."""
        named_by_id = any(family(name).rpartition("_")[2].isdecimal() for name in self)
        return self.assign is not None or named_by_id or bool(self.nested)

    def frozen(self) -> Self:
        """With copies of the networks, whose device and mode a run may then set."""
        copies = {name: p.frozen() if isinstance(p, Policy) else p for name, p in self.items()}
        return replace(self, policies=copies)

    def without_fixed(self) -> Self:
        """As an opponent, a run is its trained policies on every team."""
        trained = {name: policy for name, policy in self.items() if name not in self.fixed}
        return replace(self, policies=trained or self.policies)

    def assigned(self, agent: Hashable, birth: Callable[[], Birth] | None) -> str | None:
        """The name that `assign` gives, if any."""
        if (function := self._assign_by_birth) is None:
            return chosen_name(self.assign, agent, "assign")
        if birth is None:
            raise SettingsError(f"the assign of {self.name!r} needs each agent's birth, not its id")
        return chosen_name(lambda _: function(agent, birth()), agent, "assign")

    def policy_name(
        self,
        agent: Hashable,
        team: str,
        spaces: Spaces | None,
        birth: Callable[[], Birth] | None = None,
    ) -> str | None:
        """Who plays this agent, or None if nobody can. With no `spaces`, every policy fits."""
        assigned = self.assigned(agent, birth)
        if self.strict and assigned:
            if name := self.named(assigned, agent, team, spaces, birth):
                return name
            raise self.cannot_play(assigned, agent, spaces)
        fitting = sorted(self.fitting(spaces), key=self.fixed.__contains__)
        rest = [name for name in fitting if getattr(self[name], "plays_the_rest", False)]
        # In a Trainer's run an agent beyond max_policies had no policy of its own name.
        wanted = self.wanted_names(agent, team, assigned)[: 2 if rest and not self.by_team else 5]
        for name in wanted:
            if name and (found := self.named(name, agent, team, spaces, birth)):
                return found
        is_sole = self.assign is None and len({*map(family, self)}) == 1
        return next(iter(rest or (fitting if is_sole or not self.strict else ())), None)

    def wanted_names(self, agent: Hashable, team: str, assigned: str | None) -> list[str | None]:
        """The names that an agent's policy may have, the best first."""
        if self.by_team:
            return [assigned, team, str(agent), prefix(agent), SHARED_SIDE]
        return [assigned, prefix(agent), team, str(agent), SHARED_SIDE]

    def fitting(self, spaces: Spaces | None) -> list[str]:
        return [name for name in self if spaces is None or fits(self[name], spaces)]

    def named(
        self,
        name: str,
        agent: Hashable,
        team: str,
        spaces: Spaces | None,
        birth: Callable[[], Birth] | None,
    ) -> str | None:
        """The policy of this name, or its variant for these spaces."""
        if name in self.nested:
            found = self.nested[name].policy_name(agent, team, spaces, birth)
            return f"{name}/{found}" if f"{name}/{found}" in self else None
        return with_name(name, self.fitting(spaces))

    def cannot_play(self, assigned: str, agent: Hashable, spaces: Spaces | None) -> SettingsError:
        if assigned in self:
            return SettingsError(
                f"agent {agent!r} has {spaces}, but it is assigned to the policy {assigned!r}, "
                f"which has {self[assigned].spaces}"
            )
        return SettingsError(f"agent {agent!r} cannot play: {self.why_missing(assigned)}")

    def why_missing(self, name: str) -> str:
        known = suggestion(name, self) or f" (there are {list(self)})"
        return f"there is no policy {name!r} for its spaces{known}"

    def own_teams(self, layout: Layout) -> list[str]:
        """The teams that it can play, less those that were left to its fixed opponents."""
        able = [team for team, kinds in layout.teams.items() if all(map(self.fitting, kinds))]
        if self.needs_birth:
            return able
        chosen = {
            (seat.team, self.policy_name(seat.agent, seat.team, seat.spaces))
            for seat in layout.starters
        }
        trained = {team for team, name in chosen if name and name not in self.fixed}
        return [team for team in layout.teams if team in trained and (team in able or self.fixed)]


def trainers_roster(policies: Mapping[str, AnyPolicy], assign: Naming | None) -> Roster:
    """A Trainer's policies. A run that it was given under one name is there as "name/policy"."""
    trained = {
        name for name, each in policies.items() if isinstance(each, Policy) and each.trainable
    }
    players: dict[str, dict[str, AnyPolicy]] = {}
    for key, policy in policies.items():
        name, _, own = key.rpartition("/")
        if name and name not in policies and key not in trained:
            players.setdefault(name, {})[own] = policy
    nested = {name: Roster(own) for name, own in players.items()}
    fixed = frozenset(policies.keys() - trained if trained else ())
    return Roster(policies, assign, by_team=False, fixed=fixed, nested=nested)


def with_name(name: str, names: Collection[str]) -> str | None:
    """The name itself, or else its variant."""
    return name if name in names else next((each for each in names if family(each) == name), None)


class RosterAssigner(PolicyAssigner):
    """Gives every agent to one player."""

    def __init__(
        self,
        actors: ActorTable,
        roster: Roster,
        teams: Teams | None = None,
        *,
        greedy: bool = False,
        label: str | None = None,
    ) -> None:
        """With `label`, results count all its policies under that one name."""
        super().__init__(actors)
        self.roster, self.reads_ids = roster, roster.reads_ids
        self._teams, self._greedy, self._label = teams, greedy, label
        self._controllers: dict[tuple[str, Spaces], Controller] = {}
        self._by_prefix: dict[tuple[str, str, Spaces], Controller] = {}

    def new_controller(self, name: str, spaces: Spaces) -> Controller:
        outer = next((key for key in self.roster.nested if name.startswith(f"{key}/")), name)
        return self.actors.add(self._label or outer, self.roster[name], spaces, greedy=self._greedy)

    def controller_of(self, name: str, spaces: Spaces) -> Controller:
        if (name, spaces) not in self._controllers:
            self._controllers[name, spaces] = self.new_controller(name, spaces)
        return self._controllers[name, spaces]

    def forget_names(self) -> None:
        self._controllers.clear()
        self._by_prefix.clear()

    def controllers(self, births: Births) -> Array:
        numbers = np.zeros(len(births.agents), np.int64)
        for who, number in dict(
            zip(births.who.tolist(), births.team.tolist(), strict=True)
        ).items():
            team = self._teams.names[number] if self._teams else ""
            numbers[who] = self.controller_for(births, who, team).number
        return numbers[births.who]

    def controller_for(self, births: Births, who: int, team: str) -> Controller:
        agent, spaces = births.agents[who], births.spaces
        key = str(agent) if str(agent) in self.roster else prefix(agent), team, spaces
        if self.reads_ids or key not in self._by_prefix:
            name = self.roster.policy_name(agent, team, spaces, lambda: births.describe(who))
            if name is None:
                return self.stand_in(agent, spaces, self.roster.why_missing(prefix(agent)))
            self._by_prefix[key] = self.controller_of(name, spaces)
        return self._by_prefix[key]


class TeamAssigner(PolicyAssigner):
    """Gives one team to a player, and every other agent to its opponent."""

    def __init__(self, team: int, own: PolicyAssigner, opponent: PolicyAssigner) -> None:
        super().__init__(own.actors)
        self._team, self._own, self._opponent = team, own, opponent
        self.reads_ids = own.reads_ids or opponent.reads_ids

    def controllers(self, births: Births) -> Array:
        numbers, own = np.zeros(len(births.who), np.int64), births.team == self._team
        for assigner, chosen in ((self._own, own), (self._opponent, ~own)):
            if chosen.any():
                numbers[chosen] = assigner.controllers(births.pick(chosen))
        return numbers

    def controller_of(self, name: str, spaces: Spaces) -> Controller:
        return self._own.controller_of(name, spaces)

    def forget_names(self) -> None:
        self._own.forget_names()
