"""marl train, marl league and marl resume."""

import contextlib
import dataclasses
import inspect
import io
import re
import shlex
import sys
import typing
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl.algorithms import PATHS, find_algorithm, table_of
from marl.algorithms.base import Algorithm
from marl.cli.commands import OnEnv, Resume
from marl.cli.flags import Flag, Parser, env_args, flags_of, list_items, pairs, parse
from marl.errors import MarlError, SettingsError
from marl.runs.config_reading import EXPLORATION, ConfigFile, explores, takes_code
from marl.runs.plan import (
    COMMON_ALGORITHMS,
    LEAGUE_ONLY,
    Plan,
    Preset,
    default_exploration,
    make_plan,
)
from marl.settings.base import hints, spelled
from marl.settings.exploration import EpsilonGreedy
from marl.settings.net import Net, own_net
from marl.settings.run import LeagueSettings, RunSettings

# Numpy and torch are imported within functions, so that --help and refusals are quick.
if TYPE_CHECKING:
    from marl.league.league import League
    from marl.training.trainer import Trainer

LEAGUE_REFUSALS = {
    flag: f"{flag} is a flag of `marl league`, not of `marl train`"
    for flag in map(spelled, LEAGUE_ONLY)
}


@dataclass(frozen=True)
class TrainOptions(OnEnv):
    """Train policies on an env. Numbers may be written as 2M, 1e6 or 1_000_000."""

    env: str = ""
    """A registry id, a module, "package.module:name" or "path/file.py:name"."""
    _: KW_ONLY
    algo: str = "ppo"
    """The learning algorithm: a built-in one, or your own as file.py:Name. With --help, its
    settings are listed too."""
    net: str | None = None
    """Your own marl.Network class, encoder or marl.Net, as file.py:Name."""
    preset: Preset | None = None
    """PPO for self-play that converges, as in poker. Its schedules span --steps."""
    out: str | None = None
    """The run's folder. By default a new one under runs/."""
    config: str | None = None
    """A file of settings, such as a run's config.toml. Flags override it."""
    print_config: bool = False
    """Print the resolved settings as TOML, and stop."""
    assign: tuple[str, ...] = ()
    """Give agents whose id matches a glob pattern to a policy. By default red_3 goes to red."""
    teams: tuple[str, ...] = ()
    """Put agents whose id matches a glob pattern in a team. By default red_3 is in red."""


@dataclass(frozen=True, kw_only=True)
class LeagueOptions(TrainOptions):
    """Train by self-play against a pool of snapshots. Numbers may be written as 2M or 1e6."""

    algo: str = "ppo"
    """The learning algorithm: a built-in one, or your own as file.py:Name. With --help, its
    settings are listed too. Without it, one is chosen for the game."""
    matchmaking: str | None = None
    """Whom the mains play: latest, lookahead, fixed, uniform, recent(N), pfsp, pfsp-variance,
    equilibrium, forgotten or mains, or a mix such as "latest:0.5,pfsp:0.5". By default a mix is
    chosen for the game, which --print-config shows."""
    opponents: tuple[str, ...] = ()
    """Fixed players to train against too: random, the env's bots, file.py:name, runs or
    snapshots."""


# Flags


def training_flags(league: bool, *algos: str) -> dict[str, dict[str, Flag]]:
    """By the heading that --help lists them under. `algos` add their own flags."""
    run = flags_of(RunSettings)
    run["workers"] = dataclasses.replace(run["workers"], default="chosen by timing the env")
    run["num_envs"] = dataclasses.replace(run["num_envs"], default="auto")
    options = flags_of(LeagueOptions if league else TrainOptions)
    names = f"a built-in one ({', '.join(PATHS)})"
    help_text = options["algo"].help.replace("a built-in one", names)
    options["algo"] = dataclasses.replace(options["algo"], help=help_text)
    if league:
        del options["assign"]
    groups = {"": options, "run": run} | ({"league": flags_of(LeagueSettings)} if league else {})
    net = flags_of(Net, find_algorithm(algos[0] if algos else "ppo").default_net)
    taken = {*hints(LeagueOptions), *run, *hints(LeagueSettings), *net}
    for algo in algos:
        if clashes := [name for name in hints(find_algorithm(algo)) if name in taken]:
            raise SettingsError(
                f"{algo} has a field {clashes[0]}, but {spelled(clashes[0])} is a flag already; "
                "rename the field"
            )
    return groups | {"algorithm": _algorithm_flags(algos), "net": net}


