"""Policies into a checkpoint, and out of one."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from marl.errors import TrainingError
from marl.policies.policy import Policy
from marl.policies.scripted import Random
from marl.policies.serialization import policy_from_tree, policy_to_tree
from marl.runs.checkpoint_files import Checkpoint, read_checkpoint
from marl.sampling.actor_table import AnyPolicy
from marl.settings.base import convert
from marl.settings.encoding import import_own_code
from marl.settings.net import Net, NetLike, as_nets
from marl.settings.per_policy import for_policy

Which = Literal["newest", "best"]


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
    given as `net`. A run from elsewhere gets only classes that were written for their role, and
    cannot choose their arguments. With `trust`, whatever the networks name is imported and called.
    """
    best = convert("checkpoint", checkpoint, Which) == "best"
    stored = read_checkpoint(path, best=best)
    if trust := convert("trust", trust, bool):
        import_own_code(stored.policies)
    policies = restored_policies(stored, as_nets(net), trust=trust)
    return {name: policy for name, policy in policies.items() if isinstance(policy, Policy)}
