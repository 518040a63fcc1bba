"""From a sweep's command line to a checked command line for each of its runs."""

import hashlib
import inspect
import itertools
import math
import re
import tomllib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from marl.cli.flags import Flag, flags_of, parse, spelled
from marl.cli.plan import Plan
from marl.errors import SettingsError
from marl.settings.base import Settings, Whole
from marl.settings.run import Some

MAX_RUNS = 10_000
_CHOSEN = "(chosen for the game)"
_ENV_ARG = re.compile(r"env[_-]args?\.(.+)")
_REFUSED = {
    "seed": "give --seeds instead",
    "print_config": "give it to `marl train`",
    "out": "each run gets a folder under --out",
}


@dataclass(frozen=True)
class SweepOptions(Settings):
    """Train a run for each seed and each combination of the varied settings, several at a time.

    Every flag of `marl train`, or with --league of `marl league`, is passed on to the runs. Run
    the same command again to finish what is missing.
    """

    envs: tuple[str, ...] = ()
    """One env or several, named as for `marl train`."""
    _: KW_ONLY
    out: str | None = None
    """The sweep's folder, which gets the runs and results.csv. Required."""
    seeds: tuple[Whole, ...] = (0, 1, 2, 3, 4)
    """The seeds of each combination."""
    vary: tuple[str, ...] = ()
    """A flag and its values, as in lr=1e-3,3e-4 or algo=ppo,dqn or hidden=[64],[64,64]. The
    key env_arg.NAME varies a setting of the env."""
    league: bool = False
    """Train leagues."""
    jobs: Some | None = None
    """Runs at a time. By default as many as fit the cores."""


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    name: str
    """Its folder, inside the sweep's."""
    env: str
    varied: dict[str, str]
    seed: int
    argv: list[str]
    """The `marl` command that starts it, less --out."""
    settings: dict[str, str]
    """All that it resolved to, by dotted name."""
    steps: int
    cores: int


@dataclass(frozen=True)
class Grid:
    out: Path
    jobs: int | None
    trials: list[Trial]


def read_grid(argv: Sequence[str], read: Callable[[str, Sequence[str]], Any]) -> Grid:
    """`read` parses the command line of a run, so a sweep takes whatever a run does."""
    flags = flags_of(SweepOptions)
    own, shared = _split(argv, flags)
    given = parse("sweep", inspect.getdoc(SweepOptions) or "", {"": flags}, own)
    if "seeds" in given:
        given["seeds"] = [seed for word in given["seeds"] for seed in _values(word.strip("[]"))]
    options = SweepOptions(**given)
    if not options.out or not options.out.strip():
        raise SettingsError("marl sweep needs --out DIR, where running it again finds its runs")
    if not options.seeds or len(set(options.seeds)) < len(options.seeds):
        raise SettingsError(f"--seeds takes one or more different seeds, not {options.seeds}")
    axes = _axes(options, shared)
    if (count := len(options.seeds) * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise SettingsError(f"this sweep has {count:,} runs, and the most is {MAX_RUNS:,}")
    command = "league" if options.league else "train"
    combinations: dict[str, list[Trial]] = {}
    for values in itertools.product(*axes.values()):
        trials = _trials(command, dict(zip(axes, values, strict=True)), shared, options, read)
        if (same := combinations.setdefault(str(trials[0].settings), trials)) is not trials:
            raise SettingsError(
                f"{_words(same[0].varied)} and {_words(trials[0].varied)} are the same settings"
            )
    # Seed by seed, so that a sweep that is under way already compares every combination.
    by_seed = zip(*combinations.values(), strict=True)
    return Grid(Path(options.out).expanduser(), options.jobs, [t for row in by_seed for t in row])


def _split(argv: Sequence[str], flags: Mapping[str, Flag]) -> tuple[list[str], list[str]]:
    """The words that are the sweep's own, with the envs first, and those for its runs."""
    chunks: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("--") or word == "-h":
            chunks.append([])
        chunks[-1].append(word)
    envs, own, shared = chunks[0], list[str](), list[str]()
    for chunk in chunks[1:]:
        name = _name(chunk[0])
        flag = flags.get(name.removeprefix("no_"))
        if name in ("help", "h") or (flag and not flag.positional):
            taken = 1 if "=" in chunk[0] or not flag or flag.is_switch else 2
            taken = len(chunk) if name == "seeds" else taken
            own += chunk[:taken]
            envs += chunk[taken:]
        elif name in _REFUSED:
            raise SettingsError(f"marl sweep takes no {spelled(name)}; {_REFUSED[name]}")
        else:
            shared += chunk
    return envs + own, shared


def _name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].strip().replace("-", "_")