def _algorithm_flags(chosen: Sequence[str]) -> dict[str, Flag]:
    """Those of the chosen and the common algorithms. A flag that several have is listed once."""
    listed = [*(algo for algo in chosen if algo.lower() not in COMMON_ALGORITHMS)]
    listed += COMMON_ALGORITHMS
    owners: dict[str, dict[str, Flag]] = {}
    for algo in listed:
        for name, flag in _own_flags(find_algorithm(algo)).items():
            owners.setdefault(name, {})[table_of(algo)] = flag
    merged = {}
    for name, flags in owners.items():
        first = next(iter(flags.values()))
        only = "" if len(flags) == len(listed) else f"[{', '.join(flags)}] "
        default = first.default
        if any(flag.default != default for flag in flags.values()):
            default = ", ".join(f"{algo} {f.default}" for algo, f in flags.items() if f.default)
        merged[name] = Flag(name, first.hint, default, only + first.help)
    return merged


def _own_flags(kind: type[Algorithm]) -> dict[str, Flag]:
    flags = flags_of(kind)
    for name, hint in hints(kind).items():
        if takes_code(hint) and name not in flags and name not in hints(Algorithm):
            flags[name] = Flag(name, str, "", "A function or a class, as file.py:Name.")
    if explores(kind):
        exploring = flags_of(EpsilonGreedy, default_exploration(kind))
        flags |= {EXPLORATION[key]: flag for key, flag in exploring.items()}
    return flags


def deciding_parser() -> Parser:
    """For the flags that are read first, since they decide which others there are."""
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--algo")
    parser.add_argument("--config")
    return parser


def flat_setting(flag: Flag, typed: Any) -> tuple[str, Any]:
    """A flag's words as the name and the value that `make_plan` takes."""
    if flag.name == "env_arg":
        return "env_args", env_args(typed)
    if flag.name == "targets" and len(typed) == 1 and "=" not in typed[0]:
        return flag.name, typed[0]
    if flag.name in ("assign", "teams", "targets"):
        return flag.name, pairs(flag.name, typed)
    if not flag.item:
        return flag.name, typed
    words = list_items(typed)
    takes_mapping = any(typing.get_origin(choice) is dict for choice in flag.choices)
    if takes_mapping and words and all("=" in word for word in words):
        return flag.name, dict(word.split("=", 1) for word in words)
    return flag.name, words


def read_plan(command: str, argv: Sequence[str]) -> tuple[Plan, bool]:
    """The checked plan, and whether it is only to be printed."""
    league, first = command == "league", deciding_parser().parse_known_args(argv)[0]
    file = None if first.config is None else ConfigFile.read(first.config)
    groups = training_flags(league, first.algo or (file and file.algo) or "ppo")
    about = inspect.getdoc(LeagueOptions if league else TrainOptions) or ""
    refusals = {"--assign": "a league has no --assign; give --teams"} | LEAGUE_REFUSALS
    typed = parse(command, about, groups, argv, refusals)
    flags = {name: flag for group in groups.values() for name, flag in group.items()}
    given = dict(flat_setting(flags[name], value) for name, value in typed.items())
    print_only = given.pop("print_config", False)
    plan = make_plan(given | {"config": file}, league)
    if plan.run_config.matchmaking is not None:
        from marl.league.matchmaking import parse_matchmaker

        parse_matchmaker(plan.run_config.matchmaking)
    return plan, print_only


# Training


def main(command: str, argv: Sequence[str]) -> int:
    plan, print_only = read_plan(command, argv)
    if print_only:
        _print_config(plan)
        return 0

    from marl.runs.run_folder import check_unused
    from marl.worlds import EnvSource

    # A used folder and a mistyped env are refused before the wait for torch.
    config, out = plan.run_config, plan.arguments.get("out")
    if out is not None:
        check_unused(out)
    source = EnvSource(config.env, config.env_args, config.mask)

    import marl
    from marl.distributed.ranks import torchrun_size

    if torchrun_size() > 1 and out is None:
        raise SettingsError("under torchrun, give --out, so that the ranks agree on a folder")
    kind = marl.League if config.league else marl.Trainer
    with contextlib.nullcontext(out) if out else fresh_folder(source.name) as folder:
        arguments: dict[str, Any] = {**plan.arguments, "env": source, "out": folder}
        with kind(**arguments) as trainer:
            return _drive(trainer, folder)


