"""Envs whose agents are born and die, and the array protocol that they are written in.

Importing this package registers the `churn/...` ids with PettingZoo.
"""

from marl_envs.fixed_slots import FixedSlots
from marl_envs.native import Kind, NativeEnv
from marl_envs.pettingzoo_adapters import as_pettingzoo
from marl_envs.registry import make_native, register_with_pettingzoo
from marl_envs.ticks import ACTS, BORN, ENDED, OBSERVED, TERMINATED, TRUNCATED, Group, Orders, Tick

__all__ = [
    "ACTS",
    "BORN",
    "ENDED",
    "OBSERVED",
    "TERMINATED",
    "TRUNCATED",
    "FixedSlots",
    "Group",
    "Kind",
    "NativeEnv",
    "Orders",
    "Tick",
    "as_pettingzoo",
    "make_native",
]

register_with_pettingzoo()
