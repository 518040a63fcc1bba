"""Who lived when in one episode, and who descends from whom."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from marl.data.archive import reading, refuse_link, write_atomically
from marl.errors import StorageError

Array = NDArray[Any]

_FILE = "lives.json"
_MAX_FILE_BYTES = 2**25


def prefix(agent: Hashable) -> str:
    return (agent.rpartition("_")[0] if isinstance(agent, str) else "") or "agent"


@dataclass(frozen=True)
class Genealogy:
    """A row for each life."""

    parent: Array
    """The parent's row, or -1."""
    born: Array
    died: Array
    """Ticks of the episode."""
    survived: Array
    """Whether it was there when the record ends."""
    kind: Array
    """The prefix of its id."""
    policy: Array

    @classmethod
    def of(cls, lives: Sequence[Mapping[str, Any]]) -> Self:
        """From the life records of one episode."""
        rows = {life["life"]: row for row, life in enumerate(lives)}
        died = np.array([int(life["died"]) for life in lives], np.int64)
        last = died == died.max()
        truncated = last & np.array([life["ended"] == "truncated" for life in lives])
        return cls(
            parent=np.array([rows.get(life["parent"], -1) for life in lives], np.int64),
            born=np.array([int(life["born"]) for life in lives], np.int64),
            died=died,
            # Some envs terminate everyone at their time limit.
            survived=truncated if truncated.any() else last,
            # As objects, since numpy would pad every name to the length of the longest.
            kind=np.array([prefix(life["agent"]) for life in lives], object),
            policy=np.array([str(life["policy"] or "(random)") for life in lives], object),
        )

    @property
    def end(self) -> int:
        return int(self.died.max())

    @cached_property
    def founders(self) -> Array:
        """The row of each life's earliest ancestor, which is its own if it has no parent."""
        ancestor = np.where(self.parent < 0, np.arange(len(self.parent)), self.parent)
        for _ in range(len(ancestor).bit_length()):  # Each pass doubles the generations covered.
            ancestor = ancestor[ancestor]
        return ancestor

    def alive(self, chosen: Array, ticks: Array) -> Array:
        """How many of the chosen lives there are at each tick."""
        born, died = (np.sort(when[chosen]) for when in (self.born, self.died))
        counts: Array = born.searchsorted(ticks, "right") - died.searchsorted(ticks, "right")
        return counts

    def ancestry(self, rows: Iterable[int]) -> list[int]:
        """These rows and those of all their ancestors, ascending."""
        found: set[int] = set()
        for row in rows:
            while row >= 0 and row not in found:
                found.add(row)
                row = int(self.parent[row])
        return sorted(found)


def write_lives(folder: Path, lives: Sequence[Mapping[str, Any]]) -> None:
    write_atomically(folder / _FILE, json.dumps(lives).encode())


def read_lives(folder: Path) -> Genealogy | None:
    """The episode that a run has kept, if any."""
    path = folder / _FILE
    refuse_link(path)
    with reading(path):
        if not path.exists():
            return None
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise StorageError(f"{path} is too large to draw: over {_MAX_FILE_BYTES:,} bytes")
        text = path.read_bytes()
    try:
        return Genealogy.of(json.loads(text))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        # The error is not quoted: it may hold the file's content, and this goes into a report.
        raise StorageError(f"{path} cannot be read: it is not a list of lives") from error
