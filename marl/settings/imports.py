"""Importing a user's file, and naming what is in it for a later process."""

import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from marl.errors import SettingsError
from marl.settings.base import suggestion


def add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def check_file(path: Path, what: str) -> None:
    if not path.is_file():
        neighbours = (file.name for file in path.parent.glob("*.py"))
        raise SettingsError(f"{what}: there is no file {path}{suggestion(path.name, neighbours)}")


def import_file(path: Path) -> ModuleType:
    """Import a file, so that it can import its neighbours, or relatively within its package."""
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
    except Exception:
        sys.modules.pop(name, None)
        raise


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


def own_traceback(error: Exception) -> str:
    """An error in a user's module, with the frames that are the user's."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = ("<frozen", str(Path(__file__).parent), str(Path(importlib.__file__).parent))
    trace = traceback.format_list([f for f in frames if not f.filename.startswith(ours)])
    return f"{type(error).__name__}: {error}\n{''.join(trace)}".rstrip()
