"""The lives of one world's latest episode, for a report to draw."""

from collections.abc import Hashable, Sequence
from typing import Any

from marl.data.batch import Array
from marl.data.lives import Lives
from marl.sampling.actor_table import ActorTable

_MOST_LIVES = 20_000
"""A longer episode is kept up to the tick in which it has this many."""


class LifeLog:
    def __init__(self) -> None:
        self.open = False
        """Whether it is following an episode, which it does only from its start."""
        self._lives: list[dict[str, Any]] = []
        self._living: dict[int, dict[str, Any]] = {}
        self._finished: list[dict[str, Any]] = []
        self._tick = 0

    def start(self) -> None:
        self.open, self._lives, self._living = True, [], {}

    def add(
        self, lives: Lives, actors: ActorTable, seats: Array, agents: Sequence[Hashable]
    ) -> None:
        columns = (seats, lives.controller[seats], lives.life[seats], lives.parent[seats])
        rows = zip(agents, *(part.tolist() for part in (*columns, lives.born[seats])), strict=True)
        for agent, seat, controller, life, parent, born in rows:
            self._living[seat] = {
                "agent": str(agent),
                "policy": actors.controllers[controller].name,
                "life": life,
                "parent": parent if parent >= 0 else None,
                "born": born,
            }
            self._lives.append(self._living[seat])

    def end(self, seats: Array, terminated: Array, tick: int) -> None:
        for seat, died in zip(seats.tolist(), terminated.tolist(), strict=True):
            self._living.pop(seat).update(died=tick, ended="terminated" if died else "truncated")

    def finish_tick(self, tick: int, last: bool) -> None:
        self._tick = tick
        if last or len(self._lives) >= _MOST_LIVES:
            self._finished, self.open = self._so_far(), False

    def latest(self) -> list[dict[str, Any]]:
        """The last whole episode, or else the one under way."""
        return self._finished or self._so_far()

    def _so_far(self) -> list[dict[str, Any]]:
        return [{"died": self._tick, "ended": "truncated"} | life for life in self._lives]
