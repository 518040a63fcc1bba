"""Everything that defines a run, and its stored form."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from marl.errors import SettingsError
from marl.settings.algorithms import A2C, DQN, PPO, Algorithm
from marl.settings.base import Settings, from_numpy, hints
from marl.settings.exploration import EpsilonGreedy, Ladder
from marl.settings.net import Net
from marl.settings.per_world import PerWorld
from marl.settings.run import LeagueSettings, RunSettings
from marl.settings.schedule import Linear

Naming = Callable[[Any], str] | Mapping[Hashable, str] | Mapping[str, str]
"""A function of the agent id, or a dict of glob patterns."""

VARIANT_SUFFIX = re.compile(r"-[0-9a-f]{12}$")
"""What a name gains when it is met with other spaces."""

_CLASSES = {
    cls.__name__: cls
    for cls in (PPO, A2C, DQN, EpsilonGreedy, Ladder, Linear, Net, RunSettings, LeagueSettings)
}


class Unstored(Exception):
    """A stored value lacks a function or another object that could not be kept."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The arguments of a Trainer or a League, less the policies that it was given."""

    env: Any
    env_args: Mapping[str, Any] = field(default_factory=dict)
    algo: Algorithm | Mapping[str, Algorithm] = field(default_factory=PPO)
    net: Net | Mapping[str, Net] = field(default_factory=Net)
    assign: Naming | None = None
    teams: Naming | None = None
    run: RunSettings = field(default_factory=RunSettings)
    league: LeagueSettings | None = None
    matchmaking: Any = None
    outcome: Callable[..., Mapping[str, float]] | None = None

    def __post_init__(self) -> None:
        _check_per_policy("algo", self.algo, Algorithm, "marl.PPO()")
        check_net(self.net)


def _check_per_policy(name: str, setting: Any, kind: type, example: str) -> None:
    if not all(isinstance(value, kind) for value in each(setting) or [None]):
        raise SettingsError(
            f"{name} must be settings such as {example}, or a dict of them by policy name, "
            f"not {setting!r}"
        )


def check_net(net: Any) -> None:
    _check_per_policy("net", net, Net, "marl.Net()")


def each(setting: Any) -> list[Any]:
    """The values of a setting that may be given per policy."""
    return list(setting.values()) if isinstance(setting, Mapping) else [setting]


def for_policy(setting: Any, name: str) -> Any:
    """One policy's value of such a setting, or None.

    A snapshot (`red@3`) or a variant for other spaces (`red-1f2e`) falls back on its learner's
    entry, and anyone on the entry "*".
    """
    if not isinstance(setting, Mapping):
        return setting
    learner = name.rpartition("@")[0] or name
    candidates = (name, learner, VARIANT_SUFFIX.sub("", learner), "*")
    return next((setting[key] for key in candidates if key in setting), None)


def encode(value: Any) -> Any:
    """A JSON value that `decode` turns back. What cannot be kept is marked as such."""
    value = from_numpy(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Settings) and type(value) in _CLASSES.values():
        fields = {name: encode(getattr(value, name)) for name in hints(type(value))}
        return {"settings": type(value).__name__, "fields": fields}
    if isinstance(value, PerWorld):
        return {"per_world": value.start}
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": [encode(item) for item in value]}
    if isinstance(value, Mapping) and _is_whole(encode(list(value))):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    return {"unstored": True}


def _is_whole(stored: Any) -> bool:
    try:
        decode(stored)
    except Unstored:
        return False
    return True


def unstored_parts(stored: Any) -> list[str]:
    """Which fields or keys of an encoded value could not be kept, as paths like "red.encoder"."""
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
        if not _is_whole(item)
        for inner in unstored_parts(item) or [""]
    ]


def decode(stored: Any, given: Any = None) -> Any:
    """The value that `encode` took. What could not be kept comes from the same place in `given`.

    Raises Unstored if it is not there.
    """
    match stored:
        case {"unstored": _}:
            if given is None:
                raise Unstored
            return given
        case {"settings": name, "fields": fields}:
            return _CLASSES[name].from_mapping(
                {key: _decode_field(key, part, given) for key, part in fields.items()}
            )
        case {"dict": pairs}:
            parts = given if isinstance(given, Mapping) else {}
            return {decode(key): decode(item, parts.get(decode(key))) for key, item in pairs}
        case {"per_world": start}:
            return PerWorld(start)
        case {"tuple": items} | [*items]:
            others = [*given] if isinstance(given, list | tuple) else []
            others += [None] * len(items)
            values = [decode(item, other) for item, other in zip(items, others, strict=False)]
            return values if isinstance(stored, list) else tuple(values)
    return stored


def _decode_field(name: str, stored: Any, given: Any) -> Any:
    part = getattr(given, name, None)
    # Where a function was lost, a default such as a schedule must not stand in for it silently.
    return decode(stored, None if stored == {"unstored": True} and not callable(part) else part)


def encode_run_config(run_config: RunConfig) -> dict[str, Any]:
    return {
        part.name: encode(getattr(run_config, part.name)) for part in dataclasses.fields(run_config)
    }


def decode_fields(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A stored recipe's fields, less those that could not be kept and were not given again.

    A given value replaces a field that was kept whole, and only completes one that was not.
    """
    fields = {}
    for name, value in stored.items():
        try:
            fields[name] = decode(value)
            fields[name] = given.get(name, fields[name])
        except Unstored:
            with contextlib.suppress(Unstored):
                fields[name] = decode(value, given.get(name))
    return fields
