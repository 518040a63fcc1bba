"""The sampler's rows and tails in a ring of fixed size, with their links."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from marl.algorithms.common.priorities import Priorities
from marl.algorithms.common.ring import restored_columns, saved_columns, write_rows
from marl.data.batch import Array, Batch, Table, table_of
from marl.data.lives import grown
from marl.kernels import check_indices
from marl.policies.policy import Policy
from marl_envs.compiled import kernel

_ERROR_RANGE = (1e-3, 10.0)
"""For priorities, in units of the targets' spread: no row is starved, and none takes over."""
ROWS_AT_ONCE = 1024
"""The most rows in one forward pass for targets, which bounds its memory."""
LONGEST_ROUND = 32
"""The most gradient steps whose rows are drawn together. It bounds how stale priorities can be."""


class Replay:
    """Links only lead to newer records, and the oldest are overwritten first. So a row's
    successors outlive it, and following links never leaves its life.

    A row that was open at a cut first arrives as a tail. When it closes, it takes that tail's
    place, so n-step returns and recurrent windows run across cuts.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        earnings = {"reward": np.zeros(capacity), "terminated": np.zeros(capacity, np.bool_)}
        self.table = Table({"next": np.full(capacity, -1, np.int64), **earnings})
        self.priorities = Priorities(capacity)
        self.top_priority = 1.0
        self._previous = np.zeros(capacity, np.int64)
        self._written = 0
        self.forget_open_rows()

    def forget_open_rows(self) -> None:
        self._open = np.zeros((2, 0), np.int64)
        """For each tail whose row is still open: its life, and how many records came before it."""

    def add(self, batch: Batch) -> None:
        table, rows = table_of(batch)
        if not len(rows):
            return
        source = table.columns
        records = np.union1d(rows, source["next"][rows])[-self.capacity :]
        life = source["life"][records]

        # A life's first record here may be the row that a tail in the ring stands for.
        waiting = self._open[:, self._open[1] >= self._written + len(records) - self.capacity]
        _, returning, awaited = np.intersect1d(life, waiting[0], return_indices=True)
        is_new = np.ones(len(records), np.bool_)
        is_new[returning] = False
        order = self._written + np.cumsum(is_new) - 1
        order[returning] = waiting[1, awaited]
        self._written += int(is_new.sum())
        places = order % self.capacity

        columns = self.table.columns
        write_rows(columns, self.capacity, places, {name: source[name][records] for name in source})
        is_row = source["next"][records] >= 0
        following = np.searchsorted(records, source["next"][records[is_row]])
        columns["next"][places[is_row]] = places[following]
        self._previous[places[following]] = places[is_row]
        self.priorities.set(places, is_row * self.top_priority)
        self.table = dataclasses.replace(table, columns=columns)

        going_on = ~(source["terminated"] | source["truncated"])[records[is_row]]
        tails = following[going_on & ~is_row[following]]
        self._open = np.c_[np.delete(waiting, awaited, axis=1), [life[tails], order[tails]]]

    def draw(
        self, rows: int, window: int, correction: float, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Windows of up to `window` rows, drawn by priority (Schaul et al. 2016) until they hold
        `rows`. Returns where each starts, its length, and its importance weight, of mean 1.
        """
        if not (self.priorities.total and rows):
            return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32)
        starts = self.priorities.draw(rows, rng)
        lengths = (self.forward(starts, window + 1) >= 0).sum(axis=1) - 1
        enough = np.searchsorted(np.cumsum(lengths), rows) + 1
        weights = self.priorities.get(starts[:enough]) ** -correction
        return starts[:enough], lengths[:enough], (weights / weights.mean()).astype(np.float32)

    def renew_priorities(self, starts: Array, window: Array, error: Array, exponent: float) -> None:
        """From the errors of rows, each of which is in the `window` with that index."""
        mean_error = np.nan_to_num(np.bincount(window, np.abs(error)) / np.bincount(window))
        priorities = np.clip(mean_error, *_ERROR_RANGE) ** exponent
        self.priorities.set(starts, priorities)
        self.top_priority = max(self.top_priority, float(priorities.max(initial=0)))

    def forward(self, starts: Array, length: int) -> Array:
        """Places [starts, length] along each life from its start on, then -1."""
        path = np.full((len(starts), length), -1, np.int64)
        path[:, 0] = starts
        for step in range(1, length):
            last = path[:, step - 1]
            path[:, step] = np.where(last >= 0, self.table.columns["next"][last], -1)
        return path

    def backward(self, starts: Array, length: int) -> Array:
        """Places [starts, length] that lead up to each start, -1 where the life has no more."""
        path, at = np.full((len(starts), length), -1, np.int64), starts
        for step in reversed(range(length)):
            before = self._previous[at]
            # An overwritten record no longer links here.
            at = np.where((at >= 0) & (self.table.columns["next"][before] == at), before, -1)
            path[:, step] = at
        return path

    def save(self) -> dict[str, Any]:
        filled = min(self._written, self.capacity)
        return {
            "columns": saved_columns(self.table.columns, filled),
            "previous": self._previous[:filled],
            "priorities": self.priorities.get(np.arange(filled)),
            "top_priority": self.top_priority,
            "capacity": self.capacity,
            "written": self._written,
            "open": self._open,
        }

    @classmethod
    def restored(cls, saved: dict[str, Any], name: str, policy: Policy) -> "Replay":
        """A ring cannot be resized in place, so it keeps its size whatever the number of ranks."""
        replay = cls(saved["capacity"])
        replay.restore(saved, Table({}, name, policy.spaces, policy.layout.info_columns))
        return replay

    def restore(self, saved: dict[str, Any], like: Table) -> None:
        columns = restored_columns(saved["columns"], self.capacity)
        columns["next"][saved["written"] :] = -1
        self.table = dataclasses.replace(like, columns=columns)
        self._previous = grown(saved["previous"], self.capacity)
        self.priorities.set(np.arange(len(saved["priorities"])), saved["priorities"])
        self.top_priority, self._written = saved["top_priority"], saved["written"]
        self._open = saved["open"]


