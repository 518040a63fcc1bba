"""A user's classes and functions in a stored run: recorded by path, and never stored."""

import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from marl.errors import MarlError, SettingsError
from marl.settings import imports
from marl.settings.base import suggestion

_known: dict[str, Any] = {}
"""What this process has recorded or imported itself, by path."""
_failed: dict[str, str] = {}
"""Why a recorded path could not be imported."""
_MAIN_GUARD = re.compile(r"(?m)^if +\(?__name__ *== *['\"]__main__['\"]")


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
    installed = module and code.__module__ != "__main__" and imports.is_installed(module)
    in_file = file and file.endswith(".py") and not installed
    return f"{Path(str(file)).resolve() if in_file else code.__module__}:{code.__qualname__}"


def path_of(code: Any) -> str | None:
    """None for what no import leads to, such as a lambda or an instance."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    if module is None or imports.attribute(module, getattr(code, "__qualname__", "")) is not code:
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
            imports.check_file(file := Path(home).expanduser().resolve(), path)
            module = imports.import_file(file)
        else:
            imports.add_to_path(Path.cwd())
            module = __import__(home, fromlist=["_"])
    except MarlError:
        raise
    except Exception as error:
        raise SettingsError(f"importing {path} raised {imports.own_traceback(error)}") from error
    if (code := imports.attribute(module, name)) is None:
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
        if (code := imports.attribute(main, name)) is not None:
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
