"""The trial for shared state, and the workers that keep an env's worlds apart."""

import builtins
import hashlib
import io
import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from marl.errors import EnvError
from marl.worlds.adapters.dict_worlds import is_open_here
from marl.worlds.child import START_SECONDS, Child, attempts, pickled
from marl.worlds.sharing import Comparison, Verdict, is_one_object
from marl.worlds.source import EnvSource
from marl_envs.registry import is_native

_BLOCKED_SECONDS, _BLOCKED_FACTOR = 10.0, 20
"""A copy is blocked once a call takes these seconds, plus this many times its slowest alone."""
_verdicts: dict[bytes, Verdict] = {}


def safe_workers(source: EnvSource, num_envs: int, workers: int | None) -> int:
    """The workers to open `num_envs` worlds with, so that no two of them share a simulator.

    None leaves the number open: it is then 0, or one for each world. Too few are refused.
    """
    # Even one world may have company, as when a hook evaluates during training.
    crowded = num_envs > max(workers or 0, 1) or (workers is None and is_open_here(source))
    if crowded and needs_own_processes(source, num_envs, may_choose=workers is None):
        return num_envs
    return workers or 0


def needs_own_processes(
    source: EnvSource, num_envs: int, timeout: float = START_SECONDS, *, may_choose: bool
) -> bool:
    """Whether each world must have a worker. Raises if that is so, but cannot be chosen."""
    verdict = remembered_verdict(source, timeout)
    if verdict.cut_short:
        warnings.warn(
            f"a trial of {source.name} in another process failed, so it is not known whether its "
            f"worlds share state; if they do, set workers={num_envs}",
            stacklevel=3,
        )
    if not (found := verdict.sharing):
        return False
    # A copy that fails beside another may want its own port, which no worker gives it.
    if found.fails or not may_choose or pickled(source) is None:
        raise EnvError(
            f"the worlds of {source.name} share state. {found.message}\n"
            f"Give each world its own process, with workers={num_envs} (--workers {num_envs})"
            f"{', or set num_envs=1' * (num_envs > 1)}. "
            "If each needs its own port or index, pass marl.PerWorld in env_args "
            "(--env-arg port=5005+world). Otherwise keep all state on the env object, not in a "
            "module or on the class."
        )
    warnings.warn(
        f"the worlds of {source.name} share state, so each gets a process of its own "
        f"(workers={num_envs}). {found.message}",
        stacklevel=3,
    )
    return True


def remembered_verdict(source: EnvSource, timeout: float) -> Verdict:
    """A short trial, made once in a process for the same env and arguments.

    A native env is not played: all its worlds are in one object, which keeps them apart itself.
    """
    if is_native(source.reference or ""):
        return Verdict(played=True)
    sent = pickled(source)
    key = hashlib.sha256(sent or b"").digest()
    verdict = _verdicts.get(key) or try_env(
        source, 20, 0, seconds=0.2, timeout=timeout, plays_native=False
    )
    if sent and (verdict.played or verdict.cut_short):
        _verdicts[key] = verdict
    return verdict


def try_env(
    source: EnvSource,
    ticks: int,
    seed: int,
    *,
    seconds: float,
    timeout: float = START_SECONDS,
    plays_native: bool = True,
) -> Verdict:
    """Play for `ticks`, or for about `seconds`. A tick that takes `timeout` counts as a hang."""
    job = partial(_judge, ticks, seed, seconds, min(timeout, START_SECONDS), plays_native)
    verdict, hung, tries = Verdict(cut_short=True), False, 0
    # An env that does not get going in one kind of child may do so in the other.
    for ended in attempts(job, source, silent=True):
        verdict, hung, tries = ended.reply or verdict, ended.hung, tries + 1
        if verdict.refused or (verdict.played and not (verdict.cut_short and ended.lacked_threads)):
            break
    if verdict.cut_short and verdict.sharing:
        return replace(verdict, cut_short=False) if hung else replace(verdict, sharing=None)
    # An env that raises in both kinds is broken, and the run will say how.
    known = verdict.played or verdict.refused or tries > 1
    return verdict if known else replace(verdict, cut_short=True)


def _judge(
    ticks: int,
    seed: int,
    seconds: float,
    timeout: float,
    plays_native: bool,
    source: EnvSource,
    child: Child,
) -> None:
    """The child's job. Its reply is always the verdict that stands if it ends now."""
    sent = None

    def before_step(verdict: Verdict, slowest: float | None) -> None:
        nonlocal sent
        if verdict != sent:
            child.reply(sent := verdict)
        if slowest is not None or child.lacks_threads:
            child.end_after(_BLOCKED_SECONDS + _BLOCKED_FACTOR * (slowest or 0))
        else:
            child.end_after(timeout if verdict.played else START_SECONDS)

    _divert_logs(child.folder)
    verdict = Comparison(source, seed, before_step).judge(ticks, seconds, plays_native)
    before_step(verdict, None)
    # Opening the worlds refuses such a factory, with a better remedy than workers.
    if verdict.sharing and not verdict.sharing.fails and is_one_object(source):
        child.reply(replace(verdict, sharing=None))


def _divert_logs(folder: Path) -> None:
    """What the env appends to a file goes to this folder, so that its logs hold only the run."""
    real_open = io.open

    def diverting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int):
            diverted = folder / hashlib.sha256(os.fsencode(os.path.abspath(file))).hexdigest()
            appends = "a" in mode and "+" not in mode
            if appends or (diverted.exists() and not os.path.exists(file)):  # It reads its log.
                file = diverted
        return real_open(file, mode, *args, **kwargs)

    builtins.open = io.open = diverting_open
