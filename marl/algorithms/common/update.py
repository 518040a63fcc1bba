"""One update of any learner, with what every update needs around it."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marl.algorithms.base import Algorithm, has_auxiliary_losses
from marl.algorithms.common.learner import Learner, Means
from marl.data.batch import with_columns
from marl.errors import SettingsError, TrainingError
from marl.policies.policy import Policy, runs_own_code, seeded
from marl.sampling.rollout_loop import Rollout
from marl.settings.own_code import is_built_in


def run_update(
    learner: Learner[Any], rollouts: Mapping[str, Rollout], run_steps: int, started: int = 0
) -> dict[str, float]:
    """Update at `run_steps` decisions into the run, by a clock that began at `started`."""
    learner.steps, learner._means = run_steps - started, Means()
    learner.algo = algo = learner._context.algo.at(learner.steps)
    learner.rng, policies = learner._stream(run_steps), learner.policies
    own_code = (
        algo.extra_loss or not is_built_in(algo) or any(map(runs_own_code, policies.values()))
    )
    for step in learner._gradient_steps:  # A hook may have frozen, thawed or replaced a layer.
        step.track_parameters()
    steps_before = sum(step.count for step in learner._gradient_steps)
    with contextlib.ExitStack() as stack:
        if own_code:  # It may draw from torch's stream, as dropout does.
            seed = int(learner._stream(run_steps).integers(2**63))
            stack.enter_context(seeded(seed, learner.policy.device))
        if type(algo).rewards is not Algorithm.rewards:
            rollouts = {name: _rewarded(algo, policies[name], rollouts[name]) for name in rollouts}
        for policy in policies.values():
            stack.callback(policy.train().eval)
        returned = learner.update_all(rollouts)
    if learner.comm.size > 1 and not is_built_in(learner):
        _check_ranks_agree(learner)
    if sum(step.count for step in learner._gradient_steps) > steps_before:
        _check_losses_were_added(learner)
    source = f"{type(learner).__name__}.update"
    return learner._means.result(learner.comm) | checked_metrics(returned, source)


def _rewarded(algo: Algorithm, policy: Policy, rollout: Rollout) -> Rollout:
    """With the algorithm's own rewards, in the rows and in the team's records."""
    batch, team = rollout.batch, rollout.team
    if not len(batch):
        return rollout
    with torch.no_grad():
        given: Any = algo.rewards(policy, batch)
    reward = np.asarray(given.cpu() if torch.is_tensor(given) else given, np.float64)
    if reward.shape != (len(batch),) or not np.isfinite(reward).all():
        raise SettingsError(
            f"{type(algo).__name__}.rewards must give a finite number for each of the "
            f"{len(batch)} rows, not {given!r:.200}"
        )
    if team is not None:
        # The team is paid in the tick that closes the row. Its first tick may be long gone.
        closed, before = np.flatnonzero(team.next >= 0), np.zeros(len(team.next), np.int64)
        before[team.next[closed]] = closed
        paid_at = before[np.searchsorted(team.number, batch["next_record"])]
        bonus = np.bincount(paid_at, reward - batch["reward"], len(before))
        team = dataclasses.replace(team, reward=team.reward + bonus, bonus=bonus)
    return dataclasses.replace(rollout, batch=with_columns(batch, reward=reward), team=team)


def _check_losses_were_added(learner: Learner[Any]) -> None:
    algo = learner.algo
    if not has_auxiliary_losses(algo):
        return
    # A rank without rows steps too, but computes no loss.
    if not any(learner.comm.gather(learner._adds_losses)):
        warnings.warn(
            f"{type(learner).__name__} never calls with_auxiliary_losses, so "
            f"{'extra_loss' if algo.extra_loss else 'auxiliary_losses'} has no effect",
            stacklevel=1,
        )


def _check_ranks_agree(learner: Learner[Any]) -> None:
    weights = [weight for policy in learner.policies.values() for weight in policy.parameters()]
    sizes = learner.comm.gather(sum(w.detach().double().abs().sum().item() for w in weights))
    if not np.allclose(sizes, sizes[0], rtol=1e-7, atol=0):
        raise TrainingError(
            f"{type(learner).__name__} left the ranks with different weights for {learner.name!r}; "
            "step with self.gradient_step(module), which joins their gradients, or use one rank"
        )


def checked_metrics(returned: object, source: str) -> dict[str, float]:
    """What a user's code returned, as plain numbers. NaN means that there is no value just now."""
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise SettingsError(
            f"{source} must return a dict of metrics or None, not {returned!r:.100}"
        )
    metrics = {}
    for name, value in returned.items():
        single = math.prod(getattr(value, "shape", (0,))) == 1
        number: Any = value.item() if single else value
        if not (isinstance(name, str) and name and isinstance(number, int | float)):
            raise SettingsError(
                f"{source} must give a number for each name, not {name!r}: {value!r:.100}"
            )
        if math.isfinite(number):
            metrics[name] = number + 0
        elif not math.isnan(number):
            raise SettingsError(f"{source} gave {number} for {name!r}, which no log can hold")
    return metrics
