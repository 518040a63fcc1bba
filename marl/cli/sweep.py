"""marl sweep: its flags as the arguments of `marl.sweep`."""

import inspect
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from marl.cli.flags import Flag, env_value, flags_of, parse, unknown_flag
from marl.cli.train import deciding_parser, exit_status, flat_setting, training_flags
from marl.errors import SettingsError
from marl.runs.config_reading import ConfigFile
from marl.settings.base import Settings, Whole, split_at_commas
from marl.settings.run import Some

_NOT_PASSED_ON = ("env", "out", "seed", "print_config")
_REFUSALS = {
    "--seed": "marl sweep takes no --seed; give --seeds instead",
    "--print-config": "marl sweep takes no --print-config; give it to `marl train`",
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
    trust: bool = False
    """Import and call the code that unfinished runs from elsewhere name, to carry them on."""


def read_arguments(argv: Sequence[str]) -> dict[str, Any]:
    parser = deciding_parser()
    parser.add_argument("--vary", action="append", default=[])
    first = parser.parse_known_args(argv)[0]
    axes = _axes(first.vary)
    files = filter(None, axes.get("config", [first.config]))
    algos = [*axes.get("algo", [first.algo]), *(ConfigFile.read(_bare(f)).algo for f in files)]
    groups = training_flags(True, *dict.fromkeys(map(_bare, filter(None, algos))))
    groups[""] |= training_flags(False)[""]
    flags = {name: flag for group in groups.values() for name, flag in group.items()}
    passed_on = {
        title or "training": {name: group[name] for name in group if name not in _NOT_PASSED_ON}
        for title, group in groups.items()
    }
    flags |= (own := flags_of(SweepOptions))
    typed = parse(
        "sweep", inspect.getdoc(SweepOptions) or "", {"": own} | passed_on, argv, _REFUSALS
    )
    envs = typed.pop("envs", [])
    if not typed.get("out", "").strip():
        raise SettingsError("marl sweep needs --out DIR, where running it again finds its runs")
    arguments = dict(flat_setting(flags[name], typed[name]) for name in typed if name != "vary")
    vary = {key: dict(_labelled(key, text, flags) for text in axes[key]) for key in axes}
    return arguments | {"env": envs, "vary": vary}


def _axes(texts: Sequence[str]) -> dict[str, list[str]]:
    axes = {}
    for text in texts:
        key, _, listed = text.partition("=")
        name, dot, argument = key.strip().partition(".")
        name = name.lstrip("-").replace("-", "_").replace("env_args", "env_arg")
        key, values = name + dot + argument, split_at_commas(listed)
        if not key or not all(values):
            raise SettingsError(f"--vary takes KEY=VALUE,VALUE,..., not {text!r}")
        if key in axes:
            raise SettingsError(f"{key} is given twice; put all its values in one --vary")
        axes[key] = values
    return axes


def _bare(text: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text)


def _labelled(key: str, text: str, flags: Mapping[str, Flag]) -> tuple[str, Any]:
    """A varied value, under the text that was typed for it."""
    if "." in key:  # An env's argument is TOML, where quotes make a string.
        return text, env_value(text)
    if key not in flags:
        raise unknown_flag("sweep", f"--{key.replace('_', '-')}", flags)
    flag, text = flags[key], _bare(text)
    if flag.is_switch:
        return text, {"true": True, "false": False}.get(text.lower(), text)
    return text, flat_setting(flag, [text] if flag.item else text)[1]


def main(command: str, argv: Sequence[str]) -> int:
    arguments = read_arguments(argv)

    from marl.cli.output import show
    from marl.runs.sweep import sweep

    try:
        rows = sweep(**arguments, progress=True)
    except (KeyboardInterrupt, SystemExit) as stop:
        print("Stopped. Run the same command again to finish the sweep.", file=sys.stderr)
        return exit_status(stop)
    out = arguments["out"].rstrip("/")
    show(f"Wrote {out}/results.csv. Next: marl report {shlex.quote(out)}")
    if failed := [row for row in rows if row["status"] == "failed"]:
        print(
            f"marl: error: {len(failed)} of {len(rows)} runs failed, as in {out}/"
            f"{failed[0]['run']}.log: {failed[0]['error']}\nThe same command tries them again.",
            file=sys.stderr,
        )
    return 1 if failed else 0
