"""The members and the states of past team records, for rows that are learned from later."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.data.lives import grown
from marl.data.sequences import spans
from marl.data.team_records import TeamRecords
from marl.worlds.spaces import Spaces


class Entries:
    """Columns in the order of their column "record", which holds the numbers of records."""

    def __init__(self, columns: Mapping[str, Array]) -> None:
        self._columns, self._length = dict(columns), len(columns["record"])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self._length]

    def append(self, added: Mapping[str, Array]) -> None:
        start, self._length = self._length, self._length + len(added["record"])
        for name, values in added.items():
            if self._length > len(self._columns[name]):
                self._columns[name] = grown(self._columns[name][:start], 2 * self._length)
            self._columns[name][start : self._length] = values

    def of(self, numbers: Array) -> tuple[Array, Array]:
        """Where these records' entries are, and for each, its record's place in `numbers`."""
        starts = np.searchsorted(self["record"], numbers)
        counts = np.searchsorted(self["record"], numbers, side="right") - starts
        return spans(starts, counts), np.repeat(np.arange(len(numbers)), counts)

    def columns(self, chosen: Array | slice = slice(None)) -> dict[str, Array]:
        return {name: self[name][chosen] for name in self._columns}


class TeamHistory:
    """A row finds its record here by number, however long it waited or lay in a replay ring."""

    def __init__(self) -> None:
        self.tables: dict[Spaces | None, Entries] = {}
        """Members by their spaces, with "life" and "obs". Under None, states as "obs"."""
        self._newest = -1

    def __len__(self) -> int:
        return sum(map(len, self.tables.values()))

    def add(self, records: TeamRecords) -> None:
        # A record that was open at the last cut comes a second time.
        fresh = np.flatnonzero(records.number > self._newest)
        numbers = records.number[fresh]
        self._newest = int(numbers.max(initial=self._newest))
        for members in records.members:
            rows, owners = members.rows_of(fresh)
            life, obs = members.life[rows], members.obs.take(rows, axis=0)
            self._append(members.spaces, {"record": numbers[owners], "life": life, "obs": obs})
        if records.state is not None:
            self._append(None, {"record": numbers, "obs": records.state[fresh]})

    def _append(self, key: Spaces | None, columns: Mapping[str, Array]) -> None:
        if key in self.tables:
            self.tables[key].append(columns)
        else:
            self.tables[key] = Entries(columns)

    def keep(self, numbers: Array) -> None:
        """Drop all other records."""
        for key, entries in self.tables.items():
            self.tables[key] = Entries(entries.columns(np.isin(entries["record"], numbers)))

    def renumber(self) -> int:
        """Make all numbers negative, for a log that counts from 0 again. Returns what was added."""
        shift, self._newest = -self._newest - 1, -1
        for entries in self.tables.values():
            entries["record"][:] += shift
        return shift

    def save(self) -> dict[str, Any]:
        tables = [(key and key.description, own.columns()) for key, own in self.tables.items()]
        return {"newest": self._newest, "tables": tables}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._newest = saved["newest"]
        self.tables = {
            key and Spaces.from_description(key): Entries(own) for key, own in saved["tables"]
        }
