"""Replayed windows: single rows, or for a recurrent policy runs of rows of one life."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from marl.algorithms.common.replay import Replay
from marl.algorithms.common.step import microbatches
from marl.data.batch import Array, Batch
from marl.policies.network import Outputs
from marl.policies.policy import Policy
from marl.policies.tensors import tensor


def minibatches(
    lengths: Array, steps: int, microbatch_size: int | None
) -> Iterator[list[tuple[slice, slice]]]:
    """Share windows of these lengths among gradient steps.

    Yields each step's microbatches, each as a slice of the windows and the slice of their rows.
    """
    first_row, (size, longer) = np.r_[0, lengths.cumsum()], divmod(len(lengths), steps)
    bounds = (step * size + min(step, longer) for step in range(steps + 1))
    for start, stop in itertools.pairwise(bounds):
        spans = (range(start, stop)[x] for x in microbatches(lengths[start:stop], microbatch_size))
        yield [
            (slice(x.start, x.stop), slice(first_row[x.start], first_row[x.stop])) for x in spans
        ]


def unroll(policy: Policy, replay: Replay, path: Array, burn_in: int) -> Outputs:
    """Run a recurrent policy along each path, from the stored state of its earliest burn-in row.

    The burn-in rows only refresh that state (Kapturowski et al. 2019).
    """
    table = replay.table
    state = tensor(table.columns["state"][path[:, 0]], policy.device)
    earlier = replay.backward(path[:, 0], burn_in)
    lengths = (earlier >= 0).sum(axis=1)
    if lengths.any():
        with torch.no_grad():
            rows = Batch(table, earlier[earlier >= 0])
            warmed = policy(rows, lengths[lengths > 0], value=False).state
        assert warmed is not None
        state[np.flatnonzero(lengths)] = warmed
    outputs: Outputs = policy(Batch(table, path[path >= 0]), (path >= 0).sum(axis=1), state=state)
    return outputs
