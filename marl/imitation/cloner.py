"""Behaviour cloning: fits a policy to recorded actions, and its critic to their returns."""

import copy
import itertools
import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from marl.algorithms.base import Algorithm
from marl.algorithms.common.learner import Learner, LearnerContext, Means, at_legal_actions
from marl.algorithms.common.losses import advantages, squared_error
from marl.algorithms.common.prepared import PreparedPolicy
from marl.algorithms.common.step import Part, parts_of, slices
from marl.data.batch import Array, Batch, table_of, with_columns
from marl.distributed.communicator import Communicator
from marl.errors import TrainingError
from marl.imitation.data_set import Selection, count_decisions
from marl.imitation.settings import ImitationSettings
from marl.imitation.windows import Windows
from marl.policies.distribution import Distribution
from marl.policies.network import Outputs
from marl.policies.policy import Policy
from marl.policies.targets import suggested_targets
from marl.policies.tensors import tensor

_DEFAULT_STEPS = 2_000_000
_COPIES = 3
"""Copies of a window's rows in memory at the peak: as read, joined and standardised."""
_FORWARD_ROWS = 2048
_SAMPLE_ROWS = 32_768
"""Enough to standardise the inputs by."""
_ROWS_PER_TESTED_ROW = 5
"""Rows to fit between two tests. A test then takes under a tenth of the time."""
_FEWEST_STEPS_PER_TEST = 25
_FEWEST_STEPS_PER_VALUATION = 100
"""The returns and the memory's states of a small window are not renewed at every pass."""
_PATIENCE = 1000
"""Gradient steps without progress on the held-out games, after which the rate starts to fall."""
_COOLING_SHARE = 0.4
"""The share of all steps in which the learning rate falls."""
_PROGRESS = 0.005
"""The least fall of the held-out loss, in nats, that counts as progress."""
_NARROWEST = math.log(0.05)
"""The lowest log std. A bot is exact, but fine-tuning needs some noise to learn from."""
_CLOSE = 0.1
"""A real number agrees within this distance. Both are in units of half the space's width."""


