"""Soft actor-critic (Haarnoja et al. 2018a), with a tuned temperature (Haarnoja et al. 2018b)."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.common import losses
from marl.algorithms.common.central_critic import Critic
from marl.algorithms.common.learner import Learner, LearnerContext
from marl.algorithms.common.minibatches import microbatches
from marl.algorithms.common.replay import LONGEST_ROUND, Replay, ReplayPace
from marl.algorithms.common.windows import rows_of, unroll
from marl.algorithms.sac.fused import FusedSoftLoss, SoftTerms, can_fuse
from marl.algorithms.sac.policy import SquashedPolicy, squashed_sample
from marl.algorithms.sac.settings import SAC
from marl.data.batch import Array, Batch
from marl.errors import SettingsError
from marl.policies.network import Outputs
from marl.policies.normaliser import PopArt
from marl.policies.serialization import set_weights, weights_of
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.settings.own_code import is_built_in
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
        self._found: list[Array] = []
        """Normalised targets, and log-densities of the policy's actions, in this update."""

    def update(self, rollout: Rollout) -> dict[str, float]:
        algo, batch, total = self.algo, rollout.batch, self.comm.all_reduce_sum
        self.remember(rollout)
        if rows := self.count_rows(batch):
            self.observe_inputs(batch)
            self.reward_units.update(batch["reward"][:, None], total)
        steps = self._pace.take_steps(rows, algo.warmup, algo.replay_ratio / algo.minibatch_size)
        if not steps:
            return {}
        if not self.critic.value_normaliser.count:
            self._start_values()
        self._share_statistics()
        self._found = [np.zeros((2, 0))]
        lr, own_code = value_at(algo.lr, self.steps), algo.extra_loss or not is_built_in(algo)
        if (
            not own_code
            and is_built_in(self)
            and can_fuse(self.policy, self.critic, algo.microbatch_size)
        ):
            for start in range(0, steps, LONGEST_ROUND):
                self._compiled_steps(min(steps - start, LONGEST_ROUND), lr)
        else:
            for _ in range(steps):
                starts, lengths = self._draw(1)
                parts = [starts[part] for part in microbatches(lengths, algo.microbatch_size)]
                self.step(parts, self.loss, lr)
                self._move_targets()

        targets, log_density = np.concatenate(self._found, axis=1)
        centre, spread = self.critic.value_normaliser.units()
        self._observe_targets(centre + spread * targets)
        summed, count = total(np.array([log_density.sum(), len(log_density)]))
        self.entropy = float(-summed / max(count, 1))
        return {
            "entropy": self.entropy,
            "temperature": self.log_temperature.exp().item() * self.reward_units.units()[1],
            "learning_rate": lr,
            "grad_norm": self.step.norm,
        }

    def loss(self, starts: Array) -> Tensor:
        """Of each row in the windows from these starts: the critic's, actor's and temperature's."""
        critic, device = self.critic, self.policy.device
        batch, ahead, outputs, next_outputs, terms = self._replayed(starts)
        noise = tensor(terms.noise, device)
        temperature = self.log_temperature.detach().exp() * terms.temperature_unit
        with torch.no_grad():
            next_action, next_log_density = squashed_sample(next_outputs.logits, noise[:, 0])
            next_inputs = self.target_critic.inputs(next_outputs.features, ahead)
            next_q = self.target_critic(next_inputs, next_action)
            onward = losses.soft_value(next_q, next_log_density + self.entropy, temperature)
            target = tensor(terms.earned, device) + tensor(terms.discount, device) * onward
        inputs = critic.inputs(outputs.features, batch)
        q = critic(inputs, tensor(terms.action, device))
        td_loss = losses.squared_error(q, target).sum(dim=0)

        action, log_density = squashed_sample(outputs.logits, noise[:, 1])
        # The actor's loss must not train the critic.
        critic.heads.requires_grad_(False)
        policy_loss = -losses.soft_value(critic(inputs.detach(), action), log_density, temperature)
        critic.heads.requires_grad_(True)
        tuning = losses.temperature_loss(self.log_temperature, log_density, terms.target_entropy)

        centre, spread = critic.value_normaliser.units()
        self.log(td_loss=td_loss / 2, q_values=centre + spread * q.double())
        self._found.append(torch.stack([target, log_density.detach()]).cpu().numpy())
        return self.with_auxiliary_losses(td_loss + policy_loss + tuning, batch, outputs)

    def _replayed(self, starts: Array) -> tuple[Batch, Batch, Outputs, Outputs, SoftTerms]:
        """The windows' rows, those that they bootstrap from, and the outputs for both.

        The second outputs have the policy's logits and the target policy's features.
        """
        algo, policy, target = self.algo, self.policy, self.target_policy
        path = self.replay.forward(starts, self._window + algo.n_step)
        window, step = np.nonzero(path[:, 1 : self._window + 1] >= 0)
        batch, ahead, terms = self._terms(path[window, step])
        if policy.state_size:
            place = np.cumsum(path >= 0).reshape(path.shape)[window, step] - 1
            later = place + ahead["t"] - batch["t"]
            unrolled = unroll(policy, self.replay, path, algo.burn_in)
            outputs, logits = rows_of(unrolled, place), unrolled.logits[later].detach()
            with torch.no_grad():
                features = unroll(target, self.replay, path, algo.burn_in).features[later]
        else:
            outputs = policy(batch)
            with torch.no_grad():
                features, logits = target(ahead).features, policy(ahead).logits
        return batch, ahead, outputs, Outputs(features, logits), terms

    def _terms(self, rows: Array) -> tuple[Batch, Batch, SoftTerms]:
        earned, last, discount = self._n_step_returns(rows)
        batch, reals = Batch(self.replay.table, rows), self.policy.spaces.action.reals
        centre, spread = self.critic.value_normaliser.units()
        terms = SoftTerms(
            action=self.policy.to_unit(batch["action"]),
            earned=((earned + (discount - 1) * centre) / spread).astype(np.float32),
            discount=discount.astype(np.float32),
            noise=self.rng.standard_normal((len(rows), 2, reals), np.float32),
            temperature_unit=self.reward_units.units()[1] / spread,
            entropy=self.entropy,
            target_entropy=self.algo.target_entropy * reals,
        )
        return batch, Batch(self.replay.table, last), terms

    def _compiled_steps(self, steps: int, lr: float) -> None:
        starts, _ = self._draw(steps)
        compiled = None
        if len(starts):
            compiled = FusedSoftLoss(self.trained, self.target_critic, *self._terms(starts))
        centre, spread = self.critic.value_normaliser.units()
        for rows in np.array_split(np.arange(len(starts)), steps):
            error = 0.0
            if compiled and len(rows):
                error, q, found = compiled.gradient(rows, self.step.buffer)
                self._found.append(found)
                self._means.add_sum("td_loss", error / 2, len(rows))
                self._means.add_sum("q_values", centre * len(rows) + spread * q, len(rows))
            else:
                self.step.buffer[:] = 0
            self.step.finish(error, len(rows), lr)
            self._move_targets()

    def _draw(self, steps: int) -> tuple[Array, Array]:
        """Where this rank's windows for these steps start, and their lengths."""
        wanted = steps * len(self.comm.share(self.algo.minibatch_size))
        starts, lengths, _ = self.replay.draw(wanted, self._window, 0.0, self.rng)
        return starts, lengths

    def _n_step_returns(self, rows: Array) -> tuple[Array, Array, Array]:
        links = (self.replay.table.columns[name] for name in ("reward", "next", "terminated"))
        reward, following, terminated = links
        return losses.n_step_returns(
            rows, reward, following, terminated, self.algo.gamma, self.algo.n_step
        )

    def _start_values(self) -> None:
        """At the constant that fits the ring best, in the units of the targets that this gives."""
        columns, units = self.replay.table.columns, self.critic.value_normaliser
        rows, total = np.flatnonzero(columns["next"] >= 0), self.comm.all_reduce_sum
        units.guess(columns["reward"][rows], columns["terminated"][rows], self.algo.gamma, total)
        self.target_critic.value_normaliser.load_state_dict(units.state_dict())
        earned, _, discount = self._n_step_returns(rows)
        self._observe_targets(earned + discount * units.units()[0])

    def _observe_targets(self, targets: Array) -> None:
        for critic in (self.critic, self.target_critic):
            critic.observe_targets(targets, self.comm.all_reduce_sum)

    def _copy_of_critic(self) -> Critic:
        shared = [self.critic.team.history] if self.critic.team else []
        twin = copy.deepcopy(self.critic, {id(part): part for part in shared})
        return twin.requires_grad_(False)

    def _share_statistics(self) -> None:
        """The targets standardise their inputs as their sources do. Only weights lag."""
        self._lagging, self._leading = [], []
        for target, own in ((self.target_policy, self.policy), (self.target_critic, self.critic)):
            for lagging, leading in zip(target.buffers(), own.buffers(), strict=True):
                lagging.copy_(leading)
            self._lagging += [weight.detach() for weight in target.parameters()]
            self._leading += [weight.detach() for weight in own.parameters()]

    def _move_targets(self) -> None:
        torch._foreach_lerp_(self._lagging, self._leading, self.algo.target_rate)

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
