"""What default settings are chosen by, and the rules that several algorithms share."""

import math
from dataclasses import dataclass

from marl.settings.schedule import Linear

FINAL_RATE = 0.05
"""The share of a learning rate that is left at the budget's end, so that more training gains."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """A run's budget, and what a little random play has shown of its env."""

    steps: int = 1_000_000
    """The budget, in decisions."""
    self_play: bool = False
    """Whether the run is a league."""
    team_size: float = 1
    """In a league, the members of the largest team."""
    warm_start: bool = False
    """Whether its policies begin with stored weights."""
    perfect_information: bool = False
    won_or_lost: bool = False
    """Whether the game declares that a win is worth what a loss costs, and has no margins."""
    turn_based: bool = True
    """Whether no two agents ever decided in the same tick."""
    agents: float = 1
    """The mean number of living agents in a world."""
    movers: float = 1
    """The mean number of agents that decide in a tick."""
    ticks: float = 1000
    """An episode's mean length. If none ended, twice the ticks that were played."""
    time_limited: bool = False
    """Whether most episodes were truncated."""
    inputs: int = 1
    """The numbers in the largest observation."""
    native: bool = False
    pays_the_dead: bool = False
    """Whether a native env went on paying an agent after its death, as SMAX does."""
    shared_reward: bool = False
    """Whether teammates that acted together always got the same reward, which was not constant."""
    deaths: bool = False
    """Whether a life was terminated before its episode's end."""

    @property
    def life(self) -> float:
        """The decisions of an agent that lasts a whole episode."""
        return max(self.ticks * self.movers / self.agents, 1)

    def falling(self, start: float, end: float | None = None, share: float = 1) -> Linear:
        """A schedule over this share of the budget. By default it ends as a learning rate does."""
        end = rounded(start * FINAL_RATE) if end is None else end
        return Linear(start, end, max(round(share * self.steps), 1))

    def scaled(self, at_a_million: float, power: float) -> float:
        """A size that grows with this power of the budget."""
        return float(at_a_million * (max(self.steps, 1) / 1e6) ** power)

    def layers(self, at_a_million: float) -> tuple[int, int]:
        """Two hidden layers, which widen slowly with the budget."""
        width = round_size(self.scaled(at_a_million, 0.2), 64, 512)
        return width, width


def rounded(value: float) -> float:
    """To two digits, for the readers of config files."""
    return float(f"{value:.2g}")


def round_size(size: float, low: float, high: float) -> int:
    """The nearest of 1, 2, 3, 4, 6, 8, 12 and so on, so that a little noise seldom changes it."""
    size = min(max(size, low), high)
    power = 2 ** math.floor(math.log2(size))
    return int(min(power, power * 3 // 2, power * 2, key=lambda each: abs(each - size)))
