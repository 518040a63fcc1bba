"""DQN: double, dueling, n-step and prioritised, feed-forward or recurrent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.dqn import DQN
from marl.data.batch import Array, Batch, Table
from marl.learners.base import Learner, LearnerContext
from marl.learners.losses import n_step_returns, next_values, squared_error
from marl.learners.minibatches import microbatches
from marl.learners.replay import Replay
from marl.policies.inputs import mask_of
from marl.policies.network import Outputs
from marl.policies.policy import Policy
from marl.policies.serialization import set_weights, weights_of
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.settings.schedule import value_at

_ERROR_RANGE = (1e-3, 10.0)
"""For priorities, in units of the targets' spread: no row is starved, and none takes over."""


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
        self._rows_seen, self._steps_due = 0, 0.0

    def update(self, rollout: Rollout) -> dict[str, float]:
        algo, total = self.algo, self.comm.all_reduce_sum
        self.replay.add(rollout.batch)
        rows = self.count_rows(rollout.batch)
        self._rows_seen += rows
        if rows:
            self.observe_inputs(rollout.batch)
        if self._rows_seen < algo.warmup:
            return {}
        self._steps_due += rows * algo.replay_ratio / algo.minibatch_size
        if self._steps_due < 1:
            return {}
        if not self.policy.value_normaliser.count:
            self.policy.observe_targets(self._first_targets(), total)
        lr, targets = value_at(algo.lr, self.steps), [np.zeros(0)]
        while self._steps_due >= 1:
            self._steps_due -= 1
            if self.step.count % algo.target_every == 0:
                self.target.load_state_dict(self.policy.state_dict())
            parts = self._draw(self.rng, value_at(algo.importance_exponent, self.steps))
            self.step(parts, lambda part: self._loss(*part, targets), lr)
        self.policy.observe_targets(np.concatenate(targets), total)
        return {"learning_rate": lr, "grad_norm": self.step.norm}

    def _first_targets(self) -> Array:
        """Every row's target while all values are 0, so that the first steps have units too."""
        rows = np.flatnonzero(self.replay.table.columns["next"] >= 0)
        return self._n_step_returns(rows)[0] if len(rows) else np.zeros(0)

    def _n_step_returns(self, rows: Array) -> tuple[Array, Array, Array]:
        links = (self.replay.table.columns[name] for name in ("reward", "next", "terminated"))
        reward, following, terminated = links
        return n_step_returns(
            rows, reward, following, terminated, self.algo.gamma, self.algo.n_step
        )

    def _draw(self, rng: np.random.Generator, correction: float) -> list[tuple[Array, Array]]:
        """Microbatches of (where each window starts, its importance weight)."""
        replay, wanted = self.replay, len(self.comm.share(self.algo.minibatch_size))
        if not (replay.priorities.total and wanted):
            return []
        starts = replay.priorities.draw(wanted, rng)
        lengths = (replay.forward(starts, self._window + 1) >= 0).sum(axis=1) - 1
        starts = starts[: np.searchsorted(np.cumsum(lengths), wanted) + 1]
        weights = replay.priorities.get(starts) ** -correction
        weights = (weights / weights.mean()).astype(np.float32)
        parts = microbatches(lengths[: len(starts)], self.algo.microbatch_size)
        return [(starts[part], weights[part]) for part in parts]

    def _loss(self, starts: Array, weights: Array, seen: list[Array]) -> Tensor:
        policy, algo = self.policy, self.algo
        batch, window, outputs, targets = self.replayed(starts)
        taken = tensor(batch["action"], policy.device)
        q = outputs.logits.gather(1, taken[:, None])[:, 0]
        centre, spread = policy.value_normaliser.units()
        target = tensor(((targets - centre) / spread).astype(np.float32), policy.device)
        loss, error = squared_error(q, target), q - target

        self.log(td_loss=loss, q_values=centre + spread * q)
        seen.append(targets)
        mean_error = np.bincount(window, error.detach().abs().cpu().numpy()) / np.bincount(window)
        priorities = np.clip(np.nan_to_num(mean_error), *_ERROR_RANGE) ** algo.priority_exponent
        self.replay.priorities.set(starts, priorities)
        self.replay.top_priority = max(self.replay.top_priority, float(priorities.max()))
        return self.with_auxiliary_losses(
            loss * tensor(weights[window], policy.device), batch, outputs
        )

    def replayed(self, starts: Array) -> tuple[Batch, Array, Outputs, Array]:
        """The windows' rows; and for each row its window, the policy's outputs and its target."""
        algo, table = self.algo, self.replay.table
        columns = table.columns
        path = self.replay.forward(starts, self._window + algo.n_step)
        trained = path[:, 1 : self._window + 1] >= 0
        window, step = np.nonzero(trained)
        rows = path[window, step]
        earned, last, discount = self._n_step_returns(rows)
        batch, ahead = Batch(table, rows), Batch(table, last)
        if self.policy.state_size:
            place = np.cumsum(path >= 0).reshape(path.shape)[window, step] - 1
            later = place + columns["t"][last] - columns["t"][rows]
            unrolled = self._unroll(self.policy, path)
            extras = {name: values[place] for name, values in unrolled.extras.items()}
            outputs = Outputs(unrolled.features[place], unrolled.logits[place], extras=extras)
            with torch.no_grad():
                q_target, q_online = (
                    self._unroll(self.target, path).logits[later],
                    unrolled.logits[later],
                )
        else:
            outputs = self.policy(batch)
            with torch.no_grad():
                q_target = self.target(ahead).logits
                q_online = self.policy(ahead, value=False).logits if algo.double else q_target
        best = next_values(
            (q_online if algo.double else q_target).cpu().numpy(),
            q_target.cpu().numpy(),
            mask_of(ahead),
        )
        centre, spread = self.target.value_normaliser.units()
        return (
            batch,
            window,
            outputs,
            earned + discount * (centre + spread * best.astype(np.float64)),
        )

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
            "seen": self._rows_seen if self.algo.save_replay else 0,
            "owed": self._steps_due,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.step.load_state_dict(saved["step"])
        set_weights(self.target, saved["target"])
        self._rows_seen, self._steps_due = saved["seen"], saved["owed"]
        if saved["replay"]:
            # A ring cannot be resized in place, so it keeps its size whatever the number of ranks.
            self.replay = Replay(saved["replay"]["capacity"])
            like = Table({}, self.name, self.policy.spaces, self.policy.layout.info_columns)
            self.replay.restore(saved["replay"], like)

    def forget_open_rows(self) -> None:
        self.replay.forget_open_rows()
