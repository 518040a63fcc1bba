"""Who is alive in a worker's worlds, kept by the parent in case the worker is lost."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from marl.worlds.groups import join_by_kind, select
from marl.worlds.spaces import Spaces
from marl_envs.native import Indices
from marl_envs.ticks import ENDED, TRUNCATED, Group, Tick


class LivingAgents:
    def __init__(self) -> None:
        self._living: list[Group] = []
        self._running: set[int] = set()
        self._states: dict[int, NDArray[np.float32]] = {}

    def forget(self, worlds: Indices) -> None:
        kept = (select(g, np.flatnonzero(~np.isin(g.world, worlds))) for g in self._living)
        self._living = [group for group in kept if len(group.world)]
        self._running.difference_update(worlds.tolist())

    def update(self, worlds: Indices, tick: Tick) -> None:
        """Take in the tick that reported on these worlds."""
        self.forget(worlds)
        for group in tick.groups:
            names_only = replace(group, obs=group.flags, mask=None, parent=None, infos=None)
            self._living.append(select(names_only, np.flatnonzero(group.flags & ENDED == 0)))
        self._running.update(set(worlds.tolist()) - set(tick.done.tolist()))
        self._states.update((world, state.copy()) for world, state in tick.states.items())

    def end_all(self, kinds: Sequence[Spaces], infos: bool) -> Tick:
        """The tick that cuts every life short and gives up every running episode."""
        broken = sorted(self._running)
        groups = join_by_kind(group for group in self._living if len(group.world))
        for group in groups:
            count = len(group.world)
            group.flags = np.full(count, TRUNCATED, np.uint8)
            group.reward = np.zeros_like(group.reward)
            group.obs = kinds[group.kind].obs.blank(count)
            group.infos = [{} for _ in range(count)] if infos else None
        self._living, self._running = [], set()
        states = {world: self._states[world] for world in broken if world in self._states}
        return Tick(groups=groups, done=np.array(broken, np.int64), states=states, broken=broken)
