"""What each scenario pays."""

import math
from typing import Final

from marl_envs.compiled import helper
from marl_envs.particles.arrays import (
    ADVERSARY,
    RADIUS,
    SPEAKER_LISTENER,
    SPREAD,
    TAG,
    Floats,
    Rules,
    Worlds,
)
from marl_envs.particles.physics import squared_distance

COVERED_WITHIN: Final = 0.1
CATCH_REWARD: Final = 10.0


@helper
def pay(rules: Rules, worlds: Worlds, world: int, reward: Floats) -> bool:
    """Fill the world's row of rewards. True if all landmarks are covered, or all prey caught."""
    position, agents, local = worlds.position, rules.agents, rules.local_ratio
    goal = agents + worlds.goal[world, 0]
    if rules.scenario == SPREAD:
        return _pay_spread(rules, position, world, reward)
    if rules.scenario == TAG:
        return _pay_tag(rules, position, world, reward)
    if rules.scenario == ADVERSARY:
        astray = _distance(position, world, 0, goal)
        reward[world, 0] = -astray
        nearest = _nearest(position, world, 1, agents, goal)
        for agent in range(1, agents):
            reward[world, agent] = astray - nearest
    elif rules.scenario == SPEAKER_LISTENER:
        reward[world, 0] = reward[world, 1] = -squared_distance(position, world, 1, goal)
    else:  # Each is paid for where the other is.
        first = -_distance(position, world, 1, goal)
        second = -_distance(position, world, 0, agents + worlds.goal[world, 1])
        shared = (first + second) / 2 * (1 - local)
        reward[world, 0], reward[world, 1] = shared + first * local, shared + second * local
    return False


@helper
def _pay_spread(rules: Rules, position: Floats, world: int, reward: Floats) -> bool:
    shared, covered = 0.0, True
    for landmark in range(rules.agents, len(rules.bodies)):
        gap = _nearest(position, world, 0, rules.agents, landmark)
        shared -= gap
        covered &= gap < COVERED_WITHIN
    for agent in range(rules.agents):
        bumps = _touches(rules.bodies, position, world, 0, rules.agents, agent)
        reward[world, agent] = shared * (1 - rules.local_ratio) - bumps * rules.local_ratio
    return covered


@helper
def _pay_tag(rules: Rules, position: Floats, world: int, reward: Floats) -> bool:
    catches, all_caught = 0, True
    for prey in range(rules.adversaries, rules.agents):
        caught = _touches(rules.bodies, position, world, 0, rules.adversaries, prey)
        catches += caught
        all_caught &= caught > 0
        reward[world, prey] = -CATCH_REWARD * caught
        for axis in range(2):  # a fine for leaving the field
            out = abs(position[world, prey, axis])
            if out >= 0.9:
                reward[world, prey] -= (
                    (out - 0.9) * 10 if out < 1 else min(math.exp(2 * out - 2), 10)
                )
    for adversary in range(rules.adversaries):
        reward[world, adversary] = CATCH_REWARD * catches
    return all_caught


@helper
def _distance(position: Floats, world: int, a: int, b: int) -> float:
    return math.sqrt(squared_distance(position, world, a, b))


@helper
def _nearest(position: Floats, world: int, first: int, stop: int, body: int) -> float:
    least = math.inf
    for agent in range(first, stop):
        least = min(least, squared_distance(position, world, agent, body))
    return math.sqrt(least)


@helper
def _touches(bodies: Floats, position: Floats, world: int, first: int, stop: int, body: int) -> int:
    count = 0
    for other in range(first, stop):
        reach = bodies[other, RADIUS] + bodies[body, RADIUS]
        count += other != body and _distance(position, world, other, body) < reach
    return count
