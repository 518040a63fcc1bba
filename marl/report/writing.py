"""From run folders to a report's files."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from marl.data.archive import write_atomically, writing
from marl.errors import SettingsError, StorageError
from marl.report.comparison import Comparison, compare
from marl.report.exhibits import Exhibits
from marl.report.groups import group_runs
from marl.report.logs import DEFAULT_SCORES
from marl.report.page import page
from marl.report.runs import read_runs
from marl.settings.base import convert

_AnyPath = str | os.PathLike[str]
XAxis = Literal["decisions", "ticks", "seconds"]


def write_report(
    runs: Sequence[_AnyPath] | _AnyPath,
    out: _AnyPath | None = None,
    *,
    save: _AnyPath | None = None,
    metric: str | None = None,
    minimise: bool = False,
    x: XAxis = "decisions",
) -> Path:
    """Write one HTML page, by default as report.html in the first folder. Returns its path.

    `runs` are runs' folders, or folders with runs anywhere inside. Runs that differ only in their
    seed count as one method. Methods are scored by `metric`, which by default is the return in
    evaluation, or else in training. The folder `save` gets each figure as SVG and PDF, and each
    table as CSV.
    """
    return report_on(runs, out, save, metric, minimise, x)[0]


def report_on(
    runs: Sequence[_AnyPath] | _AnyPath,
    out: _AnyPath | None,
    save: _AnyPath | None,
    metric: str | None,
    minimise: bool,
    x: XAxis,
) -> tuple[Path, Comparison | None]:
    """Also returns the comparison, if there is more than one run."""
    paths = _folders(runs)
    metric, x = convert("metric", metric, str | None), convert("x", x, XAxis)
    minimise = convert("minimise", minimise, bool)
    target = paths[0] / "report.html" if out is None else Path(out)
    _check_target(target)
    found, faults = read_runs(paths, x, DEFAULT_SCORES if metric is None else [metric])
    if lacking := [run.label for run in found if run.log.lacks_x]:
        raise SettingsError(
            f"{lacking[0]} was trained, at least in part, by a release that did not log {x}; "
            "draw it against decisions, or leave it out"
        )
    faults = [f"A run is left out: {fault}" for fault in faults]
    for fault in faults:
        warnings.warn(fault, stacklevel=3)
    groups, exhibits = group_runs(found), Exhibits()
    comparison = compare(groups, metric, minimise)
    text = page(found, groups, comparison, faults, exhibits, x)
    for folder in [target.parent, *([] if save is None else [Path(save)])]:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    write_atomically(target, text.encode())
    if save is not None:
        exhibits.save(Path(save))
    return target, comparison if len(found) > 1 else None


def _folders(runs: Sequence[_AnyPath] | _AnyPath) -> list[Path]:
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not isinstance(paths, Sequence) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise SettingsError(f"runs must be a run's folder or a list of them, not {runs!r}")
    if not paths:
        raise SettingsError("a report needs at least one run")
    return [Path(path) for path in paths]


def _check_target(target: Path) -> None:
    suffix = target.suffix.lower()
    if target.is_dir() or (target.exists() and suffix not in (".html", ".htm")):
        raise StorageError(
            f"{target} exists and is not an HTML page; give out a name like report.html"
        )
    if suffix in (".svg", ".pdf", ".csv"):
        warnings.warn(
            f"{target} will be an HTML page; --save DIR writes the figures and tables", stacklevel=4
        )
