"""What an `outcome` function gets. A lazy package offers only its own modules' names."""

from marl.sampling.episodes import Episode

__all__ = ["Episode"]
