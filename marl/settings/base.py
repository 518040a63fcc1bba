"""Frozen dataclasses that check and convert their own fields."""

import copy
import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import re
import types
import typing
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, EnumType
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from marl.errors import SettingsError


@dataclass(frozen=True)
class Bounds:
    low: float
    high: float = math.inf
    above_low: bool = False

    def __contains__(self, value: float) -> bool:
        return (value > self.low if self.above_low else value >= self.low) and value <= self.high

    def __str__(self) -> str:
        low = f"{'above' if self.above_low else 'at least'} {self.low:,}"
        return low if self.high == math.inf else f"{low} and at most {self.high:,}"


Count = Annotated[int, Bounds(1, 2**62)]
Whole = Annotated[int, Bounds(0, 2**64)]
Share = Annotated[float, Bounds(0, 1)]
Weight = Annotated[float, Bounds(0)]
Positive = Annotated[float, Bounds(0, above_low=True)]


class _Auto(str):
    __slots__ = ()


AUTO: Any = _Auto("auto")
"""The default of a setting that a run chooses, for its env and its budget."""
AnySettings = TypeVar("AnySettings", bound="Settings")

_NUMBER = re.compile(r"([+-]?(?:\d[\d_]*\.?[\d_]*|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*([kKMG]?)")
_SUFFIXES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9}


@dataclass(frozen=True)
class Settings:
    """Converts each field to its annotated type, so that `"2M"` and `2e6` are both a count."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        hints(cls)  # Completes a subclass that lacks the decorator, before its __init__ is sought.
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            value = getattr(self, name)
            is_open = isinstance(value, str) and value == AUTO and _may_be_open(type(self), name)
            if is_open and not is_auto(value):  # A setting may have a choice of that name too.
                is_open = AUTO not in typing.get_args(hint)
            object.__setattr__(self, name, AUTO if is_open else convert(name, value, hint))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        refuse_unknown(values, hints(cls))
        for field in dataclasses.fields(cls):
            if field.default is field.default_factory and field.name not in values:
                raise SettingsError(f"{cls.__name__} needs the setting {field.name}")
        return cls(**values)

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        """The value that a flag or a TOML string spells, for classes that have such a form."""
        return None


def is_auto(value: object) -> bool:
    return isinstance(value, _Auto)


def _may_be_open(cls: type, name: str) -> bool:
    return any(is_auto(vars(base).get(name)) for base in cls.__mro__)


def filled(settings: AnySettings, values: Mapping[str, Any]) -> AnySettings:
    """A copy with these values for the settings that are still "auto"."""
    result = copy.copy(settings)  # A subclass may have a constructor of its own.
    for name, hint in hints(type(settings)).items():
        if is_auto(getattr(settings, name)) and not is_auto(values.get(name, AUTO)):
            object.__setattr__(result, name, convert(name, values[name], hint))
    return result


def hints(cls: type[Settings]) -> dict[str, Any]:
    return _hints(cast(Hashable, cls))


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    inherited = {
        name: hint
        for base in reversed(cls.__bases__)
        if issubclass(base, Settings)
        for name, hint in hints(base).items()
    }
    # Left as they are, a subclass's new fields and defaults would be ignored in silence.
    if not {"__dataclass_fields__", "__init__"} & vars(cls).keys():
        annotations = {name: inherited[name] for name in _with_new_defaults(cls, inherited)}
        annotations |= inspect.get_annotations(cls)
        # The first base's constructor knows nothing of the second's fields.
        if annotations or sum(issubclass(base, Settings) for base in cls.__bases__) > 1:
            cls.__annotations__ = annotations
            dataclass(frozen=True, kw_only=True)(cls)
    elif "__dataclass_fields__" in vars(cls):
        annotated = inspect.get_annotations(cls)
        for name in [name for name in inherited if name in vars(cls) and name not in annotated]:
            warnings.warn(
                f"{cls.__name__}.{name} has no type annotation, so @dataclass ignores it; "
                "annotate it, or leave the decorator out",
                stacklevel=1,
            )
    found = typing.get_type_hints(cls, include_extras=True)
    return {field.name: found[field.name] for field in dataclasses.fields(cls)}


def _with_new_defaults(cls: type, fields: Iterable[str]) -> Iterator[str]:
    """The fields that the class sets, or that it gets from another base than dataclass would use.

    A dataclass takes each field from its first base that has it, even if only by inheritance.
    """
    for name in fields:
        setter = next((base for base in cls.__mro__ if name in vars(base)), None)
        first = next(base for base in cls.__mro__ if base is not cls and _has_field(base, name))
        if setter is not None and setter not in first.__mro__:
            yield name


def _has_field(cls: type, name: str) -> bool:
    return name in getattr(cls, "__dataclass_fields__", ())


def is_made_from_fields(cls: type[Settings]) -> bool:
    """False where a subclass has a constructor of its own."""
    return "__dataclass_fields__" in vars(next(c for c in cls.__mro__ if "__init__" in vars(c)))


def suggestion(word: object, known: Iterable[str], cutoff: float = 0.5) -> str:
    close = difflib.get_close_matches(str(word), list(known), n=1, cutoff=cutoff)
    return f"; did you mean {close[0]!r}?" if close else ""


def spelled(name: str) -> str:
    """A setting's flag."""
    return "--" + name.removesuffix("_").replace("_", "-")


