"""KLENT: policy iteration with a KL and an entropy term, for self-play in games."""

import functools
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.base import Algorithm, Rows, Span
from marl.algorithms.common import losses
from marl.algorithms.common.fused import fusable_network
from marl.algorithms.common.learner import Learner, LearnerContext
from marl.algorithms.common.minibatches import Part, slices
from marl.algorithms.klent.fused import FusedPasses
from marl.algorithms.klent.openings import RandomOpenings
from marl.data.batch import Array, Batch, table_of, with_columns
from marl.errors import SettingsError
from marl.kernels.choices import categorical_forward
from marl.kernels.klent import Targets
from marl.policies.actor import Actor
from marl.policies.distribution import full_mask
from marl.policies.inputs import mask_of
from marl.policies.mlp import MLP
from marl.policies.policy import Policy
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.settings.base import Count, Positive, Share, Weight, Whole
from marl.settings.net import Net
from marl.settings.own_code import is_built_in
from marl.settings.schedule import Linear


@dataclass(frozen=True, kw_only=True)
class KLENT(Algorithm):
    """Regularised policy iteration. It learns the value of every action, and forgets none."""

    batch_size: Rows = 4096
    """Decisions collected for each update, summed over the trainable policies."""
    minibatch_size: Rows = 256
    """Rows in each gradient step."""
    epochs: Span = 2
    """Passes over each batch."""
    gamma: Share = 1.0
    """Discount per decision of a life."""
    td_lambda: Share = 0.6
    """Trades bias (0) against variance (1) in returns."""
    lr: Weight | Linear = 3e-3
    """Adam's learning rate: a number or "linear(start, end, steps)"."""
    entropy_coef: Weight | Linear = 0.25
    """The temperature that the policy settles at, as a share of the returns' widest spread."""
    kl_coef: Positive | Linear = 0.1
    """The pull towards the policy before the update, in the same units. More is slower."""
    anneal_after: Count | None = 250_000
    """From this many decisions on, lr and entropy_coef fall with the square root of decisions."""
    opening_moves: Whole = 0
    """In self-play, one player is random for up to this many first moves. Not for hidden cards."""

    default_net: ClassVar[Net] = Net(hidden=(96, 96, 96))

    def check_policy(self, name: str, policy: Policy) -> None:
        super().check_policy(name, policy)
        if not policy.spaces.action.discrete:
            raise SettingsError(
                f"KLENT needs Discrete actions, but {name!r} has {policy.action_space}; use PPO"
            )

    def make_actor(self, policy: Policy) -> Actor:
        actor = policy.make_actor()
        return RandomOpenings(actor, self.opening_moves) if self.opening_moves else actor

    def make_learner(self, context: LearnerContext) -> "KLENTLearner":
        return KLENTLearner(context)


