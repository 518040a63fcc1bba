"""marl, Stable-Baselines3 with SuperSuit, and RLlib, in turn on the same envs and PPO settings.

Run: python benchmarks/peers [--parts speed learning sweep] [--workloads spread] [--repeats 2]

Linux only. The first run installs the peers in .venv-peers. Decisions and returns are counted
inside the envs. Rates leave out everything up to the end of the first update.

`--parts jaxmarl` is JaxMARL against marl, each on its own port of simple_spread. Only that part
and `jaxmarl-sweep` install JaxMARL, in a venv of its own.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from math import inf, nan
from pathlib import Path
from statistics import median
from typing import Literal

import tyro

sys.path.append(str(Path(__file__).resolve().parents[1]))

import trial
from configs import CANDIDATES, CHOSEN, PORTED_CANDIDATES, PORTED_CHOSEN
from workloads import PORTED_SPREAD, WORKLOADS

VENV = trial.HERE.parents[1] / ".venv-peers"
NAMES = {"marl": "marl", "sb3": "SB3 + SuperSuit", "rllib": "RLlib"}
# Ray's servers and look-ups then cannot leave the machine, whatever its settings cover.
LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
PORTED_NAMES = {"jaxmarl": "JaxMARL", "marl": "marl"}
ported_return = partial(trial.recent_return, lives=6000)


def install(requirements, venv):
    wanted, installed = (trial.HERE / requirements).read_text(), venv / "requirements.txt"
    if installed.exists() and installed.read_text() == wanted:
        return
    print(f"Installing {requirements} in {venv}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    # Torch comes first and alone, so that nothing else can pull in another build of it.
    torch = [[line] for line in wanted.splitlines() if line.startswith("torch==")]
    for packages in (*torch, ["--requirement", trial.HERE / requirements]):
        subprocess.run([venv / "bin/pip", "install", "--quiet", *packages], check=True)
    installed.write_text(wanted)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def spread_of(values, form="{:,.0f}"):
    """The median, and the range if there are several."""
    middle, low, high = (form.format(pick(values)) for pick in (median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low}-{high})"


def label(config):
    return ", ".join(f"{key}={value}" for key, value in config.items())


def failure(error):
    return f"fails: `{str(error).replace('|', '/').replace('`', '')}`"


@dataclass(frozen=True)
class Benchmark:
    """Prints a Markdown table for each part."""

    parts: tuple[Literal["speed", "learning", "sweep", "jaxmarl", "jaxmarl-sweep"], ...] = (
        "speed",
        "learning",
    )
    """`learning` is the time to a target return. `sweep` times every candidate in configs.py."""
    libraries: tuple[Literal["marl", "sb3", "rllib"], ...] = tuple(NAMES)
    """Who takes part."""
    workloads: tuple[Literal[tuple(WORKLOADS)], ...] = tuple(WORKLOADS)
    """What they train on."""
    repeats: int = 3
    """Fresh processes per library and workload, for speed."""
    seconds: float = 4.0
    """The least time over which a rate is measured. It spans whole updates, at least two."""
    seeds: int = 1
    """Runs per library and workload, for learning."""
    cap: float = 60.0
    """Seconds after its first update at which a run that has not reached the target is stopped."""
    jaxmarl_decisions: int = 2_000_000
    """How long JaxMARL trains. Its return at the end is marl's target."""
    jaxmarl_venv: Path = Path("~/.cache/marl/venv-jaxmarl")
    """Where JaxMARL is installed."""

    def command(self, library):
        venv = self.jaxmarl_venv.expanduser().absolute() if library == "jaxmarl" else VENV
        return [
            *(LOOPBACK_ONLY if library == "rllib" else ()),
            sys.executable if library in ("marl", "bare") else venv / "bin/python",
            trial.HERE / f"run_{library}.py",
        ]

    def config(self, library, workload):
        return CANDIDATES[library][CHOSEN[workload][library]]

    def timed(self, library, workload, config, seed=0):
        seconds = self.seconds / 4 if library == "bare" else self.seconds

        def enough(updates):
            return len(updates) > 2 and updates[-1].seconds - updates[0].seconds >= seconds

        return trial.run(self.command(library), workload, config, enough, seed=seed)

    def in_turn(self, configs, repeats, measure):
        """Results by entrant, taking turns. One that fails has its error, and is not run again."""
        results = {entrant: [] for entrant in configs}
        for seed in range(repeats):
            for entrant, config in configs.items():
                if isinstance(results[entrant], list):
                    try:
                        results[entrant].append(measure(entrant[0], config, seed))
                    except trial.TrialError as error:
                        results[entrant] = error
        return results

    def speed(self):
        columns = "Decisions/s", "marl's ratio", "Start to first update", "Peak memory"
        heading("Speed", "Workload", "Library", "Configuration", *columns)
        best_peer, ours = {}, {}
        for workload in self.workloads:
            configs = {(library,): self.config(library, workload) for library in self.libraries}
            configs |= {("bare", n): {"processes": n} for n in (1, 2)}
            results = self.in_turn(
                configs,
                self.repeats,
                lambda library, config, seed, name=workload: self.timed(
                    library, name, config, seed
                ),
            )
            for entrant, runs in results.items():
                library = entrant[0]
                start = workload, NAMES.get(library, "The env alone"), label(configs[entrant])
                if isinstance(runs, trial.TrialError):
                    row(*start, failure(runs), "", "", "")
                    continue
                rates = [trial.rate(run.updates) for run in runs]
                ratio, costs = "", ("", "")
                if library == "marl":
                    ours[workload] = median(rates)
                elif workload in ours:
                    ratio = f"{ours[workload] / median(rates):.2f}x"
                if library != "bare":
                    first_update = median(run.updates[0].seconds for run in runs)
                    costs = f"{first_update:.1f} s", f"{max(run.megabytes for run in runs):,.0f} MB"
                if library not in ("marl", "bare"):
                    best_peer[workload] = max(best_peer.get(workload, 0), median(rates))
                row(*start, spread_of(rates), ratio, *costs)
        if "churn-fresh" in ours and "churn-reused" in best_peer:
            ratio = ours["churn-fresh"] / best_peer["churn-reused"]
            print(f"\nmarl on fresh ids against the best peer on reused ids: {ratio:.2f}x")

    def learning(self):
        columns = "Seconds from start", "Of which to first update", "Decisions", "Last return"
        heading("Time to a target return", "Workload", "Target", "Library", "Reached", *columns)
        for workload in self.workloads:
            if WORKLOADS[workload].target is not None:
                for library in self.libraries:
                    self.learn(library, workload, WORKLOADS[workload].target)

    def learn(self, library, workload, target):
        recent_return = partial(trial.recent_return, lives=WORKLOADS[workload].lives)

        def reached(updates):
            found = recent_return(updates)
            return found is not None and found >= target

        def enough(updates):
            return reached(updates) or updates[-1].seconds - updates[0].seconds >= self.cap

        start, config = (workload, f"{target:g}", NAMES[library]), self.config(library, workload)
        try:
            runs = [
                trial.run(
                    self.command(library), workload, config, enough, seed=seed, learning=True
                )[0]
                for seed in range(self.seeds)
            ]
        except trial.TrialError as error:
            row(*start, failure(error), "", "", "", "")
            return
        hits = sum(map(reached, runs))
        bound = "" if hits == len(runs) else "over "
        returns = [found for found in map(recent_return, runs) if found is not None]
        row(
            *start,
            f"{hits} of {len(runs)}",
            bound + spread_of([run[-1].seconds for run in runs], "{:.1f}"),
            f"{median(run[0].seconds for run in runs):.1f}",
            bound + spread_of([run[-1].decisions for run in runs]),
            f"{median(returns):.2f}" if returns else "too few lives ended",
        )

    def sweep(self):
        heading("Candidates", "Workload", "Library", "Candidate", "Configuration", "Decisions/s")
        for workload in self.workloads:
            for library in self.libraries:
                for name, config in CANDIDATES[library].items():
                    chosen = " (chosen)" if CHOSEN[workload][library] == name else ""
                    start = workload, NAMES[library], name + chosen, label(config)
                    try:
                        found = trial.rate(self.timed(library, workload, config).updates)
                    except trial.TrialError as error:
                        row(*start, failure(error))
                    else:
                        row(*start, f"{found:,.0f}")

    def jaxmarl(self):
        columns = "Decisions/s", "Start to first update", "Return", "At decisions", "From start"
        heading("Against JaxMARL", "Seed", "Library", "Configuration", *columns)
        ratios = [self.race_jaxmarl(seed) for seed in range(self.seeds)]
        speeds, times, reached = zip(*ratios, strict=True)
        share = ("" if all(reached) else "over ") + spread_of(times, "{:.2f}")
        print(f"\nmarl's speed is {spread_of(speeds, '{:.2f}')} times JaxMARL's.")
        print(f"It reaches JaxMARL's final return in {share} of the time.")

    def race_jaxmarl(self, seed):
        """marl's best ratios of speed and of time, and whether it reached the target."""

        def trained(updates):
            return updates[-1].decisions >= self.jaxmarl_decisions and ported_return(updates)

        (config,) = PORTED_CHOSEN["jaxmarl"]
        their_rate, theirs = self.race("jaxmarl", config, seed, trained, cap=inf)

        def reached(updates):
            return (ported_return(updates) or -inf) >= ported_return(theirs)

        runs = [self.race("marl", one, seed, reached, self.cap) for one in PORTED_CHOSEN["marl"]]
        rates, ours = zip(*runs, strict=True)
        best = min(ours, key=lambda run: (not reached(run), run[-1].seconds))
        return max(rates) / their_rate, best[-1].seconds / theirs[-1].seconds, reached(best)

    def race(self, library, config, seed, finished, cap):
        """Prints a row. Returns the rate, and the updates up to the first that is `finished`."""
        until_finished = []

        def enough(updates):
            if not until_finished and finished(updates):
                until_finished.extend(updates)
            seconds = updates[-1].seconds - updates[0].seconds
            return seconds >= (self.seconds if until_finished else cap) and len(updates) > 2

        updates = trial.run(self.command(library), PORTED_SPREAD, config, enough, seed=seed).updates
        rate, run = trial.rate(updates), until_finished or updates
        start = str(seed), PORTED_NAMES[library], label(config), f"{rate:,.0f}"
        end = f"{ported_return(run) or nan:.2f}", f"{run[-1].decisions:,.0f}"
        row(*start, f"{run[0].seconds:.1f} s", *end, f"{run[-1].seconds:.1f} s")
        return rate, run

    def jaxmarl_sweep(self):
        heading("Candidates on the ports", "Library", "Configuration", "Decisions/s")
        for library, configs in PORTED_CANDIDATES.items():
            for config in configs:
                chosen = " (chosen)" if config in PORTED_CHOSEN[library] else ""
                found = trial.rate(self.timed(library, PORTED_SPREAD, config).updates)
                row(PORTED_NAMES[library], label(config) + chosen, f"{found:,.0f}")


def main():
    benchmark = tyro.cli(Benchmark)
    if min(benchmark.repeats, benchmark.seeds) < 1:
        sys.exit("repeats and seeds must be at least 1")
    ported = {part for part in benchmark.parts if part.startswith("jaxmarl")}
    if ported:
        install("requirements-jaxmarl.txt", benchmark.jaxmarl_venv.expanduser())
    if set(benchmark.parts) != ported and set(benchmark.libraries) != {"marl"}:
        install("requirements.txt", VENV)
    # The configurations are for two cores, so a larger machine lends only two.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for part in benchmark.parts:
        getattr(benchmark, part.replace("-", "_"))()


if __name__ == "__main__":
    main()
