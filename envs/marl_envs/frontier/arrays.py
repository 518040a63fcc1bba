"""The arrays of frontier, and the questions that both its rules and its observations ask."""

import math
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_envs.compiled import helper
from marl_envs.frontier import rules
from marl_envs.inputs import check_range
from marl_envs.rng import Streams, new_streams
from marl_envs.ticks import ACTS

Ints = NDArray[np.int32]
Floats = NDArray[np.float64]

NOBODY: Final = -1
# Columns of Games.things. FLAGS is 0 in a free slot and for a mine. VERB and TARGET are the last
# order, with the target as a thing. ARRIVED says whether the order took effect.
FLAGS, KIND, HEALTH, NUMBER, PARENT, BUSY, VERB, TARGET, ARRIVED, WOUNDS = range(10)
# Columns of Games.totals.
GOLD, RECRUITED = range(2)
_SLACK = 1e-9
"""A unit that stopped at the edge of its reach is within it, whatever the rounding."""


class Games(NamedTuple):
    """Everything that changes, by world. Things are red's slots, blue's, and then the mines.

    A team's first slot is its hall. Turning the map by 180 degrees reverses the order of the mines.
    """

    streams: Streams
    """[2 * world + team]. With a stream each, swapping the teams mirrors the game exactly."""
    tick: Ints
    over: NDArray[np.bool_]
    things: Ints
    """[world, thing, column]."""
    place: Floats
    """[world, thing, 2]: (x, y), from the middle of the map."""
    reward: Floats
    """[world, slot]."""
    totals: NDArray[np.int64]
    """[world, team, column]."""


def new_games(units: int, num_worlds: int) -> Games:
    things = 2 * units + rules.MINES
    return Games(
        streams=new_streams(2 * num_worlds),
        tick=np.zeros(num_worlds, np.int32),
        over=np.ones(num_worlds, np.bool_),
        things=np.zeros((num_worlds, things, WOUNDS + 1), np.int32),
        place=np.zeros((num_worlds, things, 2)),
        reward=np.zeros((num_worlds, 2 * units)),
        totals=np.zeros((num_worlds, 2, RECRUITED + 1), np.int64),
    )


def check_games(games: Games) -> None:
    """Raises a ValueError for arrays that would lead the kernels outside them."""
    units, mines = np.split(games.things, [-rules.MINES], axis=1)
    check_range("A tick", games.tick, 0, 2**31 - 1)
    check_range("A unit's kind", units[..., KIND], 0, rules.MINE)
    check_range("A mine's kind", mines[..., KIND], 0, rules.MINE + 1)
    check_range("A target", games.things[..., TARGET], NOBODY, games.things.shape[1])
    if not np.isfinite(games.place).all():
        raise ValueError("A place is not finite")
    if ((units[..., HEALTH] > 0) != (units[..., FLAGS] & ACTS > 0))[~games.over].any():
        raise ValueError("The units that act are not those that live")


@helper
def side_of(things: Ints) -> int:
    """The slots of one team."""
    return (len(things) - rules.MINES) // 2


@helper
def in_own_order(things: Ints, team: int, index: int) -> int:
    """The thing that is to this team what thing `index` is to red."""
    side = side_of(things)
    if team == 0:
        return index
    return (index + side) % (2 * side) if index < 2 * side else len(things) - 1 + 2 * side - index


@helper
def distance(place: Floats, one: int, other: int) -> float:
    dx, dy = place[other, 0] - place[one, 0], place[other, 1] - place[one, 1]
    return math.sqrt(dx * dx + dy * dy)


@helper
def arrives(kind: int, hostile: bool, apart: float) -> bool:
    """Whether a unit's order takes effect in this tick, after its walk."""
    reach = rules.REACH[kind] if hostile else rules.BESIDE
    return bool(apart <= reach + rules.SPEED[kind] + _SLACK)


@helper
def wealth(things: Ints, totals: NDArray[np.int64], team: int) -> float:
    """The team's gold, and the cost of its units in proportion to their health."""
    side, total = side_of(things), float(totals[team, GOLD])
    for slot in range(team * side, (team + 1) * side):
        kind = things[slot, KIND]
        total += rules.COST[kind] * things[slot, HEALTH] / rules.FULL_HEALTH[kind]
    return total


@helper
def has_room(things: Ints, team: int) -> bool:
    side = side_of(things)
    for slot in range(team * side, (team + 1) * side):  # noqa: SIM110 (numba has no `any` here)
        if things[slot, HEALTH] == 0:
            return True
    return False


@helper
def list_entities(things: Ints, place: Floats, slot: int, listed: Ints, apart: Floats) -> int:
    """Fill in what a unit sees and how far away, and return the count. Both have a spare row.

    The unit itself, the halls and the mines come first, and then the nearest units in sight.
    """
    side, count = side_of(things), 1
    team = slot // side
    listed[0], apart[0] = slot, 0.0
    for landmark in range(2 + rules.MINES):
        index = landmark * side if landmark < 2 else 2 * side + landmark - 2
        thing = in_own_order(things, team, index)
        if thing != slot and things[thing, HEALTH] > 0:
            listed[count], apart[count] = thing, distance(place, slot, thing)
            count += 1
    landmarks = count
    for index in range(2 * side):
        thing = in_own_order(things, team, index)
        if things[thing, HEALTH] == 0 or thing == slot or things[thing, KIND] == rules.HALL:
            continue
        far = distance(place, slot, thing)
        if far <= rules.SIGHT:
            row = count
            while row > landmarks and apart[row - 1] > far:
                listed[row], apart[row] = listed[row - 1], apart[row - 1]
                row -= 1
            listed[row], apart[row] = thing, far
            count = min(count + 1, rules.ROWS)
    return count


@helper
def is_legal(things: Ints, slot: int, verb: int, target: int, funds: int, apart: float) -> bool:
    """`funds` is the team's gold, or 0 if it has no room for another unit."""
    side, kind, other = side_of(things), things[slot, KIND], things[target, KIND]
    if verb == rules.WAIT:
        return target == slot
    if things[slot, BUSY] > 0:
        return False
    if verb == rules.GO:
        return bool(rules.SPEED[kind] > 0 and target != slot)
    if verb == rules.ATTACK:
        hostile = other != rules.MINE and (target < side) != (slot < side)
        return bool(hostile and (rules.SPEED[kind] > 0 or arrives(kind, True, apart)))
    if verb == rules.GATHER:
        return bool(kind == rules.WORKER and other == rules.MINE)
    if verb == rules.BUILD:
        site = other in (rules.MINE, rules.HALL)
        return bool(kind == rules.WORKER and site and funds >= rules.COST[rules.TOWER])
    trained = rules.WORKER + verb - rules.TRAIN_WORKER
    return bool(kind == rules.HALL and target == slot and funds >= rules.COST[trained])
