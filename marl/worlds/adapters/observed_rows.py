"""The observations and masks of one kind in one tick, on their way into two arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.worlds.faults import Fault
from marl.worlds.spaces import Spaces
from marl_envs.ticks import OBSERVED

_FEW = 2


class ObservedRows:
    """Has a row for each entry, observed or not.

    Each call of numpy costs about as much for one row as for twenty. So a world with few
    observations, as in every turn-based game, adds plain bytes, and numpy sees them once a tick.
    """

    def __init__(self, pair: Spaces) -> None:
        self._obs, self._action = pair.obs, pair.action
        self._count = 0
        self._parts: list[Any] = []
        """Bytes and arrays. Only arrays where rows hold a Sequence, which is an object."""
        self._masks: list[tuple[int, bytes]] = []
        """Each with its first entry."""

    def add(
        self,
        first: int,
        flags: bytearray,
        agents: list[Hashable],
        values: Sequence[Any],
        masks: list[Any] | None,
    ) -> None:
        """Add one world's entries from `first` on. The values are of those with OBSERVED."""
        if len(values) <= (_FEW if masks else min(_FEW, 1)):
            entries = (entry for entry, flag in enumerate(flags, first) if flag & OBSERVED)
            for index, entry in enumerate(entries):
                self.add_one(entry, agents[index], values[index], masks[index] if masks else None)
            return
        legal = None
        if masks and any(mask is not None for mask in masks):
            legal = _pack(self._action.pack_masks, masks, agents, "action mask")
        rows = _pack(self._obs.copy_rows, values, agents, "observation")
        if len(values) < len(flags):
            seen = np.flatnonzero(np.frombuffer(flags, np.uint8) & OBSERVED)
            rows = _spread(rows, seen, self._obs.blank(len(flags)))
            if legal is not None:
                legal = _spread(legal, seen, np.ones((len(flags), legal.shape[1]), np.bool_))
        if legal is not None:
            self._masks.append((first, legal.tobytes()))
        if first > self._count:
            self._fill_to(first)
        self._parts.append(rows)
        self._count += len(rows)

    def add_one(self, entry: int, agent: Hashable, value: Any, mask: Any) -> None:
        what = "action mask"
        try:
            if mask is not None:
                self._masks.append((entry, self._action.mask_bytes(mask)))
            what = "observation"
            obs = self._obs
            row = obs.copy_rows([value]) if obs.items else obs.row_bytes(value)
        except ValueError as error:
            raise Fault(f"the {what} {error}", agent) from None
        self._fill_to(entry)
        self._parts.append(row)
        self._count += 1

    def arrays(self, count: int) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """The observations and masks of `count` entries."""
        self._fill_to(count)
        parts, dtype = self._parts, self._obs.dtype
        if len(parts) == 1 and type(parts[0]) is np.ndarray:
            obs = parts[0]
        elif self._obs.items or (not dtype.names and bytes not in map(type, parts)):
            obs = np.concatenate(parts)
        else:
            buffers = [part if type(part) is bytes else _as_buffer(part) for part in parts]
            obs = np.ndarray(count, dtype, bytearray().join(buffers))
        if not self._masks:
            return obs, None
        width = self._action.mask_width
        legal = bytearray(b"\1") * (count * width)
        for entry, rows in self._masks:
            legal[entry * width : entry * width + len(rows)] = rows
        return obs, np.ndarray((count, width), np.bool_, legal)

    def _fill_to(self, entry: int) -> None:
        if gap := entry - self._count:
            obs = self._obs
            self._parts.append(obs.blank(gap) if obs.items else obs.blank_bytes * gap)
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
