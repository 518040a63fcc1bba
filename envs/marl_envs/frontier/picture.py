"""A frame of frontier."""

import numpy as np
from numpy.typing import NDArray

from marl_envs.drawing import INK, NIGHT, Canvas, Colour, Shape
from marl_envs.frontier import rules
from marl_envs.frontier.arrays import (
    ARRIVED,
    FLAGS,
    HEALTH,
    KIND,
    TARGET,
    VERB,
    Floats,
    Games,
    Ints,
    side_of,
    wealth,
)
from marl_envs.ticks import BORN

_TEAM: tuple[Colour, ...] = ((255, 104, 96), (92, 170, 255))
_BLOW: tuple[Colour, ...] = ((255, 200, 160), (185, 230, 255))
_GOLD: Colour = (250, 204, 70)
_ROCK: Colour = (74, 72, 66)
_GRASS = (36, 48, 42)
_TINTS = ((20, -7, -1), (-3, -1, 27))
"""Added to the grass that a team's hall or towers can shoot at."""
_SHAPES: tuple[Shape, ...] = ("castle", "circle", "triangle", "diamond", "castle")
_SIZES = (2.4, 0.7, 1.1, 1.0, 1.2)
_NUGGETS = ((0, 0.22), (-0.3, 0.15), (0.3, 0.15), (-0.16, -0.1), (0.16, -0.1), (0, -0.33))
_ORIGIN = np.array([rules.HALF_WIDTH, rules.HALF_HEIGHT])


def draw(games: Games, world: int, max_cycles: int) -> NDArray[np.uint8]:
    things, place = games.things[world], games.place[world] + _ORIGIN
    canvas, side = Canvas(_ground(things, place)), side_of(things)
    spots = [(x, y) for x, y in place.tolist()]
    units = [(slot, unit) for slot, unit in enumerate(things.tolist()) if unit[FLAGS]]
    for mine in range(2 * side, len(things)):
        (x, y), left = spots[mine], things[mine, HEALTH] / rules.FULL_HEALTH[rules.MINE]
        canvas.stamp(x, y, "circle", _ROCK, 1.9)
        for dx, dy in _NUGGETS[: int(np.ceil(left * len(_NUGGETS)))]:
            canvas.stamp(x + dx, y + dy, "diamond", _GOLD, 0.4)
    for slot, unit in units:
        if unit[ARRIVED] and unit[VERB] in (rules.ATTACK, rules.GATHER):
            colour = _GOLD if unit[VERB] == rules.GATHER else _BLOW[slot // side]
            canvas.link(spots[slot], spots[unit[TARGET]], colour)
    for slot, unit in units:
        (x, y), kind, colour = spots[slot], unit[KIND], _TEAM[slot // side]
        if unit[HEALTH] == 0:
            canvas.stamp(x, y, "cross", colour, _SIZES[kind])
            continue
        canvas.stamp(x, y, _SHAPES[kind], NIGHT, _SIZES[kind] + 0.2)
        canvas.stamp(x, y, _SHAPES[kind], colour, _SIZES[kind])
        if unit[FLAGS] & BORN:
            canvas.stamp(x, y, "ring", INK, _SIZES[kind] + 0.2)
        if unit[HEALTH] < rules.FULL_HEALTH[kind]:
            foot = y + 0.4 * (_SIZES[kind] - 0.8)
            canvas.gauge(x, foot, unit[HEALTH] / rules.FULL_HEALTH[kind], INK)

    red, blue = (wealth(things, games.totals[world], team) for team in range(2))
    time = f"tick {games.tick[world]} / {max_cycles}"
    canvas.headline((f"red {red:,.0f}", _TEAM[0]), time, (f"{blue:,.0f} blue", _TEAM[1]))
    canvas.legend(
        ("castle", INK, "hall, tower"),
        *((_SHAPES[kind], INK, rules.KINDS[kind]) for kind in range(rules.WORKER, rules.TOWER)),
        ("diamond", _GOLD, "gold"),
        ("ring", INK, "born"),
        ("cross", INK, "fallen"),
    )
    return canvas.pixels()


def _ground(things: Ints, place: Floats) -> NDArray[np.uint8]:
    columns, rows = (2 * _ORIGIN + 1).astype(int)
    y, x = np.mgrid[:rows, :columns]
    colours = _GRASS + np.random.default_rng(0).integers(4, size=(rows, columns, 1))
    for team, tint in enumerate(_TINTS):
        guarded = np.zeros((rows, columns), np.bool_)
        for slot in range(team * side_of(things), (team + 1) * side_of(things)):
            kind = things[slot, KIND]
            if things[slot, HEALTH] > 0 and rules.SPEED[kind] == 0:
                guarded |= np.hypot(x - place[slot, 0], y - place[slot, 1]) <= rules.REACH[kind]
        colours[guarded] += tint
    return np.asarray(colours, np.uint8)
