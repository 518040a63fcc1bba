"""A frame of the ecosystem."""

import numpy as np
from numpy.typing import NDArray

from marl_envs.drawing import DIM, Canvas, Colour, Shape
from marl_envs.ecosystem import rules
from marl_envs.ecosystem.arrays import (
    CELL,
    COVER,
    DEATH,
    ENERGY,
    FLAGS,
    KIND,
    LISTED,
    LIVING,
    PLANT,
    Habitats,
    Laws,
    stride,
)
from marl_envs.grids import MAX_SIGHT
from marl_envs.ticks import BORN

_SPECIES: tuple[Colour, ...] = ((244, 238, 214), (255, 122, 56))
_SHAPES: tuple[Shape, ...] = ("circle", "diamond")
_BIRTH = (110, 225, 255)
_EATEN = (255, 64, 88)
_SOIL, _GRASS, _THICKET = (62, 66, 44), (64, 104, 56), (22, 52, 48)
_SEASONS = ("spring", "summer", "autumn", "winter")


def draw(laws: Laws, habitats: Habitats, world: int) -> NDArray[np.uint8]:
    cells = habitats.grid[world, laws.inside].reshape(laws.size, laws.size, 1)
    ground = np.select([cells & COVER != 0, cells & PLANT != 0], [_THICKET, _GRASS], _SOIL)
    canvas = Canvas(ground.astype(np.uint8))
    slots = habitats.roster[world, : habitats.totals[world, :, LISTED].sum()]
    # The dead first, since someone may already stand where they fell.
    for animal in sorted(habitats.animals[world, slots].tolist(), key=lambda row: -row[DEATH]):
        y, x = (at - MAX_SIGHT for at in divmod(animal[CELL], stride(laws.size)))
        kind = animal[KIND]
        if animal[DEATH]:
            canvas.stamp(x, y, "cross", _EATEN if animal[DEATH] == rules.EATEN else DIM)
            continue
        fed = animal[ENERGY] / rules.MAX_ENERGY[kind]
        canvas.stamp(x, y, _SHAPES[kind], _SPECIES[kind], 0.5 + 0.3 * kind + 0.4 * fed)
        if animal[FLAGS] & BORN:
            canvas.stamp(x, y, "ring", _BIRTH)

    prey, predators = habitats.totals[world, :, LIVING].tolist()
    tick = int(habitats.tick[world])
    season = _SEASONS[round(4 * tick / laws.year) % 4]
    canvas.headline(
        (f"{prey:,} prey", _SPECIES[rules.PREY]),
        f"tick {tick} / {laws.max_cycles}, {season}",
        (f"{predators:,} predators", _SPECIES[rules.PREDATOR]),
    )
    canvas.legend(
        ("square", _GRASS, "plant"),
        ("square", _THICKET, "cover"),
        ("ring", _BIRTH, "born"),
        ("cross", _EATEN, "eaten"),
        ("cross", DIM, "starved or old"),
    )
    return canvas.pixels()
