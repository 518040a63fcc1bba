"""Pairs of spaces: compared by value, numbered as they appear, and stored as JSON."""

import hashlib
import json
import math
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from marl.errors import SettingsError
from marl.limits import MAX_OBSERVATION_VALUES, MAX_SPACE_DEPTH
from marl.worlds.codecs import ActionCodec, ObsCodec, children
from marl.worlds.faults import OLD_API


class Spaces:
    """An observation space and an action space, with their codecs.

    Raises SettingsError, naming the space, for one that is unsupported or too large.
    """

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self.description = [describe(observation_space), describe(action_space)]
        self.key = hashlib.sha256(json.dumps(self.description).encode()).hexdigest()[:12]
        self.obs = ObsCodec(observation_space)
        self.action = ActionCodec(action_space)

    @classmethod
    def from_description(cls, description: list[Any]) -> "Spaces":
        return cls(*(rebuild(part) for part in description))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spaces) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"observation space {self.obs.space} and action space {self.action.space}"


def describe(space: Space[Any], depth: int = 0) -> dict[str, Any]:
    """A JSON value that is the same for equal spaces. Policy names hash it, so it cannot change."""
    if depth > MAX_SPACE_DEPTH:
        raise SettingsError(f"a space is nested more than {MAX_SPACE_DEPTH} levels deep")
    if math.prod(getattr(space, "shape", None) or ()) > MAX_OBSERVATION_VALUES:
        raise SettingsError(
            f"a space of shape {space.shape} is over the limit of {MAX_OBSERVATION_VALUES:,} values"
        )
    if 0 in (getattr(space, "shape", None) or ()):
        raise SettingsError(f"the space {space!r} holds no values; use Discrete(1) for a constant")
    match space:
        case spaces.Box():
            return {
                "type": "Box",
                "shape": [int(size) for size in space.shape],
                "dtype": str(space.dtype),
                "low": _describe_bound(space.low),
                "high": _describe_bound(space.high),
            }
        case spaces.Discrete():
            size, first = int(space.n), int(space.start)
            return {"type": "Discrete", "n": size, "start": first, **_unusual_dtype(space)}
        case spaces.MultiDiscrete():
            sizes, start = space.nvec.tolist(), space.start.tolist()
            return {"type": "MultiDiscrete", "nvec": sizes, "start": start, **_unusual_dtype(space)}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": [int(size) for size in space.shape]}
        case spaces.Dict():
            return {"type": "Dict", "items": list(_describe_items(space, depth))}
        case spaces.Tuple():
            return {"type": "Tuple", "items": [describe(part, depth + 1) for part in space.spaces]}
        case spaces.Graph():
            parts = (space.node_space, space.edge_space)
            nodes, edges = (None if part is None else describe(part, depth + 1) for part in parts)
            return {"type": "Graph", "nodes": nodes, "edges": edges}
        case spaces.Sequence():
            item = describe(space.feature_space, depth + 1)
            return {"type": "Sequence", "item": item, "stack": bool(space.stack)}
    if type(space).__module__.startswith("gym."):
        raise SettingsError(
            f"the space {space!r} is from the package `gym`; use those of `gymnasium`. {OLD_API}"
        )
    raise SettingsError(
        f"the space {space!r} is not supported; use Box, Discrete, MultiDiscrete, MultiBinary, "
        "Dict, Tuple or (for observations) Sequence and Graph"
    )


def _unusual_dtype(space: Space[Any]) -> dict[str, str]:
    return {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}


def _describe_items(space: spaces.Dict, depth: int) -> Iterator[list[Any]]:
    for key, part in children(space):
        plain = key.item() if isinstance(key, np.generic) else key
        if not isinstance(plain, str | int):
            raise SettingsError(f"the keys of {space!r} must be strings or integers")
        yield [plain, describe(part, depth + 1)]


def _describe_bound(bound: np.ndarray[Any, Any]) -> list[str]:
    # Text, because JSON has no infinity. Adding 0 turns -0.0 into 0.0.
    flat = bound.ravel()
    return [str(value + 0) for value in (flat[:1] if (flat == flat[:1]).all() else flat).tolist()]


def rebuild(description: dict[str, Any]) -> Space[Any]:
    """The space that `describe` described."""
    typed = {"dtype": description["dtype"]} if "dtype" in description else {}
    match description["type"]:
        case "Box":
            shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
            if math.prod(shape) > MAX_OBSERVATION_VALUES:
                raise SettingsError(f"a stored space of shape {shape} is over the size limit")
            parse = float if dtype.kind == "f" else int
            bounds = (np.array([*map(parse, description[side])], dtype) for side in ("low", "high"))
            low, high = (np.broadcast_to(flat, math.prod(shape)).reshape(shape) for flat in bounds)
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"], **typed)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(description["nvec"], start=description["start"], **typed)
        case "MultiBinary":
            shape = description["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in description["items"]])
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in description["items"]])
        case "Graph":
            edges = description["edges"] and rebuild(description["edges"])
            return spaces.Graph(rebuild(description["nodes"]), edges)
        case "Sequence":
            return spaces.Sequence(rebuild(description["item"]), stack=description["stack"])
    raise SettingsError(f"unknown kind of space {description['type']!r}")


class KindTable:
    """Equal spaces get the same kind, whichever objects hold them."""

    def __init__(self) -> None:
        self.kinds: list[Spaces] = []
        self._numbers: dict[Spaces, int] = {}
        self._by_content: dict[Hashable, int] = {}
        self._by_identity: dict[tuple[int, int], tuple[int, list[Any]]] = {}

    def add(self, pair: Spaces) -> int:
        kind = self._numbers.setdefault(pair, len(self.kinds))
        if kind == len(self.kinds):
            self.kinds.append(pair)
        return kind

    def find(self, observation_space: Space[Any], action_space: Space[Any]) -> int:
        identity = id(observation_space), id(action_space)
        if known := self._by_identity.get(identity):
            return known[0]
        content = _content(observation_space), _content(action_space)
        if content not in self._by_content:
            self._by_content[content] = self.add(Spaces(observation_space, action_space))
        kind, cache = self._by_content[content], self._by_identity
        # The entry goes with either object, before Python can give its id to another space.
        watchers = [
            weakref.ref(space, lambda _: cache.pop(identity, None))
            for space in (observation_space, action_space)
        ]
        cache[identity] = kind, watchers
        return kind


def _content(space: Space[Any]) -> Hashable:
    if isinstance(space, spaces.Box):
        return space.shape, space.dtype, space.low.tobytes(), space.high.tobytes()
    return repr(describe(space))
