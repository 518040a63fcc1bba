"""How the loop asks who plays a newborn agent, and which worlds may start an episode."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.data.genealogy import prefix
from marl.errors import SettingsError
from marl.policies.scripted import Random
from marl.sampling.actor_table import ActorTable, AnyPolicy, PolicyBinding, fits
from marl.sampling.episodes import Episode
from marl.sampling.naming import Birth, check_naming, chosen_name, with_birth
from marl.settings.base import suggestion
from marl.settings.per_policy import VARIANT_SUFFIX, Naming
from marl.worlds.spaces import Spaces


@dataclass(slots=True)
class Births:
    """The newborn of one tick that share spaces.

    Birth i is `agents[who[i]]`. Where a native env's ids cannot matter, one agent stands for all
    with its prefix, so that there is no Python per agent.
    """

    spaces: Spaces
    world: Array
    team: Array
    who: Array
    agents: Sequence[Hashable]
    infos: Array | None
    """By birth."""
    describe: Callable[[int], Birth]
    """Takes an index into `agents`."""

    def pick(self, chosen: Array) -> "Births":
        columns = self.world[chosen], self.team[chosen], self.who[chosen]
        infos = None if self.infos is None else self.infos[chosen]
        return Births(self.spaces, *columns, self.agents, infos, self.describe)


class PolicyAssigner(ABC):
    reads_ids = False
    """Whether more of an id than its prefix matters."""
    reads_results = False
    """Whether `finish` needs the outcomes of episodes that are cut, and fingerprints."""

    def __init__(self, actors: ActorTable) -> None:
        self.actors = actors
        self._stand_ins: dict[Spaces, PolicyBinding] = {}

    @abstractmethod
    def bindings(self, births: Births) -> Array:
        """The binding of each newborn, for its whole life."""

    @abstractmethod
    def binding_of(self, name: str, spaces: Spaces) -> PolicyBinding:
        """The binding of a policy by name, as when a checkpoint is restored."""

    def forget_names(self) -> None:
        """Look every binding up afresh, after policies were renamed."""
        return

    def admit(self, worlds: Array) -> Array:
        """Which of these idle worlds start an episode now. The others are offered again."""
        return worlds

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        """Hear that the episodes of these worlds are over."""
        return

    def save(self) -> dict[str, Any] | None:
        """The state with which running games resume exactly, or None if they cannot."""
        return {}

    def restore(self, saved: Mapping[str, Any]) -> None:
        return

    def stand_in(self, agent: Hashable, spaces: Spaces, reason: str) -> PolicyBinding:
        if not self._stand_ins:
            warnings.warn(f"agent {agent!r} plays randomly: {reason}", stacklevel=2)
        return self.random_binding(spaces)

    def random_binding(self, spaces: Spaces) -> PolicyBinding:
        if spaces not in self._stand_ins:
            self._stand_ins[spaces] = self.actors.add(None, Random(), spaces)
        return self._stand_ins[spaces]


def variant(name: str, spaces: Spaces) -> str:
    """The name of a policy's counterpart for other spaces."""
    return f"{name}-{spaces.key}"


def family(name: str) -> str:
    """The name that `variant` was given."""
    return VARIANT_SUFFIX.sub("", name)


def sole_name(policies: Mapping[str, AnyPolicy]) -> str | None:
    """The name of the one policy, if there is just one. Its variants do not count."""
    if len(policies) == 1:
        return next(iter(policies))
    families = {family(name) for name in policies}
    return families.pop() if len(families) == 1 else None


class NamedAssigner(PolicyAssigner):
    """Gives each agent the policy that `assign`, or its prefix, names."""

    refuses_missing = True
    """Whether a name from `assign` that has no policy is an error."""

    def __init__(
        self, actors: ActorTable, policies: dict[str, AnyPolicy], assign: Naming | None
    ) -> None:
        super().__init__(actors)
        check_naming(assign, "assign")
        self.policies = policies
        self.reads_ids = assign is not None
        self._assign, self._assign_birth = assign, with_birth(assign)
        self._sole = sole_name(policies) if assign is None else None
        self._bindings: dict[tuple[str, Spaces], PolicyBinding] = {}

    def create(self, name: str, spaces: Spaces, info: Mapping[str, Any]) -> bool:
        """Add a policy of this name to `policies`, if this assigner can."""
        return False

    def enlist(self, name: str, spaces: Spaces) -> PolicyBinding:
        return self.actors.add(name, self.policies[name], spaces)

    def stand_in(self, agent: Hashable, spaces: Spaces, reason: str) -> PolicyBinding:
        for name, policy in self.policies.items():
            if getattr(policy, "plays_the_rest", False) and policy.spaces == spaces:
                return self.binding_of(name, spaces)
        return super().stand_in(agent, spaces, reason)

    def why_missing(self, name: str) -> str:
        known = suggestion(name, self.policies) or f" (there are {list(self.policies)})"
        return f"there is no policy {name!r} for its spaces{known}"

    def forget_names(self) -> None:
        self._bindings.clear()

    def binding_of(self, name: str, spaces: Spaces) -> PolicyBinding:
        if (name, spaces) not in self._bindings:
            self._bindings[name, spaces] = self.enlist(name, spaces)
        return self._bindings[name, spaces]

    def bindings(self, births: Births) -> Array:
        numbers = np.zeros(len(births.agents), np.int64)
        for who in dict.fromkeys(births.who.tolist()):
            numbers[who] = self._binding(births, who).number
        return numbers[births.who]

    def name_for(self, agent: Hashable, birth: Callable[[], Birth]) -> str | None:
        """The name that the user gives this newborn, if any."""
        if (function := self._assign_birth) is None:
            return chosen_name(self._assign, agent, "assign")
        return chosen_name(lambda _: function(agent, birth()), agent, "assign")

    def _binding(self, births: Births, who: int) -> PolicyBinding:
        agent, spaces = births.agents[who], births.spaces
        chosen = self.name_for(agent, lambda: births.describe(who))
        name = chosen or self._sole or prefix(agent)
        if binding := self._bindings.get((name, spaces)):
            return binding
        policy = self.policies.get(name)
        if policy is not None and not fits(policy, spaces):
            if chosen and variant(name, spaces) not in self.policies:
                raise SettingsError(
                    f"agent {agent!r} has {spaces}, but it is assigned to the policy {name!r}, "
                    f"which has {policy.spaces}"
                )
            name = variant(name, spaces)
        if name not in self.policies:
            info = {} if births.infos is None else births.infos[np.argmax(births.who == who)]
            if not self.create(name, spaces, info):
                if chosen and self.refuses_missing:
                    raise SettingsError(f"agent {agent!r} cannot play: {self.why_missing(name)}")
                return self.stand_in(agent, spaces, self.why_missing(name))
        return self.binding_of(name, spaces)
