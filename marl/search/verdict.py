"""What a league's choice of method needs to know of a game, found where the env may crash."""

import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from gymnasium.spaces import Discrete

from marl.errors import MarlError, SettingsError
from marl.search.probe import probe, require_declaration
from marl.search.turns import TurnReader, as_aec
from marl.worlds import EnvSource, close_env, open_worlds
from marl.worlds.declarations import read_declaration
from marl_envs import Kind, NativeEnv, Orders, Tick
from marl_envs.native import Indices


class Verdict(NamedTuple):
    declared: bool
    """Whether the game declares perfect information."""
    searchable: bool = False
    """Whether it does, random games did not refute that, and a search can read its turns."""
    won_or_lost: bool = False
    """Whether it declares that a win is worth what a loss costs, and showed no other result."""


def examine(source: EnvSource, *, in_worker: bool, timeout: float) -> Verdict:
    """The verdict is the same in this process and in a worker, which may crash in its place."""

    def verdict(play: bool) -> Verdict:
        examiner = EnvSource(partial(_Examiner, source))
        with closing(open_worlds(examiner, 1, workers=int(in_worker), timeout=timeout)) as worlds:
            found: Verdict = worlds.call("examine", play)[0]
        return found

    try:
        return verdict(play=True)
    except MarlError:  # A fault refutes nothing. The run meets it too, and reports it.
        return verdict(play=False)


class _Examiner(NativeEnv):
    """Has the form of an env, because a worker serves only envs. It has no agents."""

    kinds = (Kind("nobody", Discrete(1), Discrete(1)),)

    def __init__(self, source: EnvSource) -> None:
        self._source = source

    def examine(self, play: bool) -> Verdict:
        source = self._source
        with warnings.catch_warnings(action="ignore"):
            env = as_aec(source.make())
            try:
                declared, bounds, _ = read_declaration(env)
                try:
                    require_declaration(env, source.name)
                    env.reset(seed=0)
                    reader = TurnReader(env, source.name, source.mask)
                    margins = play and probe(env, reader).has_margins
                except SettingsError:
                    return Verdict(declared)
            finally:
                close_env(env)
        even = bounds is not None and math.isfinite(bounds[1]) and bounds[0] == -bounds[1]
        return Verdict(declared, not source.differs_by_world, even and not margins)

    def allocate(self, num_worlds: int) -> None: ...
    def reset(self, worlds: Indices, seeds: Indices) -> None: ...
    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None: ...
    def observe(self, worlds: Indices) -> Tick:
        return Tick(groups=[], done=worlds)
