"""A sweep of format 1 or 2 goes on with the defaults of the release that began it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from marl.algorithms import PATHS, table_of
from marl.data.archive import refuse_link
from marl.runs.config_reading import MAPPINGS, ConfigFile
from marl.runs.migrations import with_earlier_behaviour
from marl.runs.sweep.grid import CHOSEN, PlannedRun

_DECIDING = ("env", "algo", "preset", "net", "config")
"""Runs that differ in one of these may have had different defaults."""
_ONCE_FIXED = (
    *("batch_size", "lr", "optimiser", "momentum", "epochs", "gamma", "gae_lambda", "epsilon"),
    *("advantage_scale", "entropy_coef", "barrier_coef", "critic", "own_credit", "critic_warmup"),
    *("kl_coef", "reference_every", "average_reference", "anneal_after", "opening_moves"),
    *("hidden", "normalise"),
)
"""The settings that a run now chooses, where those releases had a default."""


def is_left_open(key: str, settings: Mapping[str, str]) -> bool:
    """Whether a command leaves this setting to its runs. Those formats recorded a value for it."""
    if key not in settings:
        return key == "klent.anneal_after"
    return settings[key] in (CHOSEN, repr("auto")) and key.partition(".")[0] not in MAPPINGS


def model_for(planned: PlannedRun, trained: Iterable[PlannedRun]) -> PlannedRun | None:
    """The run whose defaults this one shares: at best, one of the same combination."""
    alike = [
        run
        for run in trained
        if run.earlier_defaults
        and all(run.varied.get(key) == planned.varied.get(key) for key in _DECIDING)
    ]
    return min(alike, key=lambda run: run.varied != planned.varied, default=None)


def method_of(run: Path) -> dict[str, Any]:
    """Its algorithm, layers, worlds and matchmaking, as flat settings."""
    refuse_link(run / "config.toml")
    file = ConfigFile.read(run / "config.toml")
    config, algo = file.table, file.algo or ""
    stored = with_earlier_behaviour("", config.get(table_of(algo), {})) | config.get("net", {})
    if isinstance(exploration := stored.get("exploration"), dict):
        stored |= exploration
    # Only the command may name code, as the folder may be from elsewhere.
    plain = {name: value for name, value in stored.items() if ":" not in str(value)}
    method = {name: plain[name] for name in _ONCE_FIXED if name in plain}
    method |= {name: config[name] for name in ("num_envs", "matchmaking") if name in config}
    return method | ({"algo": algo} if algo in PATHS else {})
