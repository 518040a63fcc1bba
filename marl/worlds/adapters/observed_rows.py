"""The observations and masks of one kind in one tick, on their way into two arrays."""

from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.worlds.copies import copy_value
from marl.worlds.faults import Fault
from marl.worlds.spaces import Spaces

_FEW = 4
Owner = tuple[int, Hashable]
"""A world and an agent."""


class ObservedRows:
    """Packing costs about as much for one row as for twenty.

    So a world with few agents, as in every turn-based game, only has its values copied, and
    those of all such worlds are packed together.
    """

    def __init__(self, pair: Spaces) -> None:
        self._pair = pair
        self._count = 0
        self._packed: list[NDArray[Any]] = []
        self._packed_masks: list[tuple[int, NDArray[np.bool_]]] = []
        """Each with its first row."""
        self._owners: list[Owner] = []
        self._waiting: list[Any] = []
        self._waiting_masks: list[Any] = []

    def add(
        self, world: int, agents: list[Hashable], values: Sequence[Any], masks: list[Any] | None
    ) -> None:
        if len(agents) > _FEW:
            self._pack_waiting()
            self._pack(values, masks, lambda: [(world, agent) for agent in agents])
        else:
            for agent, value, mask in zip(agents, values, masks or repeat(None), strict=False):
                self.add_one(world, agent, value, mask)

    def add_one(self, world: int, agent: Hashable, value: Any, mask: Any) -> None:
        if (copied := self._pair.obs.snapshot(value)) is None:
            self._pack_waiting()
            self._pack([value], [mask], lambda: [(world, agent)])
            return
        self._owners.append((world, agent))
        self._waiting.append(copied)
        self._waiting_masks.append(mask.copy() if type(mask) is np.ndarray else copy_value(mask))

    def arrays(self) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        self._pack_waiting()
        chunks = self._packed or [self._pair.obs.blank(0)]
        # With the dtype given, numpy does not compare the fields of every pair of chunks.
        obs = chunks[0] if len(chunks) == 1 else np.concatenate(chunks, dtype=chunks[0].dtype)
        if not self._packed_masks:
            return obs, None
        if len(first := self._packed_masks[0][1]) == self._count:
            return obs, first
        mask = np.ones((self._count, self._pair.action.mask_width), np.bool_)
        for offset, rows in self._packed_masks:
            mask[offset : offset + len(rows)] = rows
        return obs, mask

    def _pack_waiting(self) -> None:
        if owners := self._owners:
            self._pack(self._waiting, self._waiting_masks, lambda: owners)
            self._owners, self._waiting, self._waiting_masks = [], [], []

    def _pack(
        self, values: Sequence[Any], masks: list[Any] | None, owners: Callable[[], list[Owner]]
    ) -> None:
        if masks and any(mask is not None for mask in masks):
            packed = _pack(self._pair.action.pack_masks, masks, owners, "action mask")
            self._packed_masks.append((self._count, packed))
        self._packed.append(_pack(self._pair.obs.copy_rows, values, owners, "observation"))
        self._count += len(values)


def _pack(
    pack: Callable[[Sequence[Any]], NDArray[Any]],
    values: Sequence[Any],
    owners: Callable[[], list[Owner]],
    what: str,
) -> NDArray[Any]:
    """Pack all values at once, or else one by one, to find the agent at fault."""
    try:
        return pack(values)
    except ValueError:
        rows = []
        for (world, agent), value in zip(owners(), values, strict=True):
            try:
                rows.append(pack([value]))
            except ValueError as error:
                raise Fault(f"the {what} {error}", agent, world) from None
        return np.concatenate(rows)
