"""Saving a learner's attributes, and loading them into one that was made anew."""

import warnings
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from marl.data.archive import why_unstorable
from marl.errors import SettingsError
from marl.settings.base import Settings

_PLAIN = int | float | str | np.generic | np.ndarray | Tensor | None
_LISTED = (list, tuple, set, deque)
_STATE, _ITEMS, _DICT, _STREAM, _POLICY = "<state>", "<items>", "<dict>", "<stream>", "<policy>"
"""Tags, which tell how a stored part goes back."""
_KINDS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}


class _CannotKeep(Exception):
    pass


def save_attributes(
    owner: str, attributes: Mapping[str, Any], policies: Collection[object]
) -> dict[str, Any]:
    """The policies are left out, as a checkpoint has them already."""
    state = {}
    for name, value in attributes.items():
        try:
            state[name] = _saved(value, policies)
        except _CannotKeep as error:
            if not (isinstance(value, Settings | Space) or callable(value)):
                warnings.warn(
                    f"{owner}.{name} holds a {error}, which a checkpoint cannot keep, so a resume "
                    "starts it afresh; override state_dict and load_state_dict",
                    stacklevel=1,
                )
    return state


def _saved(value: Any, policies: Collection[object]) -> Any:
    if any(value is policy for policy in policies):
        return {_POLICY: None}
    if hasattr(value, "state_dict") and not isinstance(value, type):
        return {_STATE: value.state_dict()}
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.random.Generator):
        return {_STREAM: value.bit_generator.state}
    if isinstance(value, dict) and not why_unstorable(list(value)):
        return {_DICT: {key: _saved(item, policies) for key, item in value.items()}}
    if isinstance(value, _LISTED) and type(value) in _KINDS.values():
        return {_ITEMS: [_saved(item, policies) for item in value], "kind": type(value).__name__}
    raise _CannotKeep(type(value).__name__)


def load_attributes(owner: object, state: Mapping[str, Any], device: torch.device) -> None:
    for name, saved in state.items():
        where = f"{type(owner).__name__}.{name}"
        setattr(owner, name, _loaded(getattr(owner, name, None), saved, where, device))


def _loaded(own: Any, saved: Any, where: str, device: torch.device) -> Any:
    """In place where possible, as an optimiser or another attribute may hold the same object."""
    if isinstance(saved, Tensor):
        if isinstance(own, Tensor) and own.shape == saved.shape:
            own.detach().copy_(saved)
            return own
        return saved.to(own.device if isinstance(own, Tensor) else device)
    if not isinstance(saved, Mapping):
        return saved
    if _POLICY in saved:
        return own
    if _STREAM in saved:
        stream = own if isinstance(own, np.random.Generator) else np.random.default_rng()
        stream.bit_generator.state = saved[_STREAM]
        return stream
    if _DICT in saved:
        kept = own if isinstance(own, dict) else {}
        loaded = {
            key: _loaded(kept.get(key), item, f"{where}[{key!r}]", device)
            for key, item in saved[_DICT].items()
        }
        kept.clear()
        for key, item in loaded.items():  # A Counter's `update` would add.
            kept[key] = item
        return kept
    if _ITEMS in saved:
        before = dict(enumerate(own)) if isinstance(own, _LISTED) else {}
        items = [
            _loaded(before.get(place), item, f"{where}[{place}]", device)
            for place, item in enumerate(saved[_ITEMS])
        ]
        return deque(items, own.maxlen) if isinstance(own, deque) else _KINDS[saved["kind"]](items)
    if not hasattr(own, "load_state_dict"):
        raise SettingsError(
            f"{where} was saved, but is not there to load into; "
            "make it in __init__, or override load_state_dict"
        )
    own.load_state_dict(saved.get(_STATE, saved))
    return own
