"""Who plays whom while a trainer samples. A league is another scheme in the same trainer."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from marl.learners.communicator import Communicator
from marl.sampling.actor_table import ActorTable, PolicyBinding
from marl.sampling.assigners import NamedAssigner, PolicyAssigner
from marl.sampling.births import with_birth
from marl.sampling.naming import prefix
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.per_policy import Naming, each
from marl.training.hooks import Hook
from marl.training.launch import Launch
from marl.training.learner_group import LearnerGroup
from marl.training.run_config import RunConfig
from marl.worlds import EnvSource, Spaces

_ENDLESS = 16
"""Prefixes left with no policy, before we conclude that the env never stops inventing them."""


class Scheme(Hook):
    """Each agent plays the policy that its id names. It is the first of a trainer's hooks."""

    every_rank = True
    is_league: ClassVar[bool] = False

    def __init__(self, launch: Launch, source: EnvSource) -> None:
        """Runs before other ranks are started, so they get what it adds to the launch."""
        self.launch, self.source, run_config = launch, source, launch.run_config
        self.needs_infos = (
            any(net.info_keys for net in each(run_config.net))
            or with_birth(run_config.assign) is not None
            or any(algo.needs_infos for algo in each(run_config.algo))
            or any(policy.needs_infos for policy in launch.policies.values())
        )

    def make_assigner(
        self, loop: RolloutLoop, learner_group: LearnerGroup, comm: Communicator
    ) -> PolicyAssigner:
        return TrainingAssigner(loop.actors, learner_group, self.launch.run_config.assign)

    def before_sampling(self) -> None:
        """Called with the run folder open, before the first tick or the restoring of episodes."""
        return

    def stored_config(self, run_config: RunConfig) -> RunConfig:
        return run_config


class TrainingAssigner(NamedAssigner):
    """Makes a trainable policy for each new name."""

    def __init__(
        self, actors: ActorTable, learner_group: LearnerGroup, assign: Naming | None
    ) -> None:
        super().__init__(actors, learner_group.policies, assign)
        self._learner_group, self._sole = learner_group, None
        self._unserved: set[str] = set()

    def stand_in(self, agent: Hashable, spaces: Spaces, reason: str) -> PolicyBinding:
        """Among endless names those that train die out, so newcomers join a learner that fits."""
        if len(self._unserved) < _ENDLESS:
            self._unserved.add(prefix(agent))
        elif binding := next(
            (r for r in self._learner_group.bindings.values() if r.spaces == spaces), None
        ):
            return binding
        return super().stand_in(agent, spaces, reason)

    def create(self, name: str, spaces: Spaces, info: Mapping[str, Any]) -> bool:
        if not self._learner_group.full:
            self._learner_group.create(name, spaces, info)
        return name in self.policies

    def enlist(self, name: str, spaces: Spaces) -> PolicyBinding:
        return self._learner_group.bindings.get(name) or super().enlist(name, spaces)

    def why_missing(self, name: str) -> str:
        return (
            f"{name!r} would be more than max_policies={len(self._learner_group.bindings)} policies"
        )
