"""Asking an env for more than its ticks: its own methods, its state and who won."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl.errors import SettingsError
from marl.settings.base import suggestion
from marl.worlds.faults import ENV_ERRORS, Fault, Warner, explain
from marl.worlds.styles import find_attribute, game_method, layers, unwrapped
from marl.worlds.values import as_reward, copy_value
from marl_envs.native import Indices, NativeEnv

Answer = dict[str, float] | str
"""Scores by name, or the reason why there are none. Plain training needs no result, so the reason
is passed on and not raised."""

_NOT_FINITE = "outcome() must give each team one finite number"


def call_method(
    env: Any, where: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if not isinstance(name, str):
        raise SettingsError(f"give the name of the env's method as a string, not {name!r:.80}")
    method = find_attribute(env, name)
    if not callable(method):
        names = [known for layer in layers(env) for known in dir(layer) if known != name]
        raise SettingsError(f"{where} has no method {name!r}{suggestion(name, names)}")
    try:
        # Copies, so that no two worlds share a list, just as if each were in a worker of its own.
        return copy_value(method(*copy_value(tuple(args)), **copy_value(dict(kwargs))))
    except ENV_ERRORS as error:
        raise explain(f"{where}, in {name}()", error) from error


def optional_state(
    read: Callable[[], NDArray[np.float32]], name: str, warner: Warner
) -> NDArray[np.float32] | None:
    """None if the env defines no state. One that fails is left out too, with a warning."""
    try:
        return read()
    except NotImplementedError:
        return None
    except Exception as error:
        problem = f"state() failed ({type(error).__name__}: {error})"
        warner.once("failed state", f"env {name}: {problem}, so such ticks are learned without it")
        return None


def dict_outcome(env: Any, *, cut: bool) -> Answer | None:
    """None if the env names no result. `cut`: the episode is not over as the env sees it."""
    if (method := game_method(env, "outcome")) is None:
        return None
    try:
        with suppress(ValueError):  # Compiled functions may have no signature.
            inspect.signature(method).bind()
    except TypeError:  # It needs arguments, so it serves some other purpose.
        return None
    if not cut:
        return _scores(method())
    try:
        answer = _scores(method())
    except ENV_ERRORS as error:
        return _too_early(error)
    if answer is None and isinstance(native := getattr(unwrapped(env), "native", None), NativeEnv):
        # The PettingZoo adapter of a native env answers only at the end.
        teams = native.teams or [kind.name for kind in native.kinds]
        return native_outcomes(native, teams, np.zeros(1, np.int64), cut=True).get(0)
    return answer


def native_outcomes(
    env: NativeEnv, teams: Sequence[str], worlds: Indices, *, cut: bool
) -> dict[int, Answer]:
    try:
        if not len(worlds) or (given := env.outcome(worlds)) is None:
            return {}
        # Checked as one array: short games end by the hundred in every tick.
        scores = np.asarray(given, np.float64)
        if scores.shape != (len(worlds), len(teams)) or not np.isfinite(scores).all():
            raise Fault(_NOT_FINITE)
    except ENV_ERRORS as error:
        if not cut:
            raise
        return dict.fromkeys(worlds.tolist(), _too_early(error))
    rows = zip(worlds.tolist(), scores.tolist(), strict=True)
    return {world: dict(zip(teams, row, strict=False)) for world, row in rows}


def _scores(given: object) -> Answer | None:
    if given is None:
        return None
    if isinstance(given, Mapping):
        try:
            return {str(name): as_reward(score, None) for name, score in given.items()}
        except Fault:
            raise Fault(_NOT_FINITE) from None
    winners = given if isinstance(given, list | tuple | set | frozenset) else [given]
    if all(isinstance(name, str) for name in winners):
        return {str(name): 1.0 for name in winners}
    return f"outcome() gave {given!r:.80}, which is neither {{team: score}} nor a winner's name"


def _too_early(error: BaseException) -> str:
    return f"outcome() failed before the env's own end ({type(error).__name__}: {error})"
