"""Settings that may be given for each policy by name."""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

Naming = Callable[..., str] | Mapping[Hashable, str] | Mapping[str, str]
"""A function of the agent id (and for `assign`, its birth), or a dict of glob patterns."""

VARIANT_SUFFIX = re.compile(r"-[0-9a-f]{12}$")
"""What a name gains when it is met with other spaces."""


def each(setting: Any) -> list[Any]:
    """The values of a setting that may be given per policy."""
    return list(setting.values()) if isinstance(setting, Mapping) else [setting]


def for_policy(setting: Any, name: str) -> Any:
    """One policy's value of such a setting, or None.

    A snapshot (`red@3`) or a variant for other spaces (`red-1f2e`) falls back on its learner's
    entry, and anyone on the entry "*".
    """
    if not isinstance(setting, Mapping):
        return setting
    learner = name.rpartition("@")[0] or name
    candidates = (name, learner, VARIANT_SUFFIX.sub("", learner), "*")
    return next((setting[key] for key in candidates if key in setting), None)
