"""A feed-forward policy's Q-values for any slice of some replayed rows."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from marl.algorithms.common.prepared import FlatInputs, PreparedMLP
from marl.algorithms.common.step import GradientStep
from marl.data.batch import Array, Batch
from marl.kernels.autograd import as_node
from marl.policies.mlp import MOST_WEIGHTS
from marl.policies.policy import Policy
from marl.policies.standard_network import flat_network


class PreparedQ(NamedTuple):
    """Stands in for a small policy with flat inputs, which are standardised once for all slices."""

    inputs: FlatInputs
    heads: list[PreparedMLP]
    """The advantages' and, for a dueling head, the value's."""

    @classmethod
    def of(cls, policy: Policy, batch: Batch, step: GradientStep | None) -> "PreparedQ | None":
        """None if torch must run the policy. Without a step, the Q-values have no gradient."""
        if not (len(batch) and (network := flat_network(policy, MOST_WEIGHTS))):
            return None
        heads = PreparedMLP.of([head for head in (network.actor, network.critic) if head], step)
        inputs = heads and FlatInputs.of(network.encoder, *policy.layout.split_columns(batch))
        return cls(inputs, heads) if inputs and heads else None

    def __call__(
        self, rows: slice, value: bool = True, actions: Array | None = None
    ) -> tuple[Tensor, FlatInputs]:
        """The `logits` and the features of `policy(batch[rows], value=value)`.

        With `actions`, only each row's Q-value of its action.
        """
        inputs = self.inputs.take(np.arange(*rows.indices(len(self.inputs.dense))))
        q, of_advantages = self.heads[0].run(inputs)
        of_value = None
        if value and len(self.heads) > 1:
            values, of_value = self.heads[1].run(inputs)
            q = q + (values - _row_sums(q) / q.shape[1])
        wanted = slice(None) if actions is None else (np.arange(len(q)), actions)

        def backward(given: Array) -> tuple[()]:
            of_q = np.zeros_like(q)
            of_q[wanted] = given
            if of_value:
                of_value(sums := _row_sums(of_q))
                of_q = of_q - sums / q.shape[1]
            of_advantages(of_q)
            return ()

        return as_node([q[wanted]], backward)[0], inputs


def _row_sums(values: Array) -> Array:
    """[rows, 1]. Over a few columns, a product is several times as fast as numpy's `sum`."""
    return values @ np.ones((values.shape[1], 1), values.dtype)
