"""Soft actor-critic (Haarnoja et al. 2018a), with a tuned temperature (Haarnoja et al. 2018b)."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.base import has_auxiliary_losses
from marl.algorithms.common.central_critic import Critic
from marl.algorithms.common.learner import Learner, LearnerContext
from marl.algorithms.common.replay import LONGEST_ROUND, Replay, ReplayPace, n_step_returns
from marl.algorithms.common.windows import minibatches, unroll
from marl.algorithms.sac.loss import actor_loss, critic_loss, soft_value, temperature_loss
from marl.algorithms.sac.networks import Estimates, PreparedNetworks, Replayed, is_flat
from marl.algorithms.sac.policy import SquashedPolicy, squashed_sample
from marl.algorithms.sac.settings import SAC
from marl.data.batch import Array, Batch
from marl.errors import SettingsError
from marl.policies.network import Outputs
from marl.policies.normaliser import PopArt
from marl.policies.serialization import set_weights, weights_of
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.settings.schedule import value_at


class SACLearner(Learner[SAC]):
    """The actor, two Q heads and the temperature take each step together, on one minibatch."""

    policy: SquashedPolicy

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        policy, algo, reals = self.policy, self.algo, self.policy.spaces.action.reals
        self.critic = Critic(policy, algo.critic == "central", context.seed, heads=2, actions=reals)
        self.log_temperature = nn.Parameter(
            torch.tensor([math.log(algo.temperature)], device=policy.device)
        )
        temperature = nn.ParameterList([self.log_temperature])
        self.trained = nn.ModuleList([policy, self.critic, temperature])
        self.step = self.gradient_step(self.trained)
        self.target_policy, self.target_critic = policy.frozen(), self._copy_of_critic()
        self.replay = Replay(-(-algo.replay_size // self.comm.size))
        self.reward_units, self._pace = PopArt(), ReplayPace()
        self.entropy = reals * math.log(2)
        """The policy's mean entropy in the last update. At first, that of uniform actions."""
        self._window = algo.sequence_length if policy.state_size else 1
        self._history_kept = 0
        self._found: list[tuple[Tensor, Tensor, Tensor]] = []
        """For each microbatch of this update: Q-values, targets and log-densities."""
        self._temperature_unit = 1.0
        """Turns the temperature from the rewards' spread into the values' units."""

    def update(self, rollout: Rollout) -> dict[str, float]:
        algo, batch, all_reduce = self.algo, rollout.batch, self.comm.all_reduce_sum
        self.remember(rollout)
        if rows := self.count_rows(batch):
            self.observe_inputs(batch)
            self.reward_units.update(batch["reward"][:, None], all_reduce)
        steps = self._pace.take_steps(rows, algo.warmup, algo.replay_ratio / algo.minibatch_size)
        if not steps:
            return {}
        if not self.critic.value_normaliser.count:
            self._start_values()
        self._share_statistics()
        centre, spread = self.critic.value_normaliser.units()
        self._temperature_unit = self.reward_units.units()[1] / spread
        none = torch.zeros(0, device=self.policy.device)
        self._found, lr = [(none.view(2, 0), none, none)], value_at(algo.lr, self.steps)
        # A step on flat rows is so quick that a draw of its own would slow it noticeably.
        together = LONGEST_ROUND if is_flat(self.policy, self.critic) else 1
        for start in range(0, steps, together):
            self._learn(min(steps - start, together), lr)

        q, target, density = (torch.cat(part, dim=-1) for part in zip(*self._found, strict=True))
        self.log(td_loss=critic_loss(q, target) / 2, q_values=centre + spread * q.double())
        targets, log_density = torch.stack([target, density]).double().cpu().numpy()
        self._observe_targets(centre + spread * targets)
        summed, count = all_reduce(np.array([log_density.sum(), len(log_density)]))
        self.entropy = float(-summed / max(count, 1))
        return {
            "entropy": self.entropy,
            "temperature": self.log_temperature.exp().item() * self.reward_units.units()[1],
            "learning_rate": lr,
            "grad_norm": self.step.norm,
        }

    def _learn(self, steps: int, lr: float) -> None:
        wanted = steps * len(self.comm.share(self.algo.minibatch_size))
        starts, lengths, _ = self.replay.draw(wanted, self._window, 0.0, self.rng)
        loss: Any = None  # A rank with no rows steps too.
        if len(starts):
            drawn, networks = self.replayed(starts), (self.policy, self.critic, self.target_critic)
            at_once = not self.algo.microbatch_size
            prepared = PreparedNetworks.of(*networks, self.step, drawn) if at_once else None
            loss = functools.partial(self.loss, drawn, prepared)
        for parts in minibatches(lengths, steps, self.algo.microbatch_size):
            self.step(parts, loss, lr)
            torch._foreach_lerp_(self._lagging, self._leading, self.algo.target_rate)

    def replayed(self, starts: Array) -> Replayed:
        algo, table, reals = self.algo, self.replay.table, self.policy.spaces.action.reals
        paths = self.replay.forward(starts, self._window + algo.n_step)
        rows = paths[:, : self._window][paths[:, 1 : self._window + 1] >= 0]
        earned, last, discount = n_step_returns(rows, table.columns, algo.gamma, algo.n_step)
        batch, (centre, spread) = Batch(table, rows), self.critic.value_normaliser.units()
        arrays = (
            self.policy.to_unit(batch["action"]),
            ((earned + (discount - 1) * centre) / spread).astype(np.float32),
            discount.astype(np.float32),
            self.rng.standard_normal((len(rows), 2, reals), np.float32).swapaxes(0, 1),
        )
        tensors = (tensor(array, self.policy.device) for array in arrays)
        return Replayed(paths, batch, Batch(table, last), *tensors)

    def loss(
        self, drawn: Replayed, prepared: PreparedNetworks | None, part: tuple[slice, slice]
    ) -> Tensor:
        """The critic's, the actor's and the temperature's loss, summed for each row of a part."""
        rows, algo = part[1], self.algo
        found, outputs = (
            (prepared.estimates(rows), None) if prepared else self.estimates(drawn, *part)
        )
        temperature = math.exp(self.log_temperature.item()) * self._temperature_unit
        onward = soft_value(found.next_q, found.next_log_density + self.entropy, temperature)
        target = drawn.earned[rows].addcmul(drawn.discount[rows], onward)
        wanted_entropy = algo.target_entropy * drawn.action.shape[1]
        loss = (
            critic_loss(found.q, target)
            + actor_loss(found.own_q, found.log_density, temperature)
            + temperature_loss(self.log_temperature, found.log_density, wanted_entropy)
        )
        self._found.append((found.q.detach(), target, found.log_density.detach()))
        if not has_auxiliary_losses(algo):
            return loss
        batch = drawn.batch[rows]
        return self.with_auxiliary_losses(loss, batch, outputs or self.policy(batch))

    def estimates(self, drawn: Replayed, windows: slice, rows: slice) -> tuple[Estimates, Outputs]:
        """What the networks give for these rows, and the policy's outputs for them."""
        critic, target_critic = self.critic, self.target_critic
        batch, ahead, (next_noise, noise) = (
            drawn.batch[rows],
            drawn.ahead[rows],
            drawn.noise[:, rows],
        )
        outputs, next_outputs = self._outputs(drawn.paths[windows], batch, ahead)
        with torch.no_grad():
            next_action, next_log_density = squashed_sample(next_outputs.logits, next_noise)
            next_q = target_critic(target_critic.inputs(next_outputs.features, ahead), next_action)
        inputs = critic.inputs(outputs.features, batch)
        action, log_density = squashed_sample(outputs.logits, noise)
        q, own_q = critic(inputs, drawn.action[rows]), critic(inputs.detach(), action, frozen=True)
        return Estimates(q, own_q, log_density, next_q, next_log_density), outputs

    def _outputs(self, paths: Array, batch: Batch, ahead: Batch) -> tuple[Outputs, Outputs]:
        """The rows' outputs; and ahead, the target policy's features with the policy's logits."""
        policy, target, burn_in = self.policy, self.target_policy, self.algo.burn_in
        if not policy.state_size:
            outputs = policy(batch)
            with torch.no_grad():
                next_outputs = policy(ahead)
                if outputs.features.requires_grad:  # Otherwise the target policy's are the same.
                    next_outputs = Outputs(target(ahead).features, next_outputs.logits)
            return outputs, next_outputs
        is_row = paths[:, 1 : self._window + 1] >= 0
        place = np.cumsum(paths >= 0).reshape(paths.shape)[:, : self._window][is_row] - 1
        later, unrolled = (
            place + ahead["t"] - batch["t"],
            unroll(policy, self.replay, paths, burn_in),
        )
        with torch.no_grad():
            features = unroll(target, self.replay, paths, burn_in).features[later]
        extras = {name: values[place] for name, values in unrolled.extras.items()}
        outputs = Outputs(unrolled.features[place], unrolled.logits[place], extras=extras)
        return outputs, Outputs(features, unrolled.logits[later].detach())

    def _start_values(self) -> None:
        """Start every value at the constant that fits the replay best, and set their units."""
        columns, units = self.replay.table.columns, self.critic.value_normaliser
        rows, all_reduce = np.flatnonzero(columns["next"] >= 0), self.comm.all_reduce_sum
        units.guess(
            columns["reward"][rows], columns["terminated"][rows], self.algo.gamma, all_reduce
        )
        self.target_critic.value_normaliser.load_state_dict(units.state_dict())
        earned, _, discount = n_step_returns(rows, columns, self.algo.gamma, self.algo.n_step)
        self._observe_targets(earned + discount * units.units()[0])

    def _observe_targets(self, targets: Array) -> None:
        for critic in (self.critic, self.target_critic):
            critic.observe_targets(targets, self.comm.all_reduce_sum)

    def _copy_of_critic(self) -> Critic:
        shared = [self.critic.team.history] if self.critic.team else []
        twin = copy.deepcopy(self.critic, {id(part): part for part in shared})
        return twin.requires_grad_(False)

    def _share_statistics(self) -> None:
        """Give the target networks the current input statistics. Only their weights lag."""
        self._lagging, self._leading = [], []
        for target, own in ((self.target_policy, self.policy), (self.target_critic, self.critic)):
            for lagging, leading in zip(target.buffers(), own.buffers(), strict=True):
                lagging.copy_(leading)
            self._lagging += [weight.detach() for weight in target.parameters()]
            self._leading += [weight.detach() for weight in own.parameters()]

    def remember(self, rollout: Rollout) -> None:
        self.replay.add(rollout.batch)
        if not ((team := self.critic.team) and rollout.team):
            return
        if team.take_in(rollout.team, self.comm):
            self._track_new_layers()
        if len(team.history) > 2 * self._history_kept:  # Rarely, as it copies all that stays.
            in_ring = self.replay.table.columns.get("record", np.zeros(0, np.int64))
            team.history.keep(np.r_[in_ring, rollout.team.awaited])
            self._history_kept = len(team.history)

    def _track_new_layers(self) -> None:
        self.critic.follow(self.policy)
        self.step.track_parameters()
        lagging, self.target_critic = self.target_critic.state_dict(), self._copy_of_critic()
        self.target_critic.load_state_dict(lagging, strict=False)

    def state_dict(self) -> dict[str, Any]:
        saves = self.algo.save_replay
        return {
            "step": self.step.state_dict(),
            "critic": self.critic.save(with_history=saves),
            "lagging": [weights_of(self.target_policy), weights_of(self.target_critic)],
            "log_temperature": self.log_temperature.item(),
            "entropy": self.entropy,
            "reward_units": weights_of(self.reward_units),
            "replay": self.replay.save() if saves else None,
            "seen": self._pace.rows_seen if saves else 0,
            "owed": self._pace.steps_due,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if (saved["critic"]["team"] is None) != (self.critic.team is None):
            raise SettingsError(
                f"a resume keeps the critics of {self.name!r}, so it cannot change them to "
                f"{self.algo.critic!r}; start a new run with start_from="
            )
        self.critic.restore(saved["critic"])
        self._track_new_layers()
        self.step.load_state_dict(saved["step"])
        set_weights(self.target_policy, saved["lagging"][0])
        set_weights(self.target_critic, saved["lagging"][1])
        set_weights(self.reward_units, saved["reward_units"])
        self.log_temperature.data.fill_(saved["log_temperature"])
        self.entropy = saved["entropy"]
        self._pace.rows_seen, self._pace.steps_due = saved["seen"], saved["owed"]
        if saved["replay"]:
            self.replay = Replay.restored(saved["replay"], self.name, self.policy)

    def forget_open_rows(self) -> None:
        self.replay.forget_open_rows()
        if self.critic.team:
            shift = self.critic.team.history.renumber()
            if "record" in self.replay.table.columns:
                self.replay.table.columns["record"] += shift
