"""A policy as a tree of plain values and arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from marl.data.batch import Array
from marl.errors import SettingsError, StorageError
from marl.policies.policy import Policy
from marl.settings.net import Net
from marl.settings.run_config import decode, encode
from marl.worlds.spaces import rebuild


def weights_of(module: nn.Module) -> dict[str, Array]:
    return {name: value.detach().cpu().numpy() for name, value in module.state_dict().items()}


def set_weights(module: nn.Module, weights: Mapping[str, Array]) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


def policy_to_tree(policy: Policy) -> dict[str, Any]:
    return {
        "spaces": policy.spaces.description,
        "net": encode(dataclasses.replace(policy.net, encoder=None)),
        "own_encoder": policy.net.encoder is not None,
        "head": policy.head,
        "trainable": policy.trainable,
        "evaluation_epsilon": policy.evaluation_epsilon,
        "weights": weights_of(policy),
    }


def policy_from_tree(tree: Mapping[str, Any], name: str, given: Net | None) -> Policy:
    """Only the encoder is taken from `given`, because code is never stored."""
    net = decode(tree["net"])
    if tree["own_encoder"]:
        if given is None or given.encoder is None:
            raise SettingsError(
                f"the policy {name!r} has its own encoder, and code is not stored; "
                "pass it again with net=marl.Net(encoder=...)"
            )
        net = dataclasses.replace(net, encoder=given.encoder)
    observation_space, action_space = map(rebuild, tree["spaces"])
    policy = Policy(observation_space, action_space, net, head=tree["head"], seed=None)
    try:
        set_weights(policy, tree["weights"])
    except RuntimeError as error:
        raise StorageError(f"the weights of {name!r} do not fit its network: {error}") from error
    policy.evaluation_epsilon = tree["evaluation_epsilon"]
    policy.trainable = tree["trainable"]
    # Not requires_grad_(True), which would thaw what the user's encoder keeps fixed.
    return policy if policy.trainable else policy.requires_grad_(False)
