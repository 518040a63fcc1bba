"""Reading a config file into flat settings, under the names of their flags."""

import contextlib
import os
import tomllib
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from marl.algorithms import PATHS, find_algorithm, table_of
from marl.errors import SettingsError
from marl.limits import MAX_CONFIG_BYTES
from marl.settings.base import Count, Settings, alternatives, convert, hints, refuse_unknown
from marl.settings.exploration import EpsilonGreedy
from marl.settings.net import Net
from marl.settings.own_code import import_code
from marl.settings.run import LeagueSettings

EXPLORATION = {key: key if key == "epsilon" else f"epsilon_{key}" for key in hints(EpsilonGreedy)}
"""The flat name of each field of EpsilonGreedy."""
MAPPINGS = ("env_args", "assign", "teams")
_TABLES: dict[str, type[Settings]] = {"net": Net, "league": LeagueSettings}


@dataclass
class Config:
    values: dict[str, Any] = field(default_factory=dict)
    algorithms: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Tables such as [ppo] and [dqn]. Only the chosen algorithm's applies."""
    unstored: tuple[str, ...] = ()


@dataclass(frozen=True)
class ConfigFile:
    """A file's content as it was when it was read."""

    path: Path
    table: dict[str, Any]

    @classmethod
    def read(cls, path: str | os.PathLike[str] | Self) -> Self:
        if isinstance(path, cls):
            return path
        file = Path(convert("config", path, str | os.PathLike)).expanduser()
        with _naming(file):
            return cls(file, _with_underscores(read_toml(file)))

    @property
    def algo(self) -> str | None:
        """The algorithm that it names, or else the one whose table it has."""
        if "algo" in self.table and not isinstance(self.table["algo"], dict):
            return str(self.table["algo"])
        titles = [title for title in self.table if title in PATHS]
        return titles[0] if len(titles) == 1 else None

    def settings(self, names: Collection[str], algo: str) -> Config:
        """`names` are the settings that may stand at the top level."""
        with _naming(self.path):
            return _gather(dict(self.table), names, self.path, algo)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) <= MAX_CONFIG_BYTES:
            return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    except RecursionError:
        raise SettingsError("its lists or tables are nested too deeply") from None
    except ValueError as error:
        raise SettingsError(f"not valid TOML: {error}") from None
    raise SettingsError(f"a config file can have at most {MAX_CONFIG_BYTES:,} bytes")


def explores(kind: type[Settings]) -> bool:
    """A user's field of this name may be something else, such as the weight of a bonus."""
    return EpsilonGreedy in alternatives(hints(kind).get("exploration"))


def flat_names(kind: type[Settings]) -> list[str]:
    return [*hints(kind), *(EXPLORATION.values() if explores(kind) else ())]


def takes_code(hint: Any) -> bool:
    origins: list[Any] = [typing.get_origin(choice) or choice for choice in alternatives(hint)]
    return Callable in origins or type in origins


def fields_among(kind: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are fields of a class, with "none" and "file.py:Name" as what they mean."""
    fields = {name: values[name] for name in hints(kind) if name in values}
    for name, value in fields.items():
        hint = hints(kind)[name]
        takes_none = type(None) in alternatives(hint) and str not in alternatives(hint)
        if isinstance(value, str) and takes_none and value.lower() == "none":
            fields[name] = None
        elif isinstance(value, str) and ":" in value and takes_code(hint):
            fields[name] = import_code(value)
    return fields


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"config file {path}: {error}") from None


def _gather(table: dict[str, Any], names: Collection[str], path: Path, algo: str) -> Config:
    version = convert("version", table.pop("version"), Count) if "version" in table else None
    if version:
        _check_version(version, path)
    config = Config(unstored=convert("unstored", table.pop("unstored", ()), tuple[str, ...]))
    in_file = table.get("algo") if isinstance(table.get("algo"), str) else algo
    algorithms = {table_of(name): name for name in (*PATHS, str(in_file), algo)}
    titles = [*_TABLES, *algorithms]
    refuse_unknown(table, [*names, *MAPPINGS, *titles])
    for key, value in table.items():
        names_code = key == "net" and isinstance(value, str) and ":" in value
        if key in (*MAPPINGS, *titles) and not (isinstance(value, dict) or names_code):
            raise SettingsError(f"{key} must be a table, [{key}], not {value!r}")
        if key == "algo" and isinstance(value, dict):
            raise SettingsError('name the algorithm with algo = "ppo", and call its table [ppo]')
    tables = [title for title in titles if isinstance(table.get(title), dict)]
    config.values = {key: value for key, value in table.items() if key not in tables}
    if "net" in tables and "class" in table["net"]:
        config.values["net"] = _own_net(_with_underscores(table["net"]))
        tables.remove("net")
    for title in tables:
        kind = _TABLES.get(title) or find_algorithm(algorithms[title])
        written = table[title]
        if version in (1, 2):
            from marl.runs.migrations import with_earlier_behaviour  # This imports numpy.

            earlier = with_earlier_behaviour(kind.__name__ if version == 1 else "", written)
            written = {k: v for k, v in earlier.items() if k in written or k not in config.values}
        section = _section(title, kind, written, names)
        if twice := [key for key in section if key in config.values]:
            raise SettingsError(f"{twice[0]} is set both at the top level and in [{title}]")
        if title in algorithms:
            config.algorithms[title] = section
        else:
            config.values |= section
    return config


def _own_net(section: dict[str, Any]) -> Net:
    """From a [net] table that names a subclass of Net."""
    kind = import_code(path := convert("class", section.pop("class"), str))
    if not (isinstance(kind, type) and issubclass(kind, Net)):
        raise SettingsError(f"the class in [net] must be a subclass of marl.Net, and {path} is not")
    return kind.from_mapping(section | fields_among(kind, section))


def _check_version(version: int, path: Path) -> None:
    from marl.data.archive import NewerFormatError, check_version  # This imports numpy.

    try:
        check_version(version, Path(path.name))
    except NewerFormatError as error:
        raise SettingsError(str(error)) from None


def _section(
    title: str, kind: type[Settings], table: Mapping[str, Any], names: Collection[str]
) -> dict[str, Any]:
    section, known = _with_underscores(table), flat_names(kind)
    if explores(kind):
        inner = section.pop("exploration", {})
        if not isinstance(inner, dict):
            raise SettingsError(
                f"exploration must be a table, [{title}.exploration], not {inner!r}"
            )
        refuse_unknown(inner, EXPLORATION)
        section |= {EXPLORATION[key]: value for key, value in inner.items()}
    for key in section:
        if key not in known and key in names:
            raise SettingsError(
                f"{key} is not a setting of [{title}]; a key belongs to the last table above it, "
                "so move it to the top of the file or to its own table"
            )
    refuse_unknown(section, known)
    return section


def _with_underscores(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be spelled like their flags."""
    renamed = {key.replace("-", "_"): value for key, value in table.items()}
    if len(renamed) < len(table):
        twice = next(key for key in table if "-" in key and key.replace("-", "_") in table)
        raise SettingsError(f"{twice} is set twice, once with - and once with _")
    return renamed
