"""A kit for turn-based games without chance or hidden information, and games made with it."""

from marl_envs.boards.game import BoardGame
from marl_envs.boards.lookahead import minimax

__all__ = ["BoardGame", "minimax"]
