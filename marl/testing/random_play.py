"""Random actions that respect masks."""

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from marl.errors import SettingsError
from marl.worlds.codecs import ActionCodec


class RandomPlay:
    """Has its own generator: `space.sample()` would disturb envs that draw from their spaces."""

    def __init__(self, seed: Any) -> None:
        self._rng = np.random.default_rng(seed)
        self._codecs: dict[Hashable, ActionCodec] = {}

    def action(self, agent: Hashable, space: Space[Any], mask: Any = None) -> Any:
        """A ValueError's text completes "the action mask ..."."""
        if agent not in self._codecs or self._codecs[agent].space is not space:
            try:
                self._codecs[agent] = ActionCodec(space)
            except SettingsError:
                private = copy.deepcopy(space)
                private.seed(int(self._rng.integers(2**31)))
                return private.sample()
        codec = self._codecs[agent]
        scores = self._rng.random(codec.mask_width)
        if mask is not None and codec.mask_width:
            scores += codec.pack_masks([mask])[0]
        if isinstance(space, spaces.Discrete):  # By far the commonest, so spared the general way.
            return int(scores.argmax()) + int(space.start)
        parts: list[float] = [
            int(scores[start : start + size].argmax())
            for start, size in zip(codec.starts, codec.sizes, strict=True)
        ]
        if codec.reals:
            parts.extend(codec.random_reals(1, self._rng)[0])
        return codec.to_env(np.array([parts]))[0]
