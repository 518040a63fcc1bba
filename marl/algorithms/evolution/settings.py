"""The settings of evolution by birth and death."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from marl.algorithms.base import Algorithm, Rows
from marl.errors import SettingsError
from marl.settings.base import Count, Share, Weight
from marl.settings.net import Net

if TYPE_CHECKING:
    from gymnasium import Space

    from marl.algorithms.common.learner import Learner, LearnerContext
    from marl.policies.actor import Actor
    from marl.policies.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Evolution(Algorithm):
    """Each life has its own network, a mutated copy of its parent's. Survival alone selects."""

    batch_size: Rows = 8192
    """Decisions between logged updates, summed over the trainable policies."""
    mutation: Weight = 0.02
    """The standard deviation of the noise that a birth adds to each weight."""
    migration: Share = 0.5
    """The share of an episode's founders that come from the survivors of any world."""
    ancestors_every: Count | None = None
    """Decisions between samples of the living, kept in the run's store "ancestors"."""
    ancestors: Count = 1
    """Networks of each policy in such a sample."""

    default_net: ClassVar[Net] = Net(hidden=(16,), activation="tanh")

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in dataclasses.fields(Algorithm):
            if part.name != "batch_size" and getattr(self, part.name) != part.default:
                raise SettingsError(
                    f"Evolution has no gradient, so {part.name} means nothing to it"
                )

    def make_policy(
        self, observation_space: "Space[Any]", action_space: "Space[Any]", net: Net, seed: int
    ) -> "Policy":
        from marl.algorithms.evolution.learner import EvolvedPolicy

        policy = EvolvedPolicy(observation_space, action_space, net, seed=seed)
        policy.randomise(seed)
        return policy

    def check_policy(self, name: str, policy: "Policy") -> None:
        from marl.algorithms.evolution.learner import EvolvedPolicy

        if not isinstance(policy, EvolvedPolicy):
            raise SettingsError(
                f"Evolution cannot go on from {name!r}, which it did not make; "
                "use the algorithm that made it, or pass policy.frozen()"
            )

    def make_actor(self, policy: "Policy") -> "Actor":
        from marl.algorithms.evolution.learner import EvolvedPolicy, PopulationActor

        assert isinstance(policy, EvolvedPolicy)
        return PopulationActor(policy, self)

    def make_learner(self, context: "LearnerContext") -> "Learner[Any]":
        from marl.algorithms.evolution.learner import Census

        return Census(context)
