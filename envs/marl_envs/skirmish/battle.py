"""One tick of skirmish: blows, deaths, moves, reinforcements and points, in that order."""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from marl_envs.compiled import kernel
from marl_envs.grids import cells_within
from marl_envs.native import Indices
from marl_envs.rng import below, uniform
from marl_envs.skirmish import rules
from marl_envs.skirmish.arrays import (
    ACTION,
    BLOW,
    CELL,
    CLASS,
    DEALT,
    EMPTY,
    FLAGS,
    GIFT,
    HEALTH,
    NUMBER,
    POINTS,
    RECRUITED,
    TARGET,
    WAIT,
    WOUNDS,
    Battles,
    Field,
    Ints,
)
from marl_envs.ticks import ACTS, BORN, OBSERVED, TERMINATED

IN_REACH = cells_within(rules.REACH)
ADVANTAGE = np.array([[0, 1, -1, 0], [-1, 0, 1, 0], [1, -1, 0, 0], [0, 0, 0, 0]])
"""[own class, other class]: 1 if one counters the other, -1 if one is countered."""
_DAMAGE = np.array(rules.DAMAGE)[ADVANTAGE + 1]


@kernel
def advance(field: Field, battles: Battles, worlds: Indices) -> None:
    """Play one tick. On an emptied world, whose tick is -1, this deploys both armies."""
    claimant = np.full(len(field.ground), EMPTY, np.int32)
    priority = np.empty(2 * field.units)
    for world in worlds:
        battles.tick[world] += 1
        _strike(field, battles, world)
        _settle(field, battles, world)
        _move(field, battles, world, claimant, priority)
        last = battles.tick[world] >= field.max_cycles
        if not last:
            _reinforce(field, battles, world)
        living = _score(field, battles, world)
        # PettingZoo takes an empty list of agents for the end, so it has to be one.
        battles.over[world] = last or living == 0
        if battles.over[world]:
            _finish(field, battles, world)


@register_jitable
def _strike(field: Field, battles: Battles, world: int) -> None:
    """Aim every blow at the field as it was observed."""
    units, grid, around, side = battles.units[world], battles.grid[world], field.around, field.units
    for slot in range(2 * side):
        units[slot, TARGET] = EMPTY
        rank = units[slot, ACTION] - rules.ATTACK
        armed = units[slot, FLAGS] & ACTS and units[slot, CLASS] != rules.UNARMED
        if not armed or not 0 <= rank < rules.ENEMIES_SEEN:
            continue
        team = int(slot >= side)
        for offset in range(IN_REACH):
            other = grid[units[slot, CELL] + around[team, offset]]
            if other >= 0 and int(other >= side) != team:
                if rank == 0:
                    units[slot, TARGET] = other
                    own = units[slot, CLASS]
                    bonus = rules.GIFT_DAMAGE * (own == units[slot, GIFT])
                    units[slot, BLOW] = _DAMAGE[own, units[other, CLASS]] + bonus
                    units[other, WOUNDS] += units[slot, BLOW]
                    break
                rank -= 1


@register_jitable
def _settle(field: Field, battles: Battles, world: int) -> None:
    """Pay for the blows, arm the newborn, remove the dead and heal those in camp."""
    units, grid, reward = battles.units[world], battles.grid[world], battles.reward[world]
    totals, side = battles.totals[world], field.units
    for slot in range(2 * side):
        reward[slot] = 0
        other = units[slot, TARGET]
        if other != EMPTY:
            # Blows beyond the victim's health earn nothing, whoever struck them.
            useful = min(1.0, units[other, HEALTH] / units[other, WOUNDS])
            reward[slot] = rules.DAMAGE_REWARD * units[slot, BLOW] * useful
    for slot in range(2 * side):
        if not units[slot, FLAGS] & ACTS:
            units[slot, FLAGS] = 0
            continue
        team = int(slot >= side)
        lost = min(units[slot, WOUNDS], units[slot, HEALTH])
        totals[1 - team, DEALT] += lost
        units[slot, HEALTH] -= lost
        units[slot, WOUNDS] = 0
        units[slot, FLAGS] = OBSERVED | ACTS
        if units[slot, CLASS] == rules.UNARMED:
            choice = units[slot, ACTION] - rules.PICK
            shift = choice if 0 <= choice < rules.UNARMED else 0
            units[slot, CLASS] = (units[slot, GIFT] + shift) % rules.UNARMED
            units[slot, ACTION] = rules.STAND
        if units[slot, HEALTH] == 0:
            units[slot, FLAGS] = OBSERVED | TERMINATED
            units[slot, WAIT] = field.respawn_delay
            grid[units[slot, CELL]] = EMPTY
            totals[1 - team, POINTS] += rules.KILL_POINTS
        elif lost == 0 and field.position[team, units[slot, CELL], 0] < field.camp_depth:
            units[slot, HEALTH] = min(rules.FULL_HEALTH, units[slot, HEALTH] + rules.HEALING)


