"""The settings of each learning algorithm. Sizes count decisions, summed over ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from marl.errors import SettingsError
from marl.settings.base import Bounds, Count, Positive, Settings, Share, Weight, Whole
from marl.settings.exploration import EpsilonGreedy
from marl.settings.schedule import Linear

Span = Annotated[int, Bounds(1, 2**16)]
Rows = Annotated[int, Bounds(1, 2**30)]
_EXPLORATION = EpsilonGreedy()
# High at first: self-play that settles early has seen too little to beat anyone but itself.
_FADING_ENTROPY = Linear(0.04, 0.01, 1_000_000)
_FADING_FLOOR = Linear(0.7, 0.0, 700_000)


@dataclass(frozen=True, kw_only=True)
class Algorithm(Settings):
    """What all algorithms share."""

    batch_size: Rows = 2048
    """Decisions collected for each update, summed over the trainable policies."""
    microbatch_size: Rows | None = None
    """The most rows in one forward pass. Bounds memory, and changes nothing else."""
    gamma: Share = 0.99
    """Discount per decision of a life (per tick, with the team critic)."""
    lr: Weight | Linear = 1e-3
    """Adam's learning rate: a number or "linear(start, end, steps)"."""
    max_grad_norm: Positive = 0.5
    """The gradient is scaled down to this norm."""
    sequence_length: Span = 16
    """Decisions that gradients flow through, for recurrent nets."""
    extra_loss: Callable[..., Any] | None = None
    """A function (policy, batch, outputs) -> a tensor with one value per row, added to the loss."""

    def _refuse_larger(self, small: str, large: str) -> None:
        inner, outer = getattr(self, small), getattr(self, large)
        if inner is not None and outer is not None and inner > outer:
            raise SettingsError(
                f"{small} ({inner}) is larger than {large} ({outer}); "
                f"lower {small} to at most {outer}, or raise {large}"
            )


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
    critic: Literal["local", "team"] = "local"
    """"team" pools over living teammates and credits an agent with all that its team earns."""
    critic_state: bool = False
    """Give the team critic the env's state() too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_larger("microbatch_size", "batch_size")
        if self.critic_state and self.critic != "team":
            raise SettingsError('critic_state is for the team critic; add critic="team"')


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
    action_floor: Share | Linear = _FADING_FLOOR
    """With 12 or more actions and 96 or more inputs: reward actions rarer than this share of their
    rate under random play."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_larger("minibatch_size", "batch_size")
        self._refuse_larger("microbatch_size", "minibatch_size")

    @classmethod
    def regularised(cls, steps: int = 5_000_000, **settings: Any) -> Self:
        """A preset for self-play that converges where plain self-play cycles, as in poker.

        Its schedules span `steps` decisions. Any setting can be overridden.
        """
        preset = {
            "batch_size": 8192,
            "epochs": 1,
            "gamma": 1.0,
            "gae_lambda": 0.95,
            "lr": Linear(2e-3, 0, steps),
            "entropy_coef": Linear(0.2, 0.05, steps),
            "action_floor": 0.0,
            "kl_coef": 0.2,
            "reference_every": max(int(steps) // 50, 1),
        }
        return cls.from_mapping(preset | settings)


@dataclass(frozen=True, kw_only=True)
class A2C(ActorCritic):
    """Advantage actor-critic: exactly one gradient step per fresh batch."""

    batch_size: Rows = 256
    """Decisions collected for each update, summed over the trainable policies."""
    lr: Weight | Linear = 5e-4
    """Adam's learning rate: a number or "linear(start, end, steps)"."""


@dataclass(frozen=True, kw_only=True)
class DQN(Algorithm):
    """Deep Q-learning, for Discrete actions."""

    batch_size: Rows = 512
    """Decisions collected for each update, summed over the trainable policies."""
    lr: Weight | Linear = 2e-3
    """Adam's learning rate: a number or "linear(start, end, steps)"."""
    max_grad_norm: Positive = 10.0
    """The gradient is scaled down to this norm."""
    minibatch_size: Rows = 256
    """Replayed rows in each gradient step."""
    replay_ratio: Positive = 8.0
    """Rows replayed per row collected."""
    replay_size: Rows = 200_000
    """Rows in each policy's replay ring."""
    warmup: Whole = 1000
    """Rows that a policy collects before it starts to learn."""
    target_every: Count = 25
    """Gradient steps between refreshes of the target network."""
    n_step: Span = 5
    """Rewards summed before the target bootstraps."""
    double: bool = True
    """Choose the next action with the online network."""
    dueling: bool = True
    """Learn a state value and advantages separately."""
    priority_exponent: Share = 0.5
    """How strongly replay prefers rows with large errors. 0 is uniform."""
    importance_exponent: Share | Linear = 0.6
    """How fully the loss corrects for that preference."""
    burn_in: Annotated[int, Bounds(0, 2**16)] = 4
    """Earlier decisions replayed only to refresh a recurrent state."""
    save_replay: bool = True
    """Keep the replay ring in checkpoints."""
    exploration: EpsilonGreedy = _EXPLORATION
    """How the policy explores while it trains."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_larger("microbatch_size", "minibatch_size")
        self._refuse_larger("minibatch_size", "replay_size")
        self._refuse_larger("batch_size", "replay_size")


ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "a2c": A2C, "dqn": DQN}
