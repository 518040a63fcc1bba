"""How the faults of envs are put into words."""

import re
import sys
import traceback
import warnings
from collections.abc import Hashable
from types import TracebackType

from marl.errors import EnvError, MarlError, SettingsError

ENV_ERRORS = (Exception, SystemExit)
"""What to catch around an env's own code. Its `sys.exit()` would end a command in silence."""

OLD_API = (
    "This is the old Gym API, with four values and `done`. Make `reset(seed=None, options=None)` "
    "return (observations, infos), and `step` return (observations, rewards, terminations, "
    "truncations, infos); a turn-based env needs `terminations` and `truncations` in place of "
    "`dones`. For a single-agent env, shimmy's GymV21CompatibilityV0 does that"
)
_SELECTOR_MODULE = "pettingzoo.utils.agent_selector"
_OLD_SELECTOR = (
    f"In this version of PettingZoo, `{_SELECTOR_MODULE}` is a module and no longer a class. "
    "Write `from pettingzoo.utils import AgentSelector as agent_selector` in the env"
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


class BadMask(Fault):
    """An action mask does not fit its action space."""


class UnsupportedSpace(Fault):
    """An agent's space is one that the library refuses."""


def place(env: str, world: int, tick: int, seed: int, agent: Hashable = None) -> str:
    who = "" if agent is None else f", agent {agent!r}"
    return f"env {env}{who}, world {world}, tick {tick}, seed {seed}"


def explain(where: str, error: BaseException) -> MarlError:
    """The user's version of a fault, or of an exception from the env's own code."""
    if isinstance(error, Fault):
        kind = SettingsError if isinstance(error, UnsupportedSpace) else EnvError
        return kind(f"{where}: {error}")
    return EnvError(f"{where}: the env {what_it_did(error)}\n\n{own_traceback(error)}")


def what_it_did(error: BaseException) -> str:
    """Completes "the env ...", with the remedy if the cause is an outdated API."""
    if isinstance(error, SystemExit):
        code = error.code or 0
        detail = f"exit code {code}" if isinstance(code, int) else f"the message {code!r}"
        return f"called sys.exit(), with {detail}"
    return f"raised {type(error).__name__}: {error}{outdated_api_hint(error)}"


def own_traceback(error: BaseException) -> str:
    """The traceback from the env's own code on."""
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def outdated_api_hint(error: BaseException) -> str:
    """More sentences for an exception that comes of an outdated API, or nothing."""
    if _uses_selector_module(error):
        return f". {_OLD_SELECTOR}"
    # Gymnasium's wrappers unpack a bare observation as if it were (observation, info).
    last = traceback.extract_tb(error.__traceback__)[-1:]
    unpacks = "values to unpack (expected 2" in str(error) or "cannot unpack" in str(error)
    in_reset = bool(last) and ".reset(" in (last[0].line or "")
    return f". {OLD_API}" if _SIGNS_OF_OLD_API.search(str(error)) or (unpacks and in_reset) else ""


def _uses_selector_module(error: BaseException | None) -> bool:
    """Whether the env called or subclassed that module, under any name."""
    while isinstance(error, TypeError) and "module" in str(error):
        for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
            names, scope = frame.f_code.co_names, frame.f_globals | frame.f_locals
            module = sys.modules.get(_SELECTOR_MODULE)
            if "agent_selector" in names or any(scope.get(name, 0) is module for name in names):
                return True
        error = error.__context__  # The registries raise a TypeError anew.
    return False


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
