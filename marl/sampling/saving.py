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

    "cast" and "roles" are the names under which stored runs have the assigner and the bindings.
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
            (turn.kind, turn.seen.seats, turn.seen.obs, turn.seen.mask, turn.seen.infos)
            for turn in loop.turns
        ],
        "roles": [
            {
                "number": binding.number,
                "name": binding.name,
                "spaces": binding.spaces.description,
                "totals": np.array(astuple(binding.counts), np.float64),
                "rows": binding.rows.save() if binding.rows else None,
                "team_log": binding.team_log.save() if binding.team_log else None,
            }
            for binding in loop.actors.bindings.values()
            if binding.rows or (loop.lives.binding == binding.number).any()
        ],
    }


def restore_loop(loop: RolloutLoop, saved: dict[str, Any]) -> None:
    binding_of = loop.assigner.binding_of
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
    loop.turns = [
        Movers(kind, Observations(loop.worlds.kinds[kind], loop.lives, *seen))
        for kind, *seen in saved["turns"]
    ]
    old_numbers = loop.lives.binding.copy()
    for part in saved["roles"]:
        spaces = Spaces.from_description(part["spaces"])
        binding = (
            binding_of(part["name"], spaces)
            if part["name"]
            else loop.assigner.random_binding(spaces)
        )
        loop.lives.binding[old_numbers == part["number"]] = binding.number
        binding.counts = LifeCounts(*part["totals"].tolist())
        if binding.rows:
            binding.rows.restore(part["rows"])
        if binding.team_log:
            binding.team_log.restore(part["team_log"])
