"""How well the default settings learn, on tasks that an outside judge scores.

    python benchmarks/scoreboard [--part tuning | held-out | algorithms] [--seeds 0 1] [TASK ...]
    python benchmarks/scoreboard --part shared-reward    # needs JaxMARL
    python benchmarks/scoreboard --part leagues [--exploiter]    # against plain self-play

Each finished run is a line of results/LABEL.jsonl, so the command carries on where it was stopped.
To score another version of marl, run it with that version's Python and another --label.
The label "released" is the one that the others are compared with, and "sb3" runs that library.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import marl
import marl_envs

HERE = Path(__file__).parent
# Versions without OpenSpiel's games borrow them from this tree.
marl_envs.__path__.append(str(HERE.parents[1] / "envs" / "marl_envs"))
sys.path.insert(1, str(HERE.parents[1]))  # Ahead of any installed package named `tests`.

from table import league_table, read_runs, table  # noqa: E402
from tasks import ALGORITHMS, HELD_OUT, SHARED_REWARD, TASKS, TUNING  # noqa: E402

RESULTS = HERE / "results"
MARKS = (1 / 6, 1 / 3, 2 / 3, 1)
"""The shares of the budget at which a run is judged."""
LEAGUES = {"Plain self-play": {"matchmaking": "latest"}, "Default league": {}}
WITH_EXPLOITER = {"With an exploiter": {"main_exploiters": 1}}


def marl_trainer(task, seed, **settings):
    kind = marl.League if task.league else marl.Trainer
    options = {"env_args": task.env_args, "steps": task.steps, "seed": seed, "workers": 0}
    if task.recurrent:
        options["net"] = marl.Net(recurrent=task.recurrent)
    return kind(task.env, threads=1, **options, **task.options, **settings)


def train(make_trainer, name, seed, marks=MARKS):
    """The score and the CPU seconds of training at each mark."""
    task, scores, seconds = TASKS[name], [], [0.0]
    warnings.simplefilter("ignore")
    with closing(make_trainer(task, seed)) as trainer:
        trainer.train(1)  # Untimed, as it may compile kernels.
        for mark in marks:
            started = time.process_time()
            trainer.train(max(round(task.steps * mark) - trainer.steps, 0))
            seconds.append(round(seconds[-1] + time.process_time() - started, 1))
            scores.append(round(task.judge(task, dict(trainer.policies)), 4))
    return {"task": name, "seed": seed, "scores": scores, "seconds": seconds[1:]}


def play_randomly(name, seed):
    warnings.simplefilter("ignore")
    score = round(TASKS[name].judge(TASKS[name], None), 4)
    return {"task": name, "seed": seed, "scores": [score], "seconds": [0]}


def fill(file, work, names, seeds, jobs):
    """Do the runs that the file lacks."""
    done = {(run["task"], run["seed"]) for run in read_runs(file)}
    missing = [(name, seed) for seed in seeds for name in names if (name, seed) not in done]
    file.parent.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        runs = {pool.submit(work, *run): run for run in missing}
        for run in as_completed(runs):
            if error := run.exception():
                print(f"{runs[run]} failed: {error!r}", file=sys.stderr)
                continue
            with file.open("a") as lines:
                print(json.dumps(run.result()), file=lines)
            print(run.result(), file=sys.stderr)


def compare_leagues(leagues, names, seeds, jobs):
    columns = {}
    for label, settings in leagues.items():
        file = RESULTS / "leagues" / f"{label}.jsonl"
        fill(file, partial(train, partial(marl_trainer, **settings), marks=[1]), names, seeds, jobs)
        columns[label] = read_runs(file)
    tasks = {name: TASKS[name] for name in names}
    return league_table(tasks, read_runs(RESULTS / "random.jsonl"), columns)


def main():
    parts = {"tuning": TUNING, "held-out": HELD_OUT, "algorithms": ALGORITHMS}
    parts["shared-reward"] = SHARED_REWARD
    parts["leagues"] = [name for name, task in (TUNING | HELD_OUT).items() if task.league]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--part", choices=parts, default="tuning")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--label", default="current", help="names the file of results")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--exploiter", action="store_true", help="a third column of the leagues")
    given = parser.parse_args()
    if unknown := set(given.tasks) - TASKS.keys():
        parser.error(f"no task is named {sorted(unknown)}")
    names = given.tasks or list(parts[given.part])
    fill(RESULTS / "random.jsonl", play_randomly, names, [0], given.jobs)
    if given.part == "leagues":
        leagues = LEAGUES | (WITH_EXPLOITER if given.exploiter else {})
        return print(compare_leagues(leagues, names, given.seeds, given.jobs))
    work, trained = partial(train, marl_trainer), names
    if given.label == "sb3":
        from sb3 import SB3_TASKS, SB3Trainer

        work, trained = partial(train, SB3Trainer), [name for name in names if name in SB3_TASKS]
    fill(RESULTS / f"{given.label}.jsonl", work, trained, given.seeds, given.jobs)
    columns = {file.stem: read_runs(file) for file in sorted(RESULTS.glob("*.jsonl"))}
    print(table({name: TASKS[name] for name in names}, columns.pop("random"), columns))


if __name__ == "__main__":
    main()
