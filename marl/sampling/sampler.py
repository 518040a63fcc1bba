"""Collect rows with policies of your choice."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Discrete

from marl.data.batch import Batch
from marl.errors import MarlError
from marl.sampling.actor_table import (
    ActorTable,
    AnyPolicy,
    PolicyBinding,
    check_policies,
    reads_infos,
)
from marl.sampling.assigners import NamedAssigner
from marl.sampling.episodes import Episodes
from marl.sampling.rollout_loop import RolloutLoop
from marl.sampling.rows import RowTable
from marl.sampling.threads import torch_threads
from marl.settings.base import Whole, convert
from marl.settings.exploration import EpsilonGreedy
from marl.settings.run import RunSettings
from marl.settings.run_config import Naming
from marl.worlds import EnvSource, Spaces, open_worlds


class _CollectingAssigner(NamedAssigner):
    exploration: EpsilonGreedy | None = None

    def enlist(self, name: str, spaces: Spaces) -> PolicyBinding:
        policy = self.policies[name]
        return self.actors.add(name, policy, spaces, record=True, exploration=self.exploration)


class Sampler:
    """Runs `num_envs` worlds, and gives every decision to exactly one batch.

    `exploration` applies to all policies, scripted ones too. `max_ticks` truncates episodes.
    """

    def __init__(
        self,
        env: Any,
        policies: Mapping[str, AnyPolicy],
        assign: Naming | None = None,
        *,
        env_args: Mapping[str, Any] | None = None,
        num_envs: int = 4,
        workers: int = 0,
        seed: int = 0,
        keep_infos: bool = False,
        exploration: EpsilonGreedy | None = None,
        max_ticks: int | None = None,
    ) -> None:
        run = RunSettings(num_envs=num_envs, workers=workers, seed=seed, max_ticks=max_ticks)
        check_policies(policies)
        self._assigner = _CollectingAssigner(ActorTable(run.seed), dict(policies), assign)
        self._assigner.exploration = convert("exploration", exploration, EpsilonGreedy | None)
        infos = keep_infos or any(map(reads_infos, policies.values()))
        worlds = open_worlds(
            EnvSource(env, env_args), run.num_envs, workers=run.workers, infos=infos
        )
        self._loop = RolloutLoop(
            worlds,
            Episodes(run.num_envs, 0, run.num_envs, run.seed),
            self._assigner,
            max_ticks=run.max_ticks,
            keep_ids=True,
            keep_infos=keep_infos,
        )
        self._closed = False

    def collect(self, rows: int) -> dict[str, Batch]:
        """Run whole ticks until at least this many rows have closed. Returns them by policy."""
        rows = convert("rows", rows, Whole)
        if self._closed:
            raise MarlError("this sampler is closed, or stopped by an earlier error")
        try:
            with torch_threads(1):
                self._loop.run(rows)
        except BaseException:
            # A tick that failed halfway leaves lives and worlds out of step.
            self.close()
            raise
        found: dict[str | None, list[Batch]] = {}
        for binding, rollout in self._loop.cut().items():
            found.setdefault(binding.name, []).append(rollout.batch)
        return {
            name: Batch.join(found.get(name) or [self._empty(name)])
            for name in self._assigner.policies
        }

    def _empty(self, name: str) -> Batch:
        spaces = getattr(self._assigner.policies[name], "spaces", Spaces(Discrete(1), Discrete(1)))
        return RowTable(name, spaces, {}).cut(self._loop.lives, np.zeros(0, np.int64))

    def close(self) -> None:
        self._closed = True
        self._loop.worlds.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
