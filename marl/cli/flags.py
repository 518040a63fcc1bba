"""Flags from the fields of Settings classes. Values stay text, which those classes convert."""

import dataclasses
import functools
import tomllib
import types
import typing
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import docstring_parser

from marl.errors import SettingsError
from marl.settings.base import hints, suggestion
from marl.settings.per_world import parse_per_world

_REPEATED = {
    "env_arg": "KEY=VALUE",
    "assign": "PATTERN=NAME",
    "teams": "PATTERN=NAME",
    "vary": "KEY=A,B,...",
}
_ADDING = ("--log-infos", "--eval-against")
_METAVARS = {
    "env": "ENV",
    "as_": "AGENT",
    "run": "DIR",
    "runs": "DIR [DIR ...]",
    "envs": "ENV [ENV ...]",
    "out": "PATH",
    "save": "DIR",
    "config": "FILE.toml",
    "algo": "NAME",
    "mask": "KEY",
    "net": "FILE.py:NAME",
    "checkpoint_every": "SECONDS",
    "timeout": "SECONDS",
}


class Finished(Exception):
    """The parser has printed help or an error, and nothing is left to do."""

    def __init__(self, status: int) -> None:
        self.status = status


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
    def is_list(self) -> bool:
        return any(typing.get_origin(choice) in (tuple, list, Sequence) for choice in self.choices)


def spelled(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")


def flags_of(kind: type, defaults: Any = None) -> dict[str, Flag]:
    """A flag for each field that text can spell. Fields that are not keyword-only have no --."""
    flags = {}
    docs = ChainMap(*map(_field_docs, filter(dataclasses.is_dataclass, kind.__mro__)))
    for field in dataclasses.fields(kind):
        hint = hints(kind)[field.name]
        origins = {typing.get_origin(choice) or choice for choice in alternatives(hint)}
        if origins - {Callable, type(None)} and not dataclasses.is_dataclass(hint):
            text = docs.get(field.name, "")
            flags[field.name] = Flag(
                field.name,
                hint,
                _typed(getattr(defaults, field.name, field.default)),
                text,
                not field.kw_only,
            )
    return flags


def parse(
    command: str, about: str, groups: Mapping[str, Mapping[str, Flag]], argv: Sequence[str]
) -> dict[str, Any]:
    """The values that were typed, by name. The group "" is listed without a heading."""
    import tyro

    flags = {name: flag for group in groups.values() for name, flag in group.items()}
    typed = _typed_names(command, flags, argv)
    fields = [_field(flag) for flag in groups[""].values()]
    for title, group in groups.items():
        if title:
            inner = dataclasses.make_dataclass(title, map(_field, group.values()), frozen=True)
            fields.append((f"{title}_", Annotated[inner, tyro.conf.arg(name=title)], inner()))
    try:
        parsed: Any = tyro.cli(
            dataclasses.make_dataclass("Command", fields),
            args=_gathered(argv),
            prog=f"marl {command}",
            description=about,
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.HelptextFromCommentsOff),
        )
    except SystemExit as stop:
        raise Finished(2 if stop.code else 0) from None
    values = {
        name: getattr(getattr(parsed, f"{title}_") if title else parsed, name)
        for title, group in groups.items()
        for name in group
    }
    return {
        name: value
        for name, value in values.items()
        if name in typed or (flags[name].positional and value)
    }


def _gathered(argv: Sequence[str]) -> list[str]:
    """`--log-infos a --log-infos b` means both, where the parser would keep the last."""
    kept: list[str] = []
    lists: dict[str, list[str]] = {}
    target = kept
    for word in argv:
        if word.startswith("--"):
            flag, _, value = word.partition("=")
            if (flag := flag.replace("_", "-")) in _ADDING:
                target = lists.setdefault(flag, [flag])
                target += [value] if value else []
                continue
            target = kept
        target.append(word)
    return [*kept, *(word for words in lists.values() for word in words)]


def pairs(name: str, texts: Iterable[str]) -> dict[str, str]:
    found = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise SettingsError(f"{spelled(name)} takes {_REPEATED[name]}, not {text!r}")
        found[key.strip()] = value.strip()
    return found


def env_args(texts: Iterable[str]) -> dict[str, Any]:
    return {key: parse_per_world(_env_value(text)) for key, text in pairs("env_arg", texts).items()}


def _env_value(text: str) -> Any:
    # As a string, "False" would count as true.
    constants = {"True": True, "False": False, "None": None}
    if text in constants:
        return constants[text]
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, int | float | str | list | dict) else text


def _typed_names(command: str, flags: Mapping[str, Flag], argv: Sequence[str]) -> set[str]:
    """Which flags appear, since a typed default must still override a config file."""
    known = {spelled(name): name for name, flag in flags.items() if not flag.positional}
    known |= {spelled(f"no_{name}"): name for name, flag in flags.items() if flag.is_switch}
    known["--help"] = ""
    names = set()
    for word in argv[: argv.index("--") if "--" in argv else None]:
        if word.startswith("--"):
            flag = word.partition("=")[0].replace("_", "-")
            if flag not in known:
                raise _unknown(command, flag, known)
            names.add(known[flag])
    return names


def _unknown(command: str, flag: str, known: Iterable[str]) -> SettingsError:
    longer = [name for name in known if name.startswith(flag)]
    hint = suggestion(flag[2:], [name[2:] for name in longer or known]).replace(" '", " '--")
    return SettingsError(
        f"marl {command} has no flag {flag}{hint or f'; see marl {command} --help'}"
    )


def _field(flag: Flag) -> tuple[str, Any, Any]:
    from tyro import conf

    kind: Any = str
    default: Any = ""
    note = f"(default: {flag.default})" if flag.default else ""
    if flag.is_switch:
        kind, default = bool, False
    elif flag.name in _REPEATED:
        kind, default, note = conf.UseAppendAction[tuple[str, ...]], (), "(repeatable)"
    elif flag.is_list:
        kind, default = tuple[str, ...], ()
    if flag.positional:
        kind = Annotated[kind, conf.Positional]
    name = flag.name.removesuffix("_")  # A keyword such as `as` cannot be a field's name.
    shown = conf.arg(name=name, metavar=_metavar(flag), help=flag.help, help_behavior_hint=note)
    return flag.name, Annotated[kind, shown], default


def _metavar(flag: Flag) -> str | None:
    if flag.is_switch:
        return None
    if known := (_METAVARS | _REPEATED).get(flag.name):
        return known
    first = flag.choices[0]
    if typing.get_origin(first) is Literal:
        return "{" + ",".join(map(str, typing.get_args(first))) + "}"
    item = alternatives(typing.get_args(first)[0])[0] if flag.is_list else first
    word = {int: "N", float: "X"}.get(item, "TEXT")
    return f"[{word} ...]" if flag.is_list else word


def alternatives(hint: Any) -> list[Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [choice for option in arguments for choice in alternatives(option)]
    return [hint]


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
