"""The table of lives: everything that is known per living agent, in recycled seats."""

from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.data.history import History

_STORED_AS = {"controller": "role"}


def grown(column: Array, length: int, fill: Any = 0) -> Array:
    longer = np.zeros((length, *column.shape[1:]), column.dtype)
    longer[: len(column)] = column
    if fill != 0:
        longer[len(column) :] = fill
    return longer


class Lives:
    """Columns indexed by seat. A birth overwrites its seat, so nothing outlives a life."""

    _SAVED = (
        "life",
        "controller",
        "row",
        "t",
        "team",
        "earned",
        "total",
        "epsilon",
        "agent",
        "parent",
        "born",
    )

    def __init__(self, worlds: int, seed: int) -> None:
        self.worlds, self.seed = worlds, seed
        """A life's seat is `slot * worlds + world`. The seed is for the streams of scripts."""
        self.history: History | None = None
        self.next_life = 0
        self.life = np.zeros(0, np.int64)
        self.controller = np.zeros(0, np.int64)
        """-1 in an empty seat."""
        self.row = np.zeros(0, np.int64)
        """The open row in its controller's table, or -1."""
        self.t = np.zeros(0, np.int64)
        """Decisions made so far."""
        self.team = np.zeros(0, np.int64)
        self.earned = np.zeros(0)
        """Rewards since the last decision."""
        self.total = np.zeros(0)
        self.epsilon = np.zeros(0)
        self.agent = np.zeros(0, object)
        self.parent = np.zeros(0, np.int64)
        """The parent's life, or -1."""
        self.born = np.zeros(0, np.int64)
        """The tick of the episode."""
        self.scripts: dict[int, Any] = {}
        self._memory: dict[str, Array] = {}

    def __len__(self) -> int:
        """Seats held, empty ones too."""
        return len(self.life)

    def begin(self, seats: Array, controllers: Array | int) -> None:
        if (needed := seats.item(seats.argmax()) + 1) > len(self):
            length = needed + needed // 4
            for name in self._SAVED:
                empty = -1 if name in ("controller", "row") else 0
                setattr(self, name, grown(getattr(self, name), length, empty))
        self.life[seats] = np.arange(self.next_life, self.next_life + len(seats))
        self.next_life += len(seats)
        self.controller[seats] = controllers
        self.t[seats] = 0
        self.earned[seats] = self.total[seats] = self.epsilon[seats] = 0.0

    def holds(self, seats: Array) -> Array:
        """Whether a life sits in each of these seats, which may lie beyond the table."""
        held = seats < len(self)
        held[held] = self.controller[seats[held]] >= 0
        return held

    def end(self, seats: Array) -> None:
        self.controller[seats] = self.row[seats] = -1
        for seat in seats.tolist() if self.scripts else ():
            self.scripts.pop(seat, None)

    def memory(self, name: str, example: Array) -> Array:
        """A column with rows like the example's. Policies that need the same one share it."""
        key = f"{name} {example.dtype} {example.shape[1:]}"
        column = self._memory.get(key, example[:0])
        if len(column) < len(self):
            column = self._memory[key] = grown(column, len(self))
        return column

    def save(self) -> dict[str, Any]:
        columns = {_STORED_AS.get(name, name): getattr(self, name) for name in self._SAVED}
        return {"columns": columns, "memory": self._memory}

    def restore(self, saved: dict[str, Any]) -> None:
        for name in self._SAVED:
            setattr(self, name, saved["columns"][_STORED_AS.get(name, name)])
        self._memory = saved["memory"]
