"""Finding the module or function that a user names, and naming it for a later process."""

import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from marl.errors import MarlError, SettingsError
from marl.settings.base import suggestion
from marl.worlds.faults import explain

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
    "pyspiel": "'pettingzoo[classic]'",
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


def import_failure(env: str, error: Exception) -> MarlError:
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
    except Exception as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if absent and f"{name}.".startswith(f"{absent}.") and absent not in _DISTRIBUTIONS:
            return None
        raise import_failure(env, error) from error


def add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def load_file(path: Path, env: str) -> ModuleType:
    """Import a file, so that it can import its neighbours, or relatively within its package."""
    if not path.is_file():
        neighbours = (file.name for file in path.parent.glob("*.py"))
        raise SettingsError(
            f"env {env}: there is no file {path}{suggestion(path.name, neighbours)}"
        )
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    add_to_path(root)
    dotted = ".".join(path.with_suffix("").relative_to(root).parts)
    if _would_import(dotted, path):
        name, spec = dotted, None
    else:  # Its name is taken, or is not one that `import` accepts.
        add_to_path(path.parent)
        name = f"_env_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        spec = importlib.util.spec_from_file_location(name, path)
    try:
        if spec and spec.loader and name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return importlib.import_module(name)
    except Exception as error:
        sys.modules.pop(name, None)
        raise import_failure(env, error) from error


def _would_import(name: str, path: Path) -> bool:
    loaded = sys.modules.get(name)
    if loaded is not None and getattr(loaded, "__file__", None) != str(path):
        return False
    return origin(name) == path


def origin(name: str) -> Path | None:
    """The file that a new process with our `sys.path` would import by this name."""
    parts, folders, spec = name.split("."), None, None
    for depth in range(1, len(parts) + 1):
        if spec and not folders:
            return None
        found = (
            finder.find_spec(".".join(parts[:depth]), folders)
            for finder in sys.meta_path
            if hasattr(finder, "find_spec")
        )
        try:
            spec = next(filter(None, found), None)
            folders = list(spec.submodule_search_locations or ()) if spec else None
        except KeyError:  # A namespace package whose parent was never imported.
            return None
        if spec is None:
            return None
    return Path(spec.origin).resolve() if spec and spec.origin else None


@cache
def _library_folders() -> tuple[Path, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return tuple(Path(folder).resolve() for folder in folders)


def is_installed(module: ModuleType) -> bool:
    """Whether any process of this Python can import the module, wherever it starts."""
    file = vars(module).get("__file__")
    if file is None or module.__name__.partition(".")[0] in ("marl", "marl_envs"):
        return True
    return any(Path(file).resolve().is_relative_to(folder) for folder in _library_folders())


def is_importable(module: ModuleType) -> bool:
    """Whether a new process with our `sys.path` would get this module by its name."""
    if module.__name__ == "__main__":
        return False
    if "__file__" not in vars(module):
        return vars(module).get("__spec__") is not None
    return is_installed(module) or origin(module.__name__) == Path(module.__file__ or "").resolve()


def reference(module: ModuleType, name: str) -> str | None:
    """Text that leads to a name in a module from any working directory."""
    file = vars(module).get("__file__")
    if module.__name__ == "__main__":
        return None
    if not is_importable(module):
        return f"{Path(file).resolve()}:{name}" if file else None
    if file is None or is_installed(module):
        return f"{module.__name__}:{name}"
    path = Path(file).absolute()
    depth = module.__name__.count(".") + (path.stem == "__init__")
    return f"{module.__name__}:{name}@{path.parents[depth]}"


def attribute(module: ModuleType, name: str) -> Any:
    """The value of a dotted name in a module, or None."""
    value: Any = module
    for part in name.split("."):
        value = getattr(value, part, None)
    return value


def home(factory: Callable[..., Any]) -> tuple[ModuleType, str] | None:
    """A module that holds this very function or class, and its name there."""
    module = sys.modules.get(getattr(factory, "__module__", ""))
    name = getattr(factory, "__qualname__", "")
    if module and attribute(module, name) is factory:
        return module, name
    # PettingZoo's `parallel_env` functions are closures, made in another module.
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and _offers(module, factory):
            return module, next(n for n in FACTORY_NAMES if vars(module).get(n) is factory)
    return None


def _offers(module: ModuleType, factory: Callable[..., Any]) -> bool:
    holds = any(vars(module).get(name) is factory for name in FACTORY_NAMES)
    return holds and module.__name__ != "__main__" and is_installed(module)
