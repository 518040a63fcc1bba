"""`start_from`: new policies take their weights from a stored run or snapshot."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from marl.errors import MarlError, SettingsError
from marl.evaluation.layout import SHARED_SIDE
from marl.policies.policy import Policy
from marl.policies.serialization import is_own, policy_from_tree, policy_to_tree, set_weights
from marl.policies.size_check import space_text
from marl.runs.stored_players import networks_at
from marl.sampling.assigners import family
from marl.settings.encoding import import_own_code
from marl.settings.net import Net

_UNCHECKED_NET_SETTINGS = ("encoder", "network", "info_keys")
"""Code may have moved, and keys may be declared in either form. The weights' shapes tell."""


def stored_net(source: str) -> Net | dict[str, Net] | None:
    """The `net` for a run that starts from these networks and is given none."""
    nets = {}
    for name, tree in networks_at(source)[0].items():
        # Its code may be lost or a stranger's, and then it will not fit.
        with contextlib.suppress(MarlError):
            import_own_code(tree["net"] if is_own(tree) else None)
            nets[name] = policy_from_tree(tree, name, None).net
    first = next(iter(nets.values()), None)
    if first is None or all(net == first for net in nets.values()):
        return first
    return nets | {"*": first}


class WarmStart:
    """A policy takes all the weights of its namesake, with its normalisers, or none of them."""

    def __init__(self, source: str, *, league: bool, resumed: bool, warns: bool) -> None:
        self._source, self._league, self._warns = source, league, warns
        self._begun = resumed
        self.exempt: set[str] = set()
        """Learners that are meant to start afresh."""
        self._started: dict[str, str] = {}
        self._fresh: dict[str, tuple[Policy, str]] = {}
        # A resumed run needs its source only for a policy that is new, so it may be gone.
        self._stored = None if resumed else networks_at(source)

    def fill(self, name: str, policy: Policy) -> None:
        """Called with each policy that the run makes, however late."""
        if family(name) in self.exempt:
            return None
        try:
            trees, from_league = self._stored = self._stored or networks_at(self._source)
        except MarlError as error:
            return self._warn(f"{name!r} starts afresh: {error}")
        namesakes = [other for other in trees if family(other) == family(name)]
        # A league names its own learners, so there another name may play the same agents.
        any_name = self._league or from_league or {*map(family, trees)} == {SHARED_SIDE}
        candidates = namesakes or (list(trees) if any_name else [])
        problem = self._take(name, policy, candidates) if candidates else "it has no namesake"
        if problem and self._begun:
            self._warn(f"{name!r} starts afresh: {problem}")
        elif problem:
            self._fresh[name] = policy, problem

    def report(self) -> None:
        """Once the first policies exist, say what did not fit."""
        if self._begun:
            return
        assert self._stored is not None
        self._begun, trees = True, self._stored[0]
        if not self._started and len({*map(family, trees)}) == 1:
            for name, (policy, _) in self._fresh.items():
                self._fresh[name] = policy, self._take(name, policy, list(trees))
        problems = [f"{name!r} ({why})" for name, (_, why) in self._fresh.items() if why]
        unused = [name for name in trees if name not in self._started.values()]
        if problems and not self._started:
            raise SettingsError(
                f"start_from: nothing in {self._source}, which has {list(trees)}, fits "
                f"{', '.join(problems)}. Policies are matched by name, which `assign` sets, and "
                "need the same spaces, `net` and kind of algorithm"
            )
        notes = [f"starting afresh: {', '.join(problems)}"] if problems else []
        notes += [f"not used so far: {unused}"] if unused else []
        notes += [
            f"{name!r} starts from {origin!r}"
            for name, origin in self._started.items()
            if family(name) != family(origin)
        ]
        if notes:
            self._warn("; ".join(notes))

    def _take(self, name: str, policy: Policy, candidates: list[str]) -> str:
        """Load the first candidate that fits. Returns why the first does not, if none does."""
        assert self._stored is not None
        trees, wanted = self._stored[0], policy_to_tree(policy)
        candidates = sorted(candidates, key=lambda other: other != name)
        problems = [next(_misfits(trees[other], wanted), "") for other in candidates]
        if "" not in problems:
            return problems[0]
        origin = self._started[name] = candidates[problems.index("")]
        set_weights(policy, trees[origin]["weights"])
        policy.measure_action_bounds(float(trees[origin]["widest_bound"]))
        return ""

    def _warn(self, text: str) -> None:
        if self._warns:
            warnings.warn(f"start_from {self._source}: {text}", stacklevel=2)


def _misfits(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    kinds = ("observation", "action")
    for kind, old, new in zip(kinds, stored["spaces"], wanted["spaces"], strict=True):
        if _without_bounds(old) != _without_bounds(new):
            yield f"its {kind} space is {space_text(new)}, but was {space_text(old)}"
    if stored["head"] != wanted["head"]:
        yield f"its algorithm needs the head {wanted['head']!r}, but it was {stored['head']!r}"
    # A subclass of Net with no import path is stored without its fields.
    old, new = (tree["net"].get("fields", {}) for tree in (stored, wanted))
    for setting in [key for key in old if key in new and key not in _UNCHECKED_NET_SETTINGS]:
        if old[setting] != new[setting]:
            yield f"its {setting} is {_plain(new[setting])}, but was {_plain(old[setting])}"
    if old and new and (keys := _info_keys(new)) != _info_keys(old):
        yield f"its info_keys are {keys}, but were {_info_keys(old)}"
    old, new = (_shapes(tree["weights"]) for tree in (stored, wanted))
    for layer in {**new, **old}:
        if old.get(layer) != new.get(layer):
            now, before = (shapes.get(layer, "absent") for shapes in (new, old))
            yield f"its weights {layer} are {now}, but were {before}"


def _without_bounds(space: Any) -> Any:
    """Bounds often grow with a map, while the numbers keep their meaning."""
    if isinstance(space, dict):
        return {
            k: _without_bounds(v) for k, v in space.items() if k not in ("low", "high", "dtype")
        }
    return list(map(_without_bounds, space)) if isinstance(space, list) else space


def _plain(setting: Any) -> Any:
    return setting.get("tuple", setting) if isinstance(setting, dict) else setting


def _info_keys(net: Mapping[str, Any]) -> list[str]:
    keys = net["info_keys"]
    return [key for key, _ in keys["dict"]] if "dict" in keys else list(keys["tuple"])


def _shapes(weights: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(values.shape) for name, values in weights.items()}
