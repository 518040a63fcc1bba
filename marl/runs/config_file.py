"""A run's resolved settings as TOML, in the form that `--config` takes."""

from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import tomli_w

from marl.algorithms import name_of, table_of
from marl.data.archive import FORMAT_VERSION, check_version, refuse_link, write_atomically
from marl.errors import SettingsError
from marl.runs.config_reading import read_toml
from marl.runs.run_config import RunConfig
from marl.settings.base import Settings, field_values, hints
from marl.settings.exploration import Ladder
from marl.settings.net import Net
from marl.settings.own_code import path_of
from marl.settings.per_world import PerWorld
from marl.settings.schedule import Linear

_UNFIT = object()
"""In place of a setting that TOML cannot hold."""


def write_config(path: Path, run_config: RunConfig) -> None:
    write_atomically(path, config_text(run_config).encode())


def config_text(run_config: RunConfig) -> str:
    """Whatever TOML cannot hold is listed by name under `unstored`."""
    table: dict[str, Any] = {"version": FORMAT_VERSION, "env": run_config.env}
    table |= {name: getattr(run_config.run, name) for name in hints(type(run_config.run))}
    if not isinstance(run_config.algo, Mapping) and (name := name_of(type(run_config.algo))):
        table |= {"algo": name, table_of(name): run_config.algo}
    else:
        table["algo"] = _UNFIT
    table["net"] = _UNFIT if isinstance(run_config.net, Mapping) else run_config.net
    for name in ("matchmaking", "outcome", "opponents", "env_args", "assign", "teams", "league"):
        table[name] = getattr(run_config, name)
    mask = run_config.mask
    table["mask"] = (callable(mask) and path_of(mask)) or mask
    unstored: list[str] = []
    plain = _plain(table, "", unstored)
    return tomli_w.dumps(plain | ({"unstored": unstored} if unstored else {}))


def _plain(value: Any, where: str, unstored: list[str]) -> Any:
    """The TOML form, or None. Adds to `unstored` the name of each part that has no such form."""
    if isinstance(value, Linear | Ladder | PerWorld):
        return str(value)
    if isinstance(value, Settings):
        kind = type(value)
        value = {
            name: "none"
            if item is None and getattr(kind, name, None) is not None
            else (callable(item) and path_of(item)) or item
            for name, item in field_values(value).items()
        }
        if where == "net" and value.keys() != hints(Net).keys():  # Net itself would refuse these.
            value = {"class": path, **value} if (path := path_of(kind)) else _UNFIT
    if isinstance(value, Path) and not where.startswith("env_args"):
        return str(value)
    if isinstance(value, bool | int | float | str) and not isinstance(value, Enum):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        parts = {
            key: _plain(item, f"{where}.{key}".lstrip("."), unstored)
            for key, item in value.items()
            if item is not None or where.startswith("env_args")
        }
        return {key: item for key, item in parts.items() if item is not None}
    if isinstance(value, list | tuple):
        lost: list[str] = []
        items = [_plain(item, where, lost) for item in value]
        if not lost:
            return items
    unstored.append(where)
    return None


def check_config_version(path: Path) -> None:
    """Checkpoints hold their own copy of the settings, so a damaged config harms nothing."""
    refuse_link(path)
    try:
        version = read_toml(path).get("version")
    except SettingsError:
        return
    if isinstance(version, int):
        check_version(version, path)
