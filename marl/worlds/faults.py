"""How the faults of envs are put into words."""

import re
import traceback
import warnings
from collections.abc import Hashable
from types import TracebackType

from marl.errors import EnvError, MarlError, SettingsError

SILENT_REMOVAL = "silent removal"
LINGERING_DEAD = "lingering dead"
LOST_TURN = "lost turn"
UNKNOWN_PARENT = "unknown parent"
STALE_STATE = "stale state"
UNUSABLE_STATE = "unusable state"

OLD_API = (
    "This is the old Gym API, with four values and `done`. Make `reset(seed=None, options=None)` "
    "return (observations, infos), and `step` return (observations, rewards, terminations, "
    "truncations, infos); a turn-based env needs `terminations` and `truncations` in place of "
    "`dones`. For a single-agent env, shimmy's GymV21CompatibilityV0 does that"
)
_SIGNS_OF_OLD_API = re.compile(
    r"reset\(\) got an unexpected keyword argument '(seed|options)'"
    r"|not enough values to unpack \(expected 5, got 4\)"
    r"|has no attribute '(terminations|truncations)'"
)


class Fault(Exception):
    """Bad data from an env, raised where the world, tick and seed are not at hand."""

    def __init__(self, problem: str, agent: Hashable = None) -> None:
        super().__init__(problem)
        self.agent = agent


class UnsupportedSpace(Fault):
    """An agent's space is one that the library refuses."""


def place(env: str, world: int, tick: int, seed: int, agent: Hashable = None) -> str:
    who = "" if agent is None else f", agent {agent!r}"
    return f"env {env}{who}, world {world}, tick {tick}, seed {seed}"


def explain(where: str, error: Exception) -> MarlError:
    """The user's version of a fault, or of an exception from the env's own code."""
    if isinstance(error, Fault):
        kind = SettingsError if isinstance(error, UnsupportedSpace) else EnvError
        return kind(f"{where}: {error}")
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    raised = f"{type(error).__name__}: {error}{old_api_hint(error)}"
    return EnvError(f"{where}: the env raised {raised}\n\n{trace}")


def old_api_hint(error: BaseException) -> str:
    """More sentences for an exception that comes of the old API, or nothing."""
    # Gymnasium's wrappers unpack a bare observation as if it were (observation, info).
    last = traceback.extract_tb(error.__traceback__)[-1:]
    unpacks = "values to unpack (expected 2" in str(error) or "cannot unpack" in str(error)
    in_reset = bool(last) and ".reset(" in (last[0].line or "")
    return f". {OLD_API}" if _SIGNS_OF_OLD_API.search(str(error)) or (unpacks and in_reset) else ""


def _is_ours(frames: TracebackType) -> bool:
    return str(frames.tb_frame.f_globals.get("__name__")).startswith(f"{__package__}.")


class Warner:
    """Gives one warning per topic, and only between ticks, since a filter may make it raise."""

    def __init__(self) -> None:
        self.topics: set[str] = set()
        self.pending: list[tuple[str, str]] = []

    def once(self, topic: str, message: str) -> None:
        if topic not in self.topics:
            self.topics.add(topic)
            self.pending.append((topic, message))

    def flush(self) -> None:
        while self.pending:
            warnings.warn(self.pending.pop(0)[1], stacklevel=2)