def _axes(options: SweepOptions, shared: Sequence[str]) -> dict[str, list[str]]:
    fixed = {_name(word).removeprefix("no_") for word in shared if word.startswith("--")}
    axes: dict[str, list[str]] = {}
    for text in options.vary:
        key, _, listed = text.partition("=")
        argument = _ENV_ARG.fullmatch(key.strip())
        key, values = f"env_arg.{argument[1]}" if argument else _name(key), _values(listed)
        if not key or not all(values):
            raise SettingsError(f"--vary takes KEY=VALUE,VALUE,..., not {text!r}")
        if key in _REFUSED:
            raise SettingsError(f"{key} cannot be varied; {_REFUSED[key]}")
        if key in axes or (key in fixed and key not in ("assign", "teams", "env_arg")):
            raise SettingsError(f"{key} is given twice; put all its values in one --vary")
        # An env's argument is TOML, where quotes make a string.
        axes[key] = (
            values if argument else [re.sub(r"""^(["'])(.*)\1$""", r"\2", v) for v in values]
        )
    envs = list(dict.fromkeys([*options.envs, *axes.pop("env", ())]))
    return ({"env": envs} if envs else {}) | dict(sorted(axes.items()))


def _values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes, as in linear(1,0,2M)."""
    values, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _trials(
    command: str,
    varied: dict[str, str],
    shared: Sequence[str],
    options: SweepOptions,
    read: Callable[[str, Sequence[str]], Any],
) -> list[Trial]:
    from marl.runs.config_file import config_text  # This imports numpy, which --help need not.

    argv = [*([varied["env"]] if "env" in varied else []), *shared]
    argv += [_flag(key, value) for key, value in varied.items() if key != "env"]
    try:
        plan: Plan = read(command, argv)
    except SettingsError as error:
        raise SettingsError(f"with {_words(varied)}: {error}" if varied else str(error)) from None
    run = plan.run_config.run
    if plan.choose_workers and not run.worker_restarts:
        argv.append("--workers=0")  # The cores go to other runs.
    settings = _flat(tomllib.loads(config_text(plan.run_config)))
    if plan.choose_method:  # The plan holds PPO until the run itself has looked at the game.
        settings |= {name: _CHOSEN for name in ("algo", "num_envs") if name not in plan.given}
        if "mains" in varied and "matchmaking" not in plan.given:
            warnings.warn(
                "the matchmaking that is chosen for a game may differ between one main and "
                "several; give --matchmaking to vary mains alone",
                stacklevel=1,
            )
    folder = "/".join(_folder_name(key, value) for key, value in varied.items())
    return [
        Trial(
            f"{folder}/seed={seed}".lstrip("/"),
            plan.run_config.env,
            varied,
            seed,
            [command, *argv, f"--seed={seed}"],
            settings | {"seed": str(seed)},
            run.steps,
            max(run.ranks * run.threads, run.workers),
        )
        for seed in options.seeds
    ]


def _flag(key: str, value: str) -> str:
    if key.startswith("env_arg."):
        return f"--env-arg={key.removeprefix('env_arg.')}={value}"
    if value.lower() in ("true", "false"):
        return spelled(key if value.lower() == "true" else f"no_{key}")
    return f"{spelled(key)}={value}"


def _words(varied: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in varied.items())


def _folder_name(key: str, value: str) -> str:
    """Safe on any file system. It depends on nothing else, so that a sweep can gain values."""
    text = f"{key}={value}"
    safe = re.sub(r"[^a-z0-9=._+-]+", "-", f"{key[:30]}={value[-30:]}".lower()).strip(".-")
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
    return safe if safe == text else f"{safe}-{digest}"


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        nested = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if nested else {prefix + key: repr(value)}
    return flat
