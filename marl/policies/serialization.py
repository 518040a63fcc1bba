"""A policy as a tree of plain values and arrays."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import nn

from marl.data.batch import Array
from marl.errors import MarlError, SettingsError, StorageError, TrustError
from marl.policies.policy import Policy, seeded
from marl.policies.size_check import TooLarge, WeightBudget, check_inputs
from marl.policies.stored_code import built_in_class, is_net_safe, is_subclass_safe, subclass_code
from marl.settings.base import Share, convert, filled
from marl.settings.encoding import (
    UNSTORED,
    Unstored,
    code_in,
    code_location,
    decode,
    encode,
    encode_argument,
    found_class,
    is_whole,
    unstored_parts,
    why_undecodable,
    without_code,
)
from marl.settings.net import PLAIN_LAYERS, Net
from marl.settings.own_code import class_path
from marl.settings.signature import is_signed, sign
from marl.worlds.spaces import describe, rebuild

_WITHOUT_TRUST = (
    "Without trust, give a network or an encoder as net= or --net. Or import the class, if it is a "
    "marl.Network, Policy or Net, or an encoder that takes `space`, and has no arguments of its own"
)


def weights_of(module: nn.Module) -> dict[str, Array]:
    return {name: value.detach().cpu().numpy() for name, value in module.state_dict().items()}


def set_weights(module: nn.Module, weights: Mapping[str, Array]) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


def policy_to_tree(policy: Policy) -> dict[str, Any]:
    tree = {
        "spaces": policy.spaces.description,
        "net": encode(policy.net),
        "subclass": describe_subclass(policy),
        "head": policy.head,
        "trainable": policy.trainable,
        "evaluation_epsilon": policy.evaluation_epsilon,
        "plays_the_rest": policy.plays_the_rest,
        "pair_masks": policy.pair_masks,
        "widest_bound": policy.widest_bound,
        "weights": weights_of(policy),
    }
    return tree | {"signature": sign(_signed_part(tree))}


def describe_subclass(policy: Policy) -> dict[str, Any] | None:
    """Its class, and the arguments that it was made with. Refuses one that could not be loaded."""
    kind = type(policy)
    if kind is Policy:
        return None

    def stored(value: Any) -> Any:
        if isinstance(value, Space):
            return {"space": describe(value)}
        is_its_net = isinstance(value, Net) and filled(value, PLAIN_LAYERS) == policy.net
        if is_its_net or (callable(value) and value is policy.net.network):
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


def _signed_part(tree: Mapping[str, Any]) -> list[Any]:
    return [tree.get(key) for key in ("spaces", "net", "subclass", "head")]


def is_own(tree: Mapping[str, Any]) -> bool:
    """Whether this user stored the network, and nobody has changed what it is made from."""
    return is_signed(_signed_part(tree), [tree.get("signature")])


def policy_from_tree(
    tree: Mapping[str, Any],
    name: str,
    given: Net | None,
    *,
    trust: bool = False,
    allowed: Collection[str] = (),
) -> Policy:
    """Code is taken from `given`, or else found in the process. It is never imported here.

    Unless the tree is the user's own or trusted, it may name only safe classes and the `allowed`
    code, as `policy_code` lists it, and is built only as far as its weights go.
    """
    try:
        trusted = trust or is_own(tree)
        stored = tree["net"] if trusted else _untrusted_net(tree, name, given, allowed)
        net = _decoded_net(stored, name, given)
        if not trusted:
            check_inputs(_stored_spaces(tree), net, tree["weights"])
        with contextlib.nullcontext() if trusted else WeightBudget(tree["weights"]):
            policy = _rebuilt(tree, net)
        set_weights(policy, tree["weights"])
        policy.evaluation_epsilon = convert("epsilon", tree["evaluation_epsilon"], Share)
        policy.trainable, policy.plays_the_rest = tree["trainable"], tree["plays_the_rest"]
        policy.measure_action_bounds(float(tree["widest_bound"]))
        policy.pair_masks = bool(tree.get("pair_masks"))
    except MarlError:
        raise
    except Unstored as error:
        raise _lacks_code(name, "class", error, "import it") from None
    except TooLarge as error:
        raise StorageError(
            f"the weights of {name!r} do not fit its network: {error}. If you know it to be sound, "
            "give --trust, or trust=True in Python"
        ) from None
    except RuntimeError as error:
        raise StorageError(f"the weights of {name!r} do not fit its network: {error}") from error
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        AssertionError,
        OverflowError,
    ) as error:
        raise StorageError(f"the stored policy {name!r} cannot be built: {error!r}") from error
    # Not requires_grad_(True), which would thaw what the user's encoder keeps fixed.
    return policy if policy.trainable else policy.requires_grad_(False)


def _untrusted_net(
    tree: Mapping[str, Any], name: str, given: Net | None, allowed: Collection[str]
) -> Any:
    """The stored net, less the code that `given` must replace. Refuses code that needs trust."""
    net = tree["net"]
    in_class = [] if is_subclass_safe(tree) else subclass_code(tree)
    refused = [code for code in in_class if code not in allowed]
    in_net = [code for code in code_in(net) if code not in allowed]
    if in_net and not is_net_safe(net):
        net = without_code(net)
        refused += [] if why_undecodable(net, given) is None else in_net
    if refused:
        raise TrustError(f"{TrustError.listing(f'the policy {name!r}', refused)}\n{_WITHOUT_TRUST}")
    return net


def _decoded_net(stored: Any, name: str, given: Net | None) -> Net:
    # Its fields were lost with its class, and a plain Net's might fit the weights and act wrongly.
    if stored == UNSTORED and (given is None or type(given) is Net):
        raise _lacks_code(name, "subclass of marl.Net", Unstored(), "pass it again as net=")
    try:
        net = decode(stored, given)
    except Unstored as error:
        part = (unstored_parts(stored) or ["settings"])[0]
        remedy = f"pass it again with net=marl.Net({part}=...) or --net"
        raise _lacks_code(name, part, error, remedy) from None
    if not isinstance(net, Net):
        raise StorageError(f"the stored policy {name!r} has no settings of a network")
    return net


def _lacks_code(name: str, part: str, why: Unstored, remedy: str) -> SettingsError:
    return SettingsError(
        f"the policy {name!r} has its own {part}, and code is not stored"
        f"{f': {why}' if str(why) else ''}; {remedy}"
    )


def _stored_spaces(tree: Mapping[str, Any]) -> list[Any]:
    """The policy's two, and any others that its own class is made with."""
    subclass = {} if built_in_class(tree) else tree["subclass"]
    arguments = [*subclass.get("args", ()), *subclass.get("kwargs", {}).values()]
    others = [part["space"] for part in arguments if "space" in part]
    return [*tree["spaces"], *(space for space in others if space not in tree["spaces"])]


def _rebuilt(tree: Mapping[str, Any], net: Net) -> Policy:
    if built_in := built_in_class(tree):
        observation_space, action_space = map(rebuild, tree["spaces"])
        return built_in(observation_space, action_space, net, head=tree["head"], seed=None)

    def argument(stored: Mapping[str, Any]) -> Any:
        if "space" in stored:
            return rebuild(stored["space"])
        return net if "net" in stored else decode(stored["value"])

    subclass = tree["subclass"]
    kind: type[Policy] = found_class(subclass["class"], Policy)
    kwargs = {name: argument(stored) for name, stored in subclass["kwargs"].items()}
    with seeded(0):
        return kind(*map(argument, subclass["args"]), **kwargs).eval()
