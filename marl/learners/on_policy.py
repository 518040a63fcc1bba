"""PPO and A2C. A2C is one epoch of one minibatch, with no ratio to clip."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.data.batch import Array, Batch, table_of
from marl.data.returns import advantages
from marl.data.sequences import Sequences
from marl.kernels.actor_critic import Coefficients
from marl.learners.action_floor import needs_floor, rarity_bonus
from marl.learners.base import Learner, Means, microbatches, slices
from marl.learners.communicator import Communicator
from marl.learners.fused import FusedLoss, can_fuse
from marl.learners.team_critic import TeamLearner
from marl.policies.distribution import full_mask
from marl.policies.encoders import tensor
from marl.policies.inputs import mask_of
from marl.policies.policy import Policy
from marl.policies.serialization import set_weights, weights_of
from marl.sampling.rollout_loop import Rollout
from marl.settings.algorithms import PPO, ActorCritic
from marl.settings.schedule import value_at

Part = tuple[Batch, Array | None]
"""Rows, and for a recurrent policy the lengths of the sequences that they form."""


class OnPolicyLearner(Learner[ActorCritic]):
    def __init__(
        self, name: str, policy: Policy, algo: ActorCritic, comm: Communicator, seed: int
    ) -> None:
        super().__init__(name, policy, algo, comm, seed)
        self._ppo = algo if isinstance(algo, PPO) else None
        self._team = TeamLearner(name, policy, algo, comm, seed) if algo.critic == "team" else None
        self._reference = policy.frozen() if self._ppo and self._ppo.kl_coef else None
        self._reference_era = 0

    def _learn(self, rollout: Rollout, steps: int) -> dict[str, float]:
        policy, total, ppo = self.policy, self.comm.all_reduce_sum, self._ppo
        batch, rng, lr = rollout.batch, self.rng(steps), value_at(self.algo.lr, steps)
        rows = int(total(np.array([len(batch)], np.float64))[0])
        epochs, minibatches = 1, 1
        if ppo:
            size = ppo.minibatch_size or max(ppo.batch_size // 4, 1)
            epochs, minibatches = ppo.epochs, max(round(rows / size), 1)
        if not rows and not self._team:
            return {}
        # Later batches move the input statistics only after the update, so that the update sees
        # the very policy that acted.
        first = not self.step.count
        if first:
            policy.observe_inputs(batch, total)

        metrics: dict[str, float] = {}
        if self._team:
            advantage, value, metrics = self._team.update(rollout, epochs, minibatches, lr, rng)
        else:
            ends = batch["terminated"]
            policy.value_normaliser.guess(batch["reward"], ends, self.algo.gamma, total)
            advantage, value = self._advantages(batch)
            policy.observe_targets(advantage + value, total)
        if not rows:
            return metrics
        batch, explained_variance = self._with_targets(batch, advantage, value, steps)
        self._refresh_reference(steps)

        means = Means("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")
        units = batch.sequences(self.algo.sequence_length) if policy.memory else batch
        coefficients, fused = self._coefficients(steps), None
        if self.algo.extra_loss is None and can_fuse(policy, len(batch)):
            fused = FusedLoss(policy, batch, self._reference, critic=self._team is None)
        for epoch in range(epochs):
            watch = means if epoch == epochs - 1 else None
            for chosen in np.array_split(rng.permutation(len(units)), minibatches):
                if fused is None:
                    loss = functools.partial(self._loss, coefficients, watch)
                    self.step(self._parts(units[chosen]), loss, lr)
                    continue
                sums = fused.gradient(chosen, coefficients, self.step.buffer)
                self.step.finish(sums[0], len(chosen), lr)
                if watch:
                    watch.add_sums(sums[1:], len(chosen))
        if not first:
            policy.observe_inputs(batch, total)
        summary = {"explained_variance": explained_variance, "learning_rate": lr}
        return means.result(self.comm) | summary | {"grad_norm": self.step.norm} | metrics

    def _coefficients(self, steps: int) -> Coefficients:
        ppo = self._ppo
        return Coefficients(
            clip=value_at(ppo.clip, steps) if ppo else np.inf,
            entropy=value_at(self.algo.entropy_coef, steps),
            value=self.algo.value_coef,
            kl=value_at(ppo.kl_coef, steps) if ppo else 0.0,
        )

    def _loss(self, coefficients: Coefficients, means: Means | None, part: Part) -> Tensor:
        policy, ppo, clip, (batch, lengths) = self.policy, self._ppo, coefficients.clip, part
        outputs = policy(batch, lengths, value=self._team is None)
        distribution = policy.distribution(batch, outputs)
        log_prob, entropy = distribution.log_prob_and_entropy(batch["action"])
        advantage = tensor(batch["advantage"], policy.device)
        log_ratio = log_prob - tensor(batch["log_prob"], policy.device)

        # Both losses are -weight * log_prob with the weight held fixed. For PPO that has the
        # gradient of the clipped objective, in a third of the operations.
        with torch.no_grad():
            ratio = log_ratio.clamp(max=20.0).exp()
            clipped = (ratio - 1) * advantage.sign() > clip
            weight = (advantage * ratio).masked_fill(clipped, 0.0) if ppo else advantage
        loss = (log_prob * -weight).sub(entropy, alpha=coefficients.entropy)

        value_error = log_prob.new_zeros(())
        if outputs.value is not None:
            value_error = (outputs.value - tensor(batch["target"], policy.device)).square()
            loss = loss.add(value_error, alpha=0.5 * coefficients.value)
        if self._reference:
            with torch.no_grad():
                anchor = self._reference(batch, lengths, value=False)
            divergence = distribution.kl(self._reference.distribution(batch, anchor))
            loss = loss.add(divergence, alpha=coefficients.kl)
        if means:
            with torch.no_grad():
                objective = torch.where(clipped, ratio.clamp(1 - clip, 1 + clip), ratio) * advantage
                approx_kl, outside = ratio - 1 - log_ratio, (ratio - 1).abs() > clip
                means.add(-objective, 0.5 * value_error, entropy, approx_kl, outside)
        return self.with_extra_loss(loss, batch, outputs)

    @torch.no_grad()
    def _advantages(self, batch: Batch) -> tuple[Array, Array]:
        """Advantages and values of the batch's rows, from one pass over them and their tails."""
        policy, (table, index) = self.policy, table_of(batch)
        reward, following, terminated = (table.columns[x] for x in ("reward", "next", "terminated"))
        value, needed = np.zeros(len(table)), np.ones(len(table), np.bool_)
        needed[following[terminated]] = False
        records = np.flatnonzero(needed)
        for part in slices(len(records), self.algo.microbatch_size or 2048):
            value[records[part]] = policy.values(Batch(table, records[part])).cpu().numpy()
        centre, spread = policy.value_normaliser.units()
        value = centre + spread * value
        gamma, lam = self.algo.gamma, self.algo.gae_lambda
        return advantages(reward, value, following, terminated, gamma, lam)[index], value[index]

    def _with_targets(
        self, batch: Batch, advantage: Array, value: Array, steps: int
    ) -> tuple[Batch, float]:
        """Add normalised "advantage" and "target" columns. Also gives the explained variance."""
        both = np.stack([advantage, advantage + value])
        sums = self.comm.all_reduce_sum(
            np.r_[both.sum(axis=1), np.square(both).sum(axis=1), len(batch)]
        )
        mean = sums[:2] / sums[4]
        variance = np.maximum(sums[2:4] / sums[4] - mean**2, 0.0)
        centre, spread = self.policy.value_normaliser.units()
        table, index = table_of(batch)
        added = np.zeros((2, len(table)), np.float32)
        added[0, index] = (advantage - mean[0]) / (variance[0] ** 0.5 + 1e-6 * abs(mean[0]) + 1e-12)
        floor = value_at(self._ppo.action_floor, steps) if self._ppo else 0.0
        if floor and needs_floor(self.policy):
            legal = full_mask(mask_of(batch), len(batch), self.policy.spaces.action)
            added[0, index] += rarity_bonus(batch["action"], legal, floor, self.comm.all_reduce_sum)
        added[1, index] = (both[1] - centre) / spread
        columns = table.columns | {"advantage": added[0], "target": added[1]}
        explained = float(1 - variance[0] / variance[1]) if variance[1] > 1e-24 else 0.0
        return Batch(dataclasses.replace(table, columns=columns), index), explained

    def _parts(self, units: Batch | Sequences) -> Iterator[Part]:
        size = self.algo.microbatch_size
        if isinstance(units, Batch):
            yield from ((units[part], None) for part in slices(len(units), size or len(units) + 1))
            return
        for part in microbatches(units.lengths, size):
            sequences = units[part]
            yield sequences.batch, sequences.lengths

    def _refresh_reference(self, steps: int) -> None:
        if self._ppo and self._reference:
            era = steps // self._ppo.reference_every
            if era != self._reference_era:
                self._reference.load_state_dict(self.policy.state_dict())
                self._reference_era = era

    def restart(self, weights: dict[str, Array]) -> None:
        super().restart(weights)
        if self._reference:
            set_weights(self._reference, weights)

    def save(self) -> dict[str, Any]:
        return super().save() | {
            "team": self._team.save() if self._team else None,
            "reference": weights_of(self._reference) if self._reference else None,
            "reference_era": self._reference_era,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._reference_era = saved["reference_era"]
        if self._team and saved["team"]:
            self._team.restore(saved["team"])
        if self._reference and saved["reference"]:
            set_weights(self._reference, saved["reference"])

    def forget_open_rows(self) -> None:
        if self._team:
            self._team.forget_open_rows()
