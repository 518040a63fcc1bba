"""The forms in which sources and ticks travel between processes."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import pettingzoo
from numpy.typing import NDArray
from pettingzoo.env_registry.exceptions import PettingZooRegistryError

from marl.errors import SettingsError
from marl.settings.own_code import is_importable
from marl.worlds.groups import ARRAYS
from marl.worlds.source import EnvSource, entry_package, portable
from marl_envs.ticks import Group, Tick

Arrays = list[NDArray[Any]]
_REGISTRIES: tuple[Any, ...] = (
    gymnasium.registry,
    pettingzoo.aec_registry,
    pettingzoo.parallel_registry,
)
_CACHED_FUNCTION: Any = type(lru_cache(abs))
_KEPT_SPECS: dict[tuple[int, str], tuple[dict[str, Any], bytes]] = {}


def pickle_source(source: EnvSource) -> bytes:
    remedy = "Create such objects inside the env's factory, or use workers=0"
    if source.reference is None:  # Such as a notebook's function, which may make an env by its id.
        source = source.with_factory(partial(_Registering, _own_registrations()))
    return dumps(source, f"env {source.name} or its env_args cannot be sent to a worker", remedy)


class _Registering:
    """A factory that, when it finds no env of some id, registers those that the parent had."""

    def __init__(self, registrations: list[bytes], factory: Callable[..., Any]) -> None:
        self._registrations = registrations
        self.__wrapped__ = factory

    def __call__(self, *args: Any, **settings: Any) -> Any:
        try:
            return self.__wrapped__(*args, **settings)
        except (gymnasium.error.UnregisteredEnv, PettingZooRegistryError):
            for pickled in self._registrations:
                with suppress(Exception):  # It may belong to some other env, and need not load.
                    index, specs = pickle.loads(pickled)
                    _REGISTRIES[index].update(specs)
        return self.__wrapped__(*args, **settings)


def _own_registrations() -> list[bytes]:
    """The registered envs, but for those that the registries bring along. Pickled by package."""
    by_package: dict[tuple[int, str], dict[str, Any]] = {}
    for index, registry in enumerate(_REGISTRIES):
        for name, spec in registry.items():
            if (package := entry_package(spec)) not in ("gymnasium", "pettingzoo", "marl_envs"):
                by_package.setdefault((index, package), {})[name] = spec
    pickled = []
    for (index, package), specs in by_package.items():
        with suppress(SettingsError):
            pickled.append(_pickled_specs(index, package, specs))
    return pickled


def _pickled_specs(index: int, package: str, specs: dict[str, Any]) -> bytes:
    """A package may register thousands of ids, so its pickle is kept while they stay the same."""
    known, pickled = _KEPT_SPECS.get((index, package), ({}, b""))
    if known.keys() != specs.keys() or not all(map(is_, known.values(), specs.values())):
        sendable = {name: portable(spec) for name, spec in specs.items()}
        pickled = dumps((index, sendable), "cannot be sent")
        if not _goes_by_value(package):  # Such code goes with its variables, which may change.
            _KEPT_SPECS[index, package] = specs, pickled
    return pickled


def dumps(value: Any, failure: str, remedy: str = "Use plain data, or workers=0") -> bytes:
    """Code from modules that a worker could not import, such as tests, goes by value."""
    seen = cloudpickle.list_registry_pickle_by_value() | {"__main__"}
    with ExitStack() as undo, io.BytesIO() as file:

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]  # cloudpickle has no types
            def reducer_override(self, thing: Any) -> Any:
                if isinstance(thing, _CACHED_FUNCTION) and _goes_by_value(thing.__module__):
                    # It would go by name, which only works if the worker can import its module.
                    return _cached, (thing.__wrapped__, thing.cache_parameters())
                if type(thing) is cached_property:  # It holds a lock before Python 3.12.
                    return cached_property, (thing.func,), {"attrname": thing.attrname}
                module = thing if isinstance(thing, ModuleType) else None
                if isinstance(thing, type | FunctionType):
                    module = sys.modules.get(thing.__module__)
                if module and module.__name__ not in seen and module.__name__ in sys.modules:
                    seen.add(module.__name__)
                    if _goes_by_value(module.__name__):
                        cloudpickle.register_pickle_by_value(module)
                        undo.callback(cloudpickle.unregister_pickle_by_value, module)
                return super().reducer_override(thing)

        try:
            Pickler(file).dump(value)
        except Exception as error:
            raise SettingsError(f"{failure} ({error}). {remedy}") from error
        return file.getvalue()


def _goes_by_value(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":
        return True
    # A module that trains while it is imported would train again in a worker that imported it.
    running = getattr(vars(module).get("__spec__"), "_initializing", False)
    return "__file__" in vars(module) and (running or not is_importable(module))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    cached: Callable[..., Any] = lru_cache(**parameters)(function)
    return cached


def encode_tick(tick: Tick) -> tuple[Any, Arrays]:
    """Split a tick into what is pickled, and the plain arrays that go through shared memory."""
    arrays: Arrays = []
    groups = []
    for group in tick.groups:
        names, others = [], {"kind": group.kind, "ids": group.ids, "infos": group.infos}
        for name in ARRAYS:
            column = getattr(group, name)
            if column is None or column.dtype.hasobject:
                others[name] = column
            else:
                names.append(name)
                arrays.append(column)
        groups.append((names, others))
    rest = tick.outcomes, tick.strays, tick.stillborn, tick.states
    return (groups, tick.done.tolist(), *rest), arrays


def decode_tick(message: Any, arrays: Arrays, first_world: int) -> Tick:
    """A worker's tick, with its worlds numbered from `first_world`."""
    layouts, done, outcomes, strays, stillborn, states = message
    columns: Iterator[Any] = iter(arrays)
    groups = [Group(**dict(zip(names, columns, strict=False)), **rest) for names, rest in layouts]
    for group in groups:
        group.world = group.world + first_world
    return Tick(
        groups=groups,
        done=np.array(done, np.int64) + first_world,
        outcomes={world + first_world: scores for world, scores in outcomes.items()},
        strays=[(world + first_world, agent, reward) for world, agent, reward in strays],
        stillborn={(world + first_world, x): team for (world, x), team in stillborn.items()},
        states={world + first_world: state for world, state in states.items()},
    )


def make_infos_picklable(tick: Tick) -> None:
    """Put its repr in place of each info value that cannot leave the process."""
    for group in tick.groups:
        for info in group.infos or ():
            for key, value in info.items():
                try:
                    cloudpickle.dumps(value)
                except Exception:
                    info[key] = repr(value)
