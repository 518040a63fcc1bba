"""A policy as a tree of plain values and arrays."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import nn

from marl.data.batch import Array
from marl.errors import SettingsError, StorageError
from marl.policies.policy import Policy, seeded
from marl.policies.tensors import is_image, named_leaves
from marl.runs.migrations import MOVED_CLASSES
from marl.settings.encoding import (
    Unstored,
    code_location,
    decode,
    encode,
    encode_argument,
    found_class,
    is_whole,
    unstored_parts,
)
from marl.settings.net import Net
from marl.settings.own_code import class_path
from marl.worlds.codecs import ObsCodec
from marl.worlds.spaces import describe, rebuild


def weights_of(module: nn.Module) -> dict[str, Array]:
    return {name: value.detach().cpu().numpy() for name, value in module.state_dict().items()}


def set_weights(module: nn.Module, weights: Mapping[str, Array]) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


def policy_to_tree(policy: Policy) -> dict[str, Any]:
    return {
        "spaces": policy.spaces.description,
        "net": encode(policy.net),
        "subclass": describe_subclass(policy),
        "head": policy.head,
        "trainable": policy.trainable,
        "evaluation_epsilon": policy.evaluation_epsilon,
        "plays_the_rest": policy.plays_the_rest,
        "weights": weights_of(policy),
    }


def describe_subclass(policy: Policy) -> dict[str, Any] | None:
    """Its class, and the arguments that it was made with. Refuses one that could not be loaded."""
    kind = type(policy)
    if kind is Policy:
        return None

    def stored(value: Any) -> Any:
        if isinstance(value, Space):
            return {"space": describe(value)}
        if value is policy.net or (callable(value) and value is policy.net.network):
            return {"net": True}
        if not is_whole(encoded := encode_argument(value)):
            raise SettingsError(
                f"a {kind.__name__} cannot be stored, as it was made with {value!r:.100}; give its "
                "constructor only spaces, settings, plain values, and classes or functions"
            )
        return {"value": encoded}

    args, kwargs = policy._arguments
    return {
        "class": code_location(kind) or {"import": class_path(kind), "script": False},
        "args": list(map(stored, args)),
        "kwargs": {name: stored(value) for name, value in kwargs.items()},
    }


def policy_from_tree(tree: Mapping[str, Any], name: str, given: Net | None) -> Policy:
    """Code is never stored or imported here. It is taken from `given`, or found in the process."""
    stored_net = tree["net"]
    if tree.get("own_encoder"):  # Format 1 recorded no path.
        stored_net = stored_net | {"fields": stored_net["fields"] | {"encoder": {"unstored": True}}}
    if "pixel_max" not in stored_net.get("fields", ["pixel_max"]) and _has_dim_image(tree):
        stored_net = stored_net | {"fields": stored_net["fields"] | {"pixel_max": 255}}
    try:
        policy = _rebuilt(tree, decode(stored_net, given))
    except Unstored as error:
        parts = unstored_parts(stored_net)
        part = parts[0] if parts else "class"
        remedy = f"pass it again with net=marl.Net({part}=...) or --net" if parts else "import it"
        raise SettingsError(
            f"the policy {name!r} has its own {part}, and code is not stored"
            f"{f': {error}' if str(error) else ''}; {remedy}"
        ) from None
    try:
        set_weights(policy, tree["weights"])
    except RuntimeError as error:
        raise StorageError(f"the weights of {name!r} do not fit its network: {error}") from error
    policy.evaluation_epsilon = tree["evaluation_epsilon"]
    policy.trainable, policy.plays_the_rest = tree["trainable"], tree.get("plays_the_rest", False)
    # Not requires_grad_(True), which would thaw what the user's encoder keeps fixed.
    return policy if policy.trainable else policy.requires_grad_(False)


def _has_dim_image(tree: Mapping[str, Any]) -> bool:
    """Format 1 divided every image by 255, also one whose bounds are lower."""
    parts = (leaf for _, leaf in named_leaves(ObsCodec(rebuild(tree["spaces"][0])), "obs"))
    return any(isinstance(leaf, Box) and is_image(leaf) and leaf.high.min() < 255 for leaf in parts)


def _rebuilt(tree: Mapping[str, Any], net: Net) -> Policy:
    if not (subclass := tree.get("subclass")):
        observation_space, action_space = map(rebuild, tree["spaces"])
        return Policy(observation_space, action_space, net, head=tree["head"], seed=None)

    def argument(stored: Mapping[str, Any]) -> Any:
        if "space" in stored:
            return rebuild(stored["space"])
        return net if "net" in stored else decode(stored["value"])

    path = subclass["class"]["import"]
    kind: type[Policy] = found_class({"import": MOVED_CLASSES.get(path, path)}, Policy)
    kwargs = {name: argument(stored) for name, stored in subclass["kwargs"].items()}
    with seeded(0):
        return kind(*map(argument, subclass["args"]), **kwargs).eval()
