"""The settings of VDN (Sunehag et al. 2018) and QMIX (Rashid et al. 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from marl.algorithms.base import Rows
from marl.algorithms.dqn.settings import QLearning
from marl.settings.base import Bounds, Count, Positive, Share, Whole
from marl.settings.task import Task

if TYPE_CHECKING:
    from marl.algorithms.common.learner import Learner, LearnerContext


@dataclass(frozen=True, kw_only=True)
class TeamQLearning(QLearning):
    """What VDN and QMIX share. Replay counts records, of which a team has one per tick."""

    batch_size: Rows = 1024
    """Decisions collected for each update, summed over the trainable policies."""
    gamma: Share = 0.95
    """Discount per tick. Errors in each member's maximum add up over 1 / (1 - gamma) ticks."""
    minibatch_size: Rows = 128
    """Replayed ticks of a team in each gradient step."""
    replay_ratio: Positive = 4.0
    """Ticks replayed per tick collected."""
    warmup: Whole = 1000
    """Decisions that the policies collect before they start to learn."""
    target_every: Count = 192
    """Gradient steps between refreshes of the target networks, once training is under way."""
    double: bool = True
    """Choose the next actions with the online networks, and take the lower of the two values."""
    dueling: bool = False
    """Learn a state value and advantages separately."""
    burn_in: Annotated[int, Bounds(0, 2**16)] = 4
    """Earlier ticks that a recurrent policy is unrolled over, without a loss of their own."""

    shares_learner: ClassVar[bool] = True

    def recipe(self, task: Task) -> Mapping[str, Any]:
        # Epsilon stays high: what pays may take a rare choice from several members at once, and
        # the later stages of a task are only met once the first is learned.
        schedules = {
            "epsilon": task.falling(1.0, 0.3, 1 / 10),
            "lr": task.falling(2e-3, 7e-4, 1 / 2),
        }
        return {**super().recipe(task), **schedules}

    @property
    def needs_team_records(self) -> bool:
        return True

    def make_learner(self, context: "LearnerContext") -> "Learner[Any]":
        from marl.algorithms.qmix.learner import TeamQLearner

        return TeamQLearner(context)


@dataclass(frozen=True, kw_only=True)
class VDN(TeamQLearning):
    """Learns a team's value as the sum of its members' utilities, for Discrete actions."""


@dataclass(frozen=True, kw_only=True)
class QMIX(TeamQLearning):
    """Learns a team's value as a monotonic mix of its members' utilities, for Discrete actions."""

    use_state: bool = True
    """Give the mixer the env's state(), if it has one."""

    @property
    def needs_state(self) -> bool | Literal["optional"]:
        return "optional" if self.use_state else False
