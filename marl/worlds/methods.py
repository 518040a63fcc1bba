"""Methods of an env, which its wrappers may hide."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from marl.errors import SettingsError
from marl.settings.base import suggestion
from marl.worlds.copies import copy_value
from marl.worlds.faults import explain
from marl.worlds.styles import is_env, unwrapped


def layers(env: Any) -> Iterator[Any]:
    """The env, then each env that it wraps."""
    seen: list[Any] = []
    while is_env(env) and not any(env is other for other in seen):
        yield env
        seen.append(env)
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("aec_env", unwrapped(env)))


def find_attribute(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it, or None."""
    found = (getattr(layer, name, None) for layer in layers(env))
    return next((value for value in found if value is not None), None)


def call_method(
    env: Any, where: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if not isinstance(name, str):
        raise SettingsError(f"give the name of the env's method as a string, not {name!r:.80}")
    method = find_attribute(env, name)
    if not callable(method):
        names = [known for layer in layers(env) for known in dir(layer) if known != name]
        raise SettingsError(f"{where} has no method {name!r}{suggestion(name, names)}")
    try:
        # Copies, so that no two worlds share a list, just as if each were in a worker of its own.
        return copy_value(method(*copy_value(tuple(args)), **copy_value(dict(kwargs))))
    except Exception as error:
        raise explain(f"{where}, in {name}()", error) from error
