"""From flags and a config file to the checked settings of a new run."""

import argparse
import dataclasses
import typing
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from marl.algorithms import PATHS, find_algorithm, table_of
from marl.cli.algorithm_flags import algorithm_flags, make_algorithm
from marl.cli.config import MAPPINGS, Config, algorithm_in, read_config
from marl.cli.flags import Flag, env_args, flags_of, pairs, spelled
from marl.cli.own_code import own_net, with_code
from marl.errors import SettingsError
from marl.runs.run_config import RunConfig
from marl.settings.base import Settings, convert, hints
from marl.settings.net import Net
from marl.settings.per_world import parse_per_world
from marl.settings.run import LeagueSettings, RunSettings


@dataclass(frozen=True)
class TrainOptions(Settings):
    """Train policies on an env. Numbers may be written as 2M, 1e6 or 1_000_000."""

    env: str = ""
    """A registry id, a module, "package.module:name" or "path/file.py:name"."""
    _: KW_ONLY
    algo: str = "ppo"
    """The learning algorithm: a built-in one, or your own as file.py:Name. With --help, its
    settings are listed too."""
    net: str | None = None
    """Your own marl.Network class, encoder or marl.Net, as file.py:Name."""
    preset: Literal["regularised"] | None = None
    """PPO for self-play that converges, as in poker. Its schedules span --steps."""
    out: str | None = None
    """The run's folder. By default a new one under runs/."""
    config: str | None = None
    """A file of settings, such as a run's config.toml. Flags override it."""
    print_config: bool = False
    """Print the resolved settings as TOML, and stop."""
    env_arg: tuple[str, ...] = ()
    """A setting of the env. VALUE is a TOML value, or else a string."""
    mask: str | None = None
    """Where the action masks are, if under no usual name: a key, or a function as file.py:name."""
    assign: tuple[str, ...] = ()
    """Give agents whose id matches a glob pattern to a policy. By default red_3 goes to red."""
    teams: tuple[str, ...] = ()
    """Put agents whose id matches a glob pattern in a team. By default red_3 is in red."""


@dataclass(frozen=True, kw_only=True)
class LeagueOptions(TrainOptions):
    """Train by self-play against a pool of snapshots. Numbers may be written as 2M or 1e6."""

    algo: str = "ppo"
    """The learning algorithm: a built-in one, or your own as file.py:Name. With --help, its
    settings are listed too. Without it or any of its settings, one is chosen for the game."""
    matchmaking: str | None = None
    """Whom the mains play: latest, uniform, recent(N), pfsp, pfsp-variance, equilibrium,
    forgotten or mains, or a mix. By default "latest:0.35,pfsp:0.5,forgotten:0.15", unless a chosen
    algorithm brings its own."""


@dataclass(frozen=True)
class Plan:
    run_config: RunConfig
    out: Path | None
    choose_workers: bool
    print_only: bool
    choose_method: bool
    given: frozenset[str]
    """The settings that a flag or the config file names."""


