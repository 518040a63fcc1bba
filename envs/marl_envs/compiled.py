"""`kernel`: numba.njit with a disk cache that never serves stale code.

numba's own cache looks at the function's file alone, so it misses a change to a constant or a
callee in another file. It also raises at import where no folder is writable.
"""

import itertools
import os
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary

import numba
from numba.core import event
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.codegen import RuntimeLinker
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature
from numba.extending import register_jitable

from marl_envs.fingerprint import Fingerprint, Opaque

F = TypeVar("F", bound=Callable[..., Any])

_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML")
"""Those of `numba.config` that change the machine code."""
_COMPILED_FROM: WeakKeyDictionary[FunctionType, set[str | None]] = WeakKeyDictionary()
"""The digests that each function had when this process compiled or loaded it."""


def _count_from_a_random_number() -> None:
    """numba names machine code by its function and a count within the process.

    If two processes counted alike, two closures of one function that they cache could get one
    name. In a third process that loads both, the second would run the code of the first.
    """
    FunctionIdentity._unique_ids = itertools.count(uuid.uuid4().int >> 80)


def _digest(function: FunctionType) -> str | None:
    try:
        return Fingerprint(function).digest
    except Opaque:
        return None


def _record(function: FunctionType) -> None:
    _COMPILED_FROM.setdefault(function, set()).add(_digest(function))


class _CompileListener(event.Listener):
    def on_start(self, started: Any) -> None:
        function = getattr(started.data["dispatcher"], "py_func", None)
        if function is not None and not str(function.__module__).startswith("numba."):
            _record(function)

    def on_end(self, ended: Any) -> None:
        pass


_count_from_a_random_number()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_count_from_a_random_number)
event.register("numba:compile", _CompileListener())


@overload
def kernel(function: F, /, **options: Any) -> F: ...
@overload
def kernel(**options: Any) -> Callable[[F], F]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile a function at its first call: `@kernel`, or `@kernel(...)` with njit's options.

    The machine code is kept on disk under a digest of all that it was made from: the function,
    the constants and functions that it reads from any file or closure, the options, the
    argument types, the CPU, and the versions of Python, numba and numpy. A function that reads
    an object with no digest, such as a jitclass, a cfunc or a vectorized function, is compiled
    in every process.
    """
    if function is None:
        return partial(kernel, **options)
    if not isinstance(function, FunctionType):
        raise TypeError(f"kernel takes a plain Python function, not {function!r}")
    if "cache" in options:
        raise TypeError("kernel keeps its own cache: leave out cache=")
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    dispatcher: Any = numba.njit(**options)(function)
    dispatcher._cache = _Cache(dispatcher)
    return dispatcher


def helper(function: F) -> F:
    """For a function that kernels call, and that makes no arrays. From Python it runs as Python.

    It compiles faster than a kernel, and spares the reference counting of its arrays, which
    costs more than the work of a small function. Division by zero does not raise.
    """
    registered: F = register_jitable(_nrt=False, forceinline=True, error_model="numpy")(function)
    return registered


class _Cache(NullCache):
    """One file per digest. With no index to update, processes may fill it at the same time."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._files: dict[Any, tuple[Path, Fingerprint]] = {}

    @cached_property
    def _store(self) -> Any:
        """numba's choice of a folder, and its serialiser."""
        function = self._dispatcher.py_func
        try:
            return CompileResultCacheImpl(function)
        except RuntimeError:
            # Code typed at a prompt has no folder, and nothing is amiss.
            if os.path.exists(function.__code__.co_filename):
                _warn_not_cached("no cache folder is writable")
            return None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        settings = [str(getattr(numba.config, name, None)) for name in _SETTINGS]
        machine = target_context.codegen().magic_tuple(), settings
        arguments, result = normalize_signature(sig)
        store = self._store
        try:
            source = Fingerprint(self._dispatcher, arguments, result, machine)
        except Opaque:
            return None
        if store is None:
            return None
        file = Path(store.locator.get_cache_path(), f"{store.filename_base}.{source.digest}.nbc")
        self._files[sig] = file, source
        try:
            payload = pickle.loads(file.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError, ImportError, AttributeError):
            return None  # absent, cut short, or naming a class that has moved: compile again
        _record(self._dispatcher.py_func)
        return store.rebuild(target_context, payload)

    def save_overload(self, sig: Any, cres: Any) -> None:
        if sig not in self._files:
            return
        file, source = self._files.pop(sig)
        if _has_stale_callee(source) or not self._store.check_cachable(cres):
            return
        payload = dumps(self._store.reduce(cres))
        # A recursion through two functions, or with two signatures, is linked only by a process
        # that compiles it. One that loaded this code would abort.
        if RuntimeLinker.PREFIX.encode() in payload:
            return
        partial_file = file.with_suffix(f".{uuid.uuid4().hex[:8]}.tmp")
        try:
            partial_file.write_bytes(payload)
            partial_file.replace(file)
        except OSError as error:
            with suppress(OSError):
                partial_file.unlink()
            _warn_not_cached(f"{file.parent} could not be written ({error.strerror})")


def _has_stale_callee(source: Fingerprint) -> bool:
    """Whether a callee was compiled before a global that it reads was changed, as in a notebook.

    numba keeps that callee's old code, which must not be stored under the new value's digest.
    """
    functions = (value for _, value in source.callables.values() if isinstance(value, FunctionType))
    return any(_COMPILED_FROM[f] != {_digest(f)} for f in functions if f in _COMPILED_FROM)


def _warn_not_cached(cause: str) -> None:
    warnings.warn(
        f"Kernels are compiled anew in every process, because {cause}. "
        "Set NUMBA_CACHE_DIR to a writable folder to keep them.",
        stacklevel=1,
    )
