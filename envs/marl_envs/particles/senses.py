"""What each scenario's agents observe."""

import math
from typing import Final

import numpy as np
from numpy.typing import NDArray

from marl_envs.compiled import helper
from marl_envs.native import Indices
from marl_envs.particles.arrays import (
    ADVERSARY,
    REFERENCE,
    SPEAKER_LISTENER,
    SPREAD,
    TAG,
    Floats,
    Rules,
    Sight,
    Worlds,
)
from marl_envs.particles.physics import squared_distance

NOBODY: Final = -1


def observation_size(rules: Rules, agent: int) -> int:
    sight, others = rules.sight, rules.agents - 1
    landmarks = len(rules.bodies) - rules.agents
    if rules.scenario == SPEAKER_LISTENER:
        return 2 + 2 * landmarks + rules.words if agent else 3
    if rules.scenario == REFERENCE:
        return 2 + 2 * landmarks + 3 + rules.words
    if not sight.masked:
        others, landmarks = sight.agents or others, sight.landmarks or landmarks
    offsets = 2 * (landmarks + others)
    if rules.scenario == ADVERSARY:
        return offsets + 2 * (agent >= rules.adversaries)
    if rules.scenario == SPREAD or _nearest_first(sight, sight.agents):
        return 4 + offsets + 2 * others
    return 4 + offsets + 2 * (rules.agents - rules.adversaries - (agent >= rules.adversaries))


@helper
def look(rules: Rules, worlds: Worlds, world: int, obs: NDArray[np.float32], seen: Indices) -> None:
    """Write the agents' observations end to end. `seen` is room for a list of bodies."""
    position, velocity = worlds.position, worlds.velocity
    scenario, agents, sight = rules.scenario, rules.agents, rules.sight
    at = 0
    for agent in range(agents):
        if scenario == SPEAKER_LISTENER and agent == 0:
            for channel in range(3):  # the goal's colour
                obs[world, at + channel] = 0.65 if channel == worlds.goal[world, 0] else 0.15
            at += 3
            continue
        x, y = position[world, agent, 0], position[world, agent, 1]
        if scenario != ADVERSARY:
            at = _put(obs, world, at, velocity[world, agent, 0], velocity[world, agent, 1])
        elif agent >= rules.adversaries:
            goal = agents + worlds.goal[world, 0]
            at = _put(obs, world, at, position[world, goal, 0] - x, position[world, goal, 1] - y)
        if scenario in (SPREAD, TAG):
            at = _put(obs, world, at, x, y)
        count = _see(
            sight, sight.landmarks, position, world, agent, agents, len(rules.bodies), seen
        )
        at = _put_offsets(obs, world, at, position, x, y, seen, count)
        if scenario == REFERENCE:
            for channel in range(3):
                obs[world, at + channel] = 0.75 if channel == worlds.goal[world, agent] else 0.25
            at += 3
        if scenario in (SPEAKER_LISTENER, REFERENCE):
            for word in range(rules.words):
                obs[world, at + word] = worlds.message[world, 1 - agent, word]
            at += rules.words
            continue
        count = _see(sight, sight.agents, position, world, agent, np.int64(0), agents, seen)
        at = _put_offsets(obs, world, at, position, x, y, seen, count)
        if scenario == SPREAD:
            at += 2 * count  # the messages of agents that never speak
        elif scenario == TAG:  # Only the prey's velocities show.
            for place in range(count):
                other = seen[place]
                if other >= rules.adversaries:
                    at = _put(obs, world, at, velocity[world, other, 0], velocity[world, other, 1])
                elif (
                    _nearest_first(sight, sight.agents)
                    or place + (place >= agent) >= rules.adversaries
                ):
                    at = _put(obs, world, at, 0.0, 0.0)


@helper
def _nearest_first(sight: Sight, limit: int) -> bool:
    return not sight.masked and (limit > 0 or sight.radius < math.inf)


@helper
def _see(
    sight: Sight,
    limit: int,
    position: Floats,
    world: int,
    agent: int,
    first: int | np.int64,
    stop: int,
    seen: Indices,
) -> int:
    """List which of these bodies, or NOBODY, is in each place of the view. Returns how many."""
    count = 0
    for body in range(first, stop):
        if body != agent:
            seen[count] = body
            count += 1
    if limit == 0 and sight.radius == math.inf:
        return count
    if limit and not sight.masked:
        count = limit
    for place in range(count):
        seen[place] = NOBODY
    for body in range(first, stop):
        gap = squared_distance(position, world, agent, body)
        if body == agent or math.sqrt(gap) > sight.radius:
            continue
        rank = 0
        for rival in range(first, stop):
            rival_gap = squared_distance(position, world, agent, rival)
            rank += rival != agent and (rival_gap < gap or (rival_gap == gap and rival < body))
        if limit == 0 or rank < limit:
            seen[body - first - (first <= agent < body) if sight.masked else rank] = body
    return count


@helper
def _put(obs: NDArray[np.float32], world: int, at: int, x: float, y: float) -> int:
    obs[world, at], obs[world, at + 1] = x, y
    return at + 2


@helper
def _put_offsets(
    obs: NDArray[np.float32],
    world: int,
    at: int,
    position: Floats,
    x: float,
    y: float,
    seen: Indices,
    count: int,
) -> int:
    for place in range(count):
        body = seen[place]
        hidden = body == NOBODY
        obs[world, at + 2 * place] = 0.0 if hidden else position[world, body, 0] - x
        obs[world, at + 2 * place + 1] = 0.0 if hidden else position[world, body, 1] - y
    return at + 2 * count
