"""From flat settings and a config file to the arguments of a Trainer or a League.

A flat setting has the name of its flag, so `lr` and `hidden` stand beside `num_envs`.
"""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from marl.algorithms import find_algorithm, table_of
from marl.algorithms.base import Algorithm
from marl.errors import SettingsError
from marl.runs.config_reading import (
    EXPLORATION,
    MAPPINGS,
    Config,
    ConfigFile,
    explores,
    fields_among,
    flat_names,
)
from marl.runs.run_config import RunConfig, new_run_config
from marl.settings.base import Settings, convert, hints, refuse_unknown, spelled
from marl.settings.exploration import EpsilonGreedy
from marl.settings.net import Net, as_net, own_net
from marl.settings.per_world import parse_per_world
from marl.settings.run import LeagueSettings, RunSettings

COMMON_ALGORITHMS = ("ppo", "a2c", "dqn")
"""Their settings are always known, so that one given to another algorithm is told where it fits."""
Preset = Literal["regularised"]
LEAGUE_ONLY = ("matchmaking", "opponents", "outcome", *hints(LeagueSettings))
_ARGUMENTS = ("env", "mask", "out", "matchmaking", "opponents", *MAPPINGS)
_PYTHON_ONLY = ("policies", "hooks", "outcome")


@dataclass(frozen=True)
class Plan:
    arguments: dict[str, Any]
    """The constructor's keywords. What was not given is left out, so that it may be chosen."""
    run_config: RunConfig
    """The same with defaults. A league that has yet to choose its method has PPO here."""


def make_plan(given: Mapping[str, Any], league: bool) -> Plan:
    """Values may be text, as in a flag. They override those of the file that `config` names."""
    given = {name: value for name, value in given.items() if value is not None or _may_unset(name)}
    file = ConfigFile.read(given.pop("config")) if "config" in given else None
    algo = given.get("algo") or (file and file.algo) or "ppo"
    kind = _algorithm_class(algo)
    of_algorithms = {name for each in (kind, *_common_classes()) for name in flat_names(each)}
    of_run = {*hints(RunSettings), *hints(LeagueSettings)}
    names = {*_ARGUMENTS, "algo", "preset", "net", *of_run, *hints(Net), *of_algorithms}
    refuse_unknown(given, sorted({*names, *_PYTHON_ONLY}))

    title = algo if isinstance(algo, str) else "ppo"
    config = file.settings(sorted(names), title) if file else Config()
    from_file = config.values | config.algorithms.get(table_of(title), {})
    if not isinstance(algo, str):  # Settings objects replace the file's, and do not add to them.
        from_file = _without(from_file, {"preset", *of_algorithms})
    elif config.algorithms and table_of(algo) not in config.algorithms:
        unused = ", ".join(f"[{name}]" for name in config.algorithms)
        warnings.warn(f"the config's {unused} is unused, as the algorithm is {algo}", stacklevel=2)
    if isinstance(given.get("net"), Net | Mapping):
        from_file = _without(from_file, set(hints(Net)))
    values = from_file | given | _merged_mappings(from_file, given)
    if not league and (misplaced := [name for name in LEAGUE_ONLY if name in values]):
        where = f"{file.path} sets" if file and misplaced[0] in from_file else "only a league takes"
        raise SettingsError(f"{where} {misplaced[0]}, so give it to `marl league` or marl.League")
    if file:
        _refuse_unstored(file.path, config, given, values)

    arguments = {name: values[name] for name in (*_ARGUMENTS, *_PYTHON_ONLY) if name in values}
    arguments |= fields_among(RunSettings, values) | fields_among(LeagueSettings, values)
    steps = RunSettings(steps=values.get("steps", RunSettings.steps)).steps
    settings = _algorithm(algo, kind, steps, values, of_algorithms)
    if not league or config.algorithms or values.keys() & {"algo", "preset"}:
        arguments["algo"] = settings
    else:  # The league chooses the algorithm that these single settings go to.
        arguments |= {name: getattr(settings, name) for name in fields_among(kind, values)}
    if values.keys() & {"net", *hints(Net)}:
        arguments["net"] = flat_net(values, kind.default_net)
    if "out" in arguments:
        arguments["out"] = _folder(arguments["out"])
    against = arguments.get("eval_against", ())  # The trainer names the players that are objects.
    listed = against if isinstance(against, list | tuple | Mapping) else [against]
    texts = [os.fspath(each) for each in listed if isinstance(each, str | os.PathLike)]
    run_config = new_run_config(arguments | {"eval_against": texts}, league)
    if not run_config.env:
        raise SettingsError("name an env, here or in the config file; `marl envs` lists the ids")
    return Plan(arguments, run_config)


