"""churn/frontier-v0, a strategy game with lists of entities, and its scripted bots."""

from marl_envs.frontier.bots import BOTS
from marl_envs.frontier.env import Frontier

__all__ = ["BOTS", "Frontier"]
