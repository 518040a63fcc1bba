"""Collect rows with policies of your choice."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Discrete

from marl.data.batch import Batch
from marl.errors import MarlError
from marl.evaluation.arena import arena_for
from marl.evaluation.players import whole_roster
from marl.evaluation.seating import RosterAssigner
from marl.policies.policy import Policy
from marl.sampling.actor_table import Controller
from marl.sampling.rollout_loop import RolloutLoop, open_loop
from marl.sampling.rows import RowTable
from marl.sampling.threads import torch_threads
from marl.settings.base import Whole, convert
from marl.settings.exploration import EpsilonGreedy
from marl.settings.per_policy import Naming
from marl.worlds import EnvSource, Mask, Spaces


class _CollectingAssigner(RosterAssigner):
    exploration: EpsilonGreedy | None = None
    keep_infos = False

    def new_controller(self, name: str, spaces: Spaces) -> Controller:
        policy = self.roster[name]
        controller = self.actors.add(
            name, policy, spaces, record=True, exploration=self.exploration
        )
        controller.keeps_infos = self.keep_infos
        return controller


class Sampler:
    """Runs `num_envs` worlds, and gives every decision to exactly one batch.

    `exploration` applies to all policies, scripted ones too. `max_ticks` truncates episodes.
    With `inherit`, a child plays its parent's policy.
    """

    def __init__(
        self,
        env: Any,
        policies: Any,
        assign: Naming | None = None,
        *,
        env_args: Mapping[str, Any] | None = None,
        mask: Mask | None = None,
        num_envs: int = 4,
        workers: int | None = None,
        seed: int = 0,
        keep_infos: bool = False,
        exploration: EpsilonGreedy | None = None,
        max_ticks: int | None = None,
        inherit: bool | None = None,
    ) -> None:
        source = EnvSource(env, env_args, mask)
        roster = whole_roster(policies, assign, source)
        run = {"num_envs": num_envs, "seed": seed, "max_ticks": max_ticks, "inherit": inherit}
        arena = arena_for(source, [roster], None, None, workers, **run)
        exploration = convert("exploration", exploration, EpsilonGreedy | None)

        def make_assigner(loop: RolloutLoop) -> RosterAssigner:
            self._assigner = _CollectingAssigner(loop.actors, roster, loop.teams)
            self._assigner.exploration, self._assigner.keep_infos = exploration, keep_infos
            return self._assigner

        self._loop = open_loop(
            source,
            arena.run,
            make_assigner,
            infos=keep_infos or roster.needs_infos,
            track_teams=roster.by_team,
            teams=roster.teams,
            keep_ids=True,
        )
        self._closed = False

    def collect(self, rows: int) -> dict[str, Batch]:
        """Run whole ticks until at least this many rows have closed. Returns them by policy."""
        rows = convert("rows", rows, Whole)
        if self._closed:
            raise MarlError("this sampler is closed, or stopped by an earlier error")
        try:
            for controller in self._loop.actors.controllers.values():
                if isinstance(controller.policy, Policy) and not controller.policy.trainable:
                    controller.reload()  # The loop reloads the trainable ones itself.
            with torch_threads(1):
                self._loop.run(rows)
        except BaseException:
            # A tick that failed halfway leaves lives and worlds out of step.
            self.close()
            raise
        found: dict[str | None, list[Batch]] = {}
        for controller, rollout in self._loop.cut().items():
            found.setdefault(controller.name, []).append(rollout.batch)
        return {
            name: Batch.join(found.get(name) or [self._empty(name)])
            for name in self._assigner.roster
        }

    def _empty(self, name: str) -> Batch:
        spaces = self._assigner.roster[name].spaces or Spaces(Discrete(1), Discrete(1))
        return RowTable(name, spaces, {}).cut(self._loop.lives, np.zeros(0, np.int64))

    def close(self) -> None:
        self._closed = True
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
