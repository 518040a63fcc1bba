"""Copies of an env in mid-game."""

import io
import pickle
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
from gymnasium import Space
from gymnasium.utils import EzPickle
from pettingzoo import AECEnv

_SHARED: ContextVar[list[Any]] = ContextVar("shared")


class SavedEnv:
    """An env as it is now. Raises whatever pickle raises for an env that cannot be copied.

    `copy.deepcopy` will not do: most PettingZoo envs copy only their constructor's arguments, and
    so come back as a fresh game.
    """

    def __init__(self, env: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(env)
        self._data, self._shared = file.getvalue(), pickler.shared

    def identity(self) -> bytes:
        """Equal for envs of the same classes in the same state. Keep a copy while using it."""
        parts = (id(part) if callable(part) else type(part) for part in self._shared)
        return self._data + repr(list(parts)).encode()

    def open(self) -> Any:
        """A new copy, which draws nothing."""
        token = _SHARED.set(self._shared)
        try:
            return pickle.loads(self._data)
        finally:
            _SHARED.reset(token)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _shared or value is _blank or value is _fill:
            return NotImplemented
        if _holds_no_position(value):
            self.shared.append(value)
            return _shared, (len(self.shared) - 1,)
        if isinstance(value, EzPickle) or (isinstance(value, AECEnv) and _plain(value)):
            state = vars(value) | ({"render_mode": None} if "render_mode" in vars(value) else {})
            return _blank, (type(value),), state, None, None, _fill
        return super().reducer_override(value)


def _holds_no_position(value: Any) -> bool:
    if isinstance(value, type | ModuleType | Space):
        return True
    if isinstance(value, FunctionType):
        return value.__closure__ is None
    return type(value).__module__.partition(".")[0] in ("pygame", "numba")


def _plain(env: Any) -> bool:
    """Whether the env leaves pickling alone. One that does not may have a handle to rebuild."""
    return not hasattr(type(env), "__setstate__") or getattr(env, "render_mode", None) == "human"


def _shared(index: int) -> Any:
    return _SHARED.get()[index]


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
