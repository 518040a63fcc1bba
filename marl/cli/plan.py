"""From flags and a config file to the checked recipe of a new run."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from marl.cli.config import EXPLORATION, MAPPINGS, Config, read_config
from marl.cli.flags import Flag, env_args, flags_of, pairs, spelled
from marl.errors import SettingsError
from marl.settings.algorithms import ALGORITHMS, DQN, PPO, Algorithm
from marl.settings.base import Settings, convert, hints
from marl.settings.exploration import EpsilonGreedy
from marl.settings.net import Net
from marl.settings.per_world import parse_per_world
from marl.settings.run import LeagueSettings, RunSettings
from marl.settings.run_config import RunConfig


@dataclass(frozen=True)
class TrainOptions(Settings):
    """Train policies on an env. Numbers may be written as 2M, 1e6 or 1_000_000."""

    env: str = ""
    """A registry id, a module, "package.module:name" or "path/file.py:name"."""
    _: KW_ONLY
    algo: Literal["ppo", "a2c", "dqn"] = "ppo"
    """The learning algorithm."""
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
    assign: tuple[str, ...] = ()
    """Give agents whose id matches a glob pattern to a policy. By default red_3 goes to red."""
    teams: tuple[str, ...] = ()
    """Put agents whose id matches a glob pattern in a team. By default red_3 is in red."""


@dataclass(frozen=True, kw_only=True)
class LeagueOptions(TrainOptions):
    """Train by self-play against a pool of snapshots. Numbers may be written as 2M or 1e6."""

    matchmaking: str | None = None
    """Whom the mains play: latest, uniform, recent(N), pfsp, pfsp-variance, equilibrium or
    forgotten, or a mix. By default "latest:0.35,pfsp:0.5,forgotten:0.15"."""


@dataclass(frozen=True)
class Plan:
    run_config: RunConfig
    out: Path | None
    choose_workers: bool
    print_only: bool


def training_flags(league: bool) -> dict[str, dict[str, Flag]]:
    """By the heading that --help lists them under."""
    run = flags_of(RunSettings)
    run["workers"] = dataclasses.replace(run["workers"], default="chosen by timing the env")
    return {
        "": flags_of(LeagueOptions if league else TrainOptions),
        "run": run,
        **({"league": flags_of(LeagueSettings)} if league else {}),
        "algorithm": _merged_algorithm_flags(),
        "net": flags_of(Net),
    }


def _algorithm_flags(algo: str) -> dict[str, Flag]:
    flags = flags_of(ALGORITHMS[algo])
    for key, flag in flags_of(EpsilonGreedy).items() if ALGORITHMS[algo] is DQN else ():
        flags[EXPLORATION[key]] = dataclasses.replace(flag, name=EXPLORATION[key], positional=False)
    return flags


def _merged_algorithm_flags() -> dict[str, Flag]:
    owners: dict[str, dict[str, Flag]] = {}
    for algo in ALGORITHMS:
        for name, flag in _algorithm_flags(algo).items():
            owners.setdefault(name, {})[algo] = flag
    merged = {}
    for name, flags in owners.items():
        first = next(iter(flags.values()))
        only = "" if len(flags) == len(ALGORITHMS) else f"[{', '.join(flags)}] "
        default = first.default
        if any(flag.default != default for flag in flags.values()):
            default = ", ".join(f"{algo} {f.default}" for algo, f in flags.items() if f.default)
        merged[name] = dataclasses.replace(first, default=default, help=only + first.help)
    return merged


def make_plan(given: Mapping[str, Any], league: bool) -> Plan:
    groups = training_flags(league=True)
    flags = {name: flag for group in groups.values() for name, flag in group.items()}
    config = Config()
    if "config" in given:
        names = flags.keys() - {"config", "print_config", "env_arg"}
        config = read_config(Path(given["config"]).expanduser(), sorted(names))
    for name in config.values:
        if not league and (name in groups["league"] or name == "matchmaking"):
            raise SettingsError(f"{given['config']} sets {name}, so give it to `marl league`")
    mappings = _mappings(config, given)
    _refuse_unstored(config, given, mappings)

    sole_table = next(iter(config.algorithms)) if len(config.algorithms) == 1 else "ppo"
    algo = convert(
        "algo", (config.values | dict(given)).get("algo", sole_table), flags["algo"].hint
    )
    if config.algorithms and algo not in config.algorithms:
        unused = ", ".join(f"[{name}]" for name in config.algorithms)
        warnings.warn(f"the config's {unused} is unused, as the algorithm is {algo}", stacklevel=2)
    chosen = config.values | config.algorithms.get(algo, {}) | dict(given)
    values = {
        name: _as_meant(flags[name], value) if name in flags else value
        for name, value in chosen.items()
        if name not in MAPPINGS
    }
    options = LeagueOptions(**_pick(values, LeagueOptions))
    run = RunSettings(**_pick(values, RunSettings))
    run_config = RunConfig(
        env=options.env,
        algo=_algorithm(algo, options.preset, run.steps, values),
        net=Net(**_pick(values, Net)),
        run=run,
        league=LeagueSettings(**_pick(values, LeagueSettings)) if league else None,
        matchmaking=options.matchmaking,
        env_args=mappings["env_args"],
        assign=mappings["assign"] or None,
        teams=mappings["teams"] or None,
    )
    if not options.env:
        raise SettingsError("name an env, here or in --config; `marl envs` lists the ids")
    if options.matchmaking is not None:
        from marl.league.matchmaking import parse_matchmaker

        parse_matchmaker(options.matchmaking)
    return Plan(run_config, _folder(options.out), "workers" not in values, options.print_config)


def _pick(values: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {name: values[name] for name in hints(kind) if name in values}


def _as_meant(flag: Flag, value: Any) -> Any:
    """The forms that flags and TOML need for None, and for a list or a mapping in one word."""
    if flag.is_list and isinstance(value, tuple) and flag.name != "env_arg":
        words = [word for item in value for word in item.strip("[]").split(",") if word]
        if words and all("=" in word for word in words):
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
    supplied |= {"dqn.exploration.epsilon"} if "epsilon" in given else set()
    if missing := [name for name in config.unstored if name not in supplied]:
        raise SettingsError(
            f"{given['config']} is from a run whose {', '.join(missing)} could not be stored as "
            "TOML. Give a replacement here, start the run from Python, or delete the file's "
            "`unstored` line to do without"
        )


def _algorithm(algo: str, preset: str | None, steps: int, values: Mapping[str, Any]) -> Algorithm:
    own = _algorithm_flags(algo)
    for name in [name for name in values if name not in own]:
        if owners := [other for other in ALGORITHMS if name in _algorithm_flags(other)]:
            raise SettingsError(
                f"{spelled(name)} is a setting of {' and '.join(owners)}, but the algorithm is "
                f"{algo}; leave it out, or use --algo {owners[0]}"
            )
    kind = ALGORITHMS[algo]
    settings = _pick(values, kind)
    if kind is DQN:
        exploration = {key: values[name] for key, name in EXPLORATION.items() if name in values}
        settings["exploration"] = EpsilonGreedy(**exploration)
    if preset is None:
        return kind(**settings)
    if kind is not PPO:
        raise SettingsError(f"--preset {preset} is for ppo, but the algorithm is {algo}")
    return PPO.regularised(max(steps, 1), **settings)


def _folder(out: str | None) -> Path | None:
    if out is not None and (not out.strip() or any(character < " " for character in out)):
        raise SettingsError(
            f"out must name a folder, not {out!r}; in TOML, put a path with \\ in single quotes"
        )
    return None if out is None else Path(out).expanduser()
