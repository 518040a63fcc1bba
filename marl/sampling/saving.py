"""A sampling loop's state in a checkpoint."""

from dataclasses import astuple
from typing import Any

import numpy as np

from marl.data.observations import Observations
from marl.sampling.actor_table import LifeCounts
from marl.sampling.rollout_loop import Movers, RolloutLoop
from marl.worlds.spaces import Spaces


def save_counters(loop: RolloutLoop) -> dict[str, int]:
    """Enough to restart every episode without using a seed or a life number twice."""
    episodes = loop.episodes
    resets = (int(episodes.number.max()) + 1) * episodes.total_worlds
    return {"resets": resets, "next_life": loop.lives.next_life}


def restore_counters(loop: RolloutLoop, saved: dict[str, int]) -> None:
    loop.episodes.number[:] = -(-saved["resets"] // loop.episodes.total_worlds) - 1
    loop.lives.next_life = saved["next_life"]
    key = int(loop.actors.rng.integers(2**63))
    loop.actors.rng = np.random.default_rng([key, saved["resets"]])


def save_loop(loop: RolloutLoop) -> dict[str, Any] | None:
    """Everything, between two ticks. None if the env cannot be saved.

    "cast" and "roles" are the names under which stored runs have the assigner and the controllers.
    """
    worlds, assigner = loop.worlds.save(), loop.assigner.save()
    if worlds is None or assigner is None:
        return None
    return {
        "worlds": worlds,
        "cast": assigner,
        "env_steps": loop.env_steps,
        "episodes": loop.episodes.save(),
        "history": loop.history.save() if loop.actors.need_history else None,
        "lives": loop.lives.save(),
        "next_life": loop.lives.next_life,
        "world_ticks": loop.world_ticks,
        "agent_ticks": loop.life_cycle.agent_ticks,
        "teams": loop.teams.names if loop.teams else None,
        "rng": loop.actors.rng.bit_generator.state,
        "turns": [
            (movers.kind, movers.seen.seats, movers.seen.obs, movers.seen.mask, movers.seen.infos)
            for movers in loop.movers
        ],
        "roles": [
            {
                "number": controller.number,
                "name": controller.name,
                "spaces": controller.spaces.description,
                "totals": np.array(astuple(controller.counts), np.float64),
                "rows": controller.rows.save() if controller.rows else None,
                "team_log": controller.team_log.save() if controller.team_log else None,
            }
            for controller in loop.actors.controllers.values()
            if controller.rows or (loop.lives.controller == controller.number).any()
        ],
    }


def restore_loop(loop: RolloutLoop, saved: dict[str, Any]) -> None:
    controller_of = loop.assigner.controller_of
    loop.assigner.restore(saved["cast"])
    loop.env_steps = saved["env_steps"]
    loop.life_cycle.agent_ticks = saved["agent_ticks"]
    loop.worlds.restore(saved["worlds"])
    loop.episodes.restore(saved["episodes"])
    loop.history.restore(saved["history"])
    loop.lives.restore(saved["lives"])
    loop.lives.next_life, loop.world_ticks = saved["next_life"], saved["world_ticks"]
    loop.actors.rng.bit_generator.state = saved["rng"]
    if loop.teams:
        loop.teams.restore(saved["teams"])
    loop.movers = [
        Movers(kind, Observations(loop.worlds.kinds[kind], loop.lives, *seen))
        for kind, *seen in saved["turns"]
    ]
    old_numbers = loop.lives.controller.copy()
    for stored in saved["roles"]:
        spaces = Spaces.from_description(stored["spaces"])
        controller = (
            controller_of(stored["name"], spaces)
            if stored["name"]
            else loop.assigner.random_controller(spaces)
        )
        loop.lives.controller[old_numbers == stored["number"]] = controller.number
        controller.counts = LifeCounts(*stored["totals"].tolist())
        if controller.rows:
            controller.rows.restore(stored["rows"])
        if controller.team_log:
            controller.team_log.restore(stored["team_log"])
