"""How the loop asks who plays a newborn agent, and which worlds may start an episode."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marl.data.batch import Array
from marl.policies.scripted import Random
from marl.sampling.actor_table import ActorTable, Controller
from marl.sampling.episodes import Episode
from marl.sampling.naming import Birth
from marl.settings.per_policy import VARIANT_SUFFIX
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
        self._stand_ins: dict[Spaces, Controller] = {}

    @abstractmethod
    def controllers(self, births: Births) -> Array:
        """The controller of each newborn, for its whole life."""

    @abstractmethod
    def controller_of(self, name: str, spaces: Spaces) -> Controller:
        """The controller of a policy by name, as when a checkpoint is restored."""

    def forget_names(self) -> None:
        """Look every controller up afresh, after policies were renamed."""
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

    def stand_in(self, agent: Hashable, spaces: Spaces, reason: str) -> Controller:
        if not self._stand_ins:
            warnings.warn(f"agent {agent!r} plays randomly: {reason}", stacklevel=2)
        return self.random_controller(spaces)

    def random_controller(self, spaces: Spaces) -> Controller:
        if spaces not in self._stand_ins:
            self._stand_ins[spaces] = self.actors.add(None, Random(), spaces)
        return self._stand_ins[spaces]


def variant(name: str, spaces: Spaces) -> str:
    """The name of a policy's counterpart for other spaces."""
    return f"{name}-{spaces.key}"


def family(name: str) -> str:
    """The name that `variant` was given."""
    return VARIANT_SUFFIX.sub("", name)
