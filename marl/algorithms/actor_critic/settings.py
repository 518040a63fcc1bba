"""PPO (Schulman et al. 2017) and A2C (Mnih et al. 2016): their settings."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from marl.algorithms.base import Algorithm, Rows, Span
from marl.errors import SettingsError
from marl.settings.base import Count, Positive, Share, Weight
from marl.settings.schedule import Linear

if TYPE_CHECKING:
    from torch import Tensor

    from marl.algorithms.common.learner import Learner, LearnerContext
    from marl.policies.policy import Policy

# High at first: self-play that settles early has seen too little to beat anyone but itself.
_FADING_ENTROPY = Linear(0.04, 0.01, 1_000_000)
_FADING_FLOOR = Linear(0.7, 0.0, 700_000)


@dataclass(frozen=True, kw_only=True)
class ActorCritic(Algorithm):
    """What PPO and A2C share."""

    gamma: Share = 0.97
    """Discount per decision of a life (per tick, with the team critic)."""
    gae_lambda: Share = 0.95
    """Trades bias (0) against variance (1) in advantages."""
    entropy_coef: Weight | Linear = 0.01
    """The weight of the entropy bonus: a number or "linear(start, end, steps)"."""
    value_coef: Weight = 0.5
    """The weight of the value loss."""
    signal_bonus: Weight | Linear = 0.4
    """What a speaker, whose actions can only serve as signals to another learning policy, is paid
    for making them depend on what it sees."""
    critic: Literal["local", "central", "team"] = "local"
    """"central" also sees living teammates. "team" sees them, and credits an agent with all that
    its team earns."""
    critic_state: bool | None = None
    """Whether that critic reads the env's state(). By default only a central one does, if the env
    has one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_larger("microbatch_size", "batch_size")
        if self.critic_state and self.critic == "local":
            raise SettingsError('a local critic reads no state(); add critic="team" or "central"')

    @property
    def needs_team_records(self) -> bool:
        return self.critic != "local"

    @property
    def needs_state(self) -> bool | Literal["optional"]:
        if self.critic_state is None and self.critic == "central":
            return "optional"
        return bool(self.critic_state)

    def check_policy(self, name: str, policy: "Policy") -> None:
        from marl.algorithms.sac.policy import SquashedPolicy

        super().check_policy(name, policy)
        if isinstance(policy, SquashedPolicy):
            raise SettingsError(
                f"{type(self).__name__} cannot train {name!r}, whose actions are squashed; "
                "use SAC, or pass policy.frozen()"
            )

    def make_learner(self, context: "LearnerContext") -> "Learner[Any]":
        from marl.algorithms.actor_critic.learner import ActorCriticLearner

        return ActorCriticLearner(context)

    def policy_loss(self, log_ratio: "Tensor", advantage: "Tensor") -> "Tensor":
        """The loss [rows], from log(probability now / when sampled) and normalised advantages."""
        from marl.algorithms.actor_critic.learner import policy_gradient

        return policy_gradient(log_ratio, advantage)


@dataclass(frozen=True, kw_only=True)
class PPO(ActorCritic):
    """Proximal policy optimisation."""

    gae_lambda: Share = 0.9
    """Trades bias (0) against variance (1) in advantages."""
    entropy_coef: Weight | Linear = _FADING_ENTROPY
    """The weight of the entropy bonus: a number or "linear(start, end, steps)"."""
    minibatch_size: Rows | None = None
    """Rows in each gradient step. By default a quarter of batch_size."""
    epochs: Span = 4
    """Passes over each batch."""
    clip: Positive | Linear = 0.2
    """How far the probability ratio may move before it stops earning."""
    kl_coef: Weight | Linear = 0.0
    """The weight of a KL pull towards a reference copy of the policy."""
    reference_every: Count = 200_000
    """Decisions between refreshes of that copy."""
    average_reference: bool = False
    """Make it a running average of the weights over about that many decisions instead."""
    barrier_coef: Weight | Linear = 0.0
    """The weight of a log barrier, which keeps each legal action likely enough to come back."""
    action_floor: Share | Linear = _FADING_FLOOR
    """With 12 or more actions and 96 or more inputs: reward actions rarer than this share of their
    rate under random play."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_larger("minibatch_size", "batch_size")
        self._refuse_larger("microbatch_size", "minibatch_size")

    def make_learner(self, context: "LearnerContext") -> "Learner[Any]":
        from marl.algorithms.actor_critic.learner import PPOLearner

        return PPOLearner(context)

    def policy_loss(self, log_ratio: "Tensor", advantage: "Tensor") -> "Tensor":
        from marl.algorithms.actor_critic.learner import clipped_surrogate

        return clipped_surrogate(log_ratio, advantage, cast(float, self.clip))

    @classmethod
    def regularised(cls, steps: int = 5_000_000, **settings: Any) -> Self:
        """A preset for self-play that converges where plain self-play cycles, as in poker.

        Its schedules span `steps` decisions. Any setting can be overridden.
        """
        early = max(int(steps) * 2 // 5, 1)
        preset = {
            "batch_size": 8192,
            "epochs": 1,
            "gamma": 1.0,
            "gae_lambda": 0.95,
            "lr": Linear(3e-3, 0, steps),
            "entropy_coef": Linear(0.03, 0, early),
            "barrier_coef": Linear(0.02, 0.008, early),
            "action_floor": 0.0,
            "kl_coef": 0.3,
            "reference_every": max(int(steps) // 60, 1),
            "average_reference": True,
        }
        return cls.from_mapping(preset | settings)


@dataclass(frozen=True, kw_only=True)
class A2C(ActorCritic):
    """Advantage actor-critic: exactly one gradient step per fresh batch."""

    batch_size: Rows = 256
    """Decisions collected for each update, summed over the trainable policies."""
    lr: Weight | Linear = 5e-4
    """Adam's learning rate: a number or "linear(start, end, steps)"."""
    critic_lr_scale: Positive | None = None
    """The critic's own layers learn this many times as fast as the policy. By default 8, up to a
    rate of 0.004, and 1 in a Network of your own, whose layers cannot be told apart."""

    def make_learner(self, context: "LearnerContext") -> "Learner[Any]":
        from marl.algorithms.actor_critic.learner import A2CLearner

        return A2CLearner(context)
