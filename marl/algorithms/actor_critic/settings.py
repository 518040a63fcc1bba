"""PPO (Schulman et al. 2017) and A2C (Mnih et al. 2016): their settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from marl.algorithms.base import Algorithm, Momentum, Optimiser, Rows, Span
from marl.errors import SettingsError
from marl.settings.base import AUTO, Count, Positive, Share, Weight, Whole
from marl.settings.schedule import Linear
from marl.settings.task import Task, round_size, rounded

if TYPE_CHECKING:
    from torch import Tensor

    from marl.algorithms.common.learner import Learner, LearnerContext
    from marl.policies.policy import Policy

_WARMUP_EPISODES = 100


@dataclass(frozen=True, kw_only=True)
class ActorCritic(Algorithm):
    """What PPO and A2C share."""

    gamma: Share = AUTO
    """Discount per decision of a life (per tick, with the team critic)."""
    gae_lambda: Share = 0.95
    """Trades bias (0) against variance (1) in advantages."""
    entropy_coef: Weight | Linear = 0.01
    """The weight of the entropy bonus: a number or "linear(start, end, steps)"."""
    value_coef: Weight = 0.5
    """The weight of the value loss."""
    signal_bonus: Weight | Linear = 0.4
    """The bonus that a speaker gets for messages that depend on its observation. A speaker is a
    policy whose actions only signal to another learning policy."""
    critic: Literal["local", "central", "team"] = AUTO
    """"central" also sees living teammates. "team" sees them, and credits an agent with all that
    its team earns. By default "team" in a league of teams or where a simulator pays the dead, and
    otherwise "local"."""
    own_credit: Weight | Linear = AUTO
    """With the team critic: the extra weight of an agent's own advantage, which is less noisy."""
    critic_state: bool | None = None
    """Whether a central or team critic reads the env's state(). By default only a central one
    does, if the env has one."""
    critic_warmup: Whole = AUTO
    """Decisions at the start in which only the critic learns. By default none without
    start_from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_larger("microbatch_size", "batch_size")
        if self.critic_state and self.critic not in ("central", "team"):
            raise SettingsError('a local critic reads no state(); add critic="team" or "central"')

    def recipe(self, task: Task) -> Mapping[str, Any]:
        members = task.team_size if task.self_play else task.agents
        warmup = min(task.steps // 40, round(_WARMUP_EPISODES * task.ticks * task.movers))
        shares_a_fate = task.pays_the_dead or (task.self_play and task.team_size > 1)
        credit = task.falling(2.0 * round(members), 0.0)
        if task.pays_the_dead or (task.shared_reward and task.deaths):
            # A life's return then differs from its team's only by ending, so it teaches hiding.
            credit = task.falling(1.5, 0.0, 0.5)
        return {
            **super().recipe(task),
            "gamma": _discount(task),
            "critic": "team" if shares_a_fate else "local",
            "own_credit": 0.5 if task.warm_start else credit,
            "critic_warmup": warmup if task.warm_start else 0,
        }

    @property
    def needs_team_records(self) -> bool:
        return self.critic in ("central", "team")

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

    batch_size: Rows = AUTO
    """Decisions collected for each update, summed over the trainable policies."""
    lr: Weight | Linear = AUTO
    """The learning rate: a number or "linear(start, end, steps)"."""
    optimiser: Optimiser = AUTO
    """With "muon", the weight matrices are updated by Muon and the rest by Adam."""
    momentum: Momentum = AUTO
    """The optimiser's momentum, which is Adam's beta1."""
    gae_lambda: Share = AUTO
    """Trades bias (0) against variance (1) in advantages."""
    advantage_scale: Literal["batch", "widest"] = AUTO
    """Divide advantages by their standard deviation in this batch, or by the largest so far."""
    entropy_coef: Weight | Linear = AUTO
    """The weight of the entropy bonus: a number or "linear(start, end, steps)"."""
    minibatch_size: Rows | None = None
    """Rows in each gradient step. By default a quarter of batch_size."""
    epochs: Span = AUTO
    """Passes over each batch."""
    clip: Positive | Linear = 0.2
    """The probability ratio is clipped to between 1 - clip and 1 + clip."""
    kl_coef: Weight | Linear = AUTO
    """The weight of a KL penalty towards a reference copy of the policy."""
    reference_every: Count = AUTO
    """Decisions between refreshes of the reference."""
    average_reference: bool = AUTO
    """Make the reference a moving average of the weights over about reference_every decisions."""
    barrier_coef: Weight | Linear = AUTO
    """The weight of a log barrier, which keeps each legal action's probability away from 0."""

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

    def recipe(self, task: Task) -> Mapping[str, Any]:
        plain = {
            "batch_size": round_size(max(task.scaled(4096, 0.65), 4 * task.movers), 512, 2**16),
            "lr": task.falling(5e-3),
            "optimiser": "muon",
            "momentum": 0.9,
            "epochs": 2,
            "hidden": task.layers(115),
            "gae_lambda": round(1 - 1 / min(max(task.life**0.5, 5), 20), 2),
            "advantage_scale": "batch",
            "entropy_coef": task.falling(0.02, 0.002),
            "kl_coef": 0.0,
            "reference_every": max(task.steps // 10, 1),
            "average_reference": True,
            "barrier_coef": task.falling(0.05, 0.0, 0.8),
        }
        duel = task.self_play and task.team_size == 1
        chosen = {**super().recipe(task), **plain}
        if duel:
            chosen |= _regularised(task) | {"hidden": task.layers(64)}
        if task.warm_start:
            chosen |= _fine_tuning(task, duel)
        given = [size for size in (self.minibatch_size, self.microbatch_size) if size]
        return chosen | {"batch_size": max([chosen["batch_size"], *given])}

    @classmethod
    def regularised(cls, steps: int = 5_000_000, **settings: Any) -> Self:
        """A preset for self-play that converges where plain self-play cycles, as in poker.

        Its schedules span `steps` decisions. Any setting can be overridden.
        """
        return cls.from_mapping(_regularised(Task(steps=int(steps))) | settings)


def _regularised(task: Task) -> dict[str, Any]:
    """For games whose best strategy may be a mixed one. Momentum and Muon widen their cycles."""
    return {
        "batch_size": round_size(task.scaled(2048, 0.5), 512, 2**16),
        "gamma": 1.0,
        "gae_lambda": 0.9,
        "lr": task.falling(6e-3),
        "optimiser": "adam",
        "momentum": 0.5,
        "epochs": 1,
        "advantage_scale": "widest",
        "entropy_coef": task.falling(0.13, 0.03),
        "kl_coef": 0.4,
        "reference_every": round(rounded(task.scaled(32_000, 0.5))),
        "average_reference": True,
        "barrier_coef": task.falling(0.003, 0.0015),
    }


def _fine_tuning(task: Task, duel: bool) -> dict[str, Any]:
    """For a policy that plays well already. The reference stays the start for the whole budget.

    The barrier lets it try what its teacher never did, at less cost than an entropy bonus.
    """
    # A short duel may need a mixed strategy, around which a weak pull lets self-play circle.
    pull = rounded(min(max(1 / task.life, 0.03), 0.5)) if duel else 0.03
    return {
        "lr": task.falling(3e-3),
        "optimiser": "muon",
        "momentum": 0.9,
        "epochs": 2,
        "advantage_scale": "batch",
        "entropy_coef": 0.0,
        "barrier_coef": task.falling(0.01, 0.0, 0.85),
        "kl_coef": task.falling(pull, rounded(pull / 2 if duel else pull / 10)),
        "reference_every": max(task.steps, 1),
        "average_reference": False,
    }


def _discount(task: Task) -> float:
    """With a horizon beyond a time limit, targets are mostly bootstraps from final states, whose
    values no reward corrects."""
    horizon = min(task.life / 2, 33) if task.time_limited else 100
    return round(1 - 1 / max(horizon, 10), 3)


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
