"""A frame of a particle world. It shows what mpe2's does, but not pixel for pixel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from marl_envs.drawing import DIM, INK, NIGHT, Colour
from marl_envs.particles import arrays
from marl_envs.particles.arrays import RADIUS, SPEAKS, Rules, Worlds

_PIXELS = 480
_RED, _GREEN, _BLUE = (232, 93, 93), (96, 200, 120), (98, 140, 240)


def draw(
    rules: Rules, worlds: Worlds, world: int, ids: Sequence[str], zooms: bool
) -> NDArray[np.uint8]:
    """The view widens to hold every body. With `zooms`, the bodies shrink to match."""
    image = Image.new("RGB", (_PIXELS, _PIXELS), NIGHT)
    pen = ImageDraw.Draw(image)
    position, colours = worlds.position[world], _colours(rules, worlds.goal[world].tolist())
    scale = _PIXELS / 2 / (max(1.0, np.abs(position).max()) + 0.2)
    for body in reversed(range(len(position))):
        x, y = _PIXELS / 2 + position[body] * (scale, -scale)
        radius = rules.bodies[body, RADIUS] * (scale if zooms else _PIXELS / 2.4)
        outline = INK if body < rules.agents else None
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colours[body], outline)
    for line, agent in enumerate(np.flatnonzero(rules.bodies[:, SPEAKS]).tolist()):
        message = " ".join(f"{value:.2g}" for value in worlds.message[world, agent])
        pen.text((10, 8 + 14 * line), f"{ids[agent]} says {message}", INK)
    return np.array(image)


def _colours(rules: Rules, goals: list[int]) -> list[Colour]:
    """Where landmarks differ in colour, an agent has that of the one it should go to."""
    landmarks = [_RED, _GREEN, _BLUE]
    if rules.scenario == arrays.SPEAKER_LISTENER:
        return [DIM, landmarks[goals[0]], *landmarks]
    if rules.scenario == arrays.REFERENCE:
        return [landmarks[goals[1]], landmarks[goals[0]], *landmarks]
    colours = [_RED] * rules.adversaries + [_BLUE] * (rules.agents - rules.adversaries)
    colours += [DIM] * (len(rules.bodies) - rules.agents)
    if rules.scenario == arrays.ADVERSARY:
        colours[rules.agents + goals[0]] = _GREEN
    return colours
