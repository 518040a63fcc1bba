"""One tick of the ecosystem: hunts, other actions, ageing, arrivals and growth, in that order."""

from numba.extending import register_jitable

from marl_envs.compiled import kernel
from marl_envs.ecosystem import rules
from marl_envs.ecosystem.arrays import (
    ACTION,
    AGE,
    BLOCKED,
    BREED_WAIT,
    CELL,
    COVER,
    DEATH,
    DIGESTING,
    ENERGY,
    EVER_BORN,
    FLAGS,
    HAS_PREY,
    KIND,
    LISTED,
    LIVING,
    NUMBER,
    PARENT,
    PLANT,
    TICKS_LIVED,
    WALL,
    Habitats,
    Laws,
)
from marl_envs.grids import cells_within
from marl_envs.native import Indices
from marl_envs.rng import below, uniform
from marl_envs.ticks import ACTS, BORN, OBSERVED, TERMINATED, TRUNCATED

IN_REACH = cells_within(rules.POUNCE_REACH)
IN_SIGHT = (cells_within(rules.SIGHT[0]), cells_within(rules.SIGHT[1]))
_CELLS_PER_ARRIVAL = 500


@kernel(error_model="numpy")
def advance(laws: Laws, habitats: Habitats, worlds: Indices) -> None:
    """Play one tick. On an emptied world, whose tick is -1, this founds the populations."""
    totals = habitats.totals
    for world in worlds:
        habitats.tick[world] += 1
        last = habitats.tick[world] >= laws.max_cycles
        if habitats.tick[world] == 0:
            _found(laws, habitats, world)
            continue
        count = _clear_away(habitats, world)
        # Those who act first win contested cells, so the start of the round is drawn.
        first = below(habitats.streams, world, count)
        _hunt(laws, habitats, world, count, first)
        _act(laws, habitats, world, count, first, last)
        _age(habitats, world, count)
        if not last:
            _immigrate(laws, habitats, world)
        _grow(laws, habitats, world)
        extinct = False
        for kind in range(2):
            totals[world, kind, TICKS_LIVED] += totals[world, kind, LIVING]
            extinct |= totals[world, kind, LIVING] == 0
        habitats.over[world] = last or extinct
        if last or extinct:
            for place in range(totals[world, 0, LISTED] + totals[world, 1, LISTED]):
                slot = habitats.roster[world, place]
                flags = habitats.animals[world, slot, FLAGS]
                if flags & ACTS:
                    habitats.animals[world, slot, FLAGS] = flags ^ ACTS | TRUNCATED


@register_jitable
def season(laws: Laws, tick: int) -> tuple[float, bool]:
    """The sun, from -1 to 1, and whether it is rising. An episode starts in mid-spring."""
    phase = (4 * tick + laws.year) % (4 * laws.year) / laws.year
    return (phase - 1, True) if phase < 2 else (3 - phase, False)


