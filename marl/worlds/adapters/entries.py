"""Collects the agents of one kind, world by world, into the arrays of a Group."""

import struct
from array import array
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, repeat
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.worlds.adapters.drivers import ByAgent, Report
from marl.worlds.codecs import widened
from marl.worlds.faults import Fault
from marl.worlds.masks import MaskReader
from marl.worlds.spaces import Spaces
from marl.worlds.values import as_reward, copy_info
from marl_envs.ticks import ACTS, BORN, NO_PARENT, OBSERVED, Group

FEW = 8
"""Up to this many agents are found by searching the list, and more by one pass over it."""


class AgentList:
    """The agents of one kind in one world, in order of birth, as columns of a Group."""

    def __init__(self, world: int) -> None:
        self._world = world
        self.ids: list[Hashable] = []
        self.slots, self.worlds = array("q"), array("q")
        self._getter: Any = None

    def add(self, agent: Hashable, slot: int) -> None:
        self.ids.append(agent)
        self.slots.append(slot)
        self.worlds.append(self._world)
        self._getter = None

    def remove(self, agents: dict[Hashable, int]) -> list[int]:
        """Drop those of the agents that are here. Returns their slots."""
        indices = sorted((index for index, _ in self.positions(agents)), reverse=True)
        freed = [self.slots[index] for index in indices]
        if len(indices) <= FEW:
            for index in indices:
                del self.ids[index], self.slots[index]
        else:
            stays = [agent not in agents for agent in self.ids]
            self.ids = list(compress(self.ids, stays))
            self.slots = array("q", compress(self.slots, stays))
        del self.worlds[len(self.ids) :]
        self._getter = None
        return freed

    def positions(self, events: dict[Hashable, int]) -> list[tuple[int, int]]:
        """(index, event) for each agent here that has an event."""
        ids = self.ids
        if len(events) <= FEW:
            try:
                return [(ids.index(agent), event) for agent, event in events.items()]
            except ValueError:  # One is of another kind.
                pass
        return [(index, events[agent]) for index, agent in enumerate(ids) if agent in events]

    def values(self, by_agent: dict[Any, Any], default: Any = None) -> Sequence[Any]:
        """Each agent's value in a plain dict."""
        if len(by_agent) >= len(self.ids) > 1:
            if self._getter is None:
                self._getter = itemgetter(*self.ids)
            try:
                values: tuple[Any, ...] = self._getter(by_agent)
                return values
            except KeyError:
                pass
        return list(map(by_agent.get, self.ids, repeat(default)))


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
        self.ids: list[Hashable] = []
        self.slots, self.worlds = array("q"), array("q")
        self.flags = bytearray()
        self.rewards = array("d")
        """Up to the last world that paid any."""
        self.paid = False
        """Whether any reward may be other than zero."""
        self.infos: list[dict[str, Any]] | None = [] if keep_infos else None
        self.seen = ObservedRows(pair)
        self.parents: dict[int, int] = {}
        """Entry -> its parent's slot."""

    def add(
        self,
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
        self.add_lives(members, flags, report.rewards, report.infos)
        if values:
            codec, legal = self.pair.action, None
            if codec.mask_width:
                legal = masks.read_all(codec, seen, values, report.infos, report.ended)
            self.seen.add(len(self.ids) - len(ids), flags, seen, values, legal)
        return acting

    def add_lives(
        self, members: AgentList, flags: bytes | bytearray, rewards: ByAgent | None, infos: ByAgent
    ) -> None:
        """Every column but observations and masks."""
        if rewards:
            self._fill_rewards()
            self.paid, paid = True, members.values(rewards, 0.0)
            try:
                self.rewards.frombytes(struct.pack(f"{len(paid)}d", *paid))
            except (struct.error, OverflowError):
                self.rewards.extend(map(as_reward, paid, members.ids))
        self.flags += flags
        self.ids += members.ids
        self.slots += members.slots
        self.worlds += members.worlds
        if self.infos is not None:
            self.infos += map(copy_info, members.values(infos))

    def _fill_rewards(self) -> None:
        if unpaid := len(self.ids) - len(self.rewards):
            self.rewards += _NO_REWARD * unpaid

    def add_parents(self, members: AgentList, parents: dict[Hashable, int]) -> None:
        """For the world that was added last."""
        first = len(self.ids) - len(members.ids)
        self.parents.update((first + index, slot) for index, slot in members.positions(parents))

    def group(self) -> Group:
        flags = np.frombuffer(self.flags, np.uint8)
        count = len(flags)
        obs, mask = self.seen.arrays(count)
        self._fill_rewards()
        parent = None
        if self.parents:
            parent = np.full(count, NO_PARENT)
            parent[list(self.parents)] = list(self.parents.values())
        return Group(
            kind=self.kind,
            world=np.frombuffer(self.worlds, np.int64),
            slot=np.frombuffer(self.slots, np.int64),
            flags=flags,
            reward=np.frombuffer(self.rewards, np.float64),
            obs=obs,
            mask=mask,
            parent=parent,
            ids=self.ids,
            infos=self.infos,
        )


_FEW_ROWS = 2


class ObservedRows:
    """Has a row for each entry, observed or not.

    Each call of numpy costs about as much for one row as for twenty. So a world with few
    observations, as in every turn-based game, adds plain bytes, and numpy sees them once a tick.
    """

    def __init__(self, pair: Spaces) -> None:
        self._obs, self._action = pair.obs, pair.action
        self._count = 0
        self._chunks: list[Any] = []
        """Bytes and arrays. Only arrays where rows hold a Sequence, which is an object."""
        self._masks: list[tuple[int, int, bytes]] = []
        """Runs of masks, each with the index of its first entry and the width of its rows."""

    def add(
        self,
        first: int,
        flags: bytearray,
        agents: list[Hashable],
        values: Sequence[Any],
        masks: list[Any] | None,
    ) -> None:
        """Add one world's entries from `first` on. The values are of those with OBSERVED."""
        if len(values) <= (_FEW_ROWS if masks else min(_FEW_ROWS, 1)):
            entries = (entry for entry, flag in enumerate(flags, first) if flag & OBSERVED)
            for index, entry in enumerate(entries):
                self.add_one(entry, agents[index], values[index], masks[index] if masks else None)
            return
        legal = None
        if masks and any(mask is not None for mask in masks):
            legal = _pack(self._action.stack_masks, masks, agents, "action mask")
        rows = _pack(self._obs.copy_rows, values, agents, "observation")
        if len(values) < len(flags):
            seen = np.flatnonzero(np.frombuffer(flags, np.uint8) & OBSERVED)
            rows = _spread(rows, seen, self._obs.blank(len(flags)))
            if legal is not None:
                legal = _spread(legal, seen, np.ones((len(flags), legal.shape[1]), np.bool_))
        if legal is not None:
            self._masks.append((first, legal.shape[1], legal.tobytes()))
        if first > self._count:
            self._fill_to(first)
        self._chunks.append(rows)
        self._count += len(rows)

    def add_one(self, entry: int, agent: Hashable, value: Any, mask: Any) -> None:
        what = "action mask"
        try:
            if mask is not None:
                legal = self._action.mask_bytes(mask)
                self._masks.append((entry, len(legal), legal))
            what = "observation"
            obs = self._obs
            row = obs.copy_rows([value]) if obs.items else obs.row_bytes(value)
        except ValueError as error:
            raise Fault(f"the {what} {error}", agent) from None
        self._fill_to(entry)
        self._chunks.append(row)
        self._count += 1

    def arrays(self, count: int) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """The observations and masks of `count` entries."""
        self._fill_to(count)
        chunks, dtype = self._chunks, self._obs.dtype
        if len(chunks) == 1 and type(chunks[0]) is np.ndarray:
            obs = chunks[0]
        elif self._obs.items or (not dtype.names and bytes not in map(type, chunks)):
            obs = np.concatenate(chunks)
        else:
            buffers = [chunk if type(chunk) is bytes else _as_buffer(chunk) for chunk in chunks]
            obs = np.ndarray(count, dtype, bytearray().join(buffers))
        if not self._masks:
            return obs, None
        width = max(map(itemgetter(1), self._masks))  # Only some may have a table of pairs.
        legal = bytearray(b"\1") * (count * width)
        for entry, own, rows in self._masks:
            if own < width:
                rows = widened(np.frombuffer(rows, np.bool_).reshape(-1, own), width).tobytes()
            legal[entry * width : entry * width + len(rows)] = rows
        return obs, self._action.open_empty_masks(np.ndarray((count, width), np.bool_, legal))

    def _fill_to(self, entry: int) -> None:
        if gap := entry - self._count:
            obs = self._obs
            self._chunks.append(obs.blank(gap) if obs.items else obs.blank_bytes * gap)
            self._count = entry


def _as_buffer(rows: NDArray[Any]) -> Any:
    return rows if rows.dtype.names is None and rows.flags.c_contiguous else rows.tobytes()


def _spread(rows: NDArray[Any], places: NDArray[np.intp], target: NDArray[Any]) -> NDArray[Any]:
    target[places] = rows
    return target


def _pack(
    pack: Callable[[Sequence[Any]], NDArray[Any]],
    values: Sequence[Any],
    agents: list[Hashable],
    what: str,
) -> NDArray[Any]:
    """Pack all values at once, or else one by one, to find the agent at fault."""
    try:
        return pack(values)
    except ValueError:
        rows = []
        for agent, value in zip(agents, values, strict=True):
            try:
                rows.append(pack([value]))
            except ValueError as error:
                raise Fault(f"the {what} {error}", agent) from None
        return np.concatenate(rows)
