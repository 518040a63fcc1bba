"""Thrust, soft contacts and drag.

Contacts are stiff, and magnify a difference in the last bit until it shows. So every sum and
product here is in the order that gives mpe2's rounding, and nothing uses fastmath.
"""

import math
from typing import Final

from marl_envs.compiled import helper
from marl_envs.particles.arrays import (
    MOVES,
    RADIUS,
    SOLID,
    SPEAKS,
    THRUST,
    TOP_SPEED,
    Floats,
    Rules,
    Worlds,
)

TIME_STEP: Final = 0.1
DRAG: Final = 0.25
STIFFNESS: Final = 100.0
SOFTNESS: Final = 0.001
_UNDERFLOW: Final = -746.0
"""Below this, exp gives exactly 0."""


@helper
def squared_distance(position: Floats, world: int, a: int, b: int) -> float:
    dx: float = position[world, a, 0] - position[world, b, 0]
    dy: float = position[world, a, 1] - position[world, b, 1]
    return dx * dx + dy * dy


@helper
def move(rules: Rules, worlds: Worlds, world: int, force: Floats) -> None:
    """Carry out the agents' actions for one tick. `force` is room for [bodies, 2]."""
    bodies, position, velocity = rules.bodies, worlds.position, worlds.velocity
    action, message = worlds.action, worlds.message
    for agent in range(rules.agents):
        thrust = bodies[agent, THRUST]
        if rules.continuous:
            for axis in range(2):
                push = action[world, agent, 2 * axis + 2] - action[world, agent, 2 * axis + 1]
                force[agent, axis] = push * thrust
            if bodies[agent, SPEAKS]:
                for word in range(rules.words):
                    message[world, agent, word] = action[world, agent, word + MOVES * (thrust > 0)]
        else:
            choice = int(action[world, agent, 0])
            said, heading = (choice // MOVES, choice % MOVES) if thrust else (choice, 0)
            for axis in range(2):
                force[agent, axis] = (
                    (heading == 2 * axis + 2) - (heading == 2 * axis + 1)
                ) * thrust
            if bodies[agent, SPEAKS]:
                for word in range(rules.words):
                    message[world, agent, word] = word == said

    for a in range(rules.agents):
        for b in range(a + 1, len(bodies)):
            if not (bodies[a, SOLID] and bodies[b, SOLID]):
                continue
            distance = math.sqrt(squared_distance(position, world, a, b))
            overlap = -(distance - (bodies[a, RADIUS] + bodies[b, RADIUS])) / SOFTNESS
            if overlap < _UNDERFLOW:
                continue
            depth = (max(overlap, 0.0) + math.log1p(math.exp(-abs(overlap)))) * SOFTNESS
            for axis in range(2):
                apart = position[world, a, axis] - position[world, b, axis]
                push = STIFFNESS * apart / distance * depth
                force[a, axis] += push
                force[b, axis] -= push

    for agent in range(rules.agents):
        if not bodies[agent, THRUST]:
            continue
        position[world, agent, 0] += velocity[world, agent, 0] * TIME_STEP
        position[world, agent, 1] += velocity[world, agent, 1] * TIME_STEP
        vx = velocity[world, agent, 0] * (1 - DRAG) + force[agent, 0] * TIME_STEP
        vy = velocity[world, agent, 1] * (1 - DRAG) + force[agent, 1] * TIME_STEP
        speed, top_speed = math.sqrt(vx * vx + vy * vy), bodies[agent, TOP_SPEED]
        if speed > top_speed:
            vx, vy = vx / speed * top_speed, vy / speed * top_speed
        velocity[world, agent, 0], velocity[world, agent, 1] = vx, vy
