"""Tries an env in a child process, where it can neither hang, crash nor change this one."""

import builtins
import faulthandler
import gc
import hashlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from marl.errors import EnvError, SettingsError
from marl.worlds.sharing import Comparison, Verdict, is_one_object
from marl.worlds.source import EnvSource
from marl.worlds.workers.serialization import pickle_source
from marl_envs.registry import is_native

_START_SECONDS = 60.0
"""Some simulators are slow to start."""
_BLOCKED_SECONDS, _BLOCKED_FACTOR = 10.0, 20
"""A copy is blocked once a call takes these seconds, plus this many times its slowest alone."""
_PROGRAM = (
    "import pickle, sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "pickle.load(sys.stdin.buffer)()"
)
_verdicts: dict[bytes, Verdict] = {}


class _Request(NamedTuple):
    ticks: int
    seed: int
    seconds: float
    timeout: float
    plays_native: bool
    reply: Path


def safe_workers(source: EnvSource, num_envs: int, workers: int | None) -> int:
    """The workers to open `num_envs` worlds with, so that no two of them share a simulator.

    None leaves the number open: it is then 0, or one for each world. Too few are refused.
    """
    crowded = num_envs > max(workers or 0, 1)
    if crowded and needs_own_processes(source, num_envs, may_choose=workers is None):
        return num_envs
    return workers or 0


def needs_own_processes(
    source: EnvSource, num_envs: int, timeout: float = _START_SECONDS, *, may_choose: bool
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


def pickled(source: EnvSource) -> bytes | None:
    """None if the env cannot be sent to a worker."""
    try:
        return pickle_source(source)
    except SettingsError:
        return None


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
    if sent and verdict.played:
        _verdicts[key] = verdict
    return verdict


def try_env(
    source: EnvSource,
    ticks: int,
    seed: int,
    *,
    seconds: float,
    timeout: float = _START_SECONDS,
    plays_native: bool = True,
) -> Verdict:
    """Play for `ticks`, or for about `seconds`. A tick that takes `timeout` counts as a hang."""
    sent = pickled(source)
    starts = [partial(_in_new_interpreter, sent)] if sent else []
    if hasattr(os, "fork"):
        # A fork saves the imports, and needs no pickle. But it lacks this process's other threads
        # and open files, so an env that does not get going there is tried the other way too.
        quiet = sys.platform == "linux" and threading.active_count() == 1
        starts.insert(0 if quiet and "jax" not in sys.modules else 1, partial(_in_fork, source))
    verdict = Verdict(cut_short=True)
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "verdict")
        for start in starts:
            status = start(
                _Request(ticks, seed, seconds, min(timeout, _START_SECONDS), plays_native, reply)
            )
            if reply.exists() and (verdict := pickle.loads(reply.read_bytes())).played:
                break
    if verdict.cut_short and verdict.sharing:
        hung = os.name != "posix" or status == -signal.SIGALRM
        return replace(verdict, cut_short=False) if hung else replace(verdict, sharing=None)
    return verdict if sent or verdict.played else replace(verdict, cut_short=True)


def _in_new_interpreter(source: bytes, request: _Request) -> int:
    """Returns the exit status."""
    with subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as child:
        try:
            child.communicate(pickle.dumps(partial(_answer, source, request)))
        finally:
            child.kill()
            _end_group(child.pid)
    return child.returncode


def _in_fork(source: EnvSource, request: _Request) -> int:
    with warnings.catch_warnings(action="ignore"):  # Of threads, which the watchdog covers.
        pid = os.fork()
    if not pid:
        try:
            gc.freeze()  # The parent's objects are the parent's to finalise.
            # The env must not move the parent's place in a file, or talk on its sockets.
            nothing = os.open(os.devnull, os.O_RDWR)
            for file in map(int, os.listdir("/dev/fd")):
                os.dup2(nothing, file)
            sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # It would wait for the parent's OpenMP threads.
            _answer(source, request)
        finally:
            os._exit(1)  # Never return into the parent's program.
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # The program ignores SIGCHLD, so the system has reaped it.
        return 0
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
    finally:
        _end_group(pid)


def _end_group(pid: int) -> None:
    """End the simulators that a child has started and not closed."""
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _answer(source: EnvSource | bytes, request: _Request) -> NoReturn:
    """The child's program. The reply always holds the verdict that stands if it ends now."""
    written = None

    def before_step(verdict: Verdict, slowest: float | None) -> None:
        nonlocal written
        if verdict != written:
            request.reply.with_suffix(".draft").write_bytes(pickle.dumps(written := verdict))
            request.reply.with_suffix(".draft").replace(request.reply)
        alone = request.timeout if verdict.played else _START_SECONDS
        _end_after(alone if slowest is None else _BLOCKED_SECONDS + _BLOCKED_FACTOR * slowest)

    if os.name == "posix":
        os.setpgid(0, 0)
    _end_after(_START_SECONDS)
    warnings.simplefilter("ignore")
    _divert_logs(request.reply.parent)
    env: EnvSource = pickle.loads(source) if isinstance(source, bytes) else source
    verdict = Comparison(env, request.seed, before_step).judge(
        request.ticks, request.seconds, request.plays_native
    )
    before_step(verdict, None)
    # Opening the worlds refuses such a factory, with a better remedy than workers.
    if verdict.sharing and not verdict.sharing.fails and is_one_object(env):
        before_step(replace(verdict, sharing=None), None)
    os._exit(0)


def _divert_logs(folder: Path) -> None:
    """What the env appends to a file goes to this folder, so that its logs hold only the run."""
    real_open = io.open

    def diverting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "a" in mode and "+" not in mode and not isinstance(file, int):
            file = folder / hashlib.sha256(os.fsencode(file)).hexdigest()
        return real_open(file, mode, *args, **kwargs)

    builtins.open = io.open = diverting_open


def _end_after(seconds: float) -> None:
    """Both ways work while the env holds the GIL, and after the parent has been killed."""
    if os.name == "posix":  # Faulthandler's timer can hang in a fork.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)
    else:
        faulthandler.dump_traceback_later(seconds, exit=True)
