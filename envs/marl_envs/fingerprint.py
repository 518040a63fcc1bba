"""A digest of everything that numba bakes into the machine code of a function."""

import dis
import hashlib
import os
import sys
from collections.abc import Iterator
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

import llvmlite
import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target

_VERSIONS: Final = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
_PLAIN: Final = (type(None), bool, int, float, complex, str, bytes, slice, range, type(...))


class Opaque(Exception):
    """The function depends on an object whose changes could not be noticed."""


def fingerprint(*values: Any) -> str:
    """A digest of functions, the values and functions that they read, and numba types.

    It is the same in every process, and does not change with comments or line numbers.
    """
    digest = hashlib.sha256()
    for word in _describe((_VERSIONS, values), {}):
        digest.update(word.encode() + b"\0")
    return digest.hexdigest()[:32]


def _in_library(module: str) -> bool:
    """Whether a module's code is known by its name, since `_VERSIONS` covers it."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # or a user's own wave.py
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return not file.endswith(".py") or file.startswith(os.path.dirname(os.__file__))
    return package in ("numba", "llvmlite", "numpy")


def _describe(value: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[str]:
    yield type(value).__qualname__
    if isinstance(value, Enum):
        yield from _describe(value.value, seen)
    elif isinstance(value, (*_PLAIN, np.dtype)):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        content = hashlib.sha256(value.tobytes()).hexdigest()
        yield f"{value.dtype!r} {value.shape} {value.strides} {content}"
    elif isinstance(value, tuple | list):
        yield f"{len(value)} {getattr(value, '_fields', '')}"
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, set | frozenset):
        yield from _describe(sorted(value, key=repr), seen)
    elif isinstance(value, dict):
        yield from _describe(list(value.items()), seen)
    elif isinstance(value, numba.types.Type):
        yield from _describe(_parts_of_type(value), seen)
    elif isinstance(value, CodeType):
        arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
        body = value.co_code, value.co_exceptiontable, value.co_names, value.co_consts
        yield from _describe((arguments, body), seen)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif callable(value):
        if id(value) in seen:
            yield str(seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value  # kept alive, so that its id is not used again
            yield from _describe(_parts_of_callable(value), seen)
    else:
        raise Opaque(repr(value))


def _parts_of_type(kind: Any) -> Any:
    if isinstance(kind, numba.types.BaseTuple):
        # The name of a named tuple's type leaves out its fields, whose order is baked in.
        return str(kind), getattr(kind, "fields", ()), getattr(kind, "types", ())
    if isinstance(kind, numba.types.Dispatcher | numba.types.ClassInstanceType):
        raise Opaque(str(kind))
    return str(kind)


def _parts_of_callable(value: Any) -> Any:
    if isinstance(value, Dispatcher):
        return value.py_func, sorted(value.targetoptions.items()), value.locals
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    home = getattr(value, "__module__", None) or type(value).__module__
    if isinstance(value, FunctionType) and not _in_library(value.__globals__.get("__name__", "")):
        return value.__code__, value.__defaults__, value.__kwdefaults__, _reads(value)
    if hasattr(value, "class_type"):  # a jitclass
        raise Opaque(repr(value))
    if name and _in_library(home):
        return home, name
    if hasattr(value, "_defn"):  # an intrinsic
        return value._defn
    if isinstance(value, type):
        members = vars(value).items()
        own = {key: member for key, member in members if not key.startswith("__")}
        if issubclass(value, Enum):
            return dict(value.__members__)
        if issubclass(value, tuple):
            return home, name, own.get("_fields"), own.get("_field_defaults")
        return own, value.__bases__, value.__init__
    raise Opaque(repr(value))


def _reads(function: FunctionType) -> list[Any]:
    """The globals and closed-over values that a function names, and its overloads."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closed_over = {name: cell.cell_contents for name, cell in cells}
    return [*_loaded(function.__code__, function.__globals__, closed_over), *_overloads(function)]


def _loaded(code: CodeType, globals_: dict[str, Any], closed_over: dict[str, Any]) -> Iterator[Any]:
    instructions = list(dis.get_instructions(code))
    attributes = sorted(_names(code))
    for instruction in instructions:
        scope = {"LOAD_GLOBAL": globals_, "LOAD_DEREF": closed_over}.get(instruction.opname, {})
        if scope and instruction.argval in scope:
            yield from _with_attributes(scope[instruction.argval], attributes, set())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _loaded(inner, globals_, closed_over)


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _with_attributes(value: Any, names: list[str], visited: set[str]) -> Iterator[Any]:
    """The value and, if it is a module, each of its attributes that the code could mean."""
    yield value
    if isinstance(value, ModuleType) and value.__name__ not in visited:
        visited.add(value.__name__)
        if not _in_library(value.__name__):
            for name in names:
                if name in vars(value):
                    yield from _with_attributes(vars(value)[name], names, visited)


def _overloads(function: FunctionType) -> Iterator[Any]:
    """What `numba.extending.overload` and `register_jitable` compile in the function's place."""
    context = cpu_target.typing_context
    context.refresh()
    for template in getattr(context._lookup_global(function), "templates", ()):
        yield getattr(template, "_overload_func", None), getattr(template, "_jit_options", None)
