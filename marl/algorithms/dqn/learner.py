"""DQN: double, dueling, n-step and prioritised, feed-forward or recurrent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.base import has_auxiliary_losses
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
from marl.algorithms.common.windows import minibatches, unroll
from marl.algorithms.dqn.loss import next_values, td_loss
from marl.algorithms.dqn.q_values import PreparedQ
from marl.algorithms.dqn.settings import DQN
from marl.data.batch import Array, Batch, with_columns
from marl.data.sequences import starts_of
from marl.policies.inputs import mask_of
from marl.policies.network import Outputs
from marl.policies.policy import Policy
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
        drawn = Batch(replay.table, starts)
        plain = not (algo.microbatch_size or has_auxiliary_losses(algo))
        prepared = PreparedQ.of(policy, drawn, self.step) if plain else None

        def loss(part: tuple[slice, slice]) -> Tensor:
            (windows, rows), outputs = part, None
            if prepared:
                q, _ = prepared(windows, actions=drawn[windows]["action"])
            else:
                batch, outputs = self.replayed(starts[windows])
                q = outputs.logits.gather(1, tensor(batch["action"][:, None], policy.device))[:, 0]
            found.append(q.detach())
            per_row = td_loss(q, target[rows], weight[rows])
            return self.with_auxiliary_losses(per_row, batch, outputs) if outputs else per_row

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
        algo, table = self.algo, self.replay.table
        if not len(starts):
            return np.zeros(0)
        paths = self.replay.forward(starts, self._window + algo.n_step)
        window, step = np.nonzero(paths[:, 1 : self._window + 1] >= 0)
        earned, last, discount = self._n_step_returns(paths[window, step])
        ahead, size = Batch(table, last), algo.microbatch_size
        # Where each row ahead is in its window's path.
        later = step + ahead["t"] - table.columns["t"][paths[window, step]]

        def q_values(network: Policy, value: bool) -> Array:
            if not size and (prepared := PreparedQ.of(network, ahead, None)):
                return prepared(slice(None), value)[0].numpy()
            found = []
            for windows, rows in next(minibatches(lengths, 1, size or ROWS_AT_ONCE)):
                if network.state_size:
                    firsts = starts_of((paths[windows] >= 0).sum(axis=1))
                    logits = unroll(network, self.replay, paths[windows], algo.burn_in).logits
                    found.append(logits[firsts[window[rows] - windows.start] + later[rows]])
                else:
                    found.append(network(ahead[rows], value=value).logits)
            return torch.cat(found).cpu().numpy()

        q_target = q_values(self.target, value=True)
        # The online network only picks the action, for which a dueling head needs no value.
        q_online = q_values(self.policy, value=False) if algo.double else q_target
        centre, spread = self.target.value_normaliser.units()
        best = next_values(q_online, q_target, mask_of(ahead)).astype(np.float64)
        targets: Array = earned + discount * (centre + spread * best)
        return targets

    def _start_values(self) -> None:
        """Start every value at the constant that fits the replay best, and set their units."""
        columns, all_reduce = self.replay.table.columns, self.comm.all_reduce_sum
        rows, units = np.flatnonzero(columns["next"] >= 0), self.policy.value_normaliser
        units.guess(
            columns["reward"][rows], columns["terminated"][rows], self.algo.gamma, all_reduce
        )
        earned, _, discount = self._n_step_returns(rows)
        self.policy.observe_targets(earned + discount * units.units()[0], all_reduce)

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
