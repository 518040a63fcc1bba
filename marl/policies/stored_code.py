"""The code that a stored policy names, and which of it may run without the user's trust."""

import contextlib
import inspect
import pkgutil
import re
import typing
from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from torch import nn

from marl.policies.network import Network
from marl.policies.policy import Head, Policy
from marl.settings.base import Settings
from marl.settings.encoding import Unstored, code_in, found_class
from marl.settings.net import Net

_OUR_ALGORITHMS = r"marl\.algorithms(\.[a-z]\w*)+:\w+"
_POSITIONAL = ("observation_space", "action_space", "net")


def built_in_class(tree: Mapping[str, Any]) -> type[Policy] | None:
    """None if the policy is of a user's class. Ours are all made as `Policy` is."""
    match tree.get("subclass"):
        case None:
            return Policy
        case {"class": {"import": str(path)}} if re.fullmatch(_OUR_ALGORITHMS, path):
            with contextlib.suppress(ImportError, AttributeError):
                kind = pkgutil.resolve_name(path)
                return kind if isinstance(kind, type) and issubclass(kind, Policy) else None
    return None


def subclass_code(tree: Mapping[str, Any]) -> list[str]:
    """The policy's own class and its arguments, less the spaces and seed that each has anew."""
    if built_in_class(tree):
        return []
    match tree["subclass"]:
        case {"class": where, "args": [*args], "kwargs": {**kwargs}}:
            args = [arg for arg in args if not _is_only(arg, "space")]
            if _is_policy_argument("seed", kwargs.get("seed")):
                del kwargs["seed"]
            return code_in({"class": where, "args": args, "kwargs": kwargs})
    return [str(tree["subclass"])]


def policy_code(tree: Mapping[str, Any]) -> list[str]:
    """All the code that making this policy would call."""
    return subclass_code(tree) + code_in(tree.get("net"))


def is_subclass_safe(tree: Mapping[str, Any]) -> bool:
    """Whether its class is an imported Policy that gets only the arguments of `Policy` itself."""
    match tree.get("subclass"):
        case {"class": where, "args": [*args], "kwargs": {**kwargs}} if len(args) <= 3:
            given = [*zip(_POSITIONAL, args, strict=False), *kwargs.items()]
            usual = all(_is_policy_argument(name, stored) for name, stored in given)
            return usual and _imported(where, Policy) is not None
    return False


def is_net_safe(net: Any) -> bool:
    """Whether each class that it names is imported, was written for its role, and has no keywords.

    Any other module may do harm when it is built, such as emptying a log file.
    """
    match net:
        case {"settings": str(), "fields": {**fields}, **rest} if rest.keys() <= {"class"}:
            if rest and not issubclass(_imported(rest["class"], Settings) or object, Net):
                return False
            if issubclass(_module_class(fields.get("network")) or object, Network):
                del fields["network"]
            if (encoder := _module_class(fields.get("encoder"))) and _takes_space(encoder):
                del fields["encoder"]
            return not code_in(fields)
    return False


def _is_policy_argument(name: object, stored: Any) -> bool:
    match name:
        case "observation_space" | "action_space":
            return _is_only(stored, "space")
        case "net":
            return stored in ({"net": True}, {"value": None})
        case "head":
            return stored in [{"value": head} for head in typing.get_args(Head)]
        case "seed":
            return _is_only(stored, "value") and isinstance(stored["value"], int | None)
    return False


def _is_only(stored: Any, key: str) -> bool:
    return isinstance(stored, Mapping) and stored.keys() == {key}


def _imported(where: Any, base: type) -> type | None:
    """Found as decoding finds it, from the same `base`, so that both get the same class."""
    with contextlib.suppress(Unstored):
        if isinstance(where, Mapping) and isinstance(where.get("import"), str):
            return typing.cast(type, found_class(where, base))
    return None


def _module_class(stored: Any) -> type | None:
    return _imported(stored["code"], nn.Module) if _is_only(stored, "code") else None


def _takes_space(encoder: type) -> bool:
    """Whether a user's constructor says so, by its first parameter's name or annotation."""
    first = next(iter(inspect.signature(encoder).parameters.values()), None)
    if first is None or encoder.__module__.startswith("marl."):
        return False
    hint = typing.get_origin(first.annotation) or first.annotation
    is_space = isinstance(hint, type) and issubclass(hint, Space)
    return is_space or first.name.rpartition("_")[2] == "space"
