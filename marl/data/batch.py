"""Rows of decisions, in flat columns."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from marl.data.sequences import Sequences
    from marl.worlds.spaces import Spaces  # A report reads archives, and needs no env library.

Array = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Transition:
    """One decision, in the env's own form. The infos are None unless the sampler kept them."""

    world: int
    episode: int
    life: int
    agent: Hashable
    t: int
    obs: Any
    action: Any
    reward: float
    next_obs: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any] | None
    next_info: dict[str, Any] | None
    epsilon: float
    policy: str


@dataclass(frozen=True)
class Table:
    """The records behind a batch: its rows, and the tails that they bootstrap from.

    `next` links a row to a later record: its life's next row, or a tail. A tail holds inputs
    only, and its `next` is -1. A column with wide masks is a `PackedColumn`.
    """

    columns: dict[str, Array]
    policy: str = ""
    spaces: "Spaces | None" = None
    """None if the rows had several spaces. Observations and actions are then Python objects."""
    info_columns: Mapping[str, slice] = field(default_factory=dict)
    """Where each of the policy's `info_keys` is in the column "info_values"."""

    def __len__(self) -> int:
        return len(self.columns["next"])


class Batch:
    """Some rows of one policy.

    `batch["reward"]` is a column, and `batch["next_obs"]` is "obs" of each row's successor.
    A slice, an index array or a mask gives a Batch. These only pick rows of a shared table, so
    columns cannot get out of step.
    """

    def __init__(self, table: Table, index: NDArray[np.int64]) -> None:
        self._table = table
        self._index = index

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return f"Batch(policy={self._table.policy!r}, rows={len(self)}, columns={self.keys()})"

    def keys(self) -> list[str]:
        return [name for name in self._table.columns if name != "next"]

    def __contains__(self, name: str) -> bool:
        return name.removeprefix("next_") in self._table.columns

    @overload
    def __getitem__(self, key: str) -> Array: ...
    @overload
    def __getitem__(self, key: slice | Array | Sequence[int]) -> "Batch": ...
    def __getitem__(self, key: Any) -> "Array | Batch":
        if not isinstance(key, str):
            return Batch(self._table, self._index[as_index(key)])
        columns, index, name = self._table.columns, self._index, key.removeprefix("next_")
        if name not in columns:
            raise KeyError(f"no column {key!r}; this batch has {self.keys()}")
        return columns[name].take(index if name == key else columns["next"][index], 0)

    def info(self, key: str) -> NDArray[np.float32]:
        """The values [rows, size] of one of the policy's `info_keys`, as it saw them."""
        if key not in self._table.info_columns:
            raise KeyError(f"{key!r} is not in the policy's Net(info_keys=...)")
        return self["info_values"][:, self._table.info_columns[key]]

    def shuffled(self, rng: np.random.Generator) -> "Batch":
        return self[rng.permutation(len(self))]

    def sequences(self, length: int) -> "Sequences":
        """Cut the rows into runs of at most `length` consecutive decisions of one life."""
        from marl.data.sequences import cut_sequences

        return cut_sequences(self, length)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """The rows of these batches, in order. Keeps the columns that all of them have."""
        if not batches:
            raise ValueError("there are no batches to join")
        batches = [batch for batch in batches if len(batch)] or batches[:1]
        tables = list({id(batch._table): batch._table for batch in batches}.values())
        starts = np.cumsum([0, *map(len, tables)])
        start_of = {id(table): start for table, start in zip(tables, starts, strict=False)}
        index = np.concatenate([batch._index + start_of[id(batch._table)] for batch in batches])
        return Batch(tables[0] if len(tables) == 1 else _join_tables(tables, starts), index)

    def transitions(self) -> Iterator[Transition]:
        """The slow, readable view: one object per row."""
        columns = self._table.columns
        obs, actions = _env_form(self._table)
        infos, agents = columns.get("info"), columns.get("agent")
        for row in self._index.tolist():
            after = columns["next"][row]
            yield Transition(
                world=int(columns["world"][row]),
                episode=int(columns["episode"][row]),
                life=int(columns["life"][row]),
                agent=None if agents is None else agents[row],
                t=int(columns["t"][row]),
                obs=obs[row],
                action=actions[row],
                reward=float(columns["reward"][row]),
                next_obs=obs[after],
                terminated=bool(columns["terminated"][row]),
                truncated=bool(columns["truncated"][row]),
                info=None if infos is None else infos[row],
                next_info=None if infos is None else infos[after],
                epsilon=float(columns["epsilon"][row]),
                policy=columns["policy"][row] if "policy" in columns else self._table.policy,
            )


def as_index(key: Any) -> slice | Array:
    """A slice as it is; a number, a list, an array or a tensor as an array."""
    if isinstance(key, slice) or (type(key) is np.ndarray and key.ndim and key.size):
        return key
    index: Array = np.atleast_1d(key.cpu() if hasattr(key, "cpu") else key)
    return index if index.size else np.zeros(0, np.int64)


def table_of(batch: Batch) -> tuple[Table, NDArray[np.int64]]:
    """For learners, which follow links: the table, and where in it the batch's rows are."""
    return batch._table, batch._index


def with_columns(batch: Batch, **added: Array) -> Batch:
    """The same rows, with columns added or replaced. Records outside the batch get 0 in them."""
    table, columns = batch._table, {}
    for name, values in added.items():
        columns[name] = np.zeros((len(table), *values.shape[1:]), values.dtype)
        columns[name][batch._index] = values
    return Batch(replace(table, columns=table.columns | columns), batch._index)


def objects(values: Sequence[Any]) -> Array:
    """One cell per value. `np.array` would unpack tuples and arrays."""
    return np.fromiter(values, object, len(values))


def _env_form(table: Table) -> tuple[Array, Array]:
    obs, actions = table.columns["obs"][:], table.columns["action"]
    if table.spaces is None:
        return obs, actions
    unpacked = [table.spaces.obs.unpack(obs, row) for row in range(len(obs))]
    return objects(unpacked), objects(table.spaces.action.to_env(actions))


def _join_tables(tables: list[Table], starts: Array) -> Table:
    first = tables[0]
    mixed = any(table.spaces != first.spaces for table in tables)
    several_policies = any(table.policy != first.policy for table in tables)
    parts = []
    for table, start in zip(tables, starts, strict=False):
        part = dict(table.columns)
        part["next"] = np.where(part["next"] < 0, -1, part["next"] + start)
        if mixed:
            part["obs"], part["action"] = _env_form(table)
        elif masks := [other.columns["mask"] for other in tables if "mask" in other.columns]:
            # A table has this column, or its legal pairs, only once the env has given them.
            own = part.get("mask", np.ones((len(table), 0), np.bool_))
            if missing := max(mask.shape[1] for mask in masks) - own.shape[1]:
                part["mask"] = np.pad(own, ((0, 0), (0, missing)), constant_values=True)
        if several_policies or any("policy" in other.columns for other in tables):
            part.setdefault("policy", objects([table.policy] * len(table)))
        parts.append(part)
    columns = {
        name: np.concatenate([part[name] for part in parts])
        for name, column in parts[0].items()
        if all(name in part and _same_layout(part[name], column) for part in parts)
    }
    same_infos = all(table.info_columns == first.info_columns for table in tables)
    spaces = None if mixed else first.spaces
    return Table(columns, first.policy, spaces, first.info_columns if same_infos else {})


def _same_layout(one: Array, other: Array) -> bool:
    return one.dtype == other.dtype and one.shape[1:] == other.shape[1:]
