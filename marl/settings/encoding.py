"""Settings in their stored form: JSON, with a user's code recorded by its path."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from marl.settings import own_code
from marl.settings.base import Settings, field_values, from_numpy, is_made_from_fields
from marl.settings.exploration import Ladder
from marl.settings.per_world import PerWorld
from marl.settings.run import LeagueSettings, RunSettings

_UNEXPORTED = {cls.__name__: cls for cls in (Ladder, RunSettings, LeagueSettings)}
"""Our other settings classes are stored under their public names."""
UNSTORED = {"unstored": True}


class Unstored(Exception):
    """A stored value lacks a function or another object that could not be kept, or found."""


def encode(value: Any) -> Any:
    """A JSON value that `decode` turns back. What cannot be kept is marked as such."""
    value = from_numpy(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Settings):
        return _encode_settings(value)
    if isinstance(value, PerWorld):
        return {"per_world": value.start}
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [encode(item) for item in value]}
    if isinstance(value, Mapping) and is_whole(encode(list(value))):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    return dict(UNSTORED)


def _encode_settings(value: Settings) -> Any:
    kind = type(value)
    fields = {name: encode_argument(item) for name, item in field_values(value).items()}
    stored = {"settings": kind.__name__, "fields": fields}
    if own_code.is_built_in(value):
        return stored
    where = code_location(kind) if is_made_from_fields(kind) else None
    return stored | {"class": where} if where else dict(UNSTORED)


def encode_argument(value: Any) -> Any:
    """As `encode`, but a path, a class or a function is kept too."""
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, partial) and not value.args and (where := code_location(value.func)):
        return {"code": where, "keywords": encode(value.keywords)}
    if callable(value) and (where := code_location(value)):
        return {"code": where}
    return encode(value)


def code_location(code: Any) -> dict[str, Any] | None:
    path = own_code.path_of(code)
    return {"import": path, "script": code.__module__ == "__main__"} if path else None


def _walk(stored: Any) -> Iterator[Any]:
    """A stored value, and every value inside it."""
    yield stored
    if isinstance(stored, Mapping | list | tuple):
        for part in stored.values() if isinstance(stored, Mapping) else stored:
            yield from _walk(part)


def _nodes(stored: Any) -> Iterator[Mapping[str, Any]]:
    return (part for part in _walk(stored) if isinstance(part, Mapping))


def texts_in(stored: Any) -> list[str]:
    return [part for part in _walk(stored) if isinstance(part, str)]


def code_in(stored: Any) -> list[str]:
    """Each class or function that a stored value names, with the arguments that it would get."""
    named = []
    for node in filter(_names_code, _nodes(stored)):
        where = node.get("code", node.get("class"))
        path = where.get("import") if isinstance(where, Mapping) else where
        arguments = [node[key] for key in ("args", "kwargs", "keywords", "fields") if node.get(key)]
        named.append(f"{path} with {', '.join(map(str, arguments))}" if arguments else str(path))
    # `import_own_code` imports a location wherever it stands.
    paths = (str(node["import"]) for node in _nodes(stored) if "import" in node)
    return named + [path for path in paths if not any(code.startswith(path) for code in named)]


def without_code(stored: Any) -> Any:
    """Marks its classes and functions as unstored, so that `decode` takes them from `given`."""
    if isinstance(stored, Mapping):
        is_settings = stored.keys() == {"settings", "fields", "class"}  # Its fields stay.
        if "import" in stored or (_names_code(stored) and not is_settings):
            return dict(UNSTORED)
        return {key: without_code(part) for key, part in stored.items()}
    return list(map(without_code, stored)) if isinstance(stored, list | tuple) else stored


def _names_code(node: Mapping[str, Any]) -> bool:
    return "code" in node or "class" in node


def is_whole(stored: Any) -> bool:
    return UNSTORED not in _nodes(stored)


def import_own_code(stored: Any) -> None:
    """Import the code that a run names. Only for a run that is the user's own, or trusted."""
    for node in _nodes(stored):
        if node.keys() == {"import", "script"}:
            own_code.import_recorded(node["import"], node["script"])


