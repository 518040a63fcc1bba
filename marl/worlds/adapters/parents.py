"""The parents of newborns, as the slots that the tick format names them by."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from marl.worlds.adapters.agent_list import AgentList
from marl_envs.ticks import BORN, NO_PARENT, Group


def named_parents(events: dict[Hashable, int], infos: Mapping[Any, Any]) -> dict[Hashable, Any]:
    """What each newborn has in `info["parent"]`, where that is not None."""
    named = {}
    for agent, event in events.items():
        if event == BORN:
            info = infos.get(agent)
            if isinstance(info, dict) and (parent := info.get("parent")) is not None:
                named[agent] = parent
    return named


def parent_slots(
    parents: dict[Hashable, Any],
    lists: Iterable[AgentList],
    warn: Callable[[str, Hashable], None],
) -> dict[Hashable, int]:
    """Newborn -> its parent's slot. `lists` still hold those whose lives end in this tick."""
    slots: dict[Hashable, int] = {}
    for members in lists:
        slots.update(zip(members.ids, members.slots, strict=True))
    known: dict[Hashable, Hashable] = {}
    for child, parent in parents.items():
        if not _is_in(parent, slots):
            problem = "which is no agent that lives or ends in this tick"
        elif _descends_from(parent, child, known):
            problem = "which makes it its own ancestor"
        else:
            known[child] = parent
            continue
        warn(f"names the parent {parent!r:.80}, {problem}, so it counts as having none", child)
    return {child: slots[parent] for child, parent in known.items()}


def _is_in(value: Any, slots: dict[Hashable, int]) -> bool:
    try:
        return value in slots
    except TypeError:  # Such as a list of two parents.
        return False


def _descends_from(agent: Hashable, ancestor: Hashable, parents: dict[Hashable, Hashable]) -> bool:
    while agent not in {ancestor}:  # `==` would make an array of a numpy id and a tuple.
        if agent not in parents:
            return False
        agent = parents[agent]
    return True


def first_unknown_parent(groups: Sequence[Group]) -> tuple[Group, int] | None:
    """The first newborn of a native env whose parent's slot holds nobody from an earlier tick."""
    older = None
    for group in groups:
        if group.parent is None or not len(children := np.flatnonzero(group.parent != NO_PARENT)):
            continue
        if older is None:
            worlds = 1 + max(int(other.world[-1]) for other in groups)
            # The last column stays empty, and stands for every slot out of range.
            older = np.zeros((worlds, 2 + max(int(other.slot.max()) for other in groups)), np.bool_)
            for other in groups:
                older[other.world, other.slot] = other.flags & BORN == 0
        slots = np.maximum(np.minimum(group.parent[children], older.shape[1] - 1), -1)
        known = older[group.world[children], slots]
        if not known.all():
            return group, int(children[known.argmin()])
    return None
