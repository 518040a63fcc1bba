"""The arguments of a resume: each takes effect or is refused, so the run's record stays true."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl.errors import SettingsError
from marl.policies.policy import Policy
from marl.policies.serialization import weights_of
from marl.runs.run_config import RunConfig
from marl.sampling.actor_table import AnyPolicy
from marl.settings.base import Settings, filled, hints
from marl.settings.encoding import encode_argument
from marl.settings.net import Net, has_own_code
from marl.settings.per_policy import each, for_policy

_NEW_RUN = "leave it out, or start a new run"


def completed(given: Any, stored: Any) -> Any:
    """Settings, or a dict of them, in which what is "auto" has the value that it had before."""
    if isinstance(given, Mapping) and all(isinstance(part, Settings) for part in given.values()):
        return {name: completed(part, for_policy(stored, name)) for name, part in given.items()}
    if isinstance(given, Settings) and isinstance(stored, Mapping):
        parts = {name: completed(given, part) for name, part in stored.items()}
        alike = all(part == each(parts)[0] for part in parts.values())
        return each(parts)[0] if alike else {"*": given, **parts}
    if not (isinstance(given, Settings) and isinstance(stored, Settings)):
        return given
    if not (isinstance(given, type(stored)) or isinstance(stored, type(given))):
        return given
    result = filled(given, vars(stored))
    if isinstance(inner := getattr(given, "exploration", None), Settings):
        before = getattr(stored, "exploration", None)
        object.__setattr__(result, "exploration", completed(inner, before))
    return result


def overlaid(stored: Any, given: Any) -> Any:
    """For a value that holds code: what is spelled out wins, and the rest stays as stored.

    So `Net(encoder=f)` only lends its encoder, while `PPO(extra_loss=f, lr=1e-4)` changes the rate.
    """
    if stored is given:  # Nothing of it was stored.
        return given
    if isinstance(stored, Settings) and type(given).__name__ == type(stored).__name__:
        changes = {
            field.name: value
            for field in dataclasses.fields(given)
            if _differ(value := getattr(given, field.name), _default(field))
        }
        for name in [name for name in changes if isinstance(changes[name], Settings)]:
            changes[name] = overlaid(getattr(stored, name), changes[name])
        return dataclasses.replace(stored, **changes)
    if isinstance(stored, Mapping) and isinstance(given, Mapping):
        if type(given) is not dict and stored.keys() <= given.keys():
            return given  # A config object or a Dict space must not turn into a plain dict.
        return {**stored, **{key: overlaid(stored.get(key), given[key]) for key in given}}
    return given


def _default(field: "dataclasses.Field[Any]") -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def _differ(one: Any, other: Any) -> bool:
    return bool(encode_argument(one) != encode_argument(other))


def check_changes(before: RunConfig, now: RunConfig, policies: Mapping[str, AnyPolicy]) -> None:
    """Refuse what the trained networks, which a resume keeps, cannot follow."""
    for name, policy in policies.items():
        if not (isinstance(policy, Policy) and policy.trainable):
            continue
        old, new = (
            for_policy(config.net, name)
            or getattr(for_policy(config.algo, name), "default_net", Net())
            for config in (before, now)
        )
        if _shape(old) != _shape(new):
            _check_shape("net=", name, policy.net, new)
        old, new = (for_policy(config.algo, name) for config in (before, now))
        if old and new and new.head not in (old.head, policy.head):
            raise SettingsError(
                f"algo= needs a network with a {new.head!r} head, but a resume keeps {name!r}, "
                f"whose head is {policy.head!r}; {_NEW_RUN}"
            )
    if before.league and now.league and before.league.partners != now.league.partners:
        raise SettingsError(
            f"a resume cannot change partners, which is {before.league.partners}; {_NEW_RUN}"
        )
    for role in ("mains", "main_exploiters", "league_exploiters") if now.league else ():
        if getattr(now.league, role) < (count := getattr(before.league, role)):
            raise SettingsError(
                f"a resume can add learners but not remove them, so {role} must be at least {count}"
            )


def _shape(net: Net) -> dict[str, Any]:
    """Code may have moved since, so only its presence counts. The weights must fit it anyway."""
    shape = {name: getattr(net, name) for name in hints(Net)}
    shape |= {name: "<your own>" for name, value in shape.items() if callable(value)}
    return shape | {"info_keys": tuple(net.info_keys)}


def _check_shape(argument: str, name: str, trained: Net, given: Net) -> None:
    has, asked = _shape(trained), _shape(filled(given, vars(trained)))
    if differing := [field for field in has if has[field] != asked[field]]:
        changes = ", ".join(f"{field}={has[field]!r}, not {asked[field]!r}" for field in differing)
        raise SettingsError(
            f"{argument} cannot change the network {name!r}, which has {changes}; {_NEW_RUN}"
        )


def check_passed(name: str, stored: Policy, passed: AnyPolicy) -> None:
    """A stored network stays, whatever is passed under its name."""
    if not isinstance(passed, Policy) or passed.trainable != stored.trainable:
        kind = "trainable" if stored.trainable else "frozen"
        raise SettingsError(
            f"policies= cannot replace {name!r}, which a resume keeps as a {kind} network; "
            "to have others play its agents, pass them under a new name, with assign="
        )
    if not has_own_code(passed.net):  # Otherwise it is passed to lend that code.
        _check_shape("policies=", name, stored.net, passed.net)
        warn_if_passed_over("policies=", name, stored, passed)


def warn_if_passed_over(argument: str, name: str, stored: Policy, passed: Any) -> None:
    own, other = weights_of(stored), weights_of(passed) if isinstance(passed, Policy) else {}
    if own.keys() != other.keys() or not all(np.array_equal(own[key], other[key]) for key in own):
        warnings.warn(
            f"a resume keeps the stored network {name!r}, not the one given in {argument}",
            stacklevel=2,
        )
