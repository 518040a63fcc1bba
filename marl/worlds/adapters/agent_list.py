"""The living agents of one kind in one world."""

from array import array
from collections.abc import Hashable, Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

FEW = 8
"""Up to this many agents are found by searching the list, and more by one pass over it."""


class AgentList:
    """Ids and slots, in order of birth."""

    def __init__(self) -> None:
        self.ids: list[Hashable] = []
        self.slots = array("q")
        self._getter: Any = None

    def add(self, agent: Hashable, slot: int) -> None:
        self.ids.append(agent)
        self.slots.append(slot)
        self._getter = None

    def remove(self, agents: dict[Hashable, int]) -> list[int]:
        """Drop those of the agents that are here. Returns their slots."""
        indices = sorted((index for index, _ in self.positions(agents)), reverse=True)
        freed = [self.slots[index] for index in indices]
        if len(indices) <= FEW:
            for index in indices:
                del self.ids[index], self.slots[index]
        else:
            stays = [agent not in agents for agent in self.ids]
            self.ids = list(compress(self.ids, stays))
            self.slots = array("q", compress(self.slots, stays))
        self._getter = None
        return freed

    def positions(self, events: dict[Hashable, int]) -> list[tuple[int, int]]:
        """(index, event) for each agent here that has an event."""
        ids = self.ids
        if len(events) <= FEW:
            try:
                return [(ids.index(agent), event) for agent, event in events.items()]
            except ValueError:  # One is of another kind.
                pass
        return [(index, events[agent]) for index, agent in enumerate(ids) if agent in events]

    def values(self, by_agent: dict[Any, Any], default: Any = None) -> Sequence[Any]:
        """Each agent's value in a plain dict."""
        if len(by_agent) >= len(self.ids) > 1:
            if self._getter is None:
                self._getter = itemgetter(*self.ids)
            try:
                values: tuple[Any, ...] = self._getter(by_agent)
                return values
            except KeyError:
                pass
        return list(map(by_agent.get, self.ids, repeat(default)))
