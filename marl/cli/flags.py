"""Flags from the fields of Settings classes. Values stay text, which those classes convert."""

import argparse
import dataclasses
import functools
import os
import re
import tomllib
import typing
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import docstring_parser

from marl.errors import SettingsError
from marl.settings.base import alternatives, hints, spelled, split_at_commas, suggestion
from marl.settings.per_world import parse_per_world

_REPEATED = {
    "env_arg": "KEY=VALUE",
    "assign": "PATTERN=NAME",
    "teams": "PATTERN=NAME",
    "targets": "[PART=]LIST",
    "vary": "KEY=A,B,...",
}
_METAVARS = {
    "env": "ENV",
    "envs": "ENV",
    "as_": "AGENT",
    "run": "DIR",
    "runs": "DIR",
    "out": "PATH",
    "save": "DIR",
    "config": "FILE.toml",
    "algo": "NAME",
    "mask": "KEY",
    "net": "FILE.py:NAME",
    "against": "PLAYER",
    "player": "PLAYER",
    "candidates": "PLAYER",
    "folder": "DIR",
    "record": "DIR",
    "outcome": "FILE.py:NAME",
    "opponents": "PLAYER",
    "checkpoint_every": "SECONDS",
    "timeout": "SECONDS",
}


class HelpShown(Exception):
    """The parser has printed help, and nothing is left to do."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(message)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown


@dataclass(frozen=True)
class Flag:
    name: str
    hint: Any
    default: str
    """As a user would type it. Empty if there is nothing to show."""
    help: str
    positional: bool = False

    @property
    def choices(self) -> list[Any]:
        return alternatives(self.hint)

    @property
    def is_switch(self) -> bool:
        return bool in self.choices

    @property
    def item(self) -> Any:
        """The type of a list's items. None if the flag takes no list."""
        lists = (c for c in self.choices if typing.get_origin(c) in (tuple, list, Sequence))
        return next((alternatives(typing.get_args(choice)[0])[0] for choice in lists), None)


def flags_of(kind: type, defaults: Any = None) -> dict[str, Flag]:
    """A flag for each field that text can spell. Fields that are not keyword-only have no --."""
    flags = {}
    docs = ChainMap(*map(_field_docs, filter(dataclasses.is_dataclass, kind.__mro__)))
    for field in dataclasses.fields(kind):
        name, hint = field.name, hints(kind)[field.name]
        origins = {typing.get_origin(choice) or choice for choice in alternatives(hint)}
        if origins - {Callable, type(None)} and not dataclasses.is_dataclass(hint):
            default = _typed(getattr(defaults, name, field.default))
            flags[name] = Flag(name, hint, default, docs.get(name, ""), not field.kw_only)
    return flags


