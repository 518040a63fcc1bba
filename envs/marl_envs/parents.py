"""From the column `parent` to the parents' own entries."""

from collections.abc import Iterator, Sequence

import numpy as np

from marl_envs.ticks import BORN, NO_PARENT, Group


def parent_entries(groups: Sequence[Group]) -> Iterator[tuple[Group, int, Group, int]]:
    """The group and entry of each newborn that has a parent, then those of the parent."""
    entries: dict[tuple[int, int], tuple[Group, int]] = {}
    for group in groups:
        if group.parent is None:
            continue
        for entry in np.flatnonzero((group.flags & BORN > 0) & (group.parent != NO_PARENT)):
            entries = entries or {
                place: (other, index)
                for other in groups
                for index, place in enumerate(
                    zip(other.world.tolist(), other.slot.tolist(), strict=True)
                )
            }
            place = int(group.world[entry]), int(group.parent[entry])
            if place not in entries:
                raise ValueError(f"A newborn's parent is slot {place[1]}, which has no entry")
            yield group, int(entry), *entries[place]
