"""The runs of a report, grouped by task (what they played) and by method (how they learned)."""

import functools
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from marl.data.archive import MALFORMED
from marl.errors import StorageError
from marl.report.logs import Log, read_log, split_key
from marl.runs.checkpoint_files import read_checkpoint
from marl.runs.metric_lines import each_update
from marl.runs.run_folder import read_target

TOTALS = ("episode_return", "population")
"""Given beside every score, since under births the return per life can fall as these rise."""
UNNAMED_CODE = "(code)"
"""The text of a setting that could not be stored, such as a lambda."""
Groups = dict[str, dict[str, list["LoggedRun"]]]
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
_IGNORED.add("league.strength_share")


@dataclass(frozen=True)
class LoggedRun:
    """What a report needs of a run folder, cut down to a bounded size. No policy is loaded."""

    folder: Path
    label: str
    settings: dict[str, str]
    """By dotted name, such as "algo.lr"."""
    log: Log
    is_league: bool
    finished: bool
    policies: list[str]
    steps: int
    """Its checkpoint's."""

    @property
    def log_is_cut(self) -> bool:
        """Whether it finished and its last updates cannot be read, so that no score is final."""
        return self.finished and self.log.last.get("steps", 0) < self.steps


def read_runs(
    paths: Sequence[Path], x: str = "decisions", metric: str | None = None
) -> tuple[list[LoggedRun], list[str]]:
    """The runs at or under the paths, and why any that was found under one cannot be read.

    Each is labelled by as much of its path as tells it from the others.
    """
    named = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    # A path with no run under it is read as one, which says what is wrong with it.
    folders = _each_once([run for path in named for run in [*_find_runs(path)] or [path]])
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs, faults = [], []
    for folder in folders:
        try:
            runs.append(read_run(folder, folder.relative_to(shared).as_posix(), x, metric))
        except StorageError as error:
            if folder in named:
                raise
            faults.append(str(error))
    if not runs:
        raise StorageError(f"none of the runs can be read: {faults[0]}")
    return runs, faults


def _find_runs(path: Path) -> Iterator[Path]:
    """Links are followed, but not back to a folder that holds them or that led to them."""
    above = {os.fspath(path): set[Path]()}
    for parent, folders, _ in os.walk(path, followlinks=True):
        real, passed = Path(os.path.realpath(parent)), above.pop(parent)
        if real in passed:
            folders.clear()
        elif "checkpoints" in folders:
            folders.clear()
            yield Path(parent)
        folders.sort()
        passed = passed | {real, *real.parents}
        above |= {os.path.join(parent, name): passed for name in folders}


def _each_once(folders: Sequence[Path]) -> list[Path]:
    """A link such as `latest` must not make a run count as two seeds."""
    kept: dict[str, Path] = {}
    for folder in folders:
        real = os.path.realpath(folder)
        if real not in kept or os.path.islink(kept[real]):
            kept[real] = folder
    return [*kept.values()]


def read_run(
    folder: Path, label: str, x: str = "decisions", metric: str | None = None
) -> LoggedRun:
    """The run is scored by `metric`, by its default scores, and by the totals."""
    checkpoint = read_checkpoint(folder)
    try:
        config, policies = checkpoint.run_config, [str(name) for name in checkpoint.policies]
        settings = {k: text for name in config for k, text in _flat(name, config[name]).items()}
        is_league, fields = config["league"] is not None, config["run"]["fields"]
        settings |= {"env": str(settings["env"]), "run.seed": str(int(fields["seed"]))}
        eval_every, steps = int(fields.get("eval_every") or 0), int(fields["steps"])
    except MALFORMED as error:
        raise StorageError(f"{folder} is damaged: its checkpoint lacks a run's settings") from error
    scored = [metric] if metric else default_scores(settings.get("run.eval_metric", "return"))
    totals = [f"{source}{name}" for source in ("eval/", "") for name in TOTALS]
    log = read_log(folder, policies, x, [*scored, *totals])
    finished = checkpoint.steps >= (read_target(folder) or 0)
    if finished and eval_every and "time/eval" not in log.newest:
        finished = not last_evaluation_failed(folder, eval_every, steps)
    return LoggedRun(folder, label, settings, log, is_league, finished, policies, checkpoint.steps)


