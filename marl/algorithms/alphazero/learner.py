"""AlphaZero: act by search, and fit the policy and the value to what the search found."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from marl.algorithms.alphazero.settings import AlphaZero
from marl.algorithms.common.learner import Learner, LearnerContext
from marl.algorithms.common.losses import squared_error
from marl.algorithms.common.replay import Replay, ReplayPace
from marl.algorithms.common.step import parts_of
from marl.data.batch import Array, Batch, with_columns
from marl.data.observations import Observations
from marl.policies.policy import Policy
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.search.actor import Search
from marl.settings.schedule import value_at


class TrainingSearch(Search):
    """Explores, and leaves its findings in the rows."""

    def __init__(self, policy: Policy, algo: AlphaZero) -> None:
        super().__init__(policy, algo.simulations)
        self.needs_infos = policy.needs_infos
        self._value_scale, self._prior_weight = algo.value_scale, algo.prior_weight

    def inputs(self, seen: Observations) -> dict[str, Array]:
        return super().inputs(seen) | self.policy.layout.read(seen)

    def decide(
        self, seen: Observations, rng: np.random.Generator, greedy: bool
    ) -> dict[str, Array]:
        found = self._search(seen, rng, greedy)
        draws = rng.random(found.policy.shape)
        random_move = (draws if seen.mask is None else draws + seen.mask).argmax(axis=1)
        move = np.where(rng.random(len(seen)) < seen.epsilon, random_move, found.move)
        played = np.arange(len(seen)), move
        assert seen.history is not None
        return {
            "action": move,
            "ply": seen.history.lengths[seen.world],
            "search_policy": found.policy,
            "search_value": (found.policy * found.q).sum(axis=1),
            "search_onward": found.onward[played],
            # What follows a move says as much about this position as the search liked the move.
            "search_link": found.link[played] * found.policy[played] / found.policy.max(axis=1),
        }


class AlphaZeroLearner(Learner[AlphaZero]):
    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        self.step = self.gradient_step(self.policy)
        self.replay = Replay(-(-self.algo.replay_size // self.comm.size))
        self._pace = ReplayPace()

    def update(self, rollout: Rollout) -> dict[str, float]:
        algo, batch = self.algo, rollout.batch
        rows = self.count_rows(batch)
        if not rows:
            return {}
        targets = _value_targets(batch, algo.td_lambda)
        self.replay.add(with_columns(batch, value_target=targets))
        self.observe_inputs(batch)
        # Before the steps: until a search first reaches an end, the targets have no spread at all.
        self.policy.observe_targets(targets, self.comm.all_reduce_sum)
        lr, share = value_at(algo.lr, self.steps), len(self.comm.share(algo.minibatch_size))
        for _ in range(self._pace.take_steps(rows, 0, algo.replay_ratio / algo.minibatch_size)):
            held = self.replay.priorities  # 1 for each row, so the draw is uniform.
            drawn = held.draw(share, self.rng) if held.total and share else np.zeros(0, np.int64)
            parts = parts_of(Batch(self.replay.table, drawn), algo.microbatch_size)
            self.step(parts, lambda part: self._loss(part[0]), lr)
        return {"learning_rate": lr, "grad_norm": self.step.norm}

    def _loss(self, batch: Batch) -> Tensor:
        policy, device = self.policy, self.policy.device
        outputs = policy(batch)
        values, log_chances = outputs.value, policy.distribution(batch, outputs).log_p
        policy_loss = -(tensor(batch["search_policy"], device) * log_chances).sum(dim=1)
        centre, spread = policy.value_normaliser.units()
        target = ((batch["value_target"] - centre) / spread).astype(np.float32)
        assert values is not None, "the search has used them"
        value_loss = 0.5 * squared_error(values, tensor(target, device))
        entropy = -(log_chances.detach().exp() * log_chances.detach()).sum(dim=1)
        self.log(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        return self.with_auxiliary_losses(policy_loss + value_loss, batch, outputs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step.state_dict(),
            "replay": self.replay.save(),
            "due": self._pace.steps_due,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.step.load_state_dict(saved["step"])
        self._pace.steps_due = saved["due"]
        self.replay = Replay.restored(saved["replay"], self.name, self.policy)

    def forget_open_rows(self) -> None:
        self.replay.forget_open_rows()


def _value_targets(batch: Batch, td_lambda: float) -> Array:
    """Along each game, whoever moved: a row is followed by the next ply's, if that is here."""
    if not len(batch):
        return np.zeros(0)
    places = np.stack([batch["ply"], batch["episode"], batch["world"]])
    order = np.lexsort(places)
    followed = np.r_[(np.diff(places[:, order]).T == (1, 0, 0)).all(axis=1), False]
    value, onward, link = (batch[f"search_{name}"][order] for name in ("value", "onward", "link"))
    targets = np.empty(len(batch))
    targets[order] = search_returns(value, onward, td_lambda * link * followed)
    return targets


def search_returns(value: Array, onward: Array, weight: Array) -> Array:
    """G[t] = value[t] + weight[t] * (G[t + 1] - onward[t]), over the plies of games end to end.

    `value` is the search's at ply t, and `onward` what it expected of the next. The later searches
    know better, and their surprise is passed back, as in tree backup (Precup et al. 2000).
    `weight` is 0 on a game's last ply, and negative where the turn passes to an opponent.
    """
    returns, later = np.zeros(len(value)), 0.0
    plies = zip(value.tolist(), onward.tolist(), weight.tolist(), strict=True)
    for ply, (own, expected, share) in reversed(list(enumerate(plies))):
        returns[ply] = later = own + share * (later - expected)
    return returns
