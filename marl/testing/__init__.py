"""Tools to test that an env, a wrapper or a collector survives agents coming and going.

pytest imports this package at every start, in any project, so its names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl.testing.checker import assert_env_ok, check_env
    from marl.testing.churn import Churn
    from marl.testing.findings import CheckReport, Finding
    from marl.testing.recording import assert_same_episode, record_episode
    from marl.testing.scenarios import BROKEN_SCENARIOS, SCENARIOS
    from marl.testing.strategies import timelines
    from marl.testing.timeline import Timeline
    from marl.testing.transitions import assert_transitions

__all__ = [
    "BROKEN_SCENARIOS",
    "SCENARIOS",
    "CheckReport",
    "Churn",
    "Finding",
    "Timeline",
    "assert_env_ok",
    "assert_same_episode",
    "assert_transitions",
    "check_env",
    "record_episode",
    "timelines",
]

_MODULES = {
    "BROKEN_SCENARIOS": "scenarios",
    "SCENARIOS": "scenarios",
    "CheckReport": "findings",
    "Churn": "churn",
    "Finding": "findings",
    "Timeline": "timeline",
    "assert_env_ok": "checker",
    "assert_same_episode": "recording",
    "assert_transitions": "transitions",
    "check_env": "checker",
    "record_episode": "recording",
    "timelines": "strategies",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
