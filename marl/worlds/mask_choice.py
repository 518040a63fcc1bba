"""The argument `mask`: where the user says that the action masks are."""

import inspect
from collections.abc import Callable
from typing import Any

from marl.errors import SettingsError
from marl.settings.own_code import import_code
from marl.worlds.mask_forms import Form

Mask = str | Callable[..., Any]
"""What users pass as `mask`."""

_FORMS: dict[str, Form] = {"flags": "flags", "indices": "indices"}
_PARAMETERS = {
    **dict.fromkeys(("obs", "observation"), "obs"),
    "info": "info",
    **dict.fromkeys(("env", "self"), "env"),
    **dict.fromkeys(("agent", "agent_id"), "agent"),
}


class MaskChoice:
    """A key, which may end in `:flags` or `:indices`; or a function, or its `file.py:name`."""

    def __init__(self, mask: Any) -> None:
        self.key: str | None = None
        self.form: Form | None = None
        if isinstance(mask, str):
            key, _, suffix = mask.rpartition(":")
            if key and suffix not in _FORMS:
                mask = import_code(mask)
            elif mask:
                self.key, self.form = (key, _FORMS[suffix]) if key else (mask, None)
        self.given = mask
        """The key's text, or the function."""
        if callable(mask):
            self._wants = _wants(mask)
        elif self.key is None:
            raise SettingsError(
                "mask must be a key of the observation or info, or a function of (obs, info), "
                f"not {mask!r:.100}"
            )

    @classmethod
    def of(cls, mask: Any) -> "MaskChoice | None":
        return mask if mask is None or isinstance(mask, MaskChoice) else cls(mask)

    def call(self, **available: Any) -> Any:
        if "env" in self._wants and available["env"] is None:
            raise SettingsError(f"{self} takes the env, so pass Player(..., env=env)")
        return self.given(*(available[name] for name in self._wants))

    def __str__(self) -> str:
        if self.key is not None:
            return f"mask={self.key!r}"
        return f"mask={getattr(self.given, '__name__', self.given)}"


def _wants(function: Callable[..., Any]) -> list[str]:
    """Parameters go by their names. Those with other names get the observation, then the info."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Such as `itemgetter("legal")`.
        return ["obs"]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return ["obs", "info"]
    names = []
    for p in parameters:
        if p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) or (
            p.default is not p.empty and p.name not in _PARAMETERS
        ):
            break
        names.append(p.name)
    named = [_PARAMETERS.get(name) for name in names]
    rest = [want for want in ("obs", "info") if want not in named]
    if named.count(None) > len(rest):
        raise SettingsError(
            f"the function for `mask` takes {names}, but only obs, info, env and agent are on offer"
        )
    return [want or rest.pop(0) for want in named]
