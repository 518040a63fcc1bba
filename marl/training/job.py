"""What a rank needs to start: a new run's arguments, or a stored run's."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from marl.errors import SettingsError
from marl.sampling.roster import AnyPolicy, check_policies
from marl.settings.base import hints, refuse_unknown
from marl.settings.recipe import Recipe, decode_fields
from marl.settings.run import LeagueSettings, RunSettings
from marl.training.checkpoints import Checkpoint, read_checkpoint
from marl.training.run_folder import read_target

_OBJECTS = ("env", "env_args", "algo", "net", "assign", "teams", "policies")
_LEAGUE_OBJECTS = ("matchmaking", "outcome", "opponents")


@dataclass
class Job:
    recipe: Recipe
    policies: Mapping[str, AnyPolicy]
    out: Path | None
    opponents: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    pool: Path | None = None
    """A league's, which is outside `out` if there is none."""
    checkpoint: Checkpoint | None = None
    target: int | None = None
    same_worlds: bool = True
    """False if a resume changes something that the saved episodes depend on."""


def split_settings(
    given: Mapping[str, Any], league: bool, others: tuple[str, ...]
) -> list[dict[str, Any]]:
    """The run's settings and the league's. `others` are only named in the hint for a mistake."""
    known = [hints(RunSettings), hints(LeagueSettings) if league else {}]
    refuse_unknown(given, [*known[0], *known[1], *others])
    return [{name: given[name] for name in given if name in part} for part in known]


def new_job(
    arguments: Mapping[str, Any], settings: Mapping[str, Any], *, league: bool = False
) -> Job:
    given = {name: value for name, value in arguments.items() if value is not None}
    policies, opponents = given.pop("policies", {}), given.pop("opponents", {})
    out = Path(given.pop("out")).absolute() if "out" in given else None
    check_policies(policies)
    run, league_settings = split_settings(settings, league, tuple(arguments))
    recipe = Recipe(
        **{"env": None, **given},
        run=RunSettings(**run),
        league=LeagueSettings(**league_settings) if league else None,
    )
    return Job(recipe, policies, out, opponents)


def resumed_job(path: str | os.PathLike[str], given: Mapping[str, Any], *, league: bool) -> Job:
    objects = _OBJECTS + _LEAGUE_OBJECTS * league
    run, league_settings = split_settings(given, league, objects)
    checkpoint = read_checkpoint(path, with_state=True)
    if (checkpoint.recipe["league"] is not None) != league:
        right = "Trainer" if league else "League"
        raise SettingsError(f"{path} was made by a {right}; resume it with marl.{right}.resume")

    fields = decode_fields(checkpoint.recipe, {k: v for k, v in given.items() if v is not None})
    policies = given.get("policies") or {}
    check_policies(policies)
    missing = [f"{name}=" for name in checkpoint.recipe if name not in fields]
    scripted = [name for name, tree in checkpoint.policies.items() if tree == "scripted"]
    if lacking := [name for name in scripted if name not in policies]:
        missing.append(f"policies= with the scripted {lacking}")
    bots = {name for team in (given.get("opponents") or {}).values() for name in team}
    if lacking := [name for name in checkpoint.state.get("bots", ()) if name not in bots]:
        missing.append(f"opponents= with the scripted {lacking}")
    if missing:
        raise SettingsError(
            f"{path} used functions or objects that cannot be stored; "
            f"give them to resume() again: {', '.join(missing)}"
        )

    stored_run = fields["run"]
    fields["run"] = dataclasses.replace(stored_run, **run)
    if league:
        fields["league"] = dataclasses.replace(fields["league"], **league_settings)
    recipe = Recipe(**fields)
    original = decode_fields(checkpoint.recipe, {})
    same_worlds = all(
        getattr(stored_run, name) == getattr(recipe.run, name)
        for name in ("seed", "num_envs", "workers", "ranks")
    ) and all(
        fields[name] == original[name]
        for name in ("env", "env_args", "algo", "teams", "league")
        if name in original
    )
    # Trained weights win over a network that is passed again.
    policies = {**policies, **checkpoint.restored_policies(recipe.net)}
    policies = {name: policies[name] for name in {**checkpoint.policies, **policies}}
    target = recipe.run.steps if "steps" in run else read_target(path)
    opponents = given.get("opponents") or {}
    return Job(
        recipe, policies, Path(path).absolute(), opponents, None, checkpoint, target, same_worlds
    )
