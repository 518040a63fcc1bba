"""A recurrent policy's pass along replayed windows (Kapturowski et al. 2019)."""

import numpy as np
import torch

from marl.algorithms.common.replay import Replay
from marl.data.batch import Array, Batch
from marl.policies.network import Outputs
from marl.policies.policy import Policy
from marl.policies.tensors import tensor


def unroll(policy: Policy, replay: Replay, path: Array, burn_in: int) -> Outputs:
    """Run along each path, from one stored state: that of its earliest burn-in row."""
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


def rows_of(outputs: Outputs, chosen: Array) -> Outputs:
    extras = {name: values[chosen] for name, values in outputs.extras.items()}
    return Outputs(outputs.features[chosen], outputs.logits[chosen], extras=extras)
