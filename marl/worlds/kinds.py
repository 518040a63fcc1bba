"""Numbers for the pairs of spaces that an env has shown so far."""

import weakref
from collections.abc import Hashable
from typing import Any

from gymnasium import Space, spaces

from marl.worlds.spaces import Spaces, describe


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
