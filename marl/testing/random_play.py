"""Seeded episodes of random legal actions, and what must be the same when one is repeated."""

import copy
import random
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from marl.errors import SettingsError
from marl.testing.findings import Oddity
from marl.testing.subject import EnvCopy, Frame
from marl.testing.values import fingerprint
from marl.worlds.codecs import ActionCodec

SEEDS = 2**31
_COMPARED = ("observation", "reward", "flag")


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


def play(run: EnvCopy, seed: int, ticks: int) -> Iterator[list[Oddity]]:
    """Stops after the reset and each step, with the masks that could not be used."""
    random_play = RandomPlay(seed, run.samples.setdefault(seed, []))
    run.reset(seed)
    for tick in range(ticks + 1):
        frame, actions = run.frame, {}
        bad_masks: list[Oddity] = []
        for agent in frame.wanted if frame.running else ():
            space = run.spaces[agent][1]
            mask = frame.mask(agent)
            try:
                actions[agent] = random_play.action(agent, space, mask)
            except ValueError as error:
                bad_masks.append(Oddity("bad-mask", agent, f"The action mask {error}."))
                actions[agent] = random_play.action(agent, space)
        yield bad_masks
        if not frame.running or tick == ticks:
            return
        run.step(actions)


class Trace(NamedTuple):
    """What one tick must repeat: for each agent, fingerprints of what `_COMPARED` names."""

    agents: list[Hashable]
    values: list[tuple[str, str, str | None]]

    @classmethod
    def of(cls, frame: Frame) -> "Trace":
        agents = [*frame.living, *frame.flagged]
        parts = (frame.obs, frame.rewards)
        prints = ([fingerprint(part.get(agent)) for agent in agents] for part in parts)
        return cls(agents, list(zip(*prints, map(frame.flagged.get, agents), strict=True)))

    def difference(self, again: "Trace") -> tuple[Hashable, str] | None:
        """The agent, and what differs about it. That is "id" only if nothing else differs."""
        if len(again.agents) != len(self.agents):
            return None, "number of agents"
        for agent, old, new in zip(self.agents, self.values, again.values, strict=True):
            for what, before, after in zip(_COMPARED, old, new, strict=True):
                if before != after:
                    return agent, what
        pairs = zip(self.agents, again.agents, strict=True)
        return next(((agent, "id") for agent, new_id in pairs if agent != new_id), None)
