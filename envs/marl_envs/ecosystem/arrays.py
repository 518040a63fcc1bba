"""The arrays of the ecosystem: its laws, which never change, and the habitats under them."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_envs.grids import MAX_SIGHT
from marl_envs.inputs import check_range
from marl_envs.rng import Streams, new_streams
from marl_envs.ticks import ACTS, TERMINATED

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


def never_reset(habitats: Habitats) -> NDArray[np.bool_]:
    """By world. Such a world has no wall yet."""
    return np.equal(habitats.grid[:, 0], 0)


def check_habitats(laws: Laws, habitats: Habitats) -> None:
    """Raises a ValueError for arrays that would lead the kernels outside them."""
    slots, cells = habitats.roster.shape[1], habitats.grid.shape[1]
    check_range("A tick", habitats.tick, 0, 2**31 - 1)
    check_range("A count of animals", habitats.totals[..., [LIVING, LISTED]], 0, slots + 1)
    check_range("An animal's cell", habitats.animals[..., CELL], 0, cells)
    check_range("An animal's species", habitats.animals[..., KIND], 0, 2)
    check_range("A grazed cell", habitats.grazed[..., 0], 0, cells)
    unused = never_reset(habitats) & ~habitats.totals.any(axis=(1, 2))
    for world in np.flatnonzero(~unused).tolist():
        roster, totals = habitats.roster[world], habitats.totals[world]
        if (np.sort(roster) != np.arange(slots)).any():
            raise ValueError("The roster does not hold each slot once")
        listed = roster[: totals[:, LISTED].sum()]
        flags, kind, cell = habitats.animals[world, listed][:, [FLAGS, KIND, CELL]].T
        alive = flags & TERMINATED == 0
        counts = [np.bincount(kind[chosen], minlength=2) for chosen in (alive, slice(None))]
        if (counts != totals[:, [LIVING, LISTED]].T).any():
            raise ValueError("The totals do not count the animals")
        grid = np.full(cells, WALL)
        grid[laws.inside] = 0
        if grid[cell].any():
            raise ValueError("An animal is in the wall")
        grid[cell[alive]] = 1 << kind[alive]
        if (
            (habitats.grid[world] & BLOCKED != grid).any()
            or (habitats.occupant[world, cell[alive]] != listed[alive]).any()
            or (not habitats.over[world] and (alive != (flags & ACTS > 0)).any())
        ):
            raise ValueError("The grid does not show the living animals")
