"""The method for a kind of game, where the user names none."""

from typing import NamedTuple

from marl.algorithms.actor_critic import PPO
from marl.algorithms.base import Algorithm
from marl.league.game_kind import GameKind
from marl.settings.net import Net
from marl.settings.schedule import Linear


class Method(NamedTuple):
    algo: Algorithm
    net: Net


def response_method(kind: GameKind, steps: int) -> Method:
    """A fixed opponent needs no equilibrium, so exploration fades to nothing by the end."""
    if kind.largest_team > 1:
        return Method(PPO(critic="team"), Net())
    entropy = Linear(0.3 if kind.turn_based else 0.05, 0.0, steps)
    return Method(PPO(entropy_coef=entropy, gamma=0.99, lr=Linear(3e-3, 3e-4, steps)), Net())
