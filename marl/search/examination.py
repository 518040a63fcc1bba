"""What a choice of method needs to know of a game: its declaration, and whether it holds."""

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
from marl.settings.run import RunSettings
from marl.worlds import EnvSource, close_env, open_worlds
from marl.worlds.declarations import read_declaration
from marl_envs import Kind, NativeEnv, Orders, Tick
from marl_envs.native import Indices


class Findings(NamedTuple):
    declared: bool
    """Whether the game declares perfect information."""
    searchable: bool = False
    """Whether it does, random games did not refute that, and a search can read its turns."""
    won_or_lost: bool = False
    """Whether it declares that a win is worth what a loss costs, and showed no other result."""


def examine(source: EnvSource, run: RunSettings) -> Findings:
    try:
        return _findings(source, run, play=True)
    except MarlError:  # A fault refutes nothing. The run meets it too, and reports it.
        return _findings(source, run, play=False)


def declares_perfect_information(source: EnvSource, run: RunSettings) -> bool:
    return _findings(source, run, play=False).declared


def _findings(source: EnvSource, run: RunSettings, *, play: bool) -> Findings:
    """An env that may crash is examined in a worker, by the same code as any other."""
    examiner, workers = EnvSource(partial(_Examiner, source)), min(run.worker_restarts, 1)
    with closing(open_worlds(examiner, 1, workers=workers, timeout=run.timeout)) as worlds:
        findings: Findings = worlds.call("examine", play)[0]
    return findings


class _Examiner(NativeEnv):
    """Has the form of an env, because a worker serves only envs. It has no agents."""

    kinds = (Kind("nobody", Discrete(1), Discrete(1)),)

    def __init__(self, source: EnvSource) -> None:
        self._source = source

    def examine(self, play: bool) -> Findings:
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
                    return Findings(declared)
            finally:
                close_env(env)
        even = bounds is not None and math.isfinite(bounds[1]) and bounds[0] == -bounds[1]
        return Findings(declared, not source.differs_by_world, even and not margins)

    def allocate(self, num_worlds: int) -> None: ...
    def reset(self, worlds: Indices, seeds: Indices) -> None: ...
    def step(self, worlds: Indices, orders: Sequence[Orders]) -> None: ...
    def observe(self, worlds: Indices) -> Tick:
        return Tick(groups=[], done=worlds)
