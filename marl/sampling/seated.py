"""A tick's group of agents, with their places in the table of lives."""

from dataclasses import dataclass

import numpy as np

from marl.data.batch import Array
from marl.sampling.tick_kernels import sort_entries
from marl.worlds import Spaces
from marl_envs.ticks import Group


@dataclass(slots=True)
class Seated:
    group: Group
    spaces: Spaces
    flags: Array
    """The group's, with the tick cap applied."""
    seats: Array
    born: Array
    """The indices of the entries that are born, like the next two."""
    acting: Array
    ended: Array


def seat(group: Group, spaces: Spaces, flags: Array, num_worlds: int) -> Seated:
    worlds = np.ascontiguousarray(group.world, np.int64)
    slots = np.ascontiguousarray(group.slot, np.int64)
    found = np.empty((4, len(flags)), np.int64)
    born, acting, ended = sort_entries(worlds, slots, flags, num_worlds, found)
    indices = found[1, :born], found[2, :acting], found[3, :ended]
    return Seated(group, spaces, flags, found[0], *indices)