def default_exploration(kind: object) -> EpsilonGreedy:
    return getattr(kind, "exploration", None) or EpsilonGreedy()


def _may_unset(name: str) -> bool:
    """For a field, None is a value. For the other arguments it means that none is given."""
    return name not in ("config", "algo", "net", "workers", *_ARGUMENTS, *_PYTHON_ONLY)


def _common_classes() -> list[type[Algorithm]]:
    return [find_algorithm(name) for name in COMMON_ALGORITHMS]


def _algorithm_class(algo: Any) -> type[Algorithm]:
    if isinstance(algo, str):
        return find_algorithm(algo)
    return type(algo) if isinstance(algo, Algorithm) else Algorithm


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _merged_mappings(from_file: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = {}
    for name in MAPPINGS:
        old, new = from_file.get(name, {}), given.get(name, {})
        if not (isinstance(new, Mapping) and (old or new)):
            continue
        if name == "env_args":
            merged[name] = {**parse_per_world(old), **new}
            continue
        # The first pattern that matches wins, so the given ones come first.
        merged[name] = {**new, **convert(name, old, dict[str, str]), **new}
        if "" in merged[name].values():
            raise SettingsError(f"{name} must give each pattern a name, but is {merged[name]}")
    return merged


def _refuse_unstored(
    path: Path, config: Config, given: Mapping[str, Any], values: Mapping[str, Any]
) -> None:
    def is_replaced(name: str) -> bool:
        table, _, key = name.partition(".")
        if table == "env_args":
            return key.partition(".")[0] in values.get("env_args", ())
        whole_algo = key and table != "net" and not isinstance(given.get("algo", ""), str)
        return bool(whole_algo) or table in given or name.rpartition(".")[2] in given

    if missing := [name for name in config.unstored if not is_replaced(name)]:
        raise SettingsError(
            f"{path} is from a run whose {', '.join(missing)} could not be stored as TOML. Give a "
            "replacement, as a flag or to from_config, or delete the file's `unstored` line to do "
            "without"
        )


def _algorithm(
    algo: Any, kind: type[Algorithm], steps: int, values: Mapping[str, Any], known: set[str]
) -> Any:
    shown = algo if isinstance(algo, str) else type(algo).__name__
    for name in [name for name in values if name in known and name not in flat_names(kind)]:
        owners = [each for each in COMMON_ALGORITHMS if name in flat_names(find_algorithm(each))]
        raise SettingsError(
            f"{spelled(name)} is a setting of {' and '.join(owners)}, but the algorithm is "
            f"{shown}; leave it out, or use --algo {owners[0]}"
        )
    settings = fields_among(kind, values)
    exploration = {key: values[name] for key, name in EXPLORATION.items() if name in values}
    if exploration and explores(kind):
        before = default_exploration(kind if isinstance(algo, str) else algo)
        settings["exploration"] = dataclasses.replace(
            before, **fields_among(EpsilonGreedy, exploration)
        )
    preset = None if values.get("preset") == "none" else values.get("preset")
    preset = convert("preset", preset, Preset | None)
    if preset and not (isinstance(algo, str) and hasattr(kind, preset)):
        raise SettingsError(f"--preset {preset} is for ppo, but the algorithm is {shown}")
    if preset:
        return getattr(kind, preset)(max(steps, 1), **settings)
    return (
        kind.from_mapping(settings) if isinstance(algo, str) else _changed("algo", algo, settings)
    )


def flat_net(values: Mapping[str, Any], default: Net) -> Any:
    net = values.get("net", default)
    if not isinstance(net, Mapping):
        net = own_net(net) if isinstance(net, str) else as_net(net)
    return _changed("net", net, fields_among(Net, values))


def _changed(name: str, settings: Any, changes: Mapping[str, Any]) -> Any:
    if changes and not isinstance(settings, Settings):
        raise SettingsError(f"{', '.join(changes)} cannot change {name}={settings!r:.100}")
    return dataclasses.replace(settings, **changes) if changes else settings


def _folder(out: Any) -> Path:
    text = os.fspath(convert("out", out, str | os.PathLike))
    if not text.strip() or any(character < " " for character in text):
        raise SettingsError(
            f"out must name a folder, not {text!r}; in TOML, put a path with \\ in single quotes"
        )
    return Path(text).expanduser()
