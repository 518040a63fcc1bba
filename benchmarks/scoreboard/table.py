"""The scoreboard as one Markdown table."""

import json
from statistics import fmean

from scipy.stats import trim_mean


def read_runs(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def table(tasks, random_runs, columns):
    """`columns` has the runs by label. A scaled score is 0 for random play and 1 for the best."""
    floor = {run["task"]: run["scores"][-1] for run in random_runs}
    heads = [f"{label}{part}" for label in columns for part in ("", ": scaled", ": CPU s")]
    rows = [["Task", "Kind", "Decisions", "Random", "Best known", *heads]]
    rows.append(["---"] * len(rows[0]))
    scaled = {label: [] for label in columns}
    for name, task in tasks.items():
        rows.append([name, task.kind, f"{task.steps:,}", f"{floor[name]:.3g}", f"{task.best:.3g}"])
        for label, runs in columns.items():
            own = sorted((run for run in runs if run["task"] == name), key=lambda run: run["seed"])
            if not own:
                rows[-1] += [""] * 3
                continue
            finals = [run["scores"][-1] for run in own]
            scaled[label].append((fmean(finals) - floor[name]) / (task.best - floor[name]))
            seconds = fmean(run["seconds"][-1] for run in own)
            shown = ", ".join(f"{score + 0:.3g}" for score in finals)
            rows[-1] += [shown, f"{scaled[label][-1]:.2f}", f"{seconds:.0f}"]
    rows.append(["Interquartile mean", "", "", "", ""])
    for scores in scaled.values():
        rows[-1] += ["", f"{trim_mean(scores, 0.25):.2f}" if len(scores) == len(tasks) else "", ""]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
