"""The `marl` command. Nothing heavy is imported until the arguments have been checked."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from marl import __version__
from marl.errors import MarlError, SettingsError, error_text, print_warning

__all__ = ["main"]

_COMMANDS = {
    "train": ("train", "ENV", "Train policies on an env."),
    "league": ("train", "ENV", "Train by self-play against a pool of past snapshots."),
    "sweep": ("sweep", "ENV...", "Train over seeds and a grid of settings, on all cores."),
    "resume": ("train", "DIR", "Carry on from a run's newest checkpoint."),
    "record": ("record", "ENV", "Keep the games of a bot or a run on disk."),
    "imitate": ("imitate", "DIR", "Fit a policy to recorded games."),
    "eval": ("measure", "DIR", "Play a run's policies, and print returns and win rates."),
    "tournament": ("measure", "DIR...", "Rate runs, their snapshots and bots against each other."),
    "exploit": ("measure", "DIR", "Find what a best response earns against a run."),
    "play": ("play", "DIR", "Play a turn-based game against a run, in the terminal."),
    "render": ("playing", "DIR", "Write a GIF of a run's policies at play."),
    "report": ("inspecting", "DIR...", "Compare runs: one HTML page, figures and tables."),
    "export": ("playing", "DIR", "Write a policy as an ONNX file."),
    "check": ("inspecting", "ENV", "Test that an env keeps the lifecycle rules."),
    "envs": ("inspecting", "", "List the registered env ids."),
}
"""Each one's module, its arguments, and what it does."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if it failed, 2 for a usage error, or 128 + a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = print_warning
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        except MarlError as error:
            print(error_text(error), file=sys.stderr)
            return 2 if isinstance(error, SettingsError) else 1
        except KeyboardInterrupt:
            print("marl: interrupted", file=sys.stderr)
            return 130
        except BrokenPipeError:
            # As in `marl envs | head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except OSError as error:
            if error.filename is None:
                raise
            print(f"marl: error: cannot use {error.filename}: {error.strerror}", file=sys.stderr)
            return 1


def _dispatch(argv: list[str]) -> int:
    match argv:
        case []:
            print(_usage(), file=sys.stderr)
            return 2
        case ["--version" | "-V", *_]:
            print(f"marl {__version__}")
            return 0
        case ["help", command] if command in _COMMANDS:
            argv = [command, "--help"]
        case ["--help" | "-h" | "help", *_]:
            print(_usage())
            return 0
    command, *arguments = argv
    if command not in _COMMANDS:
        from marl.settings.base import suggestion

        hint = suggestion(command, [*_COMMANDS, "--help", "--version"])
        hint = hint or f"; the commands are {', '.join(_COMMANDS)}"
        raise SettingsError(f"unknown command {command!r}{hint}")

    from marl.cli.flags import HelpShown

    try:
        status = _run(command, arguments)
    except HelpShown:
        status = 0
    sys.stdout.flush()
    return status


def _run(command: str, argv: list[str]) -> int:
    module = f"marl.cli.{_COMMANDS[command][0]}"
    # These have the flags of a net or an algorithm too, so they parse for themselves.
    if command in ("train", "league", "sweep", "imitate"):
        return int(importlib.import_module(module).main(command, argv))
    options = importlib.import_module("marl.cli.commands").read(command, argv)
    return int(getattr(importlib.import_module(module), f"run_{command}")(options))


def _usage() -> str:
    lines = [f"  {f'{name} {takes}':<20}{does}" for name, (_, takes, does) in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: marl COMMAND [OPTIONS]\n",
            "Multi-agent RL for envs whose agents are born, die and come back.\n",
            *lines,
            "\n`marl COMMAND --help` lists a command's options, and `marl --version` the version.",
        ]
    )
