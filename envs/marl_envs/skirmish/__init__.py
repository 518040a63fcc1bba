"""churn/skirmish-v0, a team game for leagues, and its scripted bots."""

from marl_envs.skirmish.bots import BOTS
from marl_envs.skirmish.env import Skirmish

__all__ = ["BOTS", "Skirmish"]
