"""An engine's state in a checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np

from marl.sampling.crews import Sight
from marl.sampling.engine import Engine, Turn
from marl.sampling.roster import Role
from marl.worlds.spaces import Spaces


def save_counters(engine: Engine) -> dict[str, int]:
    """Enough to restart every episode without using a seed or a life number twice."""
    episodes = engine.episodes
    resets = (int(episodes.number.max()) + 1) * episodes.total_worlds
    return {"resets": resets, "next_life": engine.lives.next_life}


def restore_counters(engine: Engine, saved: dict[str, int]) -> None:
    engine.episodes.number[:] = -(-saved["resets"] // engine.episodes.total_worlds) - 1
    engine.lives.next_life = saved["next_life"]
    key = int(engine.roster.rng.integers(2**63))
    engine.roster.rng = np.random.default_rng([key, saved["resets"]])


def save_engine(engine: Engine) -> dict[str, Any] | None:
    """Everything, between two ticks. None if the env cannot be saved."""
    worlds = engine.worlds.save()
    if worlds is None:
        return None
    return {
        "worlds": worlds,
        "episodes": engine.episodes.save(),
        "lives": engine.lives.save(),
        "next_life": engine.lives.next_life,
        "world_ticks": engine.world_ticks,
        "teams": engine.teams.names if engine.teams else None,
        "rng": engine.roster.rng.bit_generator.state,
        "turns": [
            (turn.kind, turn.sight.seats, turn.sight.obs, turn.sight.mask, turn.sight.infos)
            for turn in engine.turns
        ],
        "roles": [
            {
                "number": role.number,
                "name": role.name,
                "spaces": role.spaces.description,
                "totals": role.totals,
                "rows": role.rows.save() if role.rows else None,
                "team_log": role.team_log.save() if role.team_log else None,
            }
            for role in engine.roster.roles.values()
            if role.rows or (engine.lives.role == role.number).any()
        ],
    }


def restore_engine(
    engine: Engine, saved: dict[str, Any], role_of: Callable[[str, Spaces], Role]
) -> None:
    engine.worlds.restore(saved["worlds"])
    engine.episodes.restore(saved["episodes"])
    engine.lives.restore(saved["lives"])
    engine.lives.next_life, engine.world_ticks = saved["next_life"], saved["world_ticks"]
    engine.roster.rng.bit_generator.state = saved["rng"]
    if engine.teams:
        engine.teams.restore(saved["teams"])
    engine.turns = [
        Turn(kind, Sight(engine.worlds.kinds[kind], *sight)) for kind, *sight in saved["turns"]
    ]
    old_numbers = engine.lives.role.copy()
    for part in saved["roles"]:
        spaces = Spaces.from_description(part["spaces"])
        role = role_of(part["name"], spaces) if part["name"] else engine.cast.random_role(spaces)
        engine.lives.role[old_numbers == part["number"]] = role.number
        role.totals = np.array(part["totals"])
        if role.rows:
            role.rows.restore(part["rows"])
        if role.team_log:
            role.team_log.restore(part["team_log"])
