"""What the sampler needs from any set of worlds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl.worlds.source import EnvSource
from marl.worlds.spaces import Spaces
from marl_envs.native import Indices
from marl_envs.ticks import Orders, Tick

States = bool | Literal["optional"]
"""Whether ticks hold states. With "optional", an env that has none is no error."""
Picture = NDArray[Any] | str | None
NO_WORLDS = np.zeros(0, np.int64)


class Request(NamedTuple):
    """The worlds to open, and what their ticks hold. See `open_worlds`."""

    num_worlds: int
    first_world: int = 0
    infos: bool = False
    states: States = False


def strictest(wishes: Iterable[States]) -> States:
    return max(wishes, key=(False, "optional", True).index)


class Worlds(ABC):
    """Copies of one env, numbered from 0, behind the tick format."""

    source: EnvSource
    """The env that the worlds are copies of. `open_worlds` sets it."""
    name: str
    """The env's name, for messages."""
    kinds: list[Spaces]
    """Indexed by `Group.kind`. Grows as new spaces are met, in order of world, then of birth."""
    teams: Sequence[str] = ()
    """A native env's team names, indexed by `Group.team`. Empty for dict envs."""
    prefixes: Sequence[Sequence[str]] = ()
    """A native env's id prefixes, [kind][team]. Empty for dict envs."""

    @abstractmethod
    def advance(
        self,
        stepping: Indices,
        orders: Sequence[Orders],
        resetting: Indices,
        seeds: Indices,
        cutting: Indices = NO_WORLDS,
    ) -> Tick:
        """Step some worlds, reset others, leave the rest alone, and report on the first two sets.

        Both sets ascend. A world is reset before its first step and after it is done; a reset
        may also abandon a running episode. `orders` hold actions in the policy's form (see
        `ActionCodec`) for exactly those entries of the stepping worlds that had ACTS.
        `cutting` are stepping worlds whose episode the caller ends now, so that they too are asked
        for their outcome.

        In the result, groups are not empty and ascend by kind. Each has `ids`, or else both
        `number` and `team`. Rewards are finite, and so are observations wherever their
        bounds are. Masks have `ActionCodec`'s flat form.
        Arrays are valid until the next `advance`; infos are the caller's to keep.
        """

    @abstractmethod
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env object, inside its wrappers too, and return the answers.

        They are in order of world. A native env holds many worlds and answers once, or once per
        worker. Arguments and answers are copies. After an error, every world has had the call and
        still runs. A replacement worker gets all earlier calls, in order, before its first reset.
        """

    @abstractmethod
    def render(self, world: int) -> Picture:
        """An RGB array or a text, or None if the env draws nothing."""

    def hides_waiting_agents(self) -> bool:
        """Whether an agent shows only from its first turn on, as in RLlib. Ask after a reset."""
        return False

    def save(self) -> dict[str, NDArray[Any]] | None:
        """The worlds' state, or None if the env cannot give it."""
        return None

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        """Go back to what `save` returned, with the same numbers of worlds and workers."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Release envs, processes and shared memory. Safe to call twice."""
