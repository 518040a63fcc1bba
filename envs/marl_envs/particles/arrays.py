"""The settings and the state of particle worlds, in the form that the kernels take."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SPREAD, TAG, ADVERSARY, SPEAKER_LISTENER, REFERENCE = range(5)

# The columns of `Rules.bodies`. An agent that cannot move has no thrust.
RADIUS, SOLID, THRUST, TOP_SPEED, SPEAKS = range(5)

MOVES: Final = 5
"""Stay, left, right, down and up."""


class Sight(NamedTuple):
    """How much of the others an agent sees. The defaults show everything."""

    agents: int = 0
    """The number of nearest agents, or 0 for all."""
    landmarks: int = 0
    radius: float = np.inf
    masked: bool = False
    """Whether the unseen leave zeros in their own places, or the seen come first by distance."""


class Rules(NamedTuple):
    scenario: int
    bodies: Floats
    """A row for each agent, then for each landmark."""
    agents: int
    adversaries: int
    """They come first among the agents."""
    words: int
    """The length of a message."""
    continuous: bool
    max_cycles: int
    local_ratio: float
    ends_on_success: bool
    sight: Sight


class Worlds(NamedTuple):
    position: Floats
    """[worlds, bodies, 2]"""
    velocity: Floats
    """[worlds, agents, 2]"""
    message: NDArray[np.float32]
    """[worlds, agents, words]"""
    action: NDArray[np.float32]
    """[worlds, agents, values]. A discrete action is the first value."""
    goal: NDArray[np.int64]
    """[worlds, 2]: landmarks, counted from 0. Only simple_reference has a second."""
    tick: NDArray[np.int64]


def new_worlds(rules: Rules, count: int) -> Worlds:
    action_values = MOVES + rules.words if rules.continuous else 1
    return Worlds(
        position=np.zeros((count, len(rules.bodies), 2)),
        velocity=np.zeros((count, rules.agents, 2)),
        message=np.zeros((count, rules.agents, rules.words), np.float32),
        action=np.zeros((count, rules.agents, action_values), np.float32),
        goal=np.zeros((count, 2), np.int64),
        tick=np.zeros(count, np.int64),
    )
