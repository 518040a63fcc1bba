"""Finding the module or function that a user names as an env."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from marl.errors import MarlError, SettingsError
from marl.settings.own_code import add_to_path, attribute, check_file, import_file, is_installed
from marl.worlds.faults import ENV_ERRORS, explain

FACTORY_NAMES = ("parallel_env", "env", "raw_env")

_DISTRIBUTIONS = {
    "Box2D": "'pettingzoo[sisl]'",
    "ale_py": "ale-py",
    "chess": "'pettingzoo[classic]'",
    "cv2": "opencv-python",
    "lbforaging": "lbforaging",
    "magent2": "magent2",
    "mpe2": "mpe2",
    "multi_agent_ale_py": "'pettingzoo[atari]'",
    "pygame": "pygame-ce",
    "pymunk": "'pettingzoo[butterfly]'",
    "pyspiel": "open-spiel",
    "rlcard": "'pettingzoo[classic]'",
    "rware": "rware",
    "shimmy": "'pettingzoo[classic]'",
    "supersuit": "supersuit",
}


def missing_package(env: str, error: BaseException | None) -> SettingsError | None:
    """An error with the install command, if a missing package is behind this one."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            command = f"pip install {_DISTRIBUTIONS.get(error.name, error.name)}"
            return SettingsError(
                f"env {env} needs the package {error.name!r}, which is not installed: {command}"
            )
        error = error.__cause__ or error.__context__
    return None


def import_failure(env: str, error: BaseException) -> MarlError:
    return missing_package(env, error) or explain(f"importing env {env}", error)


def find_module(name: str, env: str) -> ModuleType | None:
    """Import a module, from the working directory if need be. None if there is no such module."""
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    # The `marl` command, unlike `python`, does not search the working directory.
    if Path(parts[0]).is_dir() or Path(f"{parts[0]}.py").is_file():
        add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ENV_ERRORS as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if absent and f"{name}.".startswith(f"{absent}.") and absent not in _DISTRIBUTIONS:
            return None
        raise import_failure(env, error) from error


def load_file(path: Path, env: str) -> ModuleType:
    check_file(path, f"env {env}")
    try:
        return import_file(path)
    except ENV_ERRORS as error:
        raise import_failure(env, error) from error


def home(factory: Callable[..., Any]) -> tuple[ModuleType, str] | None:
    """A module that holds this very function or class, and its name there."""
    module = sys.modules.get(getattr(factory, "__module__", ""))
    name = getattr(factory, "__qualname__", "")
    if module and attribute(module, name) is factory:
        return module, name
    # PettingZoo's `parallel_env` functions are closures, made in another module.
    for module in list(sys.modules.values()):
        held = vars(module) if type(module) is ModuleType else {}
        for name in FACTORY_NAMES:
            if held.get(name) is factory and module.__name__ != "__main__" and is_installed(module):
                return module, name
    return None
