"""The game and the player that a response is sought for, and what the response earns."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, Self

from marl.errors import SettingsError
from marl.evaluation.arena import Arena
from marl.evaluation.layout import Layout
from marl.evaluation.seating import Roster
from marl.worlds import Spaces

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Contest(Arena):
    layout: Layout = field()
    player: Roster
    greedy: bool

    def policy_name(self, agent: Hashable, team: str, spaces: Spaces) -> str:
        if (name := self.player.policy_name(agent, team, spaces)) is None:
            raise SettingsError(
                f"the player cannot play {agent!r} of the team {team!r}: none of its policies "
                f"{list(self.player)} has {spaces}"
            )
        return name


class TeamResult(NamedTuple):
    mean_return: float
    return_interval: Interval
    win_rate: float
    win_interval: Interval
    draw_rate: float
    episodes: int


@dataclass(frozen=True)
class BestResponse:
    """Results by the team that the response plays, while the player has all other teams.

    Intervals are 95%, and cover the luck of the test games. A learned response may be weaker than
    the best one, so its results are lower bounds.
    """

    mean_return: dict[str, float]
    """Over the response's lives."""
    return_interval: dict[str, Interval]
    win_rate: dict[str, float]
    """The share of games that the response wins outright."""
    win_interval: dict[str, Interval]
    draw_rate: dict[str, float]
    episodes: dict[str, int]
    """The test games. An exact result needs none."""
    exact: bool
    """Whether the whole game was searched."""
    method: str
    """How the response was found, in words."""
    no_winner: str = ""
    """Why summed rewards name no winner, if they do not. Wins and draws are then empty."""

    @classmethod
    def of(
        cls, results: Mapping[str, TeamResult], *, exact: bool, method: str, no_winner: str = ""
    ) -> Self:
        columns = {
            name: {team: getattr(result, name) for team, result in results.items()}
            for name in TeamResult._fields
        }
        if no_winner:
            columns |= {name: {} for name in ("win_rate", "win_interval", "draw_rate")}
        return cls(**columns, exact=exact, method=method, no_winner=no_winner)

    @property
    def exploitability(self) -> float:
        """The mean return over the teams. In a zero-sum game it is 0 only at an equilibrium."""
        return fmean(self.mean_return.values())
