"""What `assign` may know of a birth, besides the id."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from marl.errors import SettingsError


@dataclass(frozen=True)
class Birth:
    """The second argument of an `assign` function that takes one."""

    world: int
    """Counted over all ranks."""
    parent: Hashable | None
    """The parent's id. None for a founder, or if the env names no parent."""
    info: Mapping[str, Any]
    """The newborn's first info."""
    tick: int
    """Of the episode. Founders are born at 0."""
    parent_policy: str | None


def with_birth(naming: object) -> Callable[[Hashable, Birth], Any] | None:
    """A function that wants more than the id, as one of the id and the birth. Else None.

    A parameter with a default is left alone, as in `lambda agent, table=table: ...`.
    """
    if not callable(naming):
        return None
    try:
        later = list(inspect.signature(naming).parameters.values())[1:]
    except (TypeError, ValueError):  # Built-in functions such as `str` have no signature.
        return None
    wanted = [
        parameter
        for parameter in later
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and (parameter.default is parameter.empty or parameter.name == "birth")
    ]
    names, known = [parameter.name for parameter in wanted], [part.name for part in fields(Birth)]
    if not wanted:
        return None
    if set(names) <= set(known):
        return lambda agent, birth: naming(agent, **{name: getattr(birth, name) for name in names})
    if len(wanted) > 1:
        raise SettingsError(
            f"after the agent's id, assign may take one birth, or any of {known}, but it "
            f"takes {names}"
        )
    if wanted[0].kind is wanted[0].POSITIONAL_ONLY:
        return naming
    return lambda agent, birth: naming(agent, **{names[0]: birth})
