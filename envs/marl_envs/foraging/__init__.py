"""A compiled twin of level-based foraging."""

from marl_envs.foraging.env import Foraging

__all__ = ["Foraging"]