@register_jitable
def _found(laws: Laws, habitats: Habitats, world: int) -> None:
    grid, streams, cells = habitats.grid[world], habitats.streams, laws.inside.copy()
    grid.fill(WALL)
    for cell in cells:
        grid[cell] = COVER if uniform(streams, world) < laws.cover else PLANT
    for place in range(laws.founders[0] + laws.founders[1]):
        drawn = place + below(streams, world, len(cells) - place)
        cell, cells[drawn] = cells[drawn], cells[place]
        kind = int(place >= laws.founders[0])
        slot = _add(habitats, world, kind, cell)
        # Of mixed ages, or they would all die of old age in one tick.
        habitats.animals[world, slot, AGE] = below(streams, world, rules.LIFESPAN[kind] // 2)


@register_jitable
def _add(habitats: Habitats, world: int, kind: int, cell: int) -> int:
    """Start the life of a well-fed animal with no parent, and return its slot."""
    totals = habitats.totals[world]
    slot = int(habitats.roster[world, totals[0, LISTED] + totals[1, LISTED]])
    animal = habitats.animals[world, slot]
    animal.fill(0)
    animal[FLAGS] = BORN | OBSERVED | ACTS
    animal[KIND] = kind
    animal[CELL] = cell
    animal[ENERGY] = 2 * rules.BIRTH_ENERGY[kind]
    animal[BREED_WAIT] = rules.MATURITY[kind]
    animal[NUMBER] = totals[kind, EVER_BORN]
    animal[PARENT] = -1
    habitats.reward[world, slot] = 0
    habitats.grid[world, cell] |= 1 << kind
    habitats.occupant[world, cell] = slot
    totals[kind, LIVING] += 1
    totals[kind, LISTED] += 1
    totals[kind, EVER_BORN] += 1
    return slot


@register_jitable
def _kill(habitats: Habitats, world: int, slot: int, cause: int) -> None:
    animal = habitats.animals[world, slot]
    animal[FLAGS] = OBSERVED | TERMINATED
    animal[DEATH] = cause
    habitats.grid[world, animal[CELL]] ^= 1 << animal[KIND]
    habitats.totals[world, animal[KIND], LIVING] -= 1


@register_jitable
def _clear_away(habitats: Habitats, world: int) -> int:
    """Free the slots of those who died in the last tick. Returns the number left."""
    animals, roster, reward = (
        habitats.animals[world],
        habitats.roster[world],
        habitats.reward[world],
    )
    totals = habitats.totals[world]
    count = 0
    for place in range(totals[0, LISTED] + totals[1, LISTED]):
        slot = roster[place]
        if animals[slot, FLAGS] & ACTS:
            animals[slot, FLAGS] = OBSERVED | ACTS
            reward[slot] = 0
            roster[place], roster[count] = roster[count], slot
            count += 1
    for kind in range(2):
        totals[kind, LISTED] = totals[kind, LIVING]
    return count


@register_jitable
def _hunt(laws: Laws, habitats: Habitats, world: int, count: int, first: int) -> None:
    """Pounce on the nearest prey in the open, before it can move."""
    animals, roster, grid = habitats.animals[world], habitats.roster[world], habitats.grid[world]
    kind = rules.PREDATOR
    for turn in range(first - count, first):
        slot = roster[turn + count if turn < 0 else turn]
        pounces = (animals[slot, KIND] == kind) & (animals[slot, ACTION] == rules.EAT)
        if not pounces or animals[slot, DIGESTING] > 0:
            continue
        for offset in range(IN_REACH):
            cell = animals[slot, CELL] + laws.around[offset]
            if grid[cell] & (HAS_PREY | COVER) != HAS_PREY:
                continue
            if uniform(habitats.streams, world) < laws.catch_chance / (1 if offset < 4 else 2):
                _kill(habitats, world, int(habitats.occupant[world, cell]), int(rules.EATEN))
                energy = animals[slot, ENERGY] + rules.MEAL_ENERGY[kind]
                animals[slot, ENERGY] = min(energy, rules.MAX_ENERGY[kind])
                animals[slot, DIGESTING] = rules.DIGESTION + 1
                habitats.reward[world, slot] = rules.MEAL_REWARD[kind]
            break


@register_jitable
def _act(laws: Laws, habitats: Habitats, world: int, count: int, first: int, last: bool) -> None:
    """Move, graze and breed, one animal after another. What is not possible is a rest."""
    animals, roster, grid = habitats.animals[world], habitats.roster[world], habitats.grid[world]
    occupant, grazed, ends = habitats.occupant[world], habitats.grazed[world], habitats.grazed_ends
    for turn in range(first - count, first):
        slot = roster[turn + count if turn < 0 else turn]
        if not animals[slot, FLAGS] & ACTS:
            continue
        kind, cell, action = animals[slot, KIND], animals[slot, CELL], animals[slot, ACTION]
        animals[slot, ACTION] = rules.REST
        if action == rules.EAT:
            if kind == rules.PREY and grid[cell] & PLANT:
                grid[cell] ^= PLANT
                tail = ends[world, 1] % len(grazed)
                grazed[tail, 0] = cell
                grazed[tail, 1] = habitats.sunlight[world] + laws.regrowth * rules.SUNLIGHT
                ends[world, 1] += 1
                energy = animals[slot, ENERGY] + rules.MEAL_ENERGY[kind]
                animals[slot, ENERGY] = min(energy, rules.MAX_ENERGY[kind])
                habitats.reward[world, slot] = rules.MEAL_REWARD[kind]
        elif action == rules.BREED:
            fed = animals[slot, ENERGY] >= 2 * rules.BIRTH_ENERGY[kind]
            if fed and animals[slot, BREED_WAIT] == 0 and not last:
                _breed(laws, habitats, world, int(slot))
        elif rules.REST < action < rules.NUM_ACTIONS[kind]:
            leaps = action >= rules.LEAP
            step = laws.around[action - (rules.LEAP if leaps else rules.RIGHT)]
            goal = cell + step * (1 + leaps)
            if not grid[goal] & BLOCKED:
                grid[cell] ^= 1 << kind
                grid[goal] |= 1 << kind
                occupant[goal] = slot
                animals[slot, CELL] = goal
                animals[slot, ENERGY] -= leaps


@register_jitable
def _breed(laws: Laws, habitats: Habitats, world: int, slot: int) -> None:
    animals, grid = habitats.animals[world], habitats.grid[world]
    kind, cell = int(animals[slot, KIND]), animals[slot, CELL]
    kin = 0
    for offset in range(IN_SIGHT[kind]):
        kin += grid[cell + laws.around[offset]] >> kind & 1
    if kin >= laws.crowd[kind]:
        return
    first = below(habitats.streams, world, 4)
    for direction in range(first, first + 4):
        nest = int(cell + laws.around[direction % 4])
        if not grid[nest] & BLOCKED:
            child = _add(habitats, world, kind, nest)
            animals[child, ENERGY] = rules.BIRTH_ENERGY[kind]
            animals[child, PARENT] = slot
            animals[slot, ENERGY] -= rules.BIRTH_ENERGY[kind]
            animals[slot, BREED_WAIT] = rules.MATURITY[kind] + 1
            habitats.reward[world, slot] = rules.BIRTH_REWARD[kind]
            return


@register_jitable
def _age(habitats: Habitats, world: int, count: int) -> None:
    animals, roster = habitats.animals[world], habitats.roster[world]
    for place in range(count):
        slot = roster[place]
        if not animals[slot, FLAGS] & ACTS:
            continue
        animals[slot, AGE] += 1
        animals[slot, ENERGY] = max(0, animals[slot, ENERGY] - 1)
        animals[slot, BREED_WAIT] = max(0, animals[slot, BREED_WAIT] - 1)
        animals[slot, DIGESTING] = max(0, animals[slot, DIGESTING] - 1)
        starved = animals[slot, ENERGY] == 0
        if starved or animals[slot, AGE] >= rules.LIFESPAN[animals[slot, KIND]]:
            _kill(habitats, world, int(slot), rules.STARVED if starved else rules.OLD_AGE)


@register_jitable
def _immigrate(laws: Laws, habitats: Habitats, world: int) -> None:
    """Strays arrive at random cells. One that finds its cell taken stays away."""
    streams = habitats.streams
    expected = laws.immigration * len(laws.inside) / _CELLS_PER_ARRIVAL
    for kind in range(2):
        for _ in range(int(expected + uniform(streams, world))):
            cell = int(laws.inside[below(streams, world, len(laws.inside))])
            if not habitats.grid[world, cell] & BLOCKED:
                _add(habitats, world, kind, cell)


@register_jitable
def _grow(laws: Laws, habitats: Habitats, world: int) -> None:
    """Bring back plants in the order that they were eaten, without a pass over the map."""
    sun, _ = season(laws, habitats.tick[world])
    swing = max(-rules.SUNLIGHT, min(rules.SUNLIGHT, int(rules.SEASON_SWING * sun)))
    habitats.sunlight[world] += rules.SUNLIGHT + swing
    grid, grazed, ends = habitats.grid[world], habitats.grazed[world], habitats.grazed_ends[world]
    while ends[0] < ends[1]:
        head = ends[0] % len(grazed)
        if grazed[head, 1] > habitats.sunlight[world]:
            break
        grid[grazed[head, 0]] |= PLANT
        ends[0] += 1
