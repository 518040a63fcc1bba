"""Pictures of one episode's lives: populations by kind and by founder, and a family tree."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from marl.data.archive import write_output
from marl.data.genealogy import Genealogy, read_lives
from marl.errors import SettingsError, StorageError
from marl.report.charts import Exhibits, Palette, add_legend, rendered
from marl.report.markup import Markup, caveat, note, shortened, tag
from marl.report.runs import LoggedRun

PICTURES = ("svg", "pdf", "png")
_MAX_KINDS, _MAX_LINES, _MAX_LINEAGES, _MAX_LEAVES, _MAX_POINTS = 3, 10, 9, 150, 600
_MAX_RUNS = 3
_OTHERS, _ARRIVALS = "#bbbbbb", "#e4e4e4"


def plot_lives(lives: Iterable[Mapping[str, Any]], out: str | os.PathLike[str]) -> Path:
    """Draw the first episode among an evaluation's `lives`, as an .svg, .pdf or .png file."""
    target, records = Path(out).expanduser(), list(lives)
    kind = picture_kind(target)
    if not records:
        raise SettingsError("there are no lives to draw")
    episode = Genealogy.of(_first_episode(records))
    write_output(target, rendered(lambda: lineage_figure(episode), kind))
    return target


def _first_episode(lives: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    first = min((life["episode"], life["world"]) for life in lives)
    return [life for life in lives if (life["episode"], life["world"]) == first]


def lineage_sections(runs: Sequence[LoggedRun], exhibits: Exhibits) -> list[Markup]:
    """For the report: the episode that each run has kept."""
    parts: list[Markup] = []
    drawn = 0
    for run in runs:
        try:
            lives = read_lives(run.folder)
        except StorageError as error:
            parts.append(caveat(str(error)))
            continue
        if lives is None:
            continue
        if drawn == _MAX_RUNS:
            return [*parts, note(f"Only the lineages of the first {_MAX_RUNS} runs are drawn.")]
        drawn += 1
        title = "Lineages" if len(runs) == 1 else f"Lineages: {run.label}"
        parts += [tag("h2", title), exhibits.picture(title, partial(lineage_figure, lives))]
        parts.append(note(f"The first world's latest episode, up to tick {lives.end:,}."))
    return parts


def picture_kind(path: Path) -> str:
    if (kind := path.suffix.lower().removeprefix(".")) not in PICTURES:
        raise SettingsError(f"{path} must end in one of .{', .'.join(PICTURES)}")
    return kind


def lineage_figure(lives: Genealogy) -> Figure:
    """Populations on top. Below, if the env names parents, a column for each common kind."""
    ticks = np.unique(np.linspace(0, max(lives.end - 1, 0), _MAX_POINTS).astype(np.int64))
    kinds = _commonest(lives.kind, _MAX_KINDS) if (lives.parent >= 0).any() else []
    figure = Figure(figsize=(9, 7.5 if kinds else 2.6), layout="constrained")
    rows: Any = figure.subfigures(2, height_ratios=(1, 2.3)) if kinds else [figure]
    splits = {"kind": lives.kind}
    if len(set(zip(lives.kind, lives.policy, strict=True))) > len(set(lives.kind)):
        splits["policy"] = lives.policy
    for axes, (by, names) in zip(
        rows[0].subplots(1, len(splits), squeeze=False)[0], splits.items(), strict=True
    ):
        _populations(axes, lives, names, ticks)
        axes.set(title=f"Population by {by}", xlabel="tick", ylim=0)
    if kinds:
        grid = rows[1].subplots(2, len(kinds), squeeze=False, sharex=True, height_ratios=(1, 1.4))
        for kind, (upper, lower) in zip(kinds, grid.T, strict=True):
            own = lives.kind == kind
            colours = _lineages(upper, lives, own, ticks)
            upper.set_title(f"{shortened(kind, 30)}: by founder")
            _family_tree(lower, lives, own, colours)
            lower.set(xlabel="tick", xlim=(0, max(lives.end, 1)))
    return figure


def _commonest(names: Iterable[str], most: int) -> list[str]:
    return [str(name) for name, _ in Counter(names).most_common(most)]


def _populations(axes: Axes, lives: Genealogy, names: np.ndarray, ticks: np.ndarray) -> None:
    palette, shown = Palette(), _commonest(names, _MAX_LINES)
    for name in shown:
        axes.plot(ticks, lives.alive(names == name, ticks), color=palette.colour(name))
    left_out = len(set(names)) - len(shown)
    labels = (shortened(name, 30) for name in shown)
    legend = add_legend(axes, axes.lines, labels, loc="upper left", bbox_to_anchor=(1, 1))
    legend.set_title(f"{left_out:,} more are not drawn" if left_out else "")


def _lineages(axes: Axes, lives: Genealogy, own: np.ndarray, ticks: np.ndarray) -> dict[int, str]:
    """Stacks the largest lineages, and returns the colour of each by its founder."""
    founder, palette = lives.founders, Palette()
    lived = np.bincount(founder[own], (lives.died - lives.born)[own], len(founder))
    # Those that last come first, since the tree shows only them.
    lasting = np.bincount(founder[own & lives.survived], minlength=len(founder))
    largest = [row for row in np.lexsort((-lived, -lasting))[:_MAX_LINEAGES] if lived[row]]
    colours = {int(row): palette.colour(str(row)) for row in largest}
    rest, arrived = own & ~np.isin(founder, largest), lives.born[founder] > 0
    layers = [*(own & (founder == row) for row in largest), rest & ~arrived, rest & arrived]
    areas = axes.stackplot(
        ticks,
        [lives.alive(layer, ticks) for layer in layers],
        colors=[*colours.values(), _OTHERS, _ARRIVALS],
        linewidth=0,
    )
    axes.set_axisbelow(True)
    axes.set_ylim(0, 1.25 * max(lives.alive(own, ticks).max(), 1))  # Room for the legend.
    others = zip(("other founders", "other arrivals"), areas[-2:], layers[-2:], strict=True)
    if named := {label: area for label, area, layer in others if layer.any()}:
        add_legend(axes, [*named.values()], named, loc="upper center", ncols=2)
    return colours


def _family_tree(axes: Axes, lives: Genealogy, own: np.ndarray, colours: Mapping[int, str]) -> None:
    survivors = np.flatnonzero(own & lives.survived)
    # A fixed draw, so that the same lives give the same file.
    leaves = np.random.default_rng(0).permutation(survivors)[:_MAX_LEAVES]
    height = _heights(lives, leaves.tolist())
    segments, shades = [], []
    last_needed = {int(row): int(lives.died[row]) for row in leaves}
    for row in height:
        if (parent := int(lives.parent[row])) >= 0:
            last_needed[parent] = max(last_needed.get(parent, 0), int(lives.born[row]))
    for row, level in height.items():
        born, parent = lives.born[row], int(lives.parent[row])
        segments.append(
            [(born, height.get(parent, level)), (born, level), (last_needed[row], level)]
        )
        shades.append(colours.get(int(lives.founders[row]), "#999999"))
    axes.add_collection(LineCollection(segments, colors=shades, linewidths=0.7))
    axes.set(yticks=[], ylim=(-1, max(height.values(), default=0) + 1))
    axes.grid(False)
    some = f"{len(leaves):,} of " if len(leaves) < len(survivors) else ""
    axes.set_title(f"Ancestry of {some}{len(survivors):,} survivors")


def _heights(lives: Genealogy, leaves: Sequence[int]) -> dict[int, int]:
    """A level for each of these lives and their ancestors, such that no lines cross.

    A line that ends is carried on by its latest child, so there are as many levels as leaves.
    """
    children: dict[int, list[int]] = {}
    for row in lives.ancestry(leaves):
        children.setdefault(int(lives.parent[row]), []).append(row)
    surviving, height, level = set(leaves), {}, 0
    # Taken from the end, so that a later child lies nearer to its parent than an earlier one.
    waiting = children.get(-1, [])[::-1]
    while waiting:
        row = waiting.pop()
        height[row] = level
        level += row in surviving
        waiting += sorted(children.get(row, ()), key=lambda child: lives.born[child])
    return height
