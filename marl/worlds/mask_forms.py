"""Which mask the user names, and telling a flag for each action from a list of legal ones."""

import inspect
from collections.abc import Callable, Hashable, KeysView, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary
from numpy.typing import NDArray

from marl.errors import SettingsError
from marl.settings.own_code import import_code
from marl.worlds.codecs import RULED_OUT, ActionCodec
from marl.worlds.faults import BadMask

Form = Literal["flags", "indices"]
_BITS = frozenset({0, 1})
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


class Unreadable(Exception):
    """The value is no mask for this action space. The text completes "it ..."."""


class MaskForms:
    """Remembers the form that each name has shown, which settles the values that fit both."""

    def __init__(self, given: Form | None) -> None:
        self._given = given
        self._shown: dict[tuple[str, int], Form] = {}

    def flags(self, name: str, value: Any, codec: ActionCodec, agent: Hashable) -> Any:
        """The mask as `pack_masks` takes it, or None if nothing is legal."""
        space = codec.space
        if self._given == "flags" or (self._given is None and names_a_mask(name)):
            return _checked(value, codec)
        if isinstance(value, list | set | frozenset) and _are_coordinates(value):
            raise Unreadable(f"lists tuples, which are no flags for {space}: {value!r:.80}")
        if not isinstance(space, Discrete):
            if self._given == "indices":
                raise Unreadable(f"lists indices, which needs a Discrete space, not {space}")
            _checked(value, codec)
            binary = any(isinstance(leaf, MultiBinary) for _, leaf in codec.leaves)
            if not binary and _largest(value) > 1:
                raise Unreadable(f"holds more than flags for {space}: {value!r:.80}")
            return value
        unordered = isinstance(value, set | frozenset | range | KeysView)
        values = _numbers(list(value) if unordered else value)
        if values.ndim > 1:
            if self._given == "indices" or _largest(values) > 1 or values.size != space.n:
                raise Unreadable(f"is a table, but no board of flags for {space}: {value!r:.80}")
            return _checked(values, codec)
        if not len(values):
            return None
        if values.dtype.kind == "b":
            return _checked(values, codec)
        if not unordered and not self._given and self._form(name, values, space, agent) == "flags":
            return values
        if not _in_space(set(values.tolist()), space):
            raise Unreadable(f"lists actions that are not in {space}: {value!r:.80}")
        flags = np.zeros(codec.mask_width, np.bool_)
        flags[values.astype(np.int64) - int(space.start)] = True
        return flags

    def _form(self, name: str, values: NDArray[Any], space: Discrete, agent: Hashable) -> Form:
        listed = values.tolist()
        distinct, count = set(listed), int(space.n)
        is_flags = len(listed) == count and (
            distinct <= _BITS
            or (min(distinct) <= RULED_OUT and max(distinct) in (0, min(distinct)))
        )
        # A list may name an action twice, but zeros and ones that repeat are flags.
        repeats = len(distinct) < len(listed) and (distinct <= _BITS or len(listed) == count)
        is_indices = not repeats and _in_space(distinct, space)
        shown = self._shown.get((name, count))
        if is_flags and is_indices:
            if count == 1:
                return "indices"
            if shown:
                return shown
            # Lists of indices are plain ints, and ascend. SMAC's name stands for flags.
            narrow = values.dtype.kind == "f" or values.dtype.itemsize == 1
            if not (narrow or listed[0] > listed[1] or "avail_" in name):
                problem = f"is {listed}, which may be a flag for each action or the legal actions"
                raise BadMask(_ambiguous(name, problem), agent)
        elif not is_flags and not is_indices:
            raise Unreadable(
                f"is neither {count} flags nor a list of actions in {space}: {listed!r:.80}"
            )
        form: Form = "flags" if is_flags else "indices"
        if shown not in (None, form):
            problem = f"was read as {shown} before, but {listed!r:.80} can only be {form}"
            raise BadMask(_ambiguous(name, problem), agent)
        self._shown[name, count] = form
        return form


def names_a_mask(name: str) -> bool:
    """Whether the name says "mask". `legal_moves` and the like may hold other things."""
    return "mask" in name and name != "mask="


def _ambiguous(name: str, problem: str) -> str:
    by_function = "return an array of bools for flags, or a set for indices"
    by_key = f"pass mask='{name}:flags' or mask='{name}:indices'"
    return (
        f"the action mask from `{name}` {problem}. Flags and indices cannot be told apart here, "
        f"so {by_function if name == 'mask=' else by_key}"
    )


def _numbers(value: Any) -> NDArray[Any]:
    try:
        values = np.asarray(value)
    except ValueError:
        raise Unreadable("is not one list of numbers") from None
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise Unreadable(f"is not a list of numbers: {value!r:.80}")
    # `np.argwhere` gives indices as a column, and `np.nonzero` as a tuple of one array.
    one_list = values.shape[1:] == (1,) or (type(value) is tuple and values.shape[:-1] == (1,))
    return values.ravel() if one_list or not values.size else values


def _largest(value: Any) -> float:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return max(map(_largest, value), default=0)
    return 0 if value is None else float(np.max(value, initial=0))


def _are_coordinates(moves: Any) -> bool:
    """Whether the items are tuples such as (row, column). Rows of flags are lists or arrays."""
    return isinstance(next(iter(moves), None), tuple)


def _in_space(actions: set[Any], space: Discrete) -> bool:
    first, end = int(space.start), int(space.start) + int(space.n)
    return all(first <= action < end and action % 1 == 0 for action in actions)


def _checked(value: Any, codec: ActionCodec) -> Any:
    try:
        codec.mask_bytes(value)
    except ValueError as error:
        raise Unreadable(str(error)) from None
    return value
