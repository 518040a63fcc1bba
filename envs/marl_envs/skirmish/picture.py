"""A frame of skirmish."""

import numpy as np
from numpy.typing import NDArray

from marl_envs.drawing import INK, Canvas, Colour, Shape
from marl_envs.skirmish import rules
from marl_envs.skirmish.arrays import (
    CELL,
    CLASS,
    EMPTY,
    FLAGS,
    GIFT,
    HEALTH,
    POINTS,
    TARGET,
    Battles,
    Field,
)
from marl_envs.ticks import BORN

_TEAM: tuple[Colour, ...] = ((255, 104, 96), (92, 170, 255))
_BLOW: tuple[Colour, ...] = ((255, 190, 150), (175, 225, 255))
_CAMP = ((52, 39, 47), (35, 45, 66))
_HELD = np.array([(96, 88, 58), (116, 48, 52), (38, 72, 128)])
"""By red's lead on the objective: none, ahead, behind."""
_SHAPES: tuple[Shape, ...] = ("triangle", "square", "circle")


def draw(field: Field, battles: Battles, world: int) -> NDArray[np.uint8]:
    canvas = Canvas(_ground(field, battles, world))
    units = battles.units[world].tolist()
    places = [(x, y) for x, y in field.position[0, battles.units[world, :, CELL]].tolist()]
    listed = [(slot, slot // field.units, unit) for slot, unit in enumerate(units) if unit[FLAGS]]
    for slot, team, unit in listed:
        if unit[TARGET] != EMPTY:
            canvas.link(places[slot], places[unit[TARGET]], _BLOW[team])
        if unit[HEALTH] == 0:
            canvas.stamp(*places[slot], "cross", _TEAM[team])
    for slot, team, unit in listed:
        if unit[FLAGS] & BORN:
            canvas.stamp(*places[slot], "circle", _TEAM[team], 0.6)
            canvas.stamp(*places[slot], "ring", INK)
        elif unit[HEALTH] > 0:
            canvas.stamp(*places[slot], _SHAPES[unit[CLASS]], _TEAM[team])
            canvas.gauge(*places[slot], unit[HEALTH] / rules.FULL_HEALTH, INK)
            if unit[CLASS] == unit[GIFT]:
                canvas.stamp(*places[slot], "dot", INK)

    red, blue = battles.totals[world, :, POINTS].tolist()
    time = f"tick {battles.tick[world]} / {field.max_cycles}"
    canvas.headline((f"red {red:,}", _TEAM[0]), time, (f"{blue:,} blue", _TEAM[1]))
    canvas.legend(
        *((shape, INK, name) for shape, name in zip(_SHAPES, rules.CLASSES, strict=True)),
        ("dot", INK, "gifted"),
        ("ring", INK, "born"),
        ("cross", INK, "fallen"),
    )
    return canvas.pixels()


def _ground(field: Field, battles: Battles, world: int) -> NDArray[np.uint8]:
    colours = np.full((len(field.ground), 3), (36, 40, 50), np.uint8)
    for team, colour in enumerate(_CAMP):
        colours[field.camp[team]] = colour
    lead = np.sign(battles.presence[world, :, 0] - battles.presence[world, :, 1])
    on_objective = field.objective >= 0
    colours[on_objective] = _HELD[lead[field.objective[on_objective]]]
    colours[field.position[0].sum(axis=1) % 2 == 0] += 4
    inside: NDArray[np.uint8] = colours[field.ground == EMPTY]
    return inside.reshape(field.height, field.width, 3)
