"""DQN: double, dueling, n-step and prioritised, feed-forward or recurrent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.dqn import DQN
from marl.data.batch import Array, Batch, Table, with_columns
from marl.learners.base import Learner, LearnerContext
from marl.learners.losses import n_step_returns, next_values, squared_error
from marl.learners.minibatches import microbatches
from marl.learners.replay import Replay, ReplayPace, explored, resampled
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
        algo, policy, total = self.algo, self.policy, self.comm.all_reduce_sum
        self.remember(rollout.batch)
        if rows := self.count_rows(rollout.batch):
            self.observe_inputs(rollout.batch)
        steps = self._pace.take_steps(rows, algo.warmup, algo.replay_ratio / algo.minibatch_size)
        if not steps:
            return {}
        if not policy.value_normaliser.count:
            self._start_values()
        lr, typical_targets = value_at(algo.lr, self.steps), [np.zeros(0)]

        def loss(part: tuple[Array, Array]) -> Tensor:
            starts, importance = part
            batch, window, outputs, targets = self.replayed(starts)
            centre, spread = policy.value_normaliser.units()
            q = outputs.logits.gather(1, tensor(batch["action"], policy.device)[:, None])[:, 0]
            target = tensor(((targets - centre) / spread).astype(np.float32), policy.device)
            td_loss, weight = squared_error(q, target), importance[window]

            error = (q - target).detach().cpu().numpy()
            self.replay.renew_priorities(starts, window, error, algo.priority_exponent)
            typical_targets.append(resampled(targets, weight, self.rng))
            self.log(td_loss=td_loss, q_values=centre + spread * q)
            weighted = td_loss * tensor(weight, policy.device)
            return self.with_auxiliary_losses(weighted, batch, outputs)

        for _ in range(steps):
            if self.step.count % algo.target_every == 0:
                self.target.load_state_dict(policy.state_dict())
            self.step(self._draw_minibatch(), loss, lr)
        policy.observe_targets(np.concatenate(typical_targets), total)
        return {"learning_rate": lr, "grad_norm": self.step.norm}

    def remember(self, batch: Batch) -> None:
        actions = self.policy.spaces.action.mask_width
        self.replay.add(with_columns(batch, explored=explored(batch, actions)))

    def replayed(self, starts: Array) -> tuple[Batch, Array, Outputs, Array]:
        """The windows' rows; and for each row its window, the policy's outputs and its target."""
        algo, table = self.algo, self.replay.table
        path = self.replay.forward(starts, self._window + algo.n_step)
        window, step = np.nonzero(path[:, 1 : self._window + 1] >= 0)
        rows = path[window, step]
        earned, last, discount = self._n_step_returns(rows)
        batch, ahead = Batch(table, rows), Batch(table, last)
        if self.policy.state_size:
            place = np.cumsum(path >= 0).reshape(path.shape)[window, step] - 1
            later = place + ahead["t"] - batch["t"]
            unrolled = self._unroll(self.policy, path)
            extras = {name: values[place] for name, values in unrolled.extras.items()}
            outputs = Outputs(unrolled.features[place], unrolled.logits[place], extras=extras)
            with torch.no_grad():
                q_target = self._unroll(self.target, path).logits[later]
                q_online = unrolled.logits[later] if algo.double else q_target
        else:
            outputs = self.policy(batch)
            with torch.no_grad():
                q_target = self.target(ahead).logits
                q_online = self.policy(ahead, value=False).logits if algo.double else q_target
        best = next_values(q_online.cpu().numpy(), q_target.cpu().numpy(), mask_of(ahead))
        centre, spread = self.target.value_normaliser.units()
        targets = earned + discount * (centre + spread * best.astype(np.float64))
        return batch, window, outputs, targets

    def _start_values(self) -> None:
        """At the constant that fits the ring best, in the units of the targets that this gives."""
        columns, total = self.replay.table.columns, self.comm.all_reduce_sum
        rows, units = np.flatnonzero(columns["next"] >= 0), self.policy.value_normaliser
        units.guess(columns["reward"][rows], columns["terminated"][rows], self.algo.gamma, total)
        earned, _, discount = self._n_step_returns(rows)
        self.policy.observe_targets(earned + discount * units.units()[0], total)

    def _n_step_returns(self, rows: Array) -> tuple[Array, Array, Array]:
        algo, columns = self.algo, self.replay.table.columns
        links = columns["reward"], columns["next"], columns["terminated"]
        if algo.stop_at_exploration and "explored" in columns:
            return n_step_returns(rows, *links, algo.gamma, algo.n_step, columns["explored"])
        return n_step_returns(rows, *links, algo.gamma, algo.n_step)

    def _draw_minibatch(self) -> list[tuple[Array, Array]]:
        """Microbatches of (where each window starts, its importance weight)."""
        algo, wanted = self.algo, len(self.comm.share(self.algo.minibatch_size))
        correction = value_at(algo.importance_exponent, self.steps)
        starts, lengths, weights = self.replay.draw(wanted, self._window, correction, self.rng)
        parts = microbatches(lengths, algo.microbatch_size)
        return [(starts[part], weights[part]) for part in parts]

    def _unroll(self, network: Policy, path: Array) -> Outputs:
        """Run along each path, from one stored state: that of its earliest burn-in row."""
        table = self.replay.table
        state = tensor(table.columns["state"][path[:, 0]], network.device)
        earlier = self.replay.backward(path[:, 0], self.algo.burn_in)
        lengths = (earlier >= 0).sum(axis=1)
        if lengths.any():
            with torch.no_grad():
                rows = Batch(table, earlier[earlier >= 0])
                warmed = network(rows, lengths[lengths > 0], value=False).state
            assert warmed is not None
            state[np.flatnonzero(lengths)] = warmed
        outputs: Outputs = network(
            Batch(table, path[path >= 0]), (path >= 0).sum(axis=1), state=state
        )
        return outputs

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
            # A ring cannot be resized in place, so it keeps its size whatever the number of ranks.
            self.replay = Replay(saved["replay"]["capacity"])
            like = Table({}, self.name, self.policy.spaces, self.policy.layout.info_columns)
            self.replay.restore(saved["replay"], like)

    def forget_open_rows(self) -> None:
        self.replay.forget_open_rows()