def alternatives(hint: Any) -> list[Any]:
    """The types that an annotation allows."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [choice for option in arguments for choice in alternatives(option)]
    return [hint]


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for name in given:
        if name not in names:
            hint = suggestion(name, names) or f"; the settings are {', '.join(names)}"
            raise SettingsError(f"unknown setting {name!r}{hint}")


def convert(name: str, value: Any, hint: Any) -> Any:
    """The value as the annotated type, or a SettingsError that says what is wanted."""
    try:
        return _convert(value, hint)
    except _Mismatch:
        raise SettingsError(f"{name} must be {_wanted(hint)}, not {value!r:.200}") from None
    except SettingsError as error:
        raise SettingsError(f"{name}: {error}") from None


def field_values(settings: Settings) -> dict[str, Any]:
    """With each member of an Enum as its name, which the field's annotation turns back."""
    values = {}
    for name, hint in hints(type(settings)).items():
        value = getattr(settings, name)
        typed = isinstance(value, Enum) and type(value) in (hint, *typing.get_args(hint))
        values[name] = value.name if typed else str(value) if is_auto(value) else value
    return values


def from_numpy(value: Any) -> Any:
    """A numpy scalar as Python's own, without importing numpy. Other values stay as they are."""
    scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if scalar else value


class _Mismatch(Exception):
    pass


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    value = from_numpy(value)
    if origin is Annotated:
        value = _convert(value, arguments[0])
        if not isinstance(arguments[1], Bounds) or value in arguments[1]:
            return value
    elif origin in (typing.Union, types.UnionType):
        for option in arguments:
            try:
                return _convert(value, option)
            except _Mismatch:
                continue
    elif origin is Literal:
        for spelling in (str, lambda option: str(option).lower()):
            for option in arguments:
                if spelling(option) == spelling(value) and value is not None:
                    return option
    elif origin in (tuple, list, Sequence):
        if isinstance(value, list | tuple):
            fixed = origin is tuple and arguments[-1] is not ...
            kinds = arguments if fixed else arguments[:1] * len(value)
            if len(kinds) == len(value):
                return (list if origin is list else tuple)(map(_convert, value, kinds))
    elif origin is dict:
        if isinstance(value, Mapping):
            return {_convert(k, arguments[0]): _convert(v, arguments[1]) for k, v in value.items()}
    elif origin is Callable:
        if callable(value):
            return value
    elif hint in (int, float):
        return _number(value, hint)
    elif hint in (tuple, list) and isinstance(value, list | tuple):
        return hint(value)
    elif isinstance(hint, EnumType) and isinstance(value, str) and value in hint.__members__:
        return hint.__members__[value]
    elif hint is Any or isinstance(value, origin or hint):
        return value
    elif isinstance(value, str) and hint is Path:
        return Path(value)
    elif isinstance(value, str) and hasattr(hint, "from_text") and (read := hint.from_text(value)):
        return read
    raise _Mismatch


def _number(value: Any, kind: type) -> Any:
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value.strip())):
        value = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2]]
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise _Mismatch
    number: Any = value
    if not abs(number) < (1e20 if kind is int else 1e308) or (kind is int and number % 1):
        raise _Mismatch
    return kind(value)


def _wanted(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        if not isinstance(bounds := arguments[1], Bounds):
            return _wanted(arguments[0])
        shown = dataclasses.replace(bounds, high=math.inf) if bounds.high >= 2**62 else bounds
        return f"{_wanted(arguments[0])} ({shown})"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_wanted(option) for option in arguments)
    if origin is Literal:
        return " or ".join(repr(option) for option in arguments)
    if origin in (tuple, list, Sequence):
        return f"a list, each item {_wanted(arguments[0])}"
    if origin is dict:
        return f"a mapping, each value {_wanted(arguments[1])}"
    if origin is Callable:
        return "a function"
    if isinstance(hint, EnumType):
        return " or ".join(map(repr, hint.__members__))
    plain = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    name = f"marl.{hint.__name__}" if hint.__module__.startswith("marl.") else hint.__name__
    return "None" if hint is type(None) else plain.get(hint, name)


def split_at_commas(text: str) -> list[str]:
    """Only at those outside brackets and quotes, so that `linear(1,0,2M)` stays whole."""
    values, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def call_arguments(text: str, name: str, count: int) -> list[Any] | None:
    """The arguments in a text such as `linear(1, 0, 2M)`, or None for another text."""
    match = re.fullmatch(rf"\s*{name}\((.*)\)\s*", text, re.IGNORECASE)
    if match is None:
        return None
    arguments = match[1].split(",")
    if len(arguments) != count:
        raise SettingsError(f"{name}(...) takes {count} numbers, but {text!r} has {len(arguments)}")
    return arguments
