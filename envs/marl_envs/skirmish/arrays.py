"""The arrays of skirmish: the field, which never changes, and the battles fought on it."""

import math
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_envs.grids import AROUND, MAX_SIGHT
from marl_envs.inputs import check_range
from marl_envs.rng import Streams, new_streams
from marl_envs.skirmish.rules import OBJECTIVES_SEEN, UNARMED
from marl_envs.ticks import ACTS

Ints = NDArray[np.int32]

EMPTY: Final = -1
WALL: Final = -2

# Columns of Battles.units. FLAGS is 0 while the slot waits for its reinforcement.
FLAGS, CELL, CLASS, GIFT, HEALTH, NUMBER, WAIT, ACTION, TARGET, BLOW, WOUNDS = range(11)
# Columns of Battles.totals.
POINTS, DEALT, RECRUITED = range(3)

_SPACING = 5
_NO_MANS_LAND = 4


class Field(NamedTuple):
    """Cells are flat indices into the walled grid. Tables by team are mirror images."""

    width: int
    height: int
    camp_depth: int
    units: int
    max_cycles: int
    respawn_delay: int
    ground: Ints
    """[cells]: EMPTY or WALL."""
    position: Ints
    """[team, cells, 2]: (x, y), with x counted from the team's own edge."""
    around: Ints
    """[team, offsets]: AROUND as steps between cells."""
    camp: Ints
    """[team, n]: the cells where units arrive."""
    centre: Ints
    """[objectives]: the middle cell of each."""
    objective: Ints
    """[cells]: the objective that a cell is part of, or -1."""
    nearest: Ints
    """[team, cells, OBJECTIVES_SEEN]: objectives, nearest first."""


class Battles(NamedTuple):
    """Everything that changes, by world. Red has the first half of the slots."""

    streams: Streams
    """[2 * world + team]. With a stream each, swapping the teams mirrors the game exactly."""
    tick: Ints
    over: NDArray[np.bool_]
    grid: Ints
    """[world, cells]: a slot, EMPTY or WALL."""
    units: Ints
    """[world, slot, column]."""
    reward: NDArray[np.float32]
    totals: NDArray[np.int64]
    """[world, team, column]."""
    presence: Ints
    """[world, objective, team]: units standing on it."""
    census: Ints
    """[world, team, class]."""


def lay_out(units: int, max_cycles: int | None, respawn_delay: int) -> Field:
    """A field with about one objective for every two units of a side."""
    rows = max(OBJECTIVES_SEEN, round(math.sqrt(units * 0.75)))
    columns = max(1, round(units / 2 / rows))
    height = _SPACING * (rows - 1) + 3
    # A camp has room for both armies, so a reinforcement always finds a free cell.
    depth = max(2, math.ceil(2 * units / height))
    margin = depth + _NO_MANS_LAND
    width = 2 * margin + _SPACING * (columns - 1) + 1

    stride = width + 2 * MAX_SIGHT
    cells = np.arange(stride * (height + 2 * MAX_SIGHT), dtype=np.int32).reshape(-1, stride)
    mirror = cells[:, ::-1].ravel()
    inside = cells[MAX_SIGHT:-MAX_SIGHT, MAX_SIGHT:-MAX_SIGHT]
    ground = np.full(cells.size, WALL, np.int32)
    ground[inside] = EMPTY
    position = np.stack([cells.ravel() % stride, cells.ravel() // stride], axis=1) - MAX_SIGHT
    around = np.stack([AROUND @ (1, stride), AROUND @ (-1, stride)]).astype(np.int32)
    camp = inside[:, :depth].ravel()

    centre = inside[1::_SPACING, margin : width - margin : _SPACING].ravel()
    objective = np.full(cells.size, -1, np.int32)
    for step in (0, *around[0, :4]):
        objective[centre + step] = np.arange(len(centre))
    nearest = np.concatenate([_nearest(position[row], position[centre]) for row in cells])
    return Field(
        width=width,
        height=height,
        camp_depth=depth,
        units=units,
        max_cycles=28 + 4 * width if max_cycles is None else max_cycles,
        respawn_delay=respawn_delay,
        ground=ground,
        position=np.stack([position, position[mirror]]),
        around=around,
        camp=np.stack([camp, mirror[camp]]),
        centre=centre,
        objective=objective,
        nearest=np.stack([nearest, objective[mirror[centre]][nearest[mirror]]]),
    )


def _nearest(places: Ints, centres: Ints) -> Ints:
    distance = sum(np.abs(places[:, None, axis] - centres[:, axis]) for axis in range(2))
    return np.argsort(distance, axis=1, kind="stable")[:, :OBJECTIVES_SEEN].astype(np.int32)


def new_battles(field: Field, num_worlds: int) -> Battles:
    slots = 2 * field.units
    return Battles(
        streams=new_streams(2 * num_worlds),
        tick=np.zeros(num_worlds, np.int32),
        over=np.zeros(num_worlds, np.bool_),
        grid=np.tile(field.ground, (num_worlds, 1)),
        units=np.zeros((num_worlds, slots, WOUNDS + 1), np.int32),
        reward=np.zeros((num_worlds, slots), np.float32),
        totals=np.zeros((num_worlds, 2, RECRUITED + 1), np.int64),
        presence=np.zeros((num_worlds, len(field.centre), 2), np.int32),
        census=np.zeros((num_worlds, 2, UNARMED + 1), np.int32),
    )


def check_battles(field: Field, battles: Battles) -> None:
    """Raises a ValueError for arrays that would lead the kernels outside them."""
    units = battles.units
    check_range("A tick", battles.tick, 0, 2**31 - 1)
    check_range("A unit's cell", units[..., CELL], 0, len(field.ground))
    check_range("A unit's class", units[..., CLASS], 0, UNARMED + 1)
    check_range("A unit's gift", units[..., GIFT], 0, UNARMED)
    standing, acting = units[..., HEALTH] > 0, units[..., FLAGS] & ACTS > 0
    if (field.ground[units[..., CELL]] == WALL)[units[..., FLAGS] != 0].any():
        raise ValueError("A unit is in the wall")
    grid = np.tile(field.ground, (len(units), 1))
    worlds, slots = standing.nonzero()
    grid[worlds, units[worlds, slots, CELL]] = slots
    if (grid != battles.grid).any() or (standing != acting)[~battles.over].any():
        raise ValueError("The grid does not show the living units")