def chosen_algorithm(argv: Sequence[str]) -> str:
    """Read before the other flags, since it adds to them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--algo", "--config"):
        parser.add_argument(name, nargs="?")
    typed, _ = parser.parse_known_args(argv)
    in_file = typed.config and not typed.algo and algorithm_in(Path(typed.config).expanduser())
    return str(typed.algo or in_file or "ppo")


def training_flags(league: bool, algo: str = "ppo") -> dict[str, dict[str, Flag]]:
    """By the heading that --help lists them under."""
    run = flags_of(RunSettings)
    run["workers"] = dataclasses.replace(run["workers"], default="chosen by timing the env")
    options = flags_of(LeagueOptions if league else TrainOptions)
    names = f"a built-in one ({', '.join(PATHS)})"
    help_text = options["algo"].help.replace("a built-in one", names)
    options["algo"] = dataclasses.replace(options["algo"], help=help_text)
    groups = {
        "": options,
        "run": run,
        **({"league": flags_of(LeagueSettings)} if league else {}),
        "net": flags_of(Net, find_algorithm(algo).default_net),
    }
    taken = {name for group in groups.values() for name in group}
    if clashes := [name for name in hints(find_algorithm(algo)) if name in taken]:
        raise SettingsError(
            f"{algo} has a field {clashes[0]}, but {spelled(clashes[0])} is a flag already; "
            "rename the field"
        )
    net = groups.pop("net")
    return groups | {"algorithm": algorithm_flags(algo), "net": net}


def make_plan(given: Mapping[str, Any], league: bool, algo: str) -> Plan:
    groups = training_flags(True, algo)
    flags = {name: flag for group in groups.values() for name, flag in group.items()}
    config = Config()
    if "config" in given:
        names = flags.keys() - {"config", "print_config", "env_arg"}
        config = read_config(Path(given["config"]).expanduser(), sorted(names), algo)
    for name in config.values:
        if not league and (name in groups["league"] or name == "matchmaking"):
            raise SettingsError(f"{given['config']} sets {name}, so give it to `marl league`")
    mappings = _mappings(config, given)
    _refuse_unstored(config, given, mappings)

    if config.algorithms and table_of(algo) not in config.algorithms:
        unused = ", ".join(f"[{name}]" for name in config.algorithms)
        warnings.warn(f"the config's {unused} is unused, as the algorithm is {algo}", stacklevel=2)
    chosen = config.values | config.algorithms.get(table_of(algo), {}) | dict(given)
    values = {
        name: _as_meant(flags[name], value) if name in flags else value
        for name, value in chosen.items()
        if name not in MAPPINGS
    }
    options = LeagueOptions(**_pick(values, LeagueOptions))
    run = RunSettings(**_pick(values, RunSettings))
    run_config = RunConfig(
        env=options.env,
        algo=make_algorithm(algo, options.preset, run.steps, values),
        net=_net(options, values, find_algorithm(algo).default_net),
        run=run,
        league=LeagueSettings(**_pick(values, LeagueSettings)) if league else None,
        matchmaking=options.matchmaking,
        env_args=mappings["env_args"],
        assign=mappings["assign"] or None,
        teams=mappings["teams"] or None,
        mask=options.mask,
    )
    if not options.env:
        raise SettingsError("name an env, here or in --config; `marl envs` lists the ids")
    if options.matchmaking is not None:
        from marl.league.matchmaking import parse_matchmaker

        parse_matchmaker(options.matchmaking)
    # Any setting of an algorithm is for PPO, as is a preset, unless another one is named.
    named = config.algorithms or values.keys() & {"algo", "preset", *groups["algorithm"]}
    return Plan(
        run_config,
        _folder(options.out),
        choose_workers="workers" not in values,
        print_only=options.print_config,
        choose_method=league and not named,
        given=frozenset(values),
    )


def _pick(values: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {name: values[name] for name in hints(kind) if name in values}


def _as_meant(flag: Flag, value: Any) -> Any:
    """The forms that flags and TOML need for None, and for a list or a mapping in one word."""
    if flag.is_list and isinstance(value, tuple) and flag.name != "env_arg":
        words = [word for item in value for word in item.strip("[]").split(",") if word]
        takes_mapping = any(typing.get_origin(choice) is dict for choice in flag.choices)
        if takes_mapping and words and all("=" in word for word in words):
            return dict(word.split("=", 1) for word in words)
        return words
    takes_none = type(None) in flag.choices and str not in flag.choices
    return None if takes_none and isinstance(value, str) and value.lower() == "none" else value


def _mappings(config: Config, given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    from_file = parse_per_world(config.values.get("env_args", {}))
    found = {"env_args": from_file | env_args(given.get("env_arg", ()))}
    for name in ("assign", "teams"):
        typed = pairs(name, given.get(name, ()))
        # The first pattern that matches wins, so the flags' come first.
        found[name] = convert(name, typed | config.values.get(name, {}) | typed, dict[str, str])
        if "" in found[name].values():
            raise SettingsError(f"{name} must give each pattern a name, but is {found[name]}")
    return found


def _refuse_unstored(
    config: Config, given: Mapping[str, Any], mappings: Mapping[str, Mapping[str, Any]]
) -> None:
    supplied = {*given, *(f"env_args.{key}" for key in mappings["env_args"])}
    supplied |= {"net.encoder", "net.network"} if "net" in given else set()
    settings = (name for name in config.unstored if not name.startswith("env_args"))
    supplied |= {name for name in settings if name.rpartition(".")[2] in given}
    if missing := [name for name in config.unstored if name not in supplied]:
        raise SettingsError(
            f"{given['config']} is from a run whose {', '.join(missing)} could not be stored as "
            "TOML. Give a replacement here, start the run from Python, or delete the file's "
            "`unstored` line to do without"
        )


def _net(options: TrainOptions, values: Mapping[str, Any], default: Net) -> Net:
    """Flags change a Net that --net names, as they do a config file."""
    given = with_code(Net, _pick(values, Net))
    return dataclasses.replace(own_net(options.net) if options.net else default, **given)


def _folder(out: str | None) -> Path | None:
    if out is not None and (not out.strip() or any(character < " " for character in out)):
        raise SettingsError(
            f"out must name a folder, not {out!r}; in TOML, put a path with \\ in single quotes"
        )
    return None if out is None else Path(out).expanduser()
