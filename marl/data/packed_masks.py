"""Wide action masks as bits, which a row keeps in an eighth of the memory."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FEWEST_PACKED = 1024
"""Narrower masks are not worth the time."""
MASK_FIELD = "action_mask"


def pack_flags(flags: Array) -> Array:
    """[rows, width] as [rows, words] of 64 bits. Bit i of word w is flag 64 w + i."""
    bits = np.packbits(flags if flags.dtype.kind in "biu" else flags != 0, 1, bitorder="little")
    words = np.zeros((len(flags), -(-flags.shape[1] // 64)), "<u8")
    words.view(np.uint8)[:, : bits.shape[1]] = bits
    return words


def holds_mask(obs: np.dtype[Any]) -> bool:
    """Whether observations of this dtype hold their mask, beside other parts."""
    names = obs.names or ()
    return MASK_FIELD in names and len(names) > 1


class MaskPacking:
    """Which columns of a table keep their masks as bits: "mask", and "obs" if it holds one."""

    def __init__(self, obs: np.dtype[Any], width: int) -> None:
        self._width = width
        self._dtypes: dict[str, np.dtype[Any]] = {}
        """The dtype that each packed column is read in."""
        self.all_legal: Any = True
        """A row of the column "mask"."""
        if width >= FEWEST_PACKED:
            self._dtypes["mask"] = np.dtype(np.bool_)
            self.all_legal = pack_flags(np.ones((1, width), np.bool_))
            if holds_mask(obs) and obs[MASK_FIELD].shape == (width,):
                self._dtypes["obs"] = obs

    def pack(self, rows: Mapping[str, Array], table: dict[str, Array]) -> Mapping[str, Array]:
        """New rows for the table. A mask that is more than flags ends the packing of "obs"."""
        if "obs" in self._dtypes and not _are_flags(rows["obs"][MASK_FIELD]):
            if "obs" in table:
                table["obs"] = self.readable(table)["obs"][:]
            del self._dtypes["obs"]
        if not self._dtypes:
            return rows
        return {**rows, **{name: _packed(rows[name]) for name in self._dtypes if name in rows}}

    def readable(self, table: Mapping[str, Array]) -> dict[str, Any]:
        packed = self._dtypes.keys() & table.keys()
        return {**table} | {x: PackedColumn(table[x], self._dtypes[x], self._width) for x in packed}


def _are_flags(values: Array) -> bool:
    if values.dtype.itemsize == 1:  # Several times as fast.
        return bool(values.view(np.uint8).max(initial=0) <= 1)
    return bool((values == (values != 0)).all())


def _packed(rows: Array) -> Array:
    if not rows.dtype.names:
        return pack_flags(rows)
    parts = {name: rows[name] for name in rows.dtype.names}
    parts[MASK_FIELD] = pack_flags(parts[MASK_FIELD])
    packed = np.empty(len(rows), [(name, x.dtype, x.shape[1:]) for name, x in parts.items()])
    for name, part in parts.items():
        packed[name] = part
    return packed


class PackedColumn:
    """Stands in for a column of a table, and unpacks the rows that are read."""

    def __init__(self, packed: Array, dtype: np.dtype[Any], width: int) -> None:
        self.packed, self.dtype, self._width = packed, dtype, width
        self.shape = (len(packed),) if dtype.names else (len(packed), width)

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, key: Any) -> Array:
        """Some rows, or one part of all observations."""
        values = np.asarray(self.packed[key])
        if isinstance(key, str):
            return self._flags(values).astype(self.dtype[key].base) if key == MASK_FIELD else values
        if not self.dtype.names:
            return self._flags(values)
        rows = np.empty(values.shape, self.dtype)
        for name in self.dtype.names:
            rows[name] = self._flags(values[name]) if name == MASK_FIELD else values[name]
        return rows

    def take(self, index: Array, axis: int) -> Array:
        return self[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def _flags(self, words: Array) -> Array:
        bits = np.ascontiguousarray(words).view(np.uint8)
        return cast(Array, np.unpackbits(bits, -1, self._width, "little").view(np.bool_))
