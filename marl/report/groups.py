"""Group runs by task (what they played) and by method (how they learned)."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from marl.report.runs import LoggedRun

Groups = dict[str, dict[str, list[LoggedRun]]]
"""By task, then by method: a run for each seed."""

BESIDE_THE_RESULT = (
    *("workers", "threads", "device", "timeout", "worker_restarts"),
    *("checkpoint_every", "keep_checkpoints"),
)
"""Run settings that say where and how a run is carried out, and not what it learns."""

_FOLDER_OF_ENV = re.compile(r".*[/\\](?=[^/\\]*\.py:)|(?<=\w)@.*")
"""In "folder/file.py:Name" and in "module:Name@folder"."""
_Key = TypeVar("_Key", bound=Hashable)
_ONLY_WATCHING = ("log_infos", "eval_every", "eval_episodes", "eval_metric")
_IGNORED = {f"run.{name}" for name in (*BESIDE_THE_RESULT, "seed", *_ONLY_WATCHING)}


def group_runs(runs: Sequence[LoggedRun]) -> Groups:
    tasks = _task_names(runs)
    methods = _method_names(runs, tasks)
    return {
        task: _split(same, lambda run: methods[run.label])
        for task, same in _split(runs, lambda run: tasks[run.label]).items()
    }


def _split(
    runs: Iterable[LoggedRun], key: Callable[[LoggedRun], _Key]
) -> dict[_Key, list[LoggedRun]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return dict(parts)


def _is_of_task(name: str) -> bool:
    tests = ("env", "run.max_ticks", "run.eval_against", "run.eval_greedy")
    return name in tests or name.startswith("env_args")


def _task_names(runs: Sequence[LoggedRun]) -> dict[str, str]:
    names: dict[str, str] = {}
    by_env = _split(runs, lambda run: run.settings["env"])
    short = {env: _FOLDER_OF_ENV.sub("", env) for env in by_env}
    for env, same in by_env.items():
        shown = short[env] if Counter(short.values())[short[env]] == 1 else env
        keys = _differing_settings([same], _is_of_task)
        names |= {run.label: _named(shown, run, keys) for run in same}
    return names


def _method_names(runs: Sequence[LoggedRun], tasks: dict[str, str]) -> dict[str, str]:
    """A setting that differs only between tasks was tuned for each, and makes no new method."""
    names: dict[str, str] = {}
    for kind, same in _split(runs, _kind).items():
        rivals = _split(same, lambda run: tasks[run.label]).values()
        keys = _differing_settings(
            rivals, lambda name: not _is_of_task(name) and name not in _IGNORED
        )
        names |= {run.label: _named(kind, run, keys) for run in same}
    # Runs that share a seed too differ in something that is not stored, such as the user's code.
    alike = _split(runs, lambda run: (tasks[run.label], names[run.label]))
    for seeds in alike.values():
        if len({run.settings["run.seed"] for run in seeds}) < len(seeds):
            names |= {run.label: f"{names[run.label]} ({_without_seed(run)})" for run in seeds}
    return names


def _kind(run: LoggedRun) -> str:
    algorithm = run.settings.get("algo", "several algorithms").rpartition(":")[2]
    return f"{algorithm} league" if run.is_league else algorithm


def _without_seed(run: LoggedRun) -> str:
    return re.sub(rf"(.*)(?<!\d)0*{run.settings['run.seed']}(?!\d)", r"\1*", run.label, count=1)


def _differing_settings(
    groups: Iterable[Sequence[LoggedRun]], counts: Callable[[str], bool]
) -> list[str]:
    """Enough settings to tell apart any two runs of a group that differ at all."""
    parts: Sequence[Sequence[LoggedRun]] = list(groups)
    chosen = []
    names = dict.fromkeys(name for part in parts for run in part for name in run.settings)
    for name in filter(counts, names):
        value = functools.partial(_value, name=name)
        finer = [each for part in parts for each in _split(part, value).values()]
        if len(finer) > len(parts):
            parts = finer
            chosen.append(name)
    return chosen


def _value(run: LoggedRun, name: str) -> str:
    """An absent setting counts as unset, since older runs lack the newer settings."""
    text = run.settings.get(name, "None")
    return "None" if text in ("[]", "False") and name.startswith("run.eval_") else text


def _named(stem: str, run: LoggedRun, keys: Sequence[str]) -> str:
    words = (f"{key.split('.', 1)[-1]}={_value(run, key)}" for key in keys)
    return " ".join([stem, *words])
