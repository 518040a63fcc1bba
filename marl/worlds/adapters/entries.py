"""Collects the entries of one kind, world by world, into the arrays of a Group."""

import math
import struct
from array import array
from collections.abc import Hashable
from itertools import repeat
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.worlds.adapters.agent_list import AgentList
from marl.worlds.adapters.drivers import ByAgent, Report
from marl.worlds.adapters.observed_rows import ObservedRows
from marl.worlds.copies import copy_info
from marl.worlds.faults import Fault
from marl.worlds.masks import MaskReader
from marl.worlds.spaces import Spaces
from marl_envs.ticks import ACTS, BORN, NO_PARENT, OBSERVED, Group

LARGEST_REWARD = float(np.finfo(np.float32).max)
_PLAYING = ACTS | OBSERVED
_PLAYING_BYTE = bytearray([_PLAYING])
_NO_REWARD = array("d", [0.0])


class Entries:
    """Values are copied as each world is added, because copies of an env may share buffers.

    This is the hot path of dict envs: loops over agents are left to `map`, `zip` and numpy.
    """

    def __init__(self, kind: int, pair: Spaces, keep_infos: bool) -> None:
        self.kind = kind
        self.pair = pair
        self.worlds: list[int] = []
        self.counts: list[int] = []
        self.ids: list[Hashable] = []
        self.slots = array("q")
        self.flags = bytearray()
        self.rewards = array("d")
        self.paid = False
        """Whether any reward may be other than zero."""
        self.infos: list[dict[str, Any]] | None = [] if keep_infos else None
        self.seen = ObservedRows(pair)
        self.parents: dict[int, int] = {}
        """Entry -> its parent's slot."""

    def add(
        self,
        world: int,
        members: AgentList,
        events: dict[Hashable, int],
        report: Report,
        masks: MaskReader,
    ) -> list[Hashable] | None:
        """Add one world's agents, given BORN or an ending for some.

        Returns those who must act, or None for all who go on living.
        """
        ids, acting = members.ids, None
        values = members.values(report.observations)
        # `None in values` would compare whole arrays.
        if NoneType in map(type, values):
            seen = [agent for agent, value in zip(ids, values, strict=True) if value is not None]
            values = [value for value in values if value is not None]
            flags = bytearray(map(dict.fromkeys(seen, _PLAYING).get, ids, repeat(0)))
            acting = [agent for agent in seen if events.get(agent, BORN) == BORN]
        else:
            seen, flags = ids, _PLAYING_BYTE * len(ids)
        if events:
            for index, event in members.positions(events):
                flags[index] = event | flags[index] & (_PLAYING if event == BORN else OBSERVED)
        self.add_lives(world, members, flags, report.rewards, report.infos)
        if values:
            codec, legal = self.pair.action, None
            if codec.mask_width:
                legal = masks.read_all(codec, seen, values, report.infos, report.ended)
            self.seen.add(len(self.ids) - len(ids), flags, seen, values, legal)
        return acting

    def add_lives(
        self,
        world: int,
        members: AgentList,
        flags: bytes | bytearray,
        rewards: ByAgent | None,
        infos: ByAgent,
    ) -> None:
        """Every column but observations and masks."""
        ids = members.ids
        self.flags += flags
        self.worlds.append(world)
        self.counts.append(len(ids))
        self.ids += ids
        self.slots += members.slots
        if not rewards:
            self.rewards += _NO_REWARD * len(ids)
        else:
            self.paid = True
            paid = members.values(rewards, 0.0)
            try:
                self.rewards.frombytes(struct.pack(f"{len(ids)}d", *paid))
            except (struct.error, OverflowError):
                self.rewards.extend(map(as_reward, paid, ids))
        if self.infos is not None:
            self.infos += map(copy_info, members.values(infos))

    def add_parents(self, members: AgentList, parents: dict[Hashable, int]) -> None:
        """For the world that was added last."""
        first = len(self.ids) - len(members.ids)
        self.parents.update((first + index, slot) for index, slot in members.positions(parents))

    def group(self) -> Group:
        flags = np.frombuffer(self.flags, np.uint8)
        count = len(flags)
        obs, mask = self.seen.arrays(count)
        parent = None
        if self.parents:
            parent = np.full(count, NO_PARENT)
            parent[list(self.parents)] = list(self.parents.values())
        return Group(
            kind=self.kind,
            world=np.array(self.worlds, np.int64).repeat(self.counts),
            slot=np.frombuffer(self.slots, np.int64),
            flags=flags,
            reward=np.frombuffer(self.rewards, np.float64),
            obs=obs,
            mask=mask,
            parent=parent,
            ids=self.ids,
            infos=self.infos,
        )


def as_reward(value: Any, agent: Hashable) -> float:
    if value is None:
        return 0.0
    try:
        number = math.nan if isinstance(value, str | bytes) else float(np.asarray(value).item())
    except (TypeError, ValueError, OverflowError):
        raise Fault(f"the reward must be one number, not {value!r:.80}", agent) from None
    if not abs(number) <= LARGEST_REWARD:
        raise Fault(f"the reward {value!r} is not a finite number", agent)
    return number


def first_bad_reward(group: Group) -> tuple[int, str] | None:
    """The first entry with a reward that no network could use, and why."""
    if float(np.abs(group.reward).max()) <= LARGEST_REWARD:
        return None
    entry = int(np.argmin(np.abs(group.reward) <= LARGEST_REWARD))
    return entry, f"the reward {group.reward[entry]} is not a finite number"


def first_bad_observation(group: Group, pair: Spaces) -> tuple[int, str] | None:
    if pair.obs.problem(group.obs) is None:
        return None
    seen = np.flatnonzero(group.flags & OBSERVED)
    if pair.obs.problem(group.obs[seen]) is None:
        return None
    problems = ((entry, pair.obs.problem(group.obs[entry : entry + 1])) for entry in seen.tolist())
    return next((entry, f"the observation {problem}") for entry, problem in problems if problem)


def as_state(value: Any) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            state = np.array(value, np.float32).ravel()
    except (TypeError, ValueError):
        raise Fault(f"state() must return an array of numbers, not {value!r:.80}") from None
    if np.isnan(state).any():
        raise Fault("state() holds NaN")
    return state
