"""A user's own code: importing it, and recording it by its path for a later process."""

import hashlib
import importlib
import importlib.util
import re
import site
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from marl.errors import MarlError, SettingsError
from marl.settings.base import suggestion

_known: dict[str, Any] = {}
"""What this process has recorded or imported itself, by path."""
_failed: dict[str, str] = {}
"""Why a recorded path could not be imported."""
_MAIN_GUARD = re.compile(r"(?m)^if +\(?__name__ *== *['\"]__main__['\"]")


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


class RemembersArguments:
    """Keeps its constructor's arguments, so that a stored run can make it again."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        vars(made)["_arguments"] = args, kwargs
        return made


def is_built_in(value: object) -> bool:
    """Whether the object's very class is ours, and no subclass of it."""
    return type(value).__module__.startswith("marl.")


def class_path(code: Any) -> str:
    """As "module:Name" for installed code, and else as "/path/file.py:Name"."""
    module = sys.modules.get(code.__module__)
    file = getattr(module, "__file__", None)
    installed = module and code.__module__ != "__main__" and is_installed(module)
    in_file = file and file.endswith(".py") and not installed
    return f"{Path(str(file)).resolve() if in_file else code.__module__}:{code.__qualname__}"


def path_of(code: Any) -> str | None:
    """None for what no import leads to, such as a lambda or an instance."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    if module is None or attribute(module, getattr(code, "__qualname__", "")) is not code:
        return None
    _known[path := class_path(code)] = code
    return path


def already_imported(path: str, base: type | None) -> Any:
    """What a stored path means in this process, or None. Nothing is imported.

    A class may have moved, so the subclasses of `base` are searched for it too.
    """
    if path in _known:
        return _known[path]
    home, _, name = path.rpartition(":")
    named = {kind for kind in _subclasses(base) if kind.__qualname__ == name} if base else set()
    found = [kind for kind in named if class_path(kind) == path] or [
        kind for kind in named if _has_moved(kind, home)
    ]
    if not found and (home == "__main__" or (home.endswith(".py") and not Path(home).exists())):
        found = [kind for kind in named if class_path(kind).rpartition(":")[0].endswith(".py")]
        if len(found) == 1:
            warnings.warn(f"{path} is gone, so {class_path(found[0])} is used", stacklevel=1)
    return found[0] if len(found) == 1 else None


def _subclasses(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for kind in children:
        yield kind
        yield from _subclasses(kind)


def _has_moved(kind: type, old_home: str) -> bool:
    """Whether a class of the same name is the stored one, on another rank or another machine."""
    home = class_path(kind).rpartition(":")[0]
    if not home.endswith(".py"):
        return home == "__main__" or home not in sys.modules
    same_name = Path(home).name == Path(old_home).name or kind.__module__ == "__main__"
    return (same_name and not Path(old_home).exists()) or _is_imported_by(kind, old_home)


def _is_imported_by(kind: type, home: str) -> bool:
    """Whether the module that used to define the class is loaded, and now imports it."""
    return any(
        home in (name, vars(module).get("__file__")) and vars(module).get(kind.__name__) is kind
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    )


def import_code(path: str) -> Any:
    """Import "file.py:Name" or "package.module:Name". Only for paths that the user trusts."""
    home, _, name = path.rpartition(":")
    if not home:
        raise SettingsError(f"name your own code as 'file.py:Name' or 'module:Name', not {path!r}")
    try:
        if home.endswith(".py"):
            check_file(file := Path(home).expanduser().resolve(), path)
            module = import_file(file)
        else:
            add_to_path(Path.cwd())
            module = __import__(home, fromlist=["_"])
    except MarlError:
        raise
    except Exception as error:
        raise SettingsError(f"importing {path} raised {own_traceback(error)}") from error
    if (code := attribute(module, name)) is None:
        raise SettingsError(f"{path}: the module has no {name!r}{suggestion(name, dir(module))}")
    return code


def import_recorded(path: str, from_script: bool) -> None:
    """Import what a trusted run names, if that can be done without running a script again."""
    home, _, name = path.rpartition(":")
    _failed.pop(path, None)
    if path in _known or "<" in name:
        return
    file, main = Path(home), sys.modules["__main__"]
    if home == "__main__" or file == Path(getattr(main, "__file__", None) or "").resolve():
        if (code := attribute(main, name)) is not None:
            _known[path] = code
        return
    if home.endswith(".py") and not (
        file.is_file()
        and (not from_script or _MAIN_GUARD.search(file.read_text("utf-8", "replace")))
    ):
        return
    try:
        _known[path] = import_code(path)
    except SettingsError as error:  # It may have moved, and be given again.
        _failed[path] = str(error)


def why_not_found(path: str) -> str:
    if path in _failed:
        return _failed[path]
    home, _, name = path.rpartition(":")
    if home == "__main__":
        return f"{name} was defined in a notebook or at a prompt, and is not defined here"
    if not home.endswith(".py"):
        return f"{name} of the module {home} is not imported"
    if not Path(home).is_file():
        return f"{name} was in {home}, which is gone"
    return (
        f"{name} is in {home}, which is not imported (the command line imports a script only if "
        'its work stands under `if __name__ == "__main__":`)'
    )
