"""What each animal sees."""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from marl_envs.compiled import kernel
from marl_envs.ecosystem import rules
from marl_envs.ecosystem.arrays import (
    AGE,
    BLOCKED,
    BREED_WAIT,
    CELL,
    COVER,
    DIGESTING,
    ENERGY,
    FLAGS,
    HAS_PREDATOR,
    HAS_PREY,
    KIND,
    LISTED,
    NUMBER,
    PARENT,
    PLANT,
    Habitats,
    Laws,
)
from marl_envs.ecosystem.life import IN_REACH, IN_SIGHT, season
from marl_envs.grids import AROUND, Entries
from marl_envs.native import Indices

_SCALED = np.array([AROUND / sight for sight in rules.SIGHT], np.float32)
# Powers of two leave distinct remainders by 67, which finds the lowest bit of a set.
_BIT_BY_REMAINDER = np.zeros(67, np.int64)
_BIT_BY_REMAINDER[2 ** np.arange(len(AROUND), dtype=np.int64) % 67] = np.arange(len(AROUND))


@kernel(error_model="numpy")
def look(
    laws: Laws, habitats: Habitats, worlds: Indices, kind: int, entries: Entries, parents: Indices
) -> None:
    """Fill blank entries, one for each listed animal of this kind in these worlds."""
    animals, grid, around = habitats.animals, habitats.grid, laws.around
    obs, mask = entries.obs, entries.mask
    # Prey see predators anywhere. Predators do not see prey that is in cover.
    watched, wanted = (HAS_PREY | COVER, HAS_PREY) if kind else (HAS_PREDATOR, HAS_PREDATOR)
    entry = 0
    for world in worlds:
        sun, rising = season(laws, habitats.tick[world])
        for place in range(habitats.totals[world, 0, LISTED] + habitats.totals[world, 1, LISTED]):
            slot = habitats.roster[world, place]
            if animals[world, slot, KIND] != kind:
                continue
            entries.world[entry] = world
            entries.slot[entry] = slot
            entries.number[entry] = animals[world, slot, NUMBER]
            entries.team[entry] = kind
            parents[entry] = animals[world, slot, PARENT]
            entries.flags[entry] = animals[world, slot, FLAGS]
            entries.reward[entry] = habitats.reward[world, slot]

            # Bit k of each set stands for the k-th cell of AROUND. Sets spare a branch per cell.
            cell = animals[world, slot, CELL]
            kin = others = plants = cover = crowd = 0
            for offset in range(IN_SIGHT[kind]):
                there = int(grid[world, cell + around[offset]])
                crowd += there >> kind & 1
                kin |= (there >> kind & 1) << offset
                others |= int(there & watched == wanted) << offset
                plants |= int(there & (PLANT | BLOCKED) == PLANT) << offset
                cover |= int(there & (COVER | BLOCKED) == COVER) << offset

            energy, wait = animals[world, slot, ENERGY], animals[world, slot, BREED_WAIT]
            obs[entry, rules.OBS_ENERGY] = energy / rules.MAX_ENERGY[kind]
            obs[entry, rules.OBS_AGE] = animals[world, slot, AGE] / rules.LIFESPAN[kind]
            obs[entry, rules.OBS_BREED_WAIT] = wait / rules.MATURITY[kind]
            obs[entry, rules.OBS_SUN] = sun
            obs[entry, rules.OBS_SUN_RISING] = rising
            obs[entry, rules.OBS_CROWD] = min(1.0, crowd / laws.crowd[kind])
            room = False
            for direction in range(4):
                free = grid[world, cell + around[direction]] & BLOCKED == 0
                obs[entry, rules.OBS_BLOCKED + direction] = not free
                mask[entry, rules.RIGHT + direction] = free
                room |= free
            fertile = (energy >= 2 * rules.BIRTH_ENERGY[kind]) & (wait == 0)
            mask[entry, rules.BREED] = fertile & room & (crowd < laws.crowd[kind])
            mask[entry, rules.REST] = True

            if kind == rules.PREY:
                on_plant = grid[world, cell] & PLANT != 0
                mask[entry, rules.EAT] = on_plant
                obs[entry, rules.OBS_ON_PLANT] = on_plant
                obs[entry, rules.OBS_IN_COVER] = grid[world, cell] & COVER != 0
                for direction in range(4):
                    obs[entry, rules.OBS_PLANTS_BESIDE + direction] = plants >> direction & 1
                _point_at(plants, kind, obs, entry, rules.OBS_PLANT)
                _point_at(cover, kind, obs, entry, rules.OBS_COVER)
            else:
                digesting = animals[world, slot, DIGESTING]
                obs[entry, rules.OBS_DIGESTING] = digesting / rules.DIGESTION
                mask[entry, rules.EAT] = (digesting == 0) & (others & (1 << IN_REACH) - 1 != 0)
                for direction in range(4):
                    landing = grid[world, cell + 2 * around[direction]]
                    mask[entry, rules.LEAP + direction] = landing & BLOCKED == 0
            _point_at(kin, kind, obs, entry, rules.OBS_KIN)
            for rank in range(rules.OTHERS_SEEN[kind]):
                _point_at(others, kind, obs, entry, rules.OBS_OTHERS + rules.BLOCK * rank)
                others &= others - 1
            entry += 1


@register_jitable
def _point_at(cells: int, kind: int, obs: NDArray[np.float32], entry: int, block: int) -> None:
    """Describe the nearest of a set of cells, if there is one."""
    if cells:
        offset = _BIT_BY_REMAINDER[(cells & -cells) % 67]
        obs[entry, block] = _SCALED[kind, offset, 0]
        obs[entry, block + 1] = _SCALED[kind, offset, 1]
        obs[entry, block + 2] = 1