@register_jitable
def _move(
    field: Field, battles: Battles, world: int, claimant: Ints, priority: NDArray[np.float64]
) -> None:
    """Move into cells that are empty before anyone moves. Rivals for a cell draw lots."""
    units, grid, around, side = battles.units[world], battles.grid[world], field.around, field.units
    streams = battles.streams
    for slot in range(2 * side):
        direction = units[slot, ACTION] - rules.FORWARD
        if units[slot, FLAGS] & ACTS and 0 <= direction < 4:
            team = int(slot >= side)
            goal = units[slot, CELL] + around[team, direction]
            if grid[goal] == EMPTY:
                priority[slot] = uniform(streams, 2 * world + team)
                if claimant[goal] == EMPTY or priority[slot] > priority[claimant[goal]]:
                    claimant[goal] = slot
    for slot in range(2 * side):
        direction = units[slot, ACTION] - rules.FORWARD
        units[slot, ACTION] = rules.STAND
        if units[slot, FLAGS] & ACTS and 0 <= direction < 4:
            goal = units[slot, CELL] + around[int(slot >= side), direction]
            if claimant[goal] == slot:
                claimant[goal] = EMPTY
                grid[units[slot, CELL]] = EMPTY
                grid[goal] = slot
                units[slot, CELL] = goal


@register_jitable
def _reinforce(field: Field, battles: Battles, world: int) -> None:
    units, grid, totals = battles.units[world], battles.grid[world], battles.totals[world]
    camp, streams, side = field.camp, battles.streams, field.units
    for slot in range(2 * side):
        if units[slot, FLAGS] != 0:
            continue
        units[slot, WAIT] -= 1
        if units[slot, WAIT] > 0:
            continue
        team = int(slot >= side)
        cell = camp[team, below(streams, 2 * world + team, camp.shape[1])]
        while grid[cell] != EMPTY:
            cell = camp[team, below(streams, 2 * world + team, camp.shape[1])]
        grid[cell] = slot
        units[slot, FLAGS] = BORN | OBSERVED | ACTS
        units[slot, CELL] = cell
        units[slot, CLASS] = rules.UNARMED
        units[slot, GIFT] = below(streams, 2 * world + team, rules.UNARMED)
        units[slot, HEALTH] = rules.FULL_HEALTH
        units[slot, NUMBER] = totals[team, RECRUITED]
        totals[team, RECRUITED] += 1


@register_jitable
def _score(field: Field, battles: Battles, world: int) -> int:
    """Give a point for each objective to the team with more units on it. Returns the living."""
    units, reward, totals = battles.units[world], battles.reward[world], battles.totals[world]
    presence, census = battles.presence[world], battles.census[world]
    objective_at, side = field.objective, field.units
    presence.fill(0)
    census.fill(0)
    living = 0
    for slot in range(2 * side):
        if units[slot, FLAGS] & ACTS:
            living += 1
            team, objective = int(slot >= side), objective_at[units[slot, CELL]]
            census[team, units[slot, CLASS]] += 1
            if objective >= 0:
                presence[objective, team] += 1
    for objective in range(len(presence)):
        for team in range(2):
            totals[team, POINTS] += presence[objective, team] > presence[objective, 1 - team]
    for slot in range(2 * side):
        team, objective = int(slot >= side), objective_at[units[slot, CELL]]
        on_objective = units[slot, FLAGS] & ACTS and objective >= 0
        if on_objective and presence[objective, team] > presence[objective, 1 - team]:
            reward[slot] += rules.POINT_REWARD / presence[objective, team]
    return living


@register_jitable
def _finish(field: Field, battles: Battles, world: int) -> None:
    """End every life. Losers are not fined: a unit could dodge a fine by dying first."""
    units, reward, totals = battles.units[world], battles.reward[world], battles.totals[world]
    red_lead = totals[0, POINTS] - totals[1, POINTS]
    if red_lead == 0:
        red_lead = totals[0, DEALT] - totals[1, DEALT]
    for slot in range(2 * field.units):
        if units[slot, FLAGS] != 0:
            units[slot, FLAGS] = OBSERVED | TERMINATED
            lead = red_lead if slot < field.units else -red_lead
            if lead >= 0:
                reward[slot] += rules.WIN_REWARD if lead > 0 else rules.WIN_REWARD / 2
