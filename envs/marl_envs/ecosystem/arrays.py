"""The arrays of the ecosystem: its laws, which never change, and the habitats under them."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_envs.grids import MAX_SIGHT
from marl_envs.rng import Streams, new_streams

Ints = NDArray[np.int32]

# Bits of Habitats.grid. An animal's bit is 1 << species.
HAS_PREY, HAS_PREDATOR, WALL, COVER, PLANT = 1, 2, 4, 8, 16
BLOCKED: Final = HAS_PREY | HAS_PREDATOR | WALL

# Columns of Habitats.animals. PARENT is the parent's slot in the tick of the birth, or -1.
FLAGS, KIND, CELL, ENERGY, AGE, BREED_WAIT, DIGESTING, ACTION, DEATH, NUMBER, PARENT = range(11)
# Columns of Habitats.totals. LISTED includes those who died in this tick.
LIVING, LISTED, EVER_BORN, TICKS_LIVED = range(4)


class Laws(NamedTuple):
    """The settings. Cells are flat indices into the walled grid, and pairs are by species."""

    size: int
    max_cycles: int
    founders: tuple[int, int]
    crowd: tuple[int, int]
    regrowth: int
    year: int
    cover: float
    catch_chance: float
    immigration: float
    inside: Ints
    """The cells that are not wall."""
    around: Ints
    """AROUND as steps between cells."""


class Habitats(NamedTuple):
    """Everything that changes, by world."""

    streams: Streams
    tick: Ints
    over: NDArray[np.bool_]
    grid: NDArray[np.uint8]
    """[world, cells]: all that an animal can see, in a byte a cell to stay in the cache."""
    occupant: Ints
    """[world, cells]: a slot, where the grid shows an animal."""
    animals: Ints
    """[world, slot, column]."""
    reward: NDArray[np.float32]
    roster: Ints
    """[world, slots]: all slots, those in use first, so that a tick visits no others."""
    totals: NDArray[np.int64]
    """[world, species, column]."""
    sunlight: NDArray[np.int64]
    """[world]: summed over the episode."""
    grazed: NDArray[np.int64]
    """[world, n, 2]: a ring of (cell, the sunlight at which its plant is back), soonest first."""
    grazed_ends: NDArray[np.int64]
    """[world, 2]: how many items ever left that ring, and how many entered it."""


def stride(size: int) -> int:
    """The step from a cell to the one below it."""
    return size + 2 * MAX_SIGHT


def inner_cells(size: int) -> Ints:
    span = np.arange(MAX_SIGHT, MAX_SIGHT + size, dtype=np.int32)
    return (span[:, None] * np.int32(stride(size)) + span).ravel()


def new_habitats(laws: Laws, num_worlds: int) -> Habitats:
    cells = stride(laws.size) ** 2
    # The dead keep their slots for a tick, in which the cells that they left can fill again.
    slots = 2 * laws.size**2
    return Habitats(
        streams=new_streams(num_worlds),
        tick=np.zeros(num_worlds, np.int32),
        over=np.zeros(num_worlds, np.bool_),
        grid=np.zeros((num_worlds, cells), np.uint8),
        occupant=np.zeros((num_worlds, cells), np.int32),
        animals=np.zeros((num_worlds, slots, PARENT + 1), np.int32),
        reward=np.zeros((num_worlds, slots), np.float32),
        roster=np.zeros((num_worlds, slots), np.int32),
        totals=np.zeros((num_worlds, 2, TICKS_LIVED + 1), np.int64),
        sunlight=np.zeros(num_worlds, np.int64),
        grazed=np.zeros((num_worlds, laws.size**2, 2), np.int64),
        grazed_ends=np.zeros((num_worlds, 2), np.int64),
    )
