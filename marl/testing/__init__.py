"""Tools to test that an env, a wrapper or a collector survives agents coming and going.

pytest imports this package at every start, in any project, so its names load on first use.
"""

from typing import TYPE_CHECKING

from marl.lazy import lazy_names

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

_HOMES = {
    "testing.checker": ["assert_env_ok", "check_env"],
    "testing.churn": ["Churn"],
    "testing.findings": ["CheckReport", "Finding"],
    "testing.recording": ["assert_same_episode", "record_episode"],
    "testing.scenarios": ["BROKEN_SCENARIOS", "SCENARIOS"],
    "testing.strategies": ["timelines"],
    "testing.timeline": ["Timeline"],
    "testing.transitions": ["assert_transitions"],
}
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