class KLENTLearner(Learner[KLENT]):
    """Q is the policy's own value plus a head of advantages, which snapshots do without."""

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        policy, net = self.policy, self.policy.net
        widths = (policy.feature_width, *net.hidden, policy.spaces.action.mask_width)
        self.advantages = MLP(widths, net.activation, 0.0)
        self.advantages.initialise()
        self.advantages.to(policy.device).fused = policy.fused
        self.step = self.gradient_step(nn.ModuleList([policy, self.advantages]))
        self.widest_spread = 0.0
        """The unit of the temperature. The spread of the moment would shrink as games are drawn,
        and play would narrow with it."""

    def update(self, rollout: Rollout) -> dict[str, float]:
        algo, batch = self.algo, rollout.batch
        rows = self.count_rows(batch)
        if not rows:
            return {}
        # Later batches move the input statistics only after the update, so that the update sees
        # the very policy that acted.
        first = not self.step.count
        if first:
            self.observe_inputs(batch)
        table, index = table_of(batch)
        needed = np.ones(len(table), np.bool_)
        needed[batch["next"][batch["terminated"]]] = False
        records = Batch(table, np.flatnonzero(needed))
        fused = self._fused_passes(records)
        batch = self._with_targets(batch, records, fused)

        spread = self.policy.value_normaliser.units()[1]
        self.widest_spread = max(self.widest_spread, spread)
        fade = min(1.0, (algo.anneal_after or np.inf) / max(self.steps, 1)) ** 0.5
        lr, temperature = cast(float, algo.lr) * fade, cast(float, algo.entropy_coef) * fade
        unit = self.widest_spread / spread
        weights = temperature * unit, cast(float, algo.kl_coef) * unit
        if fused is None:
            for parts in self.minibatches(batch, algo.minibatch_size, algo.epochs):
                self.step(parts, functools.partial(self._loss, *weights), lr)
        else:
            self._fused_steps(fused, batch, np.cumsum(needed)[index] - 1, weights, lr)
        if not first:
            self.observe_inputs(batch)
        return {"learning_rate": lr, "temperature": temperature, "grad_norm": self.step.norm}

    @torch.no_grad()
    def _outputs(self, records: Batch) -> list[Array]:
        """Logits, values and advantages, each [records, any], and in normalised units."""
        options = self.advantages.widths[-1]
        found = [np.zeros((len(records), width), np.float32) for width in (options, 1, options)]
        for part in slices(len(records), self.algo.microbatch_size or 1024):
            outputs = self.policy(records[part])
            if outputs.value is None:
                raise SettingsError(
                    f"KLENT needs a value, which {type(self.policy.network).__name__} does not "
                    "give; add one to its Outputs"
                )
            values = outputs.logits, outputs.value[:, None], self.advantages(outputs.features)
            for array, value in zip(found, values, strict=True):
                array[part] = value.cpu().numpy()
        return found

    def _with_targets(self, batch: Batch, records: Batch, fused: FusedPasses | None) -> Batch:
        """Add the columns of `Targets`. `records` are the rows and the tails that have a value."""
        policy, algo, total = self.policy, self.algo, self.comm.all_reduce_sum
        (table, index), at = table_of(batch), table_of(records)[1]
        every, action = np.arange(len(at)), records["action"]
        logits, value, advantage = fused.outputs(every) if fused else self._outputs(records)
        legal = full_mask(mask_of(records), len(at), policy.spaces.action)
        _, entropy, p, log_p = categorical_forward(logits, legal, action)

        policy.value_normaliser.guess(batch["reward"], batch["terminated"], algo.gamma, total)
        centre, spread = policy.value_normaliser.units()
        values, taken = np.zeros((2, len(table)))
        values[at] = centre + spread * value[:, 0].astype(np.float64)
        taken[at] = spread * losses.centred(advantage, p)[every, action].astype(np.float64)
        reward, following, terminated = (table.columns[x] for x in ("reward", "next", "terminated"))
        returns = losses.expected_sarsa_returns(
            reward, values, taken, following, terminated, algo.gamma, algo.td_lambda
        )[index]

        counted = ~batch["in_opening"] if "in_opening" in batch else np.ones(len(batch), np.bool_)
        policy.observe_targets(returns[counted], total)
        new_centre, new_spread = policy.value_normaliser.units()
        self.advantages.rescale(spread / new_spread, 0.0)
        target, own = (returns - new_centre) / new_spread, np.searchsorted(at, index)
        self.log(entropy=torch.from_numpy(entropy[own]))
        columns = {"mask": legal[own], "old_p": p[own], "old_log_p": log_p[own]}
        return with_columns(batch, target=target.astype(np.float32), counted=counted, **columns)

    def _loss(self, entropy_coef: float, kl_coef: float, part: Part) -> Tensor:
        policy, (batch, lengths) = self.policy, part
        legal, action, target, counted, old_p, old_log_p = (
            tensor(batch[name], policy.device) for name in Targets._fields
        )
        outputs = policy(batch, lengths)
        advantage = losses.centred(self.advantages(outputs.features), old_p)
        q = outputs.value + advantage.gather(1, action[:, None])[:, 0]
        value_loss = losses.squared_error(q, target) * counted
        wanted = losses.regularised_greedy(
            old_log_p, advantage.detach(), legal, entropy_coef, kl_coef
        )
        policy_loss = -(wanted * policy.distribution(batch, outputs).log_p).sum(dim=1)
        self.log(policy_loss=policy_loss, value_loss=value_loss)
        return self.with_auxiliary_losses(policy_loss + value_loss, batch, outputs)

    def _fused_passes(self, records: Batch) -> FusedPasses | None:
        policy, algo = self.policy, self.algo
        plain = (
            is_built_in(self) and is_built_in(algo) and not (algo.extra_loss or policy.state_size)
        )
        network = fusable_network(policy, len(records)) if plain else None
        return FusedPasses(policy, network, self.advantages, records) if network else None

    def _fused_steps(
        self, fused: FusedPasses, batch: Batch, at: Array, weights: tuple[float, float], lr: float
    ) -> None:
        """As `_loss` in each of `minibatches`. `at` are the rows' places among the records."""
        data = Targets(*(batch[name] for name in Targets._fields))
        count = max(round(self.count_rows(batch) / self.algo.minibatch_size), 1)
        for _ in range(self.algo.epochs):
            for rows in np.array_split(self.rng.permutation(len(batch)), count):
                sums = fused.gradient(at[rows], data, rows, weights, self.step.buffer).tolist()
                self.step.finish(sum(sums), len(rows), lr)
                for name, total in zip(("policy_loss", "value_loss"), sums, strict=True):
                    self._means.add_sum(name, total, len(rows))
