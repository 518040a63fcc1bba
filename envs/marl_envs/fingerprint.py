"""A digest of everything that numba bakes into the machine code of a function."""

import dis
import hashlib
import os
import sys
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Final

import llvmlite
import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.typing.templates import builtin_registry

_VERSIONS: Final = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
_TEMPLATES: Final[Any] = builtin_registry
_PLAIN: Final = (type(None), bool, int, float, complex, str, bytes, slice, range, type(...))


class Opaque(Exception):
    """The function depends on an object whose changes could not be noticed."""


class Fingerprint:
    """A digest of functions, the values and functions that they read, and numba types.

    It is the same in every process, and does not change with comments or line numbers.
    Raises Opaque.
    """

    def __init__(self, *values: Any) -> None:
        self.callables: dict[int, tuple[int, Any]] = {}
        """By id, each callable's number and itself, kept alive so that its id is not reused."""
        self._context = cpu_target.typing_context
        self._context.refresh()
        self._extensions = _extensions(len(_TEMPLATES.functions), len(_TEMPLATES.attributes))
        words = "\0".join(self._describe((_VERSIONS, values)))
        self.digest = hashlib.sha256(words.encode()).hexdigest()[:32]

    def _describe(self, value: Any) -> Iterator[str]:
        yield type(value).__qualname__
        if isinstance(value, Enum):
            yield from self._describe(value.value)
        elif isinstance(value, (*_PLAIN, np.dtype)):
            yield repr(value)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            content = hashlib.sha256(value.tobytes()).hexdigest()
            yield f"{value.dtype!r} {value.shape} {value.strides} {content}"
        elif isinstance(value, tuple | list):
            yield f"{len(value)} {getattr(value, '_fields', '')}"
            for item in value:
                yield from self._describe(item)
        elif isinstance(value, set | frozenset):
            yield from self._describe(sorted(value, key=repr))
        elif isinstance(value, dict):
            yield from self._describe(list(value.items()))
        elif isinstance(value, numba.types.Type):
            yield from self._describe(_parts_of_type(value))
        elif isinstance(value, CodeType):
            arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            body = value.co_code, value.co_exceptiontable, value.co_names, value.co_consts
            yield from self._describe((arguments, body))
        elif isinstance(value, ModuleType) and _in_library(value.__name__):
            yield value.__name__
        elif callable(value) and id(value) in self.callables:
            yield str(self.callables[id(value)][0])
        elif callable(value):
            self.callables[id(value)] = len(self.callables), value
            yield from self._describe((self._parts_of_callable(value), self._overloads(value)))
        else:
            raise Opaque(repr(value))

    def _parts_of_callable(self, value: Any) -> Any:
        if isinstance(value, Dispatcher):
            return _parts_of_dispatcher(value)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, FunctionType) and not is_library_code(value):
            return value.__code__, value.__defaults__, value.__kwdefaults__, self._reads(value)
        if hasattr(value, "class_type"):  # a jitclass
            raise Opaque(repr(value))
        if hasattr(value, "_defn"):  # an intrinsic
            return value._defn, value._ctor_kwargs
        if is_library_code(value):
            return _home(value), getattr(value, "__qualname__", value.__name__)
        if isinstance(value, type):
            own = {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc_"))}
            if issubclass(value, Enum):
                return dict(value.__members__)
            if issubclass(value, tuple):
                return value.__qualname__, own.get("_fields"), own.get("_field_defaults")
            return own, value.__bases__, vars(value).get("__init__")
        raise Opaque(repr(value))  # such as a cfunc, or a vectorized function

    def _reads(self, function: FunctionType) -> list[Any]:
        """The globals, closed-over values and extensions of numba that a function may use."""
        code, cells = function.__code__, function.__closure__ or ()
        try:
            closed_over = dict(zip(code.co_freevars, (c.cell_contents for c in cells), strict=True))
        except ValueError:
            raise Opaque(f"{function} closes over a name that has no value yet") from None
        names = _names(code)
        # Any code may use an operator, but ours uses none that another package defines.
        ours = _home(function).partition(".")[0] in ("marl", "marl_envs")
        extensions = [
            (name, _parts_of_template(template))
            for name, is_operator, template in self._extensions
            if name in names or (is_operator and not ours)
        ]
        return [*_loaded(code, function.__globals__, closed_over), extensions]

    def _overloads(self, function: Any) -> list[Any]:
        """What `numba.extending.overload` and `register_jitable` compile in a function's place."""
        if hasattr(function, "_defn"):
            return []
        templates = getattr(self._context._lookup_global(function), "templates", ())
        if is_library_code(function):
            templates = filter(is_extension, templates)
        return [_parts_of_template(template) for template in templates]


@lru_cache(maxsize=1)
def _extensions(functions: int, attributes: int) -> list[tuple[str, bool, Any]]:
    """Users' overloads of methods, operators and libraries' functions, among so many templates.

    Each comes with its name, and whether code can use it without naming it.
    """
    found = [
        (template._attr, False, template)
        for template in filter(is_extension, _TEMPLATES.attributes[:attributes])
    ]
    for template in filter(is_extension, _TEMPLATES.functions[:functions]):
        if is_library_code(key := template.key):
            found.append((key.__name__, _home(key) in ("_operator", "builtins"), template))
    return sorted(found, key=lambda extension: extension[0])


def _in_library(module: str) -> bool:
    """Whether a module's code is known by its name, since `_VERSIONS` covers it."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # or a user's own wave.py
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return not file.endswith(".py") or file.startswith(os.path.dirname(os.__file__))
    return package in ("numba", "llvmlite", "numpy")


def _home(value: Any) -> str:
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__", ""))
    return getattr(value, "__module__", None) or type(value).__module__


def is_library_code(value: Any) -> bool:
    """False for an instance of a library's class that wraps a user's code, such as a cfunc."""
    if not _in_library(home := _home(value)):
        return False
    named = getattr(sys.modules.get(home), getattr(value, "__name__", ""), None)
    return named is value or isinstance(value, FunctionType | BuiltinFunctionType | type)


def is_extension(template: Any) -> bool:
    """Whether one of numba's typing templates stands for a user's overload."""
    function = getattr(template, "_overload_func", None)
    return isinstance(function, FunctionType) and not is_library_code(function)


def _parts_of_template(template: Any) -> Any:
    if not hasattr(template, "_overload_func"):  # typed and lowered by hand
        raise Opaque(repr(template))
    options = getattr(template, "_jit_options", None), template.metadata, template.prefer_literal
    return template._overload_func, template._inline.value, options


def _parts_of_dispatcher(function: Any) -> Any:
    if function.stats.cache_path is not None:
        raise Opaque(f"numba's own cache may serve stale code for {function}")
    # A call compiles for a tuple of argument types, which follows from the caller. Any other
    # signature was written out, and decides the casts of the arguments and of the result.
    compiled = {*function.stats.cache_misses, *function.stats.cache_hits}
    written = sorted(str(signature) for signature in compiled if not isinstance(signature, tuple))
    only = None if function._can_compile else list(map(str, function.nopython_signatures))
    pipeline = function._compiler.pipeline_class
    options = sorted(function.targetoptions.items()), getattr(pipeline, "digest", pipeline)
    return function.py_func, options, function.locals, written, only


def _parts_of_type(kind: Any) -> Any:
    if isinstance(kind, numba.types.Dispatcher | numba.types.ClassInstanceType):
        raise Opaque(str(kind))
    # A type's name leaves out the fields of named tuples, whose order is baked in.
    if isinstance(kind, numba.types.BaseTuple):
        return str(kind), getattr(kind, "fields", ()), getattr(kind, "types", ())
    inner = [getattr(kind, name, None) for name in ("dtype", "type", "value_type")]
    return str(kind), [part for part in inner if isinstance(part, numba.types.Type)]


def _loaded(code: CodeType, globals_: dict[str, Any], closed_over: dict[str, Any]) -> Iterator[Any]:
    attributes = sorted(_names(code))
    for operation, name in _loads(code):
        if operation == "IMPORT_NAME" and not _in_library(name):
            raise Opaque(f"{code.co_name} imports {name}")
        scope = {"LOAD_GLOBAL": globals_, "LOAD_DEREF": closed_over}.get(operation, {})
        if name in scope:
            yield from _with_attributes(scope[name], attributes, set())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _loaded(inner, globals_, closed_over)


@lru_cache(maxsize=1024)
def _loads(code: CodeType) -> list[tuple[str, str]]:
    wanted = ("LOAD_GLOBAL", "LOAD_DEREF", "IMPORT_NAME")
    return [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opname in wanted]


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that the code names, also in strings for `getattr`."""
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    return set(code.co_names).union(strings, *inner)


def _with_attributes(value: Any, names: list[str], visited: set[str]) -> Iterator[Any]:
    """The value or, if it is a user's module, each of its attributes that the code could mean."""
    if not isinstance(value, ModuleType) or _in_library(value.__name__):
        yield value
    elif value.__name__ not in visited:
        visited.add(value.__name__)
        for name in names:
            if hasattr(value, name):
                yield name
                yield from _with_attributes(getattr(value, name), names, visited)