def parse(
    command: str,
    about: str,
    groups: Mapping[str, Mapping[str, Flag]],
    argv: Sequence[str],
    refusals: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Only the values that were typed, since a typed default must still override a config file.

    The group "" is listed without a heading. `refusals` are the errors for flags of other commands.
    """
    flags = {name: flag for group in groups.values() for name, flag in group.items()}
    positional = [_metavar(f) + "..." * bool(f.item) for f in flags.values() if f.positional]
    parser = Parser(
        usage=" ".join(["marl", command, *positional, "[OPTIONS]"]),
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for title, group in groups.items():
        for_group = parser.add_argument_group(f"{title} options") if title else parser
        for flag in group.values():
            name = flag.name if flag.positional else spelled(flag.name)
            for_group.add_argument(name, **_declaration(flag))
    lists = {spelled(name) for name, flag in flags.items() if flag.item}
    words = [part for word in argv for part in _as_declared(word, lists)]
    typed, unknown = parser.parse_known_intermixed_args(words)
    for word in [word.partition("=")[0] for word in unknown if word.startswith("--")]:
        refusal = (refusals or {}).get(word)
        raise SettingsError(refusal) if refusal else unknown_flag(command, word, flags)
    if unknown:
        raise SettingsError(f"marl {command} does not take {unknown[0]!r}; see --help")
    return vars(typed)


def _as_declared(word: str, lists: Collection[str]) -> list[str]:
    """`--num_envs` is `--num-envs`, and more items may follow `--hidden=8`."""
    if not word.startswith("--"):
        return [word]
    flag, equals, value = word.partition("=")
    flag = flag.replace("_", "-")
    return [flag, value] if equals and flag in lists else [flag + equals + value]


def unknown_flag(command: str, word: str, flags: Mapping[str, Flag]) -> SettingsError:
    known = [spelled(name) for name, flag in flags.items() if not flag.positional]
    known += [spelled(f"no_{name}") for name, flag in flags.items() if flag.is_switch]
    longer = [name for name in known if name.startswith(word)]
    hint = suggestion(word[2:], [name[2:] for name in longer or known]).replace(" '", " '--")
    return SettingsError(
        f"marl {command} has no flag {word}{hint or f'; see marl {command} --help'}"
    )


def _declaration(flag: Flag) -> dict[str, Any]:
    note = f" (default: {flag.default})" if flag.default else ""
    how: dict[str, Any] = {"metavar": _metavar(flag)}
    if flag.is_switch:
        how = {"action": argparse.BooleanOptionalAction}
    elif flag.name in _REPEATED:
        how["action"], note = "append", " (repeatable)"
    elif flag.item:  # `--log-infos a --log-infos b` means both, but `--hidden` twice the last.
        how |= {"nargs": "*", "action": "extend" if flag.item is str else "store"}
    elif flag.positional:
        how["nargs"] = "?"
    how |= {} if flag.positional else {"dest": flag.name}
    return how | {"help": (flag.help + note).strip().replace("%", "%%")}


def _metavar(flag: Flag) -> str:
    if known := (_METAVARS | _REPEATED).get(flag.name):
        return known
    first = flag.choices[0]
    if typing.get_origin(first) is Literal:
        return "{" + ",".join(map(str, typing.get_args(first))) + "}"
    return {int: "N", float: "X"}.get(flag.item or first, "TEXT")


def pairs(name: str, texts: Iterable[str]) -> dict[str, str]:
    found = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise SettingsError(f"{spelled(name)} takes {_REPEATED[name]}, not {text!r}")
        found[key.strip()] = value.strip()
    return found


def list_items(typed: Sequence[str]) -> list[str]:
    """`a b`, `a,b` and `[a, b]` are the same list. Other brackets, as in `red_[01]`, are text."""
    if re.fullmatch(r"\[[^][]*\]", joined := ",".join(typed)):
        typed = [joined[1:-1]]
    parts = ([word] if os.path.exists(word) else split_at_commas(word) for word in typed)
    return [item for part in parts for item in part if item]


def env_args(texts: Iterable[str]) -> dict[str, Any]:
    return {key: env_value(text) for key, text in pairs("env_arg", texts).items()}


def env_value(text: str) -> Any:
    # As a string, "False" would count as true.
    constants = {"True": True, "False": False, "None": None}
    if text in constants:
        return constants[text]
    try:
        # Inside braces, so that TOML cannot take the end of `3#a` for a comment.
        (value,) = tomllib.loads(f"row = {{value = {text}}}")["row"].values()
    except (ValueError, RecursionError):
        value = text
    return parse_per_world(value if isinstance(value, int | float | str | list | dict) else text)


def _typed(value: Any) -> str:
    if value is None or value is dataclasses.MISSING:
        return ""
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


@functools.cache
def _field_docs(kind: type) -> dict[str, str]:
    """From the string under each of a class's own fields, or its docstring's list of attributes."""
    try:
        fields = docstring_parser.parse_from_object(kind).params
    except (TypeError, SyntaxError):  # A class from a prompt has no source to read.
        return {}
    return {field.arg_name: " ".join((field.description or "").split()) for field in fields}
