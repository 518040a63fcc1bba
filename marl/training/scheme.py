"""Who plays whom while a trainer samples. A league is another scheme in the same trainer."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

from marl.distributed.communicator import Communicator
from marl.runs.run_config import RunConfig
from marl.sampling.actor_table import AnyPolicy, PolicyBinding
from marl.sampling.assigners import NamedAssigner, PolicyAssigner
from marl.sampling.births import with_birth
from marl.sampling.naming import chosen_name, prefix
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.per_policy import each
from marl.training.hooks import Hook
from marl.training.launch import Launch
from marl.training.learner_group import LearnerGroup
from marl.training.rank_sync import RankSync
from marl.worlds import EnvSource, Spaces


class Scheme(Hook):
    """Each agent plays the policy that its id names. It is the first of a trainer's hooks."""

    every_rank = True
    is_league: ClassVar[bool] = False

    def __init__(self, launch: Launch, source: EnvSource) -> None:
        """Runs before other ranks are started, so they get what it adds to the launch."""
        self.launch, self.source, run_config = launch, source, launch.run_config
        self.needs_infos = (
            any(net.info_keys for net in each(run_config.net))
            or bool(run_config.run.log_infos)
            or with_birth(run_config.assign) is not None
            or any(algo.needs_infos for algo in each(run_config.algo))
            or any(policy.needs_infos for policy in launch.policies.values())
        )

    def make_assigner(
        self, loop: RolloutLoop, learner_group: LearnerGroup, comm: Communicator
    ) -> PolicyAssigner:
        return TrainingAssigner(loop, learner_group, self.launch.run_config)

    def before_sampling(self) -> None:
        """Called with the run folder open, before the first tick or the restoring of episodes."""
        return

    def built_in_hooks(self, rank_sync: RankSync) -> list[Hook]:
        """Those that its own settings ask for."""
        return []

    def evaluated(self, policies: Mapping[str, AnyPolicy]) -> Mapping[str, AnyPolicy]:
        """Those of the trainer's policies that stand for the run in an evaluation."""
        return policies

    def policy_name(self, agent: Hashable, team: str) -> str:
        """Which of them plays this agent."""
        return chosen_name(self.launch.run_config.assign, agent, "assign") or prefix(agent)

    def stored_config(self, run_config: RunConfig) -> RunConfig:
        return run_config


class TrainingAssigner(NamedAssigner):
    """Makes a trainable policy for each new name."""

    def __init__(
        self, loop: RolloutLoop, learner_group: LearnerGroup, run_config: RunConfig
    ) -> None:
        super().__init__(loop.actors, learner_group.policies, run_config.assign)
        self._learner_group, self._sole = learner_group, None
        self._kinds, self._most = loop.worlds.kinds, run_config.run.max_policies
        self._said_so = False

    def stand_in(self, agent: Hashable, spaces: Spaces, reason: str) -> PolicyBinding:
        """An agent beyond `max_policies` shares a policy that fits, and is trained with it."""
        fitting = self._trained_with(spaces)
        if fitting and not any(policy.plays_the_rest for policy in fitting.values()):
            fitting[name := min(fitting)].plays_the_rest = True
            if not self._said_so:
                warnings.warn(
                    f"agent {agent!r} and others like it share the policy {name!r}: {reason}. "
                    "Raise max_policies, or say who shares a policy with `assign`, as in "
                    "assign={'*': 'shared'}",
                    stacklevel=2,
                )
            self._said_so = True
        return super().stand_in(agent, spaces, reason)

    def _trained_with(self, spaces: Spaces) -> dict[str, Any]:
        bindings = self._learner_group.bindings
        return {name: self.policies[name] for name in bindings if bindings[name].spaces == spaces}

    def create(self, name: str, spaces: Spaces, info: Mapping[str, Any]) -> bool:
        if not self._learner_group.full and not self._rest_is_reserved(spaces):
            self._learner_group.create(name, spaces, info)
        return name in self.policies

    def _rest_is_reserved(self, spaces: Spaces) -> bool:
        """Whether the last places must go to spaces that would otherwise have no policy."""
        if self.reads_ids or not self._trained_with(spaces):
            return False
        served = {binding.spaces for binding in self.actors.bindings.values()}
        return len(self._learner_group.bindings) + len({*self._kinds} - served) >= self._most

    def enlist(self, name: str, spaces: Spaces) -> PolicyBinding:
        return self._learner_group.bindings.get(name) or super().enlist(name, spaces)

    def why_missing(self, name: str) -> str:
        return f"{name!r} would be more than max_policies={self._most} policies"
