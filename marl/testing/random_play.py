"""Random actions that respect masks."""

import copy
import random
from collections.abc import Hashable
from typing import Any

import numpy as np
from gymnasium import Space

from marl.errors import SettingsError
from marl.worlds.codecs import ActionCodec


class RandomPlay:
    """Has its own generator: `space.sample()` would disturb envs that draw from their spaces."""

    def __init__(self, seed: Any, samples: list[Any] | None = None) -> None:
        """`samples` keeps what the env's own spaces gave, to play it again under this seed."""
        self._samples, self._drawn = samples, 0
        self._rng = np.random.default_rng(seed)
        self._codecs: dict[Hashable, ActionCodec] = {}

    def action(self, agent: Hashable, space: Space[Any], mask: Any = None) -> Any:
        """A ValueError's text completes "the action mask ..."."""
        if agent not in self._codecs or self._codecs[agent].space is not space:
            try:
                self._codecs[agent] = ActionCodec(space)
            except SettingsError:
                return self._sample(space)
        codec = self._codecs[agent]
        legal = codec.pack_masks([mask]) if mask is not None and codec.mask_width else None
        return codec.to_env(codec.random(1, legal, self._rng))[0]

    def _sample(self, space: Space[Any]) -> Any:
        """For a space of the env's own, which may ignore its seed or use a global generator."""
        seed = int(self._rng.integers(2**31))
        if self._samples is None:
            return _private_sample(space, seed)
        if self._drawn == len(self._samples):
            self._samples.append(_private_sample(space, seed))
        self._drawn += 1
        return copy.deepcopy(self._samples[self._drawn - 1])


def _private_sample(space: Space[Any], seed: int) -> Any:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        private = copy.deepcopy(space)
        private.seed(seed)
        return private.sample()
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
