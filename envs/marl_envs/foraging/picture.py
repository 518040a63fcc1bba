"""A frame of a foraging field."""

import numpy as np
from numpy.typing import NDArray

from marl_envs.drawing import Canvas, Colour, Shape
from marl_envs.foraging.game import Fields, Rules

_PLAYER: tuple[Shape, Colour] = "square", (98, 140, 240)
_FOOD: tuple[Shape, Colour] = "circle", (232, 93, 93)


def draw(rules: Rules, fields: Fields, world: int) -> NDArray[np.uint8]:
    squares = np.indices((rules.rows, rules.columns)).sum(axis=0) % 2
    canvas = Canvas(np.array([(36, 42, 52), (42, 48, 60)], np.uint8)[squares])
    for things, look in ((fields.foods[world], _FOOD), (fields.players[world], _PLAYER)):
        for row, column, level in things.tolist():
            if level:
                canvas.stamp(column, row, *look)
                canvas.label(column, row, str(level))
    time = f"tick {fields.tick[world]} of {rules.max_steps}"
    canvas.headline(("", _PLAYER[1]), time, ("", _FOOD[1]))
    canvas.legend((*_PLAYER, "player"), (*_FOOD, "food"))
    return canvas.pixels()
