"""DQN: double, dueling, n-step and prioritised, feed-forward or recurrent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.common.learner import Learner, LearnerContext
from marl.algorithms.common.replay import (
    ROWS_AT_ONCE,
    Replay,
    ReplayPace,
    explored,
    n_step_returns,
    resampled,
    rounds,
)
from marl.algorithms.common.step import microbatches
from marl.algorithms.common.windows import minibatches, unroll
from marl.algorithms.dqn.loss import next_values, td_loss
from marl.algorithms.dqn.settings import DQN
from marl.data.batch import Array, Batch, with_columns
from marl.policies.inputs import mask_of
from marl.policies.network import Outputs
from marl.policies.serialization import set_weights, weights_of
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.settings.schedule import value_at


class DQNLearner(Learner[DQN]):
    """Replays windows: single rows, or for a recurrent policy runs of rows of one life."""

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        policy, algo = self.policy, self.algo
        policy.evaluation_epsilon = algo.exploration.evaluation
        self.step = self.gradient_step(policy)
        self.replay = Replay(-(-algo.replay_size // self.comm.size))
        self.target = policy.frozen()
        self._window = algo.sequence_length if policy.state_size else 1
        self._pace = ReplayPace()

    def update(self, rollout: Rollout) -> dict[str, float]:
        algo, policy = self.algo, self.policy
        self.remember(rollout.batch)
        if rows := self.count_rows(rollout.batch):
            self.observe_inputs(rollout.batch)
        steps = self._pace.take_steps(rows, algo.warmup, algo.replay_ratio / algo.minibatch_size)
        if steps and not policy.value_normaliser.count:
            self._start_values()
        lr = value_at(algo.lr, self.steps)
        for count in rounds(self.step.count, steps, algo.target_every):
            if self.step.count % algo.target_every == 0:
                self.target.load_state_dict(policy.state_dict())
            self._learn(count, lr)
        return {"learning_rate": lr, "grad_norm": self.step.norm} if steps else {}

    def _learn(self, steps: int, lr: float) -> None:
        """Take gradient steps that share a target network, so their targets are found at once."""
        algo, policy, replay = self.algo, self.policy, self.replay
        wanted = steps * len(self.comm.share(algo.minibatch_size))
        correction = value_at(algo.importance_exponent, self.steps)
        starts, lengths, importance = replay.draw(wanted, self._window, correction, self.rng)
        window = np.repeat(np.arange(len(starts)), lengths)
        targets, weights = self.targets(starts, lengths), importance[window]
        centre, spread = policy.value_normaliser.units()
        target = tensor(((targets - centre) / spread).astype(np.float32), policy.device)
        weight, found = tensor(weights, policy.device), [target[:0]]

        def loss(part: tuple[slice, slice]) -> Tensor:
            windows, rows = part
            batch, outputs = self.replayed(starts[windows])
            q = outputs.logits.gather(1, tensor(batch["action"][:, None], policy.device)).squeeze(1)
            found.append(q.detach())
            return self.with_auxiliary_losses(
                td_loss(q, target[rows], weight[rows]), batch, outputs
            )

        for parts in minibatches(lengths, steps, algo.microbatch_size):
            self.step(parts, loss, lr)

        q = torch.cat(found)
        replay.renew_priorities(starts, window, (q - target).cpu().numpy(), algo.priority_exponent)
        policy.observe_targets(resampled(targets, weights, self.rng), self.comm.all_reduce_sum)
        self.log(
            td_loss=td_loss(q, target, weight), q_values=weight * (centre + spread * q.double())
        )

    def remember(self, batch: Batch) -> None:
        actions = self.policy.spaces.action.mask_width
        self.replay.add(with_columns(batch, explored=explored(batch, actions)))

    def replayed(self, starts: Array) -> tuple[Batch, Outputs]:
        """The rows of these windows, and the policy's outputs for them."""
        if not self.policy.state_size:
            batch = Batch(self.replay.table, starts)
            return batch, self.policy(batch)
        path = self.replay.forward(starts, self._window + 1)
        closed = np.where(path[:, 1:] >= 0, path[:, :-1], -1)
        outputs = unroll(self.policy, self.replay, closed, self.algo.burn_in)
        return Batch(self.replay.table, closed[closed >= 0]), outputs

    @torch.no_grad()
    def targets(self, starts: Array, lengths: Array) -> Array:
        """For each row of these windows: its n-step return, then the best value that follows."""
        algo, table, found = self.algo, self.replay.table, [np.zeros(0)]
        centre, spread = self.target.value_normaliser.units()
        for part in microbatches(lengths, algo.microbatch_size or ROWS_AT_ONCE):
            path = self.replay.forward(starts[part], self._window + algo.n_step)
            window, step = np.nonzero(path[:, 1 : self._window + 1] >= 0)
            earned, last, discount = self._n_step_returns(path[window, step])
            ahead, values = Batch(table, last), []
            for network in (self.policy, self.target) if algo.double else (self.target,):
                if network.state_size:
                    place = np.cumsum(path >= 0).reshape(path.shape)[window, step] - 1
                    later = place + ahead["t"] - table.columns["t"][path[window, step]]
                    unrolled = unroll(network, self.replay, path, algo.burn_in)
                    values.append(unrolled.logits[later].cpu().numpy())
                else:  # The online network only picks the action, so a dueling value is not needed.
                    values.append(network(ahead, value=network is self.target).logits.cpu().numpy())
            best = next_values(values[0], values[-1], mask_of(ahead)).astype(np.float64)
            found.append(earned + discount * (centre + spread * best))
        return np.concatenate(found)

    def _start_values(self) -> None:
        """Start every value at the constant that fits the replay best, and set their units."""
        columns, total = self.replay.table.columns, self.comm.all_reduce_sum
        rows, units = np.flatnonzero(columns["next"] >= 0), self.policy.value_normaliser
        units.guess(columns["reward"][rows], columns["terminated"][rows], self.algo.gamma, total)
        earned, _, discount = self._n_step_returns(rows)
        self.policy.observe_targets(earned + discount * units.units()[0], total)

    def _n_step_returns(self, rows: Array) -> tuple[Array, Array, Array]:
        algo, columns = self.algo, self.replay.table.columns
        return n_step_returns(rows, columns, algo.gamma, algo.n_step, algo.stop_at_exploration)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step.state_dict(),
            "target": weights_of(self.target),
            "replay": self.replay.save() if self.algo.save_replay else None,
            "seen": self._pace.rows_seen if self.algo.save_replay else 0,
            "owed": self._pace.steps_due,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.step.load_state_dict(saved["step"])
        set_weights(self.target, saved["target"])
        self._pace.rows_seen, self._pace.steps_due = saved["seen"], saved["owed"]
        if saved["replay"]:
            self.replay = Replay.restored(saved["replay"], self.name, self.policy)

    def forget_open_rows(self) -> None:
        self.replay.forget_open_rows()