class Cloner(Learner[Algorithm]):
    def __init__(
        self,
        name: str,
        policy: Policy,
        settings: ImitationSettings,
        fitted: list[Selection],
        held_out: list[Selection],
    ) -> None:
        algo = Algorithm(gamma=settings.gamma, sequence_length=settings.sequence_length)
        super().__init__(LearnerContext(name, policy, algo, Communicator(), settings.seed))
        self._settings, self.step = settings, self.gradient_step(policy)
        room = settings.memory * 2**20 // _COPIES
        self._fitted = Windows(fitted, policy, room * 3 // 4, settings.skip_illegal)
        tested = held_out or fitted
        self._held_out = Windows(tested, policy, room // 4, settings.skip_illegal)
        self._rows, self._tested_rows = count_decisions(fitted), count_decisions(tested)
        self.sizes = {"decisions": self._rows, "held_out_decisions": count_decisions(held_out)}
        self.target = settings.steps or max(_DEFAULT_STEPS, self._rows)
        """The decisions at which it stops. This falls when the held-out games stop improving."""
        self._test_every = max(
            min(_ROWS_PER_TESTED_ROW * self._tested_rows, self.target // 4),
            _FEWEST_STEPS_PER_TEST * settings.batch_size,
        )
        self.best: dict[str, float] = {}
        """The test of the weights that the policy is left with."""
        self._prepared: PreparedPolicy | None = None

    def fit(self) -> Iterator[dict[str, float] | None]:
        """Yields after each gradient step: a test of the held-out games, if one was due."""
        weights, lowest, mark, marked_at, tested_at = None, math.inf, math.inf, 0, 0
        # In a map, so that no name keeps a window in memory while the next one loads.
        passes = (map(self._steps_on, self._fitted(self.rng)) for _ in itertools.count())
        for lr in itertools.chain.from_iterable(itertools.chain.from_iterable(passes)):
            if self.steps < min(tested_at + self._test_every, self.target):
                yield None
                continue
            test, tested_at = self._test(), self.steps
            # As in training, but a critic that is worse than none does not stop the fit.
            explained = max(test.get("explained_variance", 0), 0)
            loss = test["held_out_loss"] - 0.5 * self._settings.value_coef * explained
            if loss < lowest:
                lowest, self.best, weights = loss, test, copy.deepcopy(self.policy.state_dict())
            if loss < mark - _PROGRESS:
                mark, marked_at = loss, self.step.count
            elif self.step.count - marked_at >= max(_PATIENCE, marked_at // 2):
                # Never before every row has been seen.
                soon = max(round(self.steps / (1 - _COOLING_SHARE)), self._rows)
                self.target = min(self.target, soon)
            means, self._means = self._means, Means()
            yield test | means.result(self.comm) | {"learning_rate": lr}
            if self.steps >= self.target:
                break
        if weights is None:
            raise TrainingError(f"the loss of {self.name!r} on the held-out games is not finite")
        self.policy.load_state_dict(weights)
        self._prepared = None

    def _steps_on(self, window: Batch) -> Iterator[float]:
        """One pass, or no end of them if it holds all rows. Yields each step's learning rate."""
        policy, settings, valued_at = self.policy, self._settings, -math.inf
        if not self.step.count:
            self._before_first_step(window)
        window = at_legal_actions(self, window)
        self._prepared = PreparedPolicy.of(self, self.step, window)
        for _ in itertools.count() if len(window) == self._rows else range(1):
            if self.step.count - valued_at >= _FEWEST_STEPS_PER_VALUATION:
                batch, valued_at = self._with_targets(window), self.step.count
            for parts in map(list, self.minibatches(batch, settings.batch_size)):
                lr = settings.lr * min((1 - self.steps / self.target) / _COOLING_SHARE, 1)
                if not policy.training:
                    policy.train()
                self.step(parts, self._loss, lr)
                self.steps += sum(len(rows) for rows, _ in parts)
                if policy.log_std is not None:
                    policy.log_std.data.clamp_(min=_NARROWEST)
                yield lr
        self._prepared = None

    def _before_first_step(self, window: Batch) -> None:
        """Set the normalisers of the inputs and the returns, and warn of unfit targets."""
        sample = window[self.rng.permutation(len(window))[:_SAMPLE_ROWS]]
        self.observe_inputs(sample)
        self.policy.value_normaliser.guess(
            sample["reward"], sample["terminated"], self.algo.gamma, self.comm.all_reduce_sum
        )
        if advice := suggested_targets(self.policy, sample["obs"]):
            warnings.warn(advice, stacklevel=1)
        if count := np.count_nonzero(window["named_nobody"]):
            warnings.warn(
                f"in {count:,} of {len(window):,} decisions the player's target is an empty place "
                f"of the list, which a network cannot name, so {self.name!r} learns to name an "
                'item there. If that place means "nobody", give the list an item for it',
                stacklevel=1,
            )

    def _with_targets(self, window: Batch) -> Batch:
        for _ in self._unrolled(window) if self.policy.state_size else ():
            pass
        returns = self._returns(window)
        self.policy.observe_targets(returns, self.comm.all_reduce_sum)
        centre, spread = self.policy.value_normaliser.units()
        return with_columns(window, target=((returns - centre) / spread).astype(np.float32))

    def _loss(self, part: Part) -> Tensor:
        batch, lengths = part
        outputs = self._prepared(batch)[0] if self._prepared else self.policy(batch, lengths)
        distribution = (self._prepared or self.policy).distribution(batch, outputs)
        loss = self._action_loss(distribution, batch)
        self.log(policy_loss=loss)
        if self._settings.smoothing:
            loss = loss.add(distribution.log_barrier(), alpha=self._settings.smoothing)
        if outputs.value is None:
            return loss
        error = squared_error(outputs.value, tensor(batch["target"], loss.device))
        return loss.add(error, alpha=0.5 * self._settings.value_coef)

    def _action_loss(self, distribution: Distribution, batch: Batch) -> Tensor:
        """-log p of the recorded actions."""
        loss = -distribution.log_prob_and_entropy(batch["action"])[0]
        if self._settings.skip_illegal:
            return loss.masked_fill(tensor(batch["illegal"], loss.device), 0.0)
        return loss

    @torch.no_grad()
    def _unrolled(self, window: Batch) -> Iterator[tuple[Batch, Outputs]]:
        """The outputs of all rows. A memory runs from each life's birth, and fills in "state"."""
        policy, columns = self.policy.eval(), table_of(window)[0].columns
        if not policy.state_size:
            yield from ((rows, policy(rows)) for rows, _ in parts_of(window, _FORWARD_ROWS))
            return
        sequences = window.sequences(self.algo.sequence_length)
        first = sequences.batch[sequences.offsets]["t"]
        order = np.argsort(first, kind="stable")
        for together in np.split(order, np.flatnonzero(np.diff(first[order])) + 1):
            for rows, lengths in parts_of(sequences[together], _FORWARD_ROWS):
                assert lengths is not None
                outputs, last = policy(rows, lengths), table_of(rows)[1][lengths.cumsum() - 1]
                columns["state"][last + 1] = outputs.state.cpu().numpy()
                yield rows, outputs

    @torch.no_grad()
    def _returns(self, window: Batch) -> Array:
        """Discounted to the life's end. One that was cut short goes on at the critic's value."""
        (table, rows), policy = table_of(window), self.policy.eval()
        reward, following, terminated = (table.columns[x] for x in ("reward", "next", "terminated"))
        finals = np.flatnonzero(following < 0)
        finals, value = finals[~terminated[finals - 1]], np.zeros(len(table))
        centre, spread = policy.value_normaliser.units()
        for part in slices(len(finals), _FORWARD_ROWS):
            if (values := policy(Batch(table, finals[part])).value) is not None:
                value[finals[part]] = centre + spread * values.cpu().numpy()
        returns: Array = advantages(reward, value, following, terminated, self.algo.gamma, 1.0)
        return returns[rows]

    @torch.no_grad()
    def _test(self) -> dict[str, float]:
        policy, sums, returns, errors = self.policy, np.zeros(3), [], []
        centre, spread = policy.value_normaliser.units()
        for window in self._held_out():
            table, index = table_of(window)
            values = np.full(len(table), np.nan)
            for rows, outputs in self._unrolled(window):
                distribution = policy.distribution(rows, outputs)
                loss, legal = self._action_loss(distribution, rows), ~rows["illegal"]
                agrees = self._agrees(distribution.mode(), rows["action"]) & ~rows["named_nobody"]
                sums += legal.sum(), agrees[legal].sum(), loss.sum().item()
                if outputs.value is not None:
                    values[table_of(rows)[1]] = centre + spread * outputs.value.cpu().numpy()
            returns.append(self._returns(window))
            errors.append(returns[-1] - values[index])
        test = dict(zip(("agreement", "held_out_loss"), sums[1:] / max(sums[0], 1), strict=True))
        if self._settings.skip_illegal:
            test["illegal"] = 1 - sums[0] / self._tested_rows
        variance, error = np.concatenate(returns).var(), np.square(np.concatenate(errors)).mean()
        if variance > 1e-24 and np.isfinite(error):
            test["explained_variance"] = 1 - error / variance
        return {name: float(value) for name, value in test.items()}

    def _agrees(self, chosen: Array, recorded: Array) -> Array:
        codec = self.policy.spaces.action
        chosen, recorded = (each.reshape(len(each), -1) for each in (chosen, recorded))
        agrees: Array = (chosen == recorded)[:, : len(codec.sizes)].all(axis=1)
        if codec.reals:
            reals = np.clip(chosen[:, -codec.reals :], *codec.real_bounds())
            distance = np.abs(reals - recorded[:, -codec.reals :])
            agrees &= (distance <= _CLOSE * self.policy._radius[-codec.reals :]).all(axis=1)
        return agrees
