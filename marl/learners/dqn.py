"""DQN: double, dueling, n-step and prioritised, feed-forward or recurrent."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.data.batch import Array, Batch, Table
from marl.data.returns import n_step_returns, next_values
from marl.learners.base import Learner, Means, microbatches
from marl.learners.communicator import Communicator
from marl.learners.replay import Replay
from marl.policies.encoders import tensor
from marl.policies.inputs import mask_of
from marl.policies.policy import Outputs, Policy
from marl.policies.serialization import set_weights, weights_of
from marl.sampling.rollout_loop import Rollout
from marl.settings.algorithms import DQN
from marl.settings.schedule import value_at

_ERROR_RANGE = (1e-3, 10.0)
"""For priorities, in units of the targets' spread: no row is starved, and none takes over."""


class DQNLearner(Learner[DQN]):
    """Replays windows: single rows, or for a recurrent policy runs of rows of one life."""

    def __init__(self, name: str, policy: Policy, algo: DQN, comm: Communicator, seed: int) -> None:
        super().__init__(name, policy, algo, comm, seed)
        policy.evaluation_epsilon = algo.exploration.evaluation
        self.replay = Replay(-(-algo.replay_size // comm.size))
        self.target = policy.frozen()
        self._window = algo.sequence_length if policy.memory else 1
        self._seen, self._owed = 0, 0.0

    def _learn(self, rollout: Rollout, steps: int) -> dict[str, float]:
        algo, total = self.algo, self.comm.all_reduce_sum
        self.replay.add(rollout.batch)
        rows = int(total(np.array([len(rollout.batch)], np.float64))[0])
        self._seen += rows
        if rows:
            self.policy.observe_inputs(rollout.batch, total)
        if self._seen < algo.warmup:
            return {}
        self._owed += rows * algo.replay_ratio / algo.minibatch_size
        if self._owed < 1:
            return {}
        if not self.policy.value_normaliser.count:
            self.policy.observe_targets(self._first_targets(), total)
        rng, lr = self.rng(steps), value_at(algo.lr, steps)
        means, targets = Means("td_loss", "q_values"), [np.zeros(0)]
        while self._owed >= 1:
            self._owed -= 1
            if self.step.count % algo.target_every == 0:
                self.target.load_state_dict(self.policy.state_dict())
            parts = self._draw(rng, value_at(algo.importance_exponent, steps))
            self.step(parts, lambda part: self._loss(*part, means, targets), lr)
        self.policy.observe_targets(np.concatenate(targets), total)
        return means.result(self.comm) | {"learning_rate": lr, "grad_norm": self.step.norm}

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

    def _loss(self, starts: Array, weights: Array, means: Means, seen: list[Array]) -> Tensor:
        policy, algo = self.policy, self.algo
        batch, window, outputs, targets = self.replayed(starts)
        taken = tensor(batch["action"], policy.device)
        q = outputs.logits.gather(1, taken[:, None])[:, 0]
        centre, spread = policy.value_normaliser.units()
        error = q - tensor(((targets - centre) / spread).astype(np.float32), policy.device)
        loss = 0.5 * error.square()

        means.add(loss, centre + spread * q)
        seen.append(targets)
        mean_error = np.bincount(window, error.detach().abs().cpu().numpy()) / np.bincount(window)
        priorities = np.clip(np.nan_to_num(mean_error), *_ERROR_RANGE) ** algo.priority_exponent
        self.replay.priorities.set(starts, priorities)
        self.replay.top_priority = max(self.replay.top_priority, float(priorities.max()))
        return self.with_extra_loss(loss * tensor(weights[window], policy.device), batch, outputs)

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
        if self.policy.memory:
            place = np.cumsum(path >= 0).reshape(path.shape)[window, step] - 1
            later = place + columns["t"][last] - columns["t"][rows]
            unrolled = self._unroll(self.policy, path)
            outputs = Outputs(unrolled.features[place], unrolled.logits[place], None, None)
            with torch.no_grad():
                judge, chooser = (
                    self._unroll(self.target, path).logits[later],
                    unrolled.logits[later],
                )
        else:
            outputs = self.policy(batch)
            with torch.no_grad():
                judge = self.target(ahead).logits
                chooser = self.policy(ahead, value=False).logits if algo.double else judge
        best = next_values(
            (chooser if algo.double else judge).cpu().numpy(), judge.cpu().numpy(), mask_of(ahead)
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
                _, warmed = network.features(
                    Batch(table, earlier[earlier >= 0]), lengths[lengths > 0]
                )
            assert warmed is not None
            state[np.flatnonzero(lengths)] = warmed
        outputs: Outputs = network(
            Batch(table, path[path >= 0]), (path >= 0).sum(axis=1), state=state
        )
        return outputs

    def restart(self, weights: dict[str, Array]) -> None:
        super().restart(weights)
        self.replay, self._seen, self._owed = Replay(self.replay.capacity), 0, 0.0

    def save(self) -> dict[str, Any]:
        return super().save() | {
            "target": weights_of(self.target),
            "replay": self.replay.save() if self.algo.save_replay else None,
            "seen": self._seen if self.algo.save_replay else 0,
            "owed": self._owed,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        set_weights(self.target, saved["target"])
        self._seen, self._owed = saved["seen"], saved["owed"]
        if saved["replay"]:
            # A ring cannot be resized in place, so it keeps its size whatever the number of ranks.
            self.replay = Replay(saved["replay"]["capacity"])
            like = Table({}, self.name, self.policy.spaces, self.policy.layout.info_columns)
            self.replay.restore(saved["replay"], like)

    def forget_open_rows(self) -> None:
        self.replay.forget_open_rows()