def default_scores(eval_metric: str) -> list[str]:
    """In order of preference. A win rate in training is against opponents that change."""
    in_training = [] if eval_metric == "win_rate" else [eval_metric]
    return list(dict.fromkeys([f"eval/{eval_metric}", *in_training, "eval/return", "return"]))


def last_evaluation_failed(folder: Path, eval_every: int, steps: int) -> bool:
    """Whether the last update was due an evaluation and logged none. `steps` is the run's setting.

    Such a run is saved at its target all the same, so its checkpoint does not tell.
    """
    *_, before, last = {"steps": 0}, {"steps": 0}, *deque(each_update(folder), maxlen=2)
    new_period = last["steps"] // eval_every > before["steps"] // eval_every
    return (new_period or before["steps"] < steps <= last["steps"]) and "time/eval" not in last


def final_results(folder: Path) -> dict[str, str | float]:
    """A run's row in a table of results: the final value of each result, and its score."""
    run = read_run(folder, folder.name)
    keys = [key for key in run.log.last if _is_result(split_key(key, run.policies)[0])]
    finals = read_log(folder, run.policies, "decisions", keys).scores
    results: dict[str, str | float] = {
        **{key: run.log.last[key] for key in ("steps", "ticks") if key in run.log.last},
        **{name: run.log.scores[name].final for name in TOTALS if name in run.log.scores},
        **{key: score.final for key, score in finals.items()},
    }
    preferred = default_scores(run.settings.get("run.eval_metric", "return"))
    # A run that stopped early has no final score to set beside the others.
    scored = [name for name in preferred if name in run.log.scores]
    if scored and run.finished and not run.log_is_cut:
        score = run.log.scores[scored[0]]
        results |= {"metric": scored[0], "final": score.final, "best": score.highest}
    return results


def _is_result(metric: str) -> bool:
    results = ("return", "win_rate", "episode_length", *TOTALS)
    return metric in results or metric.startswith(("eval/", "info/"))


def _flat(name: str, stored: Any) -> dict[str, str]:
    """A stored setting as texts by dotted name."""
    match stored:
        case {"settings": kind, "fields": fields}:
            own, parts = ({} if name in ("run", "league") else {name: str(kind)}), fields.items()
        case {"dict": parts}:
            own = {}
        case {"tuple": items}:
            return {name: str(items)}
        case {"code": {"import": path}}:
            own, parts = {name: str(path)}, stored.get("keywords", {}).get("dict", ())
        case {"unstored": _}:
            return {name: UNNAMED_CODE}
        case _:
            return {name: str(stored)}
    return own | {k: v for key, part in parts for k, v in _flat(f"{name}.{key}", part).items()}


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
    # Otherwise runs that differ in their budget would be named by a default that follows it.
    for name in sorted(filter(counts, names), key=_may_be_chosen):
        value = functools.partial(_value, name=name)
        finer = [each for part in parts for each in _split(part, value).values()]
        if len(finer) > len(parts):
            parts = finer
            chosen.append(name)
    return chosen


def _may_be_chosen(name: str) -> bool:
    """Whether the setting's default may depend on other settings."""
    chosen = ("algo", "net", "run.num_envs", "league.", "matchmaking")
    return name.startswith(chosen) and name != "league.partners"


def _value(run: LoggedRun, name: str) -> str:
    """An absent setting counts as unset, since older runs lack the newer settings."""
    text = run.settings.get(name, "None")
    return "None" if text in ("[]", "False") and name.startswith("run.eval_") else text


def _named(stem: str, run: LoggedRun, keys: Sequence[str]) -> str:
    words = (f"{key.split('.', 1)[-1]}={_value(run, key)}" for key in keys)
    return " ".join([stem, *words])
