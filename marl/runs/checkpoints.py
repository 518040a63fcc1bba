"""Policies, and the state of learners and hooks, into a checkpoint and out of one."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from marl.data.archive import why_unstorable
from marl.errors import TrainingError
from marl.policies.policy import Policy
from marl.policies.scripted import Random
from marl.policies.serialization import policy_from_tree, policy_to_tree
from marl.runs.checkpoint_files import Checkpoint, read_checkpoint
from marl.sampling.actor_table import AnyPolicy
from marl.settings.base import convert
from marl.settings.encoding import import_own_code
from marl.settings.net import Net, NetLike, as_nets
from marl.settings.own_code import is_built_in
from marl.settings.per_policy import for_policy

Which = Literal["newest", "best"]
_TENSOR = "torch.Tensor"
_LOST = "marl.unsaved"


def restored_policies(
    checkpoint: Checkpoint, net: Net | Mapping[str, Net] | None, *, trust: bool = False
) -> dict[str, AnyPolicy]:
    """All but the scripted ones."""
    return {
        name: Random()
        if tree == "random"
        else policy_from_tree(tree, name, for_policy(net, name), trust=trust)
        for name, tree in checkpoint.policies.items()
        if tree != "scripted"
    }


def stored_policies(policies: Mapping[str, AnyPolicy]) -> dict[str, Any]:
    def stored(name: str, policy: AnyPolicy) -> Any:
        if not isinstance(policy, Policy):
            return "random" if type(policy) is Random else "scripted"
        tree = policy_to_tree(policy)
        if not all(
            np.isfinite(tree["weights"].get(key, 0)).all() for key, _ in policy.named_parameters()
        ):
            raise TrainingError(
                f"the weights of {name!r} are not finite (NaN or infinity), so they were not saved"
            )
        return tree

    return {name: stored(name, policy) for name, policy in policies.items()}


def load(
    path: str | os.PathLike[str],
    net: NetLike | Mapping[str, NetLike] | None = None,
    *,
    checkpoint: Which = "newest",
    trust: bool = False,
) -> dict[str, Policy]:
    """The networks of a run's newest checkpoint, or its best in evaluation, by name, on the CPU.

    It is safe on a folder from anyone. A class that the run names must be imported already, or be
    given as `net`. A run from elsewhere may use only classes that were written as networks or
    policies, and cannot choose their arguments. With `trust`, all that they name is imported and
    called.
    """
    best = convert("checkpoint", checkpoint, Which) == "best"
    stored = read_checkpoint(path, best=best)
    if trust := convert("trust", trust, bool):
        import_own_code(stored.policies)
    policies = restored_policies(stored, as_nets(net), trust=trust)
    return {name: policy for name, policy in policies.items() if isinstance(policy, Policy)}


def storable(owner: Any) -> Any:
    """Its `state_dict`, with its tensors as arrays that say what they were.

    One that cannot be kept is left out with a warning, so that the weights are saved all the same.
    """
    try:
        state = _with_arrays(owner.state_dict())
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


def _with_arrays(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {_TENSOR: value.detach().cpu().numpy()}
    if isinstance(value, Mapping):
        return {key: _with_arrays(item) for key, item in value.items()}
    return type(value)(map(_with_arrays, value)) if type(value) in (list, tuple) else value


def _with_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        if _TENSOR in value:
            return torch.from_numpy(value[_TENSOR])
        return {key: _with_tensors(item) for key, item in value.items()}
    return type(value)(map(_with_tensors, value)) if type(value) in (list, tuple) else value
