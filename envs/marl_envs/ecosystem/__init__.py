"""churn/ecosystem-v0, where agents are born and die by their own actions, and its bots."""

from marl_envs.ecosystem.bots import BOTS
from marl_envs.ecosystem.env import Ecosystem

__all__ = ["BOTS", "Ecosystem"]
