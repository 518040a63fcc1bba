"""Two-player zero-sum games that are small enough to judge a policy exactly."""

from marl_envs.games.exact import expected_payoffs, exploitability
from marl_envs.games.poker import KuhnPoker, LeducPoker
from marl_envs.games.rps import RockPaperScissors

__all__ = ["KuhnPoker", "LeducPoker", "RockPaperScissors", "expected_payoffs", "exploitability"]
