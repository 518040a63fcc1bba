"""One world of a native env, seen as dicts by agent id. Both PettingZoo faces build on it."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from marl_envs.masks import space_mask
from marl_envs.native import Kind, NativeEnv
from marl_envs.parents import parent_entries
from marl_envs.ticks import ACTS, ENDED, OBSERVED, TERMINATED, Group, Orders

_WORLD = np.zeros(1, np.int64)


@dataclass(slots=True)
class Report:
    """One tick. Every agent with an entry is in all the dicts but `observations`."""

    observations: dict[str, Any] = field(default_factory=dict)
    rewards: dict[str, float] = field(default_factory=dict)
    terminations: dict[str, bool] = field(default_factory=dict)
    truncations: dict[str, bool] = field(default_factory=dict)
    infos: dict[str, dict[str, Any]] = field(default_factory=dict)
    living: list[str] = field(default_factory=list)
    acting: list[str] = field(default_factory=list)


class OneWorld:
    """Allocates the env for a single world, and drives it."""

    def __init__(self, native: NativeEnv) -> None:
        self.native = native
        native.allocate(1)
        # A space holds the seed of `sample`, so faces must not share a class's spaces.
        self._kinds = deepcopy(list(native.kinds))
        self.teams = list(native.teams) or [kind.name for kind in native.kinds]
        self.outcome: dict[str, float] | None = None
        self.started = False
        self._running = False
        self._seeds = np.random.default_rng()
        self._asked: list[tuple[int, list[str], list[int]]] = []
        """(kind, agents, slots) of those who must act."""
        self._kind_by_prefix: dict[str, Kind] = {}
        for index, kind in enumerate(self._kinds):
            for team in range(len(self.teams)) if native.teams else (index,):
                self._kind_by_prefix.setdefault(native.prefix(index, team), kind)
        self._kind_by_agent: dict[str, Kind] = {}

    def kind_of(self, agent: str) -> Kind:
        """The kind of an agent, living or not."""
        # Kinds may share a prefix, so the last tick knows best.
        kind = self._kind_by_agent.get(agent)
        kind = kind or self._kind_by_prefix.get(str(agent).rpartition("_")[0])
        if kind is None:
            forms = ", ".join(f"{prefix}_N" for prefix in self._kind_by_prefix)
            raise KeyError(f"{agent!r} is no agent of {self.native.name}, whose ids are {forms}")
        return kind

    def reset(self, seed: int | None) -> Report:
        """Start an episode. Without a seed, the next one drawn from the last seed given."""
        if seed is None:
            seed = int(self._seeds.integers(2**31))
        elif isinstance(seed, int | np.integer) and 0 <= seed < 2**63:
            self._seeds = np.random.default_rng(seed)
        else:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
        self.native.reset(_WORLD, np.array([seed], np.int64))
        self.started = True
        return self._report()

    def step(self, actions: Mapping[str, Any]) -> Report:
        """Advance one tick. Actions of agents that need not act are ignored."""
        self.require_running()
        orders = []
        for kind, agents, slots in self._asked:
            missing = [agent for agent in agents if agent not in actions]
            if missing:
                raise ValueError(f"{missing[0]} must act, but was given no action")
            action = np.array([self.checked(agent, actions[agent]) for agent in agents])
            world = np.zeros(len(agents), np.int64)
            orders.append(Orders(kind=kind, world=world, slot=np.array(slots), action=action))
        self.native.step(_WORLD, orders)
        return self._report()

    def require_running(self) -> None:
        if not self._running:
            raise RuntimeError("No episode is under way: call reset() before step()")

    def checked(self, agent: str, action: Any) -> Any:
        """The action as a member of its space. Array cores trust what they are given."""
        space = self.kind_of(agent).action_space
        member = _as_member(space, action)
        if member is None:
            raise ValueError(f"The action {action!r} of {agent} is not in {space}")
        return member

    def _report(self) -> Report:
        tick = self.native.observe(_WORLD)
        report = Report()
        self._asked = []
        self._kind_by_agent = {}
        ids = {group.kind: self._add(group, report) for group in tick.groups}
        for group, entry, parents_group, parents_entry in parent_entries(tick.groups):
            child = ids[group.kind][entry]
            report.infos[child]["parent"] = ids[parents_group.kind][parents_entry]
        self._running = len(tick.done) == 0
        scores = None if self._running else self.native.outcome(_WORLD)
        self.outcome = (
            None if scores is None else dict(zip(self.teams, scores[0].tolist(), strict=True))
        )
        return report

    def _add(self, group: Group, report: Report) -> list[str]:
        """Returns the id of each entry."""
        kind = self._kinds[group.kind]
        slots = group.slot.tolist()
        numbers = slots if group.number is None else group.number.tolist()
        teams = [group.kind] * len(slots) if group.team is None else group.team.tolist()
        # Copies, because the env may overwrite its arrays in the next step.
        observations = _each_observation(kind.observation_space, group.obs)
        masks = None if group.mask is None else _space_masks(kind.action_space, group.mask)
        ids, asked, asked_slots = [], [], []
        for entry, flags in enumerate(group.flags.tolist()):
            agent = f"{self.native.prefix(group.kind, teams[entry])}_{numbers[entry]}"
            ids.append(agent)
            self._kind_by_agent[agent] = kind
            report.rewards[agent] = float(group.reward[entry])
            report.terminations[agent] = bool(flags & TERMINATED)
            report.truncations[agent] = bool(flags & ENDED) and not flags & TERMINATED
            report.infos[agent] = dict(self.native.info(0, slots[entry]))
            if flags & OBSERVED:
                report.observations[agent] = observations[entry]
                if masks is not None:
                    report.infos[agent]["action_mask"] = masks[entry]
            if not flags & ENDED:
                report.living.append(agent)
            if flags & ACTS:
                asked.append(agent)
                asked_slots.append(slots[entry])
        if asked:
            report.acting += asked
            self._asked.append((group.kind, asked, asked_slots))
        return ids


def _each_observation(space: Space[Any], column: NDArray[Any]) -> list[Any]:
    if not isinstance(space, spaces.Dict):
        return list(np.array(column, space.dtype))
    parts = [_each_observation(part, column[key]) for key, part in space.items()]
    return [dict(zip(space, entry, strict=True)) for entry in zip(*parts, strict=True)]


def _space_masks(space: Space[Any], mask: NDArray[np.bool_]) -> list[Any]:
    """Each entry's mask in the form that `space.sample` takes, or its table of legal pairs."""
    legal = (mask | ~mask.any(axis=tuple(range(1, mask.ndim)), keepdims=True)).astype(np.int8)
    return [space_mask(space, row) for row in legal]


def _as_member(space: Space[Any], action: Any) -> Any:
    """The action in the space's dtype, clipped if it is a Box's. None if it does not fit."""
    if isinstance(space, spaces.Discrete) and isinstance(action, int | np.integer):
        return int(action) if 0 <= int(action) - int(space.start) < int(space.n) else None
    try:
        values = np.asarray(action)
    except ValueError:
        return None
    if values.shape != space.shape or values.dtype.kind not in "biuf" or np.isnan(values).any():
        return None
    if isinstance(space, spaces.Box):
        return np.clip(values, space.low, space.high).astype(space.dtype)
    member = values.astype(space.dtype)
    return member if np.array_equal(member, values) and space.contains(member) else None