class ReplayPace:
    """Counts the gradient steps that are due, so that `replay_ratio` holds over any batches."""

    def __init__(self) -> None:
        self.rows_seen, self.steps_due = 0, 0.0

    def take_steps(self, fresh_rows: int, warmup: int, steps_per_row: float) -> int:
        self.rows_seen += fresh_rows
        if self.rows_seen >= warmup:
            self.steps_due += fresh_rows * steps_per_row
        whole, self.steps_due = divmod(self.steps_due, 1.0)
        return int(whole)


def rounds(taken: int, steps: int, target_every: int) -> Iterator[int]:
    """Split the next gradient steps where the target network is due for a refresh."""
    end = taken + steps
    while taken < end:
        count = min(end - taken, target_every - taken % target_every, LONGEST_ROUND)
        taken += count
        yield count


def explored(batch: Batch, actions: int) -> Array:
    """Whether each row's action was no likelier than epsilon alone makes it, given a choice."""
    legal = batch["mask"].sum(axis=1) if "mask" in batch else actions
    by_chance: Array = np.exp(batch["log_prob"]) * legal <= batch["epsilon"] * (1 + 1e-5)
    return by_chance & (legal > 1)


def resampled(values: Array, weights: Array, rng: np.random.Generator) -> Array:
    """Repeat each value by its importance weight, so that priorities do not bias statistics."""
    return values.repeat((weights + rng.random(len(weights))).astype(np.int64))


def n_step_returns(
    rows: Array,
    columns: Mapping[str, Array],
    gamma: float,
    steps: int,
    stop_at_exploration: bool = False,
) -> tuple[Array, Array, Array]:
    """The sum of gamma^k r_k over up to `steps` decisions (Sutton and Barto 2018, eq. 7.1).

    It follows the column "next" until the records end. With `stop_at_exploration` it stops before
    a later record that is "explored", since what follows a random action says nothing of the
    greedy policy (Watkins 1989). A record whose "decides" is false adds its reward, but is not
    counted. Returns three arrays [rows]: that sum, the record to bootstrap from, and the discount
    on its value, which is 0 after a termination.
    """
    check_indices("rows", rows, (len(rows),), len(columns["next"]))
    none = np.zeros(0, np.bool_)
    links = columns["reward"], columns["next"], columns["terminated"]
    flags = (
        columns.get("explored", none) if stop_at_exploration else none,
        columns.get("decides", none),
    )
    return _n_step_walk(rows.astype(np.int64), *links, gamma, steps, *flags)


@kernel
def _n_step_walk(
    starts: Array,
    reward: Array,
    following: Array,
    terminated: Array,
    gamma: float,
    steps: int,
    explored: Array,
    decides: Array,
) -> tuple[Array, Array, Array]:
    """An empty `explored` means that no record is, and an empty `decides` that all do."""
    total, last, discount = np.zeros(len(starts)), starts.copy(), np.ones(len(starts))
    for i in range(len(starts)):
        at, taken = starts[i], 0
        while following[at] >= 0:
            if len(decides) == 0 or decides[at]:
                if taken == steps or (taken > 0 and len(explored) > 0 and explored[at]):
                    break
                taken += 1
            total[i] += discount[i] * reward[at]
            discount[i] *= 0.0 if terminated[at] else gamma
            at = following[at]
        last[i] = at
    return total, last, discount
