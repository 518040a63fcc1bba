"""A replay's columns of fixed length: whether they fit in memory, and how they are kept."""

import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from marl.data.archive import FirstRows
from marl.data.batch import Array
from marl.data.lives import grown
from marl.errors import SettingsError
from marl.policies.policy import Policy

_BOOKKEEPING_BYTES = 64
"""The least that a row takes beside its inputs: its action, reward, links and priority."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def write_rows(
    ring: dict[str, Array], capacity: int, places: Array, rows: Mapping[str, Array]
) -> None:
    """Make the columns that are new, then write. Without a mask, every action is legal."""
    if new := [name for name in rows if name not in ring]:
        needed = capacity * sum(column[:1].nbytes for column in {**ring, **rows}.values())
        check_fits(
            capacity, needed, unallocated=capacity * sum(rows[name][:1].nbytes for name in new)
        )
        had_rows = "action" in ring
        for name in new:
            ring[name] = grown(rows[name][:0], capacity, name == "mask" and had_rows)
    for name, values in rows.items():
        ring[name][places] = values
    if "mask" in ring and "mask" not in rows:
        ring["mask"][places] = True


def saved_columns(ring: Mapping[str, Array], written: int) -> dict[str, Array]:
    """Views of the rows in use, so that saving copies nothing."""
    return {name: FirstRows.of(column, written) for name, column in ring.items()}


def restored_columns(saved: Mapping[str, Array], capacity: int) -> dict[str, Array]:
    """A column that was read at its full length becomes the ring's own, with no copy.

    A `FirstRows` is a view of another ring, so it is copied even if it is full.
    """
    return {
        name: column
        if type(column) is np.ndarray and len(column) == capacity
        else grown(column, capacity)
        for name, column in saved.items()
    }


def row_bytes(policy: Policy) -> int:
    """The least that one of the policy's rows takes in a replay."""
    return _BOOKKEEPING_BYTES + sum(column.nbytes for column in policy.layout.blank(1).values())


def check_fits(rows: int, needed: int, unallocated: int = 0) -> None:
    """Refuse replays that need more bytes than there are.

    The system only gives a ring its memory as it fills, and would kill the run hours later.
    """
    limit = memory_limit()
    problem = f"this machine has {limit / 2**30:,.1f}" if needed > limit else ""
    try:
        np.empty(0 if problem else unallocated, np.uint8)  # Never touched, so it costs nothing.
    except MemoryError:
        problem = "this process cannot get that much"
    if problem:
        raise SettingsError(
            f"{rows:,} rows of replay need at least {needed / 2**30:,.1f} GiB of memory, and "
            f"{problem}; lower replay_size"
        )


def memory_limit() -> float:
    """The machine's bytes, or its container's. Windows refuses an allocation that is too large."""
    if sys.platform == "win32":
        return math.inf
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.is_file()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit != "max")])
