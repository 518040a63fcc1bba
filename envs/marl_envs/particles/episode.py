"""The start of an episode, and one tick of it."""

import numpy as np

from marl_envs.compiled import kernel
from marl_envs.fixed_agents import PLAYING, STARTING, Outputs
from marl_envs.native import Indices
from marl_envs.numpy_rng import default_rng, integers, uniform
from marl_envs.particles.arrays import REFERENCE, SPREAD, TAG, Rules, Worlds
from marl_envs.particles.physics import move
from marl_envs.particles.rewards import pay
from marl_envs.particles.senses import look
from marl_envs.ticks import OBSERVED, TERMINATED, TRUNCATED


@kernel
def start(rules: Rules, worlds: Worlds, out: Outputs, chosen: Indices, seeds: Indices) -> None:
    """Draw the goals and then the positions, in mpe2's order."""
    bodies, seen = len(rules.bodies), _room_to_see(rules)
    goals = 0 if rules.scenario in (SPREAD, TAG) else 2 if rules.scenario == REFERENCE else 1
    for index, world in enumerate(chosen):
        rng = default_rng(seeds[index])
        for goal in range(goals):
            worlds.goal[world, goal] = integers(rng, np.int64(0), bodies - rules.agents)
        for body in range(bodies):
            edge = 0.9 if rules.scenario == TAG and body >= rules.agents else 1.0
            for axis in range(2):
                worlds.position[world, body, axis] = uniform(rng, -edge, edge)
        for agent in range(rules.agents):
            worlds.velocity[world, agent, 0] = worlds.velocity[world, agent, 1] = 0
            for word in range(rules.words):
                worlds.message[world, agent, word] = 0
            out.reward[world, agent], out.flags[world, agent] = 0, STARTING
        worlds.tick[world], out.over[world] = 0, False
        look(rules, worlds, world, out.obs, seen)


@kernel
def advance(rules: Rules, worlds: Worlds, out: Outputs, chosen: Indices) -> None:
    force, seen = np.zeros((len(rules.bodies), 2)), _room_to_see(rules)
    for world in chosen:
        move(rules, worlds, world, force)
        worlds.tick[world] += 1
        flags = PLAYING
        if pay(rules, worlds, world, out.reward) and rules.ends_on_success:
            flags = OBSERVED | TERMINATED
        elif worlds.tick[world] >= rules.max_cycles:
            flags = OBSERVED | TRUNCATED
        for agent in range(rules.agents):
            out.flags[world, agent] = flags
        out.over[world] = flags != PLAYING
        look(rules, worlds, world, out.obs, seen)


@kernel
def _room_to_see(rules: Rules) -> Indices:
    return np.empty(len(rules.bodies) + rules.sight.agents + rules.sight.landmarks, np.int64)
