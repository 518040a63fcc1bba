"""Taking groups apart and putting them together."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.worlds.codecs import widened
from marl_envs.ticks import NO_PARENT, Group, Tick

ARRAYS = ("world", "slot", "flags", "reward", "obs", "mask", "number", "team", "parent")
LISTS = ("ids", "infos")
_WHERE_ABSENT = {"mask": True, "parent": NO_PARENT}
"""The columns that some worlds may give and others not."""


def select(group: Group, entries: NDArray[np.intp]) -> Group:
    """A copy of some entries."""
    columns: dict[str, Any] = {}
    for name in ARRAYS + LISTS:
        if (column := getattr(group, name)) is not None:
            columns[name] = (
                [column[i] for i in entries.tolist()] if name in LISTS else column[entries]
            )
    return Group(kind=group.kind, **columns)


def _join(groups: Sequence[Group]) -> Group:
    """The entries of several groups of one kind, one group after the other.

    Even a single group is copied: it may be a view of memory that a worker's next reply overwrites.
    """
    columns: dict[str, Any] = {}
    for name in ARRAYS + LISTS:
        pieces = [getattr(group, name) for group in groups]
        given = [piece for piece in pieces if piece is not None]
        if not given:
            continue
        if name == "mask":  # Only some may have a table of pairs.
            width = max(piece.shape[1] for piece in given)
            pieces = [None if piece is None else widened(piece, width) for piece in pieces]
            given = [piece for piece in pieces if piece is not None]
        if len(given) < len(pieces):
            shape, absent = given[0].shape[1:], _WHERE_ABSENT[name]
            pieces = [
                np.full((len(group.world), *shape), absent) if piece is None else piece
                for group, piece in zip(groups, pieces, strict=True)
            ]
        columns[name] = list(chain(*pieces)) if name in LISTS else np.concatenate(pieces)
    return Group(kind=groups[0].kind, **columns)


def join_by_kind(groups: Iterable[Group]) -> list[Group]:
    """One group per kind, ascending, with its entries in order of world."""
    by_kind: dict[int, list[Group]] = {}
    for group in groups:
        by_kind.setdefault(group.kind, []).append(group)
    joined = []
    for _, pieces in sorted(by_kind.items()):
        group = _join(pieces)
        if any(left.world[-1] > right.world[0] for left, right in pairwise(pieces)):
            group = select(group, np.argsort(group.world, kind="stable"))
        joined.append(group)
    return joined


def join_ticks(ticks: Sequence[Tick]) -> Tick:
    """One tick from those of different worlds."""
    done = sorted(world for tick in ticks for world in tick.done.tolist())
    groups = join_by_kind(group for tick in ticks for group in tick.groups)
    joined = Tick(groups=groups, done=np.array(done, np.int64))
    for tick in ticks:
        joined.outcomes.update(tick.outcomes)
        joined.strays += tick.strays
        joined.stillborn.update(tick.stillborn)
        joined.states.update(tick.states)
        joined.broken += tick.broken
    return joined
