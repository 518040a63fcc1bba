"""Asking an env who won."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from marl.worlds.adapters.entries import as_reward
from marl.worlds.faults import Fault
from marl.worlds.styles import unwrapped
from marl_envs.native import Indices, NativeEnv

Answer = dict[str, float] | str
"""Scores by name, or the reason why there are none. Plain training needs no result, so the reason
is passed on and not raised."""

_NOT_FINITE = "outcome() must give each team one finite number"


def dict_outcome(env: Any, *, cut: bool) -> Answer | None:
    """None if the env names no result. `cut`: the episode is not over as the env sees it."""
    inner = unwrapped(env)
    method = getattr(env, "outcome", None) or getattr(inner, "outcome", None)
    if not callable(method):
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
    except Exception as error:
        return _too_early(error)
    if answer is None and isinstance(native := getattr(inner, "native", None), NativeEnv):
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
    except Exception as error:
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


def _too_early(error: Exception) -> str:
    return f"outcome() failed before the env's own end ({type(error).__name__}: {error})"
