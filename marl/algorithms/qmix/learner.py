"""VDN (Sunehag et al. 2018) and QMIX (Rashid et al. 2018), for teams whose members change."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.base import has_auxiliary_losses
from marl.algorithms.common.learner import Learner, LearnerContext
from marl.algorithms.common.replay import (
    ROWS_AT_ONCE,
    ReplayPace,
    n_step_returns,
    resampled,
    rounds,
)
from marl.algorithms.common.step import microbatches
from marl.algorithms.dqn.loss import greedy_actions, td_loss
from marl.algorithms.qmix.mixers import Mixer, MonotonicMixer
from marl.algorithms.qmix.settings import QMIX, TeamQLearning
from marl.algorithms.qmix.team_q import Drawn, TeamNetworks, TeamQ
from marl.algorithms.qmix.team_replay import TeamReplay
from marl.data.batch import Array, Batch
from marl.policies.inputs import mask_of
from marl.policies.policy import Policy, seeded
from marl.policies.serialization import set_weights, weights_of
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.settings.schedule import value_at


class TeamQLearner(Learner[TeamQLearning]):
    """Trains all of the algorithm's policies and one mixer, whichever teams they play in."""

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        self._seed, self._pace, self._has_mixer = context.seed, ReplayPace(), False
        self._mixer_class = MonotonicMixer if isinstance(self.algo, QMIX) else Mixer
        self.replay = TeamReplay(-(-self.algo.replay_size // self.comm.size))
        self.add_policy(self.name, self.policy)

    def add_policy(self, name: str, policy: Policy) -> None:
        super().add_policy(name, policy)
        policy.evaluation_epsilon = self.algo.exploration.evaluation
        self.replay.add_policy(name, policy)
        if self._has_mixer:
            self._join_networks(policy)

    def update_all(self, rollouts: Mapping[str, Rollout]) -> dict[str, float]:
        algo, all_reduce = self.algo, self.comm.all_reduce_sum
        fresh = self.replay.add([rollouts[name] for name in self.policies])
        counts = [fresh["decides"].sum(), *(len(rollouts[name].batch) for name in self.policies)]
        ticks, *rows = all_reduce(np.array(counts, np.float64)).tolist()
        if not (ticks and sum(rows)):
            return {}
        if not self._has_mixer:
            self._make_networks(max(self.comm.gather(self.replay.state_width)))
        for name in itertools.compress(self.policies, rows):
            self.policies[name].observe_inputs(rollouts[name].batch, all_reduce)
        self._observe_states(fresh)

        steps_per_row = ticks / sum(rows) * algo.replay_ratio / algo.minibatch_size
        steps = self._pace.take_steps(int(sum(rows)), algo.warmup, steps_per_row)
        lr = value_at(algo.lr, self.steps)
        # At first values have far to travel, so the target networks follow sooner.
        period = min(algo.target_every, max(2 ** self.step.count.bit_length() // 16, 8))
        for count in rounds(self.step.count, steps, period):
            untrained = not self.online.mixer.value_normaliser.count
            if untrained:
                self._guess_value()
            if untrained or self.step.count % period == 0:
                self.target.load_state_dict(self.online.state_dict())
            self._learn(count, lr, rollouts)
        return {"learning_rate": lr, "grad_norm": self.step.norm} if steps else {}

    def _learn(self, steps: int, lr: float, rollouts: Mapping[str, Rollout]) -> None:
        """Take gradient steps that share target networks, so their targets are found at once."""
        algo, replay, device = self.algo, self.replay, self.policy.device
        wanted = steps * len(self.comm.share(algo.minibatch_size))
        correction = value_at(algo.importance_exponent, self.steps)
        starts, _, importance = replay.records.draw(wanted, self._window, correction, self.rng)
        drawn = self.windows(starts)
        targets, weights = self.targets(drawn), importance[drawn.window]
        centre, spread = self._observe_targets(resampled(targets, weights, self.rng))
        target = tensor(((targets - centre) / spread).astype(np.float32), device)
        weight, found = tensor(weights, device), [target[:0]]
        team_q = TeamQ(self.online, replay, drawn, not algo.microbatch_size, self.step)

        def loss(part: slice) -> Tensor:
            utilities = team_q.utilities(part)
            q = team_q.values(
                part, utilities, {i: own.rows["action"] for i, own in utilities.items()}
            )
            found.append(q.detach())
            per_record = td_loss(q, target[part], weight[part])
            return (
                per_record + self._auxiliary_loss(rollouts)
                if has_auxiliary_losses(algo)
                else per_record
            )

        heads = replay.head_counts(drawn.records)
        bounds = np.linspace(0, len(targets), steps + 1).astype(int).tolist()
        for start, stop in itertools.pairwise(bounds):
            parts = microbatches(heads[start:stop], algo.microbatch_size)
            spans = (range(start, stop)[part] for part in parts)
            self.step((slice(span.start, span.stop) for span in spans), loss, lr)

        q = torch.cat(found)
        errors = (q - target).cpu().numpy()
        replay.records.renew_priorities(starts, drawn.window, errors, algo.priority_exponent)
        self.log(
            td_loss=td_loss(q, target, weight), q_values=weight * (centre + spread * q.double())
        )

    def windows(self, starts: Array) -> Drawn:
        """The records from each start on in which somebody decides. Without memory, just one."""
        algo, records, length = self.algo, self.replay.records, self._window
        if not len(starts):
            return Drawn(starts, starts, starts[:, None])
        paths = records.forward(starts, length + (algo.n_step if self._recurrent else 1))
        closed, decides = paths[:, 1 : length + 1] >= 0, self.replay.columns["decides"]
        window, step = np.nonzero(closed & decides[paths[:, :length]])
        earlier = records.backward(starts, algo.burn_in if self._recurrent else 0)
        return Drawn(paths[window, step], window, np.c_[earlier, paths])

    @torch.no_grad()
    def targets(self, drawn: Drawn) -> Array:
        """The team's n-step return, then the target networks' value of its best joint action.

        That is each member's own best, since a mixer is monotonic. One that waits keeps its last.
        With `double`, the online networks' value is taken if it is lower (Fujimoto et al. 2018).
        """
        algo, columns = self.algo, self.replay.columns
        if not len(drawn.records):
            return np.zeros(0)
        earned, last, discount = n_step_returns(
            drawn.records, columns, algo.gamma, algo.n_step, algo.stop_at_exploration
        )
        ahead, size = dataclasses.replace(drawn, records=last), algo.microbatch_size
        target = TeamQ(self.target, self.replay, ahead, not size)
        online = TeamQ(self.online, self.replay, ahead, not size) if algo.double else target
        heads, best = self.replay.head_counts(last), np.zeros(len(last))
        for part in microbatches(heads, None if target.is_prepared else size or ROWS_AT_ONCE):
            lagging = target.utilities(part)
            current, actions = online.utilities(part) if algo.double else lagging, {}
            for index, own in current.items():
                greedy = greedy_actions(own.q.cpu().numpy(), mask_of(own.rows))
                actions[index] = np.where(own.rows["decides"], greedy, own.rows["action"])
            best[part] = self.target.in_rewards(target.values(part, lagging, actions))
            if algo.double:
                own_value = self.online.in_rewards(online.values(part, current, actions))
                best[part] = best[part].clip(max=own_value)
        targets: Array = earned + discount * (heads > 0) * best
        return targets

    def _auxiliary_loss(self, rollouts: Mapping[str, Rollout]) -> Tensor | float:
        """A mean over fresh rows, which have the rewards and successors that members' rows lack."""
        total: Tensor | float = 0.0
        for name, policy in self.policies.items():
            fresh = rollouts[name].batch.shuffled(self.rng)
            if len(batch := fresh[: self.algo.microbatch_size or self.algo.minibatch_size]):
                none = torch.zeros(len(batch), device=policy.device)
                total += self.with_auxiliary_losses(none, batch, policy(batch), policy).mean()
        return total

    @property
    def _recurrent(self) -> bool:
        return any(policy.state_size for policy in self.policies.values())

    @property
    def _window(self) -> int:
        return self.algo.sequence_length if self._recurrent else 1

    def _make_networks(self, state_width: int) -> None:
        """Not at the start, since only the first records say whether the env has a state."""
        with seeded(self._seed):
            self.online = TeamNetworks(self._mixer_class(state_width).to(self.policy.device))
        self.target, self._has_mixer = self.online.empty_twin(), True
        self.step = self.gradient_step(self.online)
        for policy in self.policies.values():
            self._join_networks(policy)

    def _join_networks(self, policy: Policy) -> None:
        seed = self._seed + len(self.online.policies) + 1
        self.online.add_policy(policy, seed)
        self.target.add_policy(policy.frozen(), seed)
        self.step.track_parameters()

    def _observe_states(self, fresh: Batch) -> None:
        if width := self.online.mixer.state_width:
            states = fresh["state"] if self.replay.state_width == width else np.zeros((0, width))
            self.online.mixer.state_normaliser.observe(states, self.comm.all_reduce_sum)

    def _guess_value(self) -> None:
        columns, all_reduce = self.replay.columns, self.comm.all_reduce_sum
        reward, ends = (columns[name][columns["next"] >= 0] for name in ("reward", "terminated"))
        self.online.mixer.value_normaliser.guess(reward, ends, self.algo.gamma, all_reduce)

    def _observe_targets(self, targets: Array) -> tuple[float, float]:
        """Change the units of values to suit these. Returns the new (centre, spread)."""
        mixer, all_reduce = self.online.mixer, self.comm.all_reduce_sum
        units = mixer.value_normaliser
        # Before any reward there is no scale, and a change from none would wipe the mixer out.
        if units.count or all_reduce(np.array([np.abs(targets).sum()]))[0]:
            mixer.rescale(*units.observe(targets, all_reduce), self.online.policies)
        return units.units()

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"steps_due": self._pace.steps_due}
        if self.algo.save_replay:
            saved |= {"replay": self.replay.save(), "rows_seen": self._pace.rows_seen}
        if self._has_mixer:
            mixer = self.online.mixer
            saved |= {"mixer": weights_of(mixer), "mixer_class": type(mixer).__name__}
            saved |= {"state_width": mixer.state_width, "target": weights_of(self.target)}
            saved["step"] = self.step.state_dict()
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._pace.rows_seen, self._pace.steps_due = saved.get("rows_seen", 0), saved["steps_due"]
        if "replay" in saved:
            self.replay.restore(saved["replay"])
        if "mixer" in saved and saved["mixer_class"] != self._mixer_class.__name__:
            problem = f"its mixer starts afresh, since the saved one was a {saved['mixer_class']}"
            warnings.warn(f"{self.name!r} keeps its weights, but {problem}", stacklevel=1)
        elif "mixer" in saved:
            self._make_networks(saved["state_width"])
            set_weights(self.online.mixer, saved["mixer"])
            set_weights(self.target, saved["target"])
            self.step.load_state_dict(saved["step"])

    def forget_open_rows(self) -> None:
        self.replay.records.forget_open_rows()
