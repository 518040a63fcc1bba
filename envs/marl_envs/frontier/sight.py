"""What each unit of frontier sees, and which orders it may give."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_envs.compiled import helper, kernel
from marl_envs.frontier import rules
from marl_envs.frontier.arrays import (
    FLAGS,
    GOLD,
    HEALTH,
    KIND,
    NOBODY,
    NUMBER,
    TARGET,
    Floats,
    Games,
    Ints,
    arrives,
    has_room,
    is_legal,
    list_entities,
    side_of,
    wealth,
)
from marl_envs.native import Indices

Values = NDArray[np.float32]
_FAR = 2 * rules.HALF_WIDTH


class Views(NamedTuple):
    """The arrays that `look` fills, an entry for each unit. They start as zeros."""

    own: Values
    entities: Values
    mask: NDArray[np.bool_]


@kernel
def look(games: Games, worlds: Indices, max_cycles: int, views: Views) -> None:
    listed, apart = np.empty(rules.ROWS + 1, np.int32), np.empty(rules.ROWS + 1)
    claims = np.empty(games.things.shape[1], np.int32)
    shared = np.empty(rules.OWN_SIZE, np.float32)
    entry = 0
    for world in worlds:
        things, place, totals = games.things[world], games.place[world], games.totals[world]
        side = side_of(things)
        for team in range(2):
            funds = totals[team, GOLD] if has_room(things, team) else 0
            _survey(things, totals, team, shared)
            shared[rules.OWN_TIME] = games.tick[world] / max_cycles
            for slot in range(team * side, (team + 1) * side):
                if not things[slot, FLAGS]:
                    continue
                _describe_self(things, place, slot, shared, views.own, entry)
                _count_claims(things, slot, claims)
                for row in range(list_entities(things, place, slot, listed, apart)):
                    thing, far = listed[row], apart[row]
                    _describe(things, place, slot, thing, far, views.entities, entry, row)
                    views.entities[entry, row, rules.CLAIMS] = min(1, rules.CLAIM * claims[thing])
                    for verb in range(len(rules.VERBS)):
                        views.mask[entry, verb, row] = is_legal(
                            things, slot, verb, thing, funds, far
                        )
                entry += 1


@helper
def _survey(things: Ints, totals: NDArray[np.int64], team: int, shared: Values) -> None:
    """What all of a team's units know."""
    side = side_of(things)
    for index in range(len(shared)):
        shared[index] = 0
    lead = (wealth(things, totals, team) - wealth(things, totals, 1 - team)) / rules.LEAD_SCALE
    shared[rules.OWN_GOLD] = min(1, totals[team, GOLD] / rules.GOLD_SCALE)
    shared[rules.OWN_LEAD] = min(1, max(-1, lead))
    for slot in range(2 * side):
        if things[slot, HEALTH] > 0:
            kind = things[slot, KIND]
            count = (rules.OWN_ALLIES if slot // side == team else rules.OWN_ENEMIES) + kind
            head = _vigour(things, slot) if kind == rules.HALL else rules.HEAD
            shared[count] = min(1, shared[count] + head)


@helper
def _vigour(things: Ints, thing: int) -> float:
    return float(things[thing, HEALTH] / rules.FULL_HEALTH[things[thing, KIND]])


@helper
def _describe_self(
    things: Ints, place: Floats, slot: int, shared: Values, own: Values, entry: int
) -> None:
    facing = 1 if slot < side_of(things) else -1
    for index in range(len(shared)):
        own[entry, index] = shared[index]
    own[entry, things[slot, KIND]] = 1
    own[entry, rules.OWN_HEALTH] = _vigour(things, slot)
    own[entry, rules.OWN_X] = facing * place[slot, 0] / rules.HALF_WIDTH
    own[entry, rules.OWN_Y] = facing * place[slot, 1] / rules.HALF_HEIGHT


@helper
def _count_claims(things: Ints, slot: int, claims: Ints) -> None:
    """Only older allies count, or units that share a policy would all give way to each other."""
    side = side_of(things)
    for thing in range(len(claims)):
        claims[thing] = 0
    for ally in range(slot // side * side, (slot // side + 1) * side):
        older = things[ally, HEALTH] > 0 and things[ally, NUMBER] < things[slot, NUMBER]
        if older and things[ally, TARGET] != NOBODY:
            claims[things[ally, TARGET]] += 1


@helper
def _describe(
    things: Ints,
    place: Floats,
    slot: int,
    thing: int,
    apart: float,
    entities: Values,
    entry: int,
    row: int,
) -> None:
    side, kind = side_of(things), things[thing, KIND]
    facing = 1 if slot < side else -1
    hostile = kind != rules.MINE and (thing < side) != (slot < side)
    entities[entry, row, kind] = 1
    entities[entry, row, rules.ALLY] = kind != rules.MINE and not hostile
    entities[entry, row, rules.ENEMY] = hostile
    entities[entry, row, rules.HEALTH] = _vigour(things, thing)
    # Adding 0 turns -0.0 into 0.0, so that both teams see the same bytes.
    entities[entry, row, rules.DX] = facing * (place[thing, 0] - place[slot, 0]) / _FAR + 0.0
    entities[entry, row, rules.DY] = facing * (place[thing, 1] - place[slot, 1]) / _FAR + 0.0
    entities[entry, row, rules.DISTANCE] = min(1, apart / _FAR)
    entities[entry, row, rules.IN_RANGE] = arrives(things[slot, KIND], hostile, apart)
    entities[entry, row, rules.THREAT] = hostile and arrives(kind, True, apart)
