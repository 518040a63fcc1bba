"""What each unit sees. Blue sees the field mirrored, so one policy can play either side."""

from numba.extending import register_jitable

from marl_envs.compiled import kernel
from marl_envs.grids import AROUND, Entries, cells_within
from marl_envs.native import Indices
from marl_envs.skirmish import rules
from marl_envs.skirmish.arrays import (
    CELL,
    CLASS,
    EMPTY,
    FLAGS,
    GIFT,
    HEALTH,
    NUMBER,
    POINTS,
    Battles,
    Field,
)
from marl_envs.skirmish.battle import ADVANTAGE, IN_REACH

_IN_SIGHT = cells_within(rules.SIGHT)
_CELLS_PER_OBJECTIVE = 5


@kernel(error_model="numpy")
def look(field: Field, battles: Battles, worlds: Indices, entries: Entries) -> None:
    """Fill blank entries, one for each slot of these worlds that has flags."""
    units, grid, presence, census = battles.units, battles.grid, battles.presence, battles.census
    obs, mask, position, side = entries.obs, entries.mask, field.position, field.units
    entry = 0
    for world in worlds:
        for slot in range(2 * side):
            if units[world, slot, FLAGS] == 0:
                continue
            team, cell, own = int(slot >= side), units[world, slot, CELL], units[world, slot, CLASS]
            entries.world[entry] = world
            entries.slot[entry] = slot
            entries.number[entry] = units[world, slot, NUMBER]
            entries.team[entry] = team
            entries.flags[entry] = units[world, slot, FLAGS]
            entries.reward[entry] = battles.reward[world, slot]

            armed = own != rules.UNARMED
            x, y = position[team, cell, 0], position[team, cell, 1]
            obs[entry, rules.OBS_HEALTH] = units[world, slot, HEALTH] / rules.FULL_HEALTH
            obs[entry, rules.OBS_POSITION] = 2 * x / (field.width - 1) - 1
            obs[entry, rules.OBS_POSITION + 1] = 2 * y / (field.height - 1) - 1
            obs[entry, rules.OBS_ON_OBJECTIVE] = field.objective[cell] >= 0
            lead = battles.totals[world, team, POINTS] - battles.totals[world, 1 - team, POINTS]
            obs[entry, rules.OBS_LEAD] = _clip(lead / (len(field.centre) * field.max_cycles))
            obs[entry, rules.OBS_TIME] = battles.tick[world] / field.max_cycles
            obs[entry, rules.OBS_GIFTED] = own == units[world, slot, GIFT]
            if not armed:
                obs[entry, rules.OBS_GIFT + units[world, slot, GIFT]] = 1
                for pick in range(rules.UNARMED):
                    kind, edge = (units[world, slot, GIFT] + pick) % rules.UNARMED, 0
                    for other in range(rules.UNARMED):
                        edge += ADVANTAGE[kind, other] * census[world, 1 - team, other]
                    obs[entry, rules.OBS_PROSPECTS + pick] = edge / side
            mask[entry, rules.STAND] = armed
            for kind in range(rules.UNARMED):
                obs[entry, rules.OBS_CLASS + kind] = own == kind
                obs[entry, rules.OBS_ENEMY_CENSUS + kind] = census[world, 1 - team, kind] / side
                obs[entry, rules.OBS_ALLY_CENSUS + kind] = census[world, team, kind] / side
                mask[entry, rules.PICK + kind] = not armed
            for direction in range(4):
                free = grid[world, cell + field.around[team, direction]] == EMPTY
                obs[entry, rules.OBS_BLOCKED + direction] = not free
                mask[entry, rules.FORWARD + direction] = armed & free

            for rank in range(rules.OBJECTIVES_SEEN):
                objective = field.nearest[team, cell, rank]
                centre, at = field.centre[objective], rules.OBS_OBJECTIVES + rules.BLOCK * rank
                ours, theirs = (
                    presence[world, objective, team],
                    presence[world, objective, 1 - team],
                )
                dx, dy = position[team, centre, 0] - x, position[team, centre, 1] - y
                obs[entry, at + rules.DX] = _clip(dx / rules.OBJECTIVE_RANGE)
                obs[entry, at + rules.DY] = _clip(dy / rules.OBJECTIVE_RANGE)
                obs[entry, at + rules.HOLDER] = int(ours > theirs) - int(ours < theirs)
                obs[entry, at + rules.ALLIES_ON] = ours * (1 / _CELLS_PER_OBJECTIVE)
                obs[entry, at + rules.ENEMIES_ON] = theirs * (1 / _CELLS_PER_OBJECTIVE)

            enemies = allies = 0
            for offset in range(_IN_SIGHT):
                other = grid[world, cell + field.around[team, offset]]
                if other < 0:
                    continue
                if int(other >= side) == team:
                    if allies == rules.ALLIES_SEEN:
                        continue
                    at = rules.OBS_ALLIES + rules.BLOCK * allies
                    allies += 1
                else:
                    if enemies == rules.ENEMIES_SEEN:
                        continue
                    at = rules.OBS_ENEMIES + rules.BLOCK * enemies
                    mask[entry, rules.ATTACK + enemies] = armed & (offset < IN_REACH)
                    enemies += 1
                obs[entry, at + rules.DX] = AROUND[offset, 0] / rules.SIGHT
                obs[entry, at + rules.DY] = AROUND[offset, 1] / rules.SIGHT
                obs[entry, at + rules.PRESENT] = 1
                obs[entry, at + rules.VIGOUR] = units[world, other, HEALTH] / rules.FULL_HEALTH
                obs[entry, at + rules.ADVANTAGE] = ADVANTAGE[own, units[world, other, CLASS]]
            entry += 1


@register_jitable
def _clip(value: float) -> float:
    return max(-1.0, min(1.0, value))