def unstored_parts(stored: Any) -> list[str]:
    """Which fields or keys of an encoded value cannot be had back, as paths like "red.encoder"."""
    match stored:
        case {"fields": fields}:
            parts = fields.items()
        case {"dict": pairs}:
            parts = [(decode(key), item) for key, item in pairs]
        case _:
            return []
    return [
        f"{key}.{inner}" if inner else str(key)
        for key, item in parts
        if why_undecodable(item) is not None
        for inner in unstored_parts(item) or [""]
    ]


def why_undecodable(stored: Any, given: Any = None) -> str | None:
    """None if it can be decoded. Else which code was not found, or "" if a part was unstored."""
    try:
        decode(stored, given)
    except Unstored as error:
        return str(error)
    return None


def decode(stored: Any, given: Any = None) -> Any:
    """The value that `encode` took. Code and what was not kept come from their place in `given`.

    Other code must be imported already, and may be called: pass what a stranger stored through
    `without_code` first. Raises Unstored for what is lacking.
    """
    match stored:
        case {"settings": _, "fields": fields}:
            return _settings_class(stored, given).from_mapping(
                {key: _decode_field(key, part, given) for key, part in fields.items()}
            )
        case {"unstored": _} | {"code": _} if given is not None:
            return given
        case {"unstored": _}:
            raise Unstored
        case {"code": where}:
            # Without torch imported, no module class can be either.
            torch = sys.modules.get("torch")
            code = found_code(where, torch.nn.Module if torch else None)
            return partial(code, **decode(stored["keywords"])) if "keywords" in stored else code
        case {"dict": pairs}:
            parts = given if isinstance(given, Mapping) else {}
            return {decode(key): decode(item, parts.get(decode(key))) for key, item in pairs}
        case {"per_world": start}:
            return PerWorld(start)
        case {"path": text}:
            return Path(text)
        case {"tuple": items} | [*items]:
            others = [*given] if isinstance(given, list | tuple) else []
            others += [None] * len(items)
            values = [decode(item, other) for item, other in zip(items, others, strict=False)]
            return values if isinstance(stored, list) else tuple(values)
        case {}:
            raise Unstored("it is stored in an unknown form")
    return stored


def found_code(where: Mapping[str, Any], base: type | None) -> Any:
    if "import" not in where:
        raise Unstored
    code = own_code.already_imported(where["import"], base)
    if code is None:
        raise Unstored(own_code.why_not_found(where["import"]))
    return code


def found_class(where: Mapping[str, Any], base: type) -> Any:
    kind = found_code(where, base)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise Unstored(f"{where['import']} is no {base.__name__}")
    return kind


def _settings_class(stored: Mapping[str, Any], given: Any) -> Any:
    name = stored["settings"]
    if "class" in stored:
        passed_again = isinstance(given, Settings) and type(given).__name__ == name
        return type(given) if passed_again else found_class(stored["class"], Settings)
    kind = _UNEXPORTED.get(name) or getattr(importlib.import_module("marl"), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Settings)):
        raise Unstored(f"marl has no settings called {name!r}")
    return kind


def _decode_field(name: str, stored: Any, given: Any) -> Any:
    part = getattr(given, name, None)
    # Where a function was lost, a default such as a schedule must not stand in for it silently.
    was_code = stored == UNSTORED or (isinstance(stored, Mapping) and "code" in stored)
    return decode(stored, None if was_code and not callable(part) else part)


def is_plain(stored: Any) -> bool:
    return is_whole(stored) and not any("code" in node for node in _nodes(stored))


def completed_fields(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that can be decoded. Only code and unstored parts are taken from `given`."""
    fields = {}
    for name, value in stored.items():
        with contextlib.suppress(Unstored):
            fields[name] = decode(value, given.get(name))
    return fields
