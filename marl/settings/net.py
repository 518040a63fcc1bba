"""The shape of a policy's network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from marl.settings.base import Bounds, Settings

Width = Annotated[int, Bounds(1, 2**15)]


@dataclass(frozen=True, kw_only=True)
class Net(Settings):
    """Encoder, then memory if any, then separate layers for the actor and the critic."""

    hidden: tuple[Width, ...] = (64, 64)
    """Layer widths of the actor, and of the critic."""
    activation: Literal["tanh", "relu"] = "relu"
    """The function between layers."""
    recurrent: Literal["gru", "lstm"] | None = None
    """A memory whose state belongs to a life."""
    memory_size: Width = 64
    """The width of that memory."""
    encoder: Callable[..., Any] | None = None
    """Your own torch module, or a function from the observation space to one."""
    info_keys: tuple[str, ...] | dict[str, Width] = ()
    """Info entries to use as inputs. A mapping also gives the number of values in each."""
    frames: Annotated[int, Bounds(1, 256)] = 1
    """How many of the life's latest observations the network sees."""
    previous_action: bool = False
    """Use the life's previous action as an input."""
    previous_reward: bool = False
    """Use the reward for the life's previous action as an input."""
    normalise: Literal["auto", "always", "never"] = "auto"
    """Standardise Box observations. "auto" leaves wide ones with bounds of about unit size."""
