"""OpenSpiel's games (Lanctot et al. 2019).

Importing this package registers the ids `openspiel/<game>` with PettingZoo.
"""

from marl_envs.openspiel.env import make, register_with_pettingzoo

__all__ = ["make"]

register_with_pettingzoo()
