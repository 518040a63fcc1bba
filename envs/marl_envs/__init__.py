"""Envs whose agents are born and die, and the array protocol that they are written in.

Importing this package registers the `churn/...` ids with PettingZoo.
"""

from typing import TYPE_CHECKING, Any

from marl_envs.faces import as_pettingzoo
from marl_envs.native import Kind, NativeEnv
from marl_envs.registry import NATIVE_ENVS, make_native, register_with_pettingzoo
from marl_envs.ticks import ACTS, BORN, ENDED, OBSERVED, TERMINATED, TRUNCATED, Group, Orders, Tick

if TYPE_CHECKING:
    from marl_envs.fixed_slots import FixedSlots

__all__ = [
    "ACTS",
    "BORN",
    "ENDED",
    "NATIVE_ENVS",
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


def __getattr__(name: str) -> Any:
    if name == "FixedSlots":
        from marl_envs.fixed_slots import FixedSlots

        return FixedSlots
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
