"""A learner's or a hook's `state_dict` into a checkpoint, and out of one."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from marl.data.archive import why_unstorable
from marl.settings.own_code import is_built_in

_TENSOR = "torch.Tensor"
_LOST = "marl.unsaved"


def storable(owner: Any) -> Any:
    """Its `state_dict`, with its tensors as arrays that say what they were.

    One that cannot be kept is left out with a warning, so that the weights are saved all the same.
    """

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {_TENSOR: value.detach().cpu().numpy()}
        if isinstance(value, Mapping):
            return {key: convert(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        return value

    try:
        state = convert(owner.state_dict())
        cause = None if is_built_in(owner) else why_unstorable(state)
    except Exception as error:
        if is_built_in(owner):
            raise
        cause = f"it raised {type(error).__name__}: {error}"
    if cause is None:
        return state
    warnings.warn(
        f"the run is saved without {type(owner).__name__}.state_dict(), as {cause}; "
        "it must give plain values, arrays and tensors, in dicts and lists",
        stacklevel=1,
    )
    return {_LOST: cause}


def load_stored_state(owner: Any, stored: Any) -> None:
    if isinstance(stored, dict) and _LOST in stored:
        warnings.warn(
            f"{type(owner).__name__} starts afresh: its state was not saved, as {stored[_LOST]}",
            stacklevel=1,
        )
    else:
        owner.load_state_dict(_with_tensors(stored))


def _with_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        if _TENSOR in value:
            return torch.from_numpy(value[_TENSOR])
        return {key: _with_tensors(item) for key, item in value.items()}
    return type(value)(map(_with_tensors, value)) if type(value) in (list, tuple) else value
