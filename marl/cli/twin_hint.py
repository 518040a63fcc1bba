"""Telling a user that the env they named has a compiled twin. It is never swapped in."""

import re
from typing import Final

from marl.worlds import EnvSource
from marl_envs.registry import is_native, make_native

_ORIGINAL: Final = re.compile(
    r"(?:mpe/|mpe2\.|classic/|pettingzoo\.classic\.|lbforaging:)"
    r"(?P<name>[\w-]+)[-_](?P<version>v\d+)(?::(?:parallel_env|env|raw_env))?"
)


def twin_hint(source: EnvSource) -> str | None:
    """One line, if there is a twin and it takes the source's arguments."""
    original = _ORIGINAL.fullmatch(source.reference or "")
    if not original or not is_native(twin := f"fast/{original['name']}-{original['version']}"):
        return None
    try:
        make_native(twin, **source.args)
    except (TypeError, ValueError):
        return None
    return f"{source.name} has a compiled twin with the same rules; to train faster, name {twin}"
