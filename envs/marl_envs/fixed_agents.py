"""A base for native envs in which the same agents all act in every tick of an episode."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_envs.inputs import Arrays, InputChecks, copy_arrays, overwrite_arrays
from marl_envs.native import Indices, Kind, NativeEnv
from marl_envs.ticks import ACTS, BORN, OBSERVED, Group, Tick

STARTING: Final = BORN | ACTS | OBSERVED
PLAYING: Final = ACTS | OBSERVED


class Outputs(NamedTuple):
    """What the kernels write for each world that they reset or step."""

    obs: NDArray[np.float32]
    """[worlds, values]: the agents' observations, end to end."""
    reward: NDArray[np.float64]
    """[worlds, agents]"""
    flags: NDArray[np.uint8]
    """[worlds, agents]"""
    over: NDArray[np.bool_]


class _Members(NamedTuple):
    """Where one kind's agents are in `Outputs`, and their unchanging columns for all worlds."""

    agents: slice
    values: slice
    world: Indices
    slot: Indices
    number: Indices
    team: Indices


class FixedAgentsEnv(NativeEnv):
    """Slots run through the kinds in order. A subclass keeps its own arrays in `_state`."""

    _state: Any
    """A named tuple of arrays."""

    def __init__(self, kinds: Sequence[Kind], counts: Sequence[int]) -> None:
        self.kinds, self._counts = tuple(kinds), tuple(counts)
        self.possible_agents = [
            f"{kind.name}_{number}"
            for kind, count in zip(kinds, counts, strict=True)
            for number in range(count)
        ]

    def allocate(self, num_worlds: int) -> None:
        self._members: list[_Members] = []
        agents = values = 0
        for index, (kind, count) in enumerate(zip(self.kinds, self._counts, strict=True)):
            size = count * (kind.observation_space.shape or (1,))[0]
            number = np.tile(np.arange(count), num_worlds)
            self._members.append(
                _Members(
                    agents=slice(agents, agents + count),
                    values=slice(values, values + size),
                    world=np.arange(num_worlds).repeat(count),
                    slot=agents + number,
                    number=number,
                    team=np.full(len(number), index),
                )
            )
            agents, values = agents + count, values + size
        slots = [range(members.agents.start, members.agents.stop) for members in self._members]
        self._checks = InputChecks(num_worlds, self.kinds, slots)
        self._outputs = Outputs(
            obs=np.zeros((num_worlds, values), np.float32),
            reward=np.zeros((num_worlds, agents)),
            flags=np.zeros((num_worlds, agents), np.uint8),
            over=np.zeros(num_worlds, np.bool_),
        )

    def observe(self, worlds: Indices) -> Tick:
        obs, reward, flags, over = self._outputs
        worlds = self._checks.worlds(worlds)
        everyone = len(worlds) == len(over)
        if not everyone:
            obs, reward, flags, over = obs[worlds], reward[worlds], flags[worlds], over[worlds]
        groups = []
        for kind, members in enumerate(self._members):
            count = self._counts[kind]
            entries = count * len(worlds)
            size = (members.values.stop - members.values.start) // count
            groups.append(
                Group(
                    kind=kind,
                    world=members.world if everyone else np.repeat(worlds, count),
                    slot=members.slot[:entries],
                    number=members.number[:entries],
                    team=members.team[:entries],
                    flags=flags[:, members.agents].ravel(),
                    reward=reward[:, members.agents].ravel(),
                    obs=obs[:, members.values].ravel().reshape(entries, size),
                )
            )
        return Tick(groups=groups, done=worlds[over])

    def save(self) -> dict[str, NDArray[Any]]:
        return copy_arrays(self._state._asdict() | self._outputs._asdict())

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> None:
        overwrite_arrays(self._state._asdict() | self._outputs._asdict(), saved, self._check_state)

    def _check_state(self, state: Arrays) -> None:
        """Raises a ValueError if a value that the kernels use as an index is out of range."""