def run_resume(options: Resume) -> int:
    from marl.cli.output import show
    from marl.distributed.ranks import first_on_machine
    from marl.league.league import League
    from marl.runs.checkpoint_files import read_checkpoint
    from marl.training.trainer import Trainer

    folder = Path(options.run).expanduser()
    with warnings.catch_warnings(action="ignore"):  # Resuming gives them again.
        kind = Trainer if read_checkpoint(folder).run_config["league"] is None else League
    changes = options.pick("ranks", "workers", "device", "trust")
    changes["net"] = options.net and own_net(options.net)
    with kind.resume(folder, **{k: v for k, v in changes.items() if v is not None}) as trainer:
        if options.steps is None and trainer.steps >= trainer.target:
            if first_on_machine():
                show(
                    f"{folder} has reached its target, with {trainer.steps:,} decisions. "
                    "Give --steps N to train for N more."
                )
            return 0
        if first_on_machine():
            show(f"Resuming {folder} at {trainer.steps:,} decisions")
        return _drive(trainer, folder, options.steps)


def _drive(trainer: "Trainer", folder: Path, steps: int | None = None) -> int:
    """Train for `steps` more decisions, or up to the trainer's target, and say how it went."""
    from marl.cli.output import show
    from marl.distributed.ranks import first_on_machine
    from marl.league.league import League

    if not first_on_machine():
        trainer.train(steps)
        return 0
    quoted = shlex.quote(str(folder))
    try:
        trainer.train(steps, progress=True)
    except (KeyboardInterrupt, SystemExit) as stop:
        print(
            f"Stopped at {trainer.steps:,} of {trainer.target:,} decisions. "
            f"To carry on from the last checkpoint:\n  marl resume {quoted}",
            file=sys.stderr,
        )
        return exit_status(stop)
    if isinstance(trainer, League):
        _summarise(trainer)
    show(f"Saved {trainer.steps:,} decisions in {folder}. Next: marl eval {quoted}")
    return 0


def exit_status(stop: KeyboardInterrupt | SystemExit) -> int:
    """Never 0, since the work was cut short."""
    if isinstance(stop, KeyboardInterrupt):
        return 130
    return stop.code if isinstance(stop.code, int) and stop.code else 1


def _summarise(league: "League") -> None:
    from marl.cli.output import ratings_table, show
    from marl.report.leaders import leaders
    from marl.terminal import table

    ratings, strength = league.ratings(), league.strength
    if strength.history:
        show("", f"{strength.title}:", table(*strength.table()))
    if strength.history or not league.no_winner:
        show("", *strength.findings(ratings))
    if listed := leaders(league._scheme.pool, ratings):
        show("", ratings_table(listed), "")
    elif league.pairings:
        show("", *str(league.pairings).splitlines(), "")
    elif league.no_winner:
        show("", f"There are returns but no ratings, as {league.no_winner}.", "")
    store, stats = league.store, league.store.stats
    show(
        f"Pool: {len(store):,} snapshots, at most {store.capacity:,} in memory. "
        f"Store: {stats.loads:,} loads, {stats.hits:,} hits, {stats.writes:,} writes."
    )


def _print_config(plan: Plan) -> None:
    from marl.cli.output import stdout_kept_clean
    from marl.league.planned_config import planned_config
    from marl.runs.config_file import config_text

    config, given = plan.run_config, plan.arguments
    try:
        with stdout_kept_clean():
            config = planned_config(plan)
    except MarlError as error:
        warnings.warn(f"nothing can be chosen for the env: {error}", stacklevel=1)
    text = config_text(config)
    if "workers" not in given:  # Given back, the file must leave that choice open too.
        text = re.sub(r"(?m)^workers = 0\n", "", text, count=1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As TOML is, in any locale.
    print(text, end="")


@contextlib.contextmanager
def fresh_folder(env: str) -> Iterator[Path]:
    """Made at once, so that runs started together differ, and removed if it stays empty."""
    from marl.runs.run_folder import numbered_folder

    stem = re.sub(r"[^\w-]+", "-", re.split(r"[/\\]", env)[-1]).strip("-")[-60:] or "run"
    had_parent, folder = Path("runs").exists(), numbered_folder(Path("runs"), stem)
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()
            if not had_parent:
                folder.parent.rmdir()
