"""Taking groups apart and putting them together."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl_envs.ticks import Group

ARRAYS = ("world", "slot", "flags", "reward", "obs", "mask", "number", "team")
LISTS = ("ids", "infos")


def select(group: Group, entries: NDArray[np.intp]) -> Group:
    """A copy of some entries."""
    columns: dict[str, Any] = {}
    for name in ARRAYS + LISTS:
        if (column := getattr(group, name)) is not None:
            columns[name] = (
                [column[i] for i in entries.tolist()] if name in LISTS else column[entries]
            )
    return Group(kind=group.kind, **columns)


def join(groups: Sequence[Group]) -> Group:
    """The entries of several groups of one kind, one group after the other."""
    if len(groups) == 1:
        return groups[0]
    columns: dict[str, Any] = {}
    for name in ARRAYS + LISTS:
        parts = [getattr(group, name) for group in groups]
        given = [part for part in parts if part is not None]
        if not given:
            continue
        if len(given) < len(parts):  # Only masks are ever given by some worlds and not by others.
            parts = [
                np.ones((len(group.world), given[0].shape[1]), np.bool_) if part is None else part
                for group, part in zip(groups, parts, strict=True)
            ]
        columns[name] = list(chain(*parts)) if name in LISTS else np.concatenate(parts)
    return Group(kind=groups[0].kind, **columns)
