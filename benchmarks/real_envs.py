"""Default settings on envs that we did not write, each run through the command line.

python benchmarks/real_envs.py [--only spread knights ...] [--seeds 0 1 2]
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import marl
from marl.cli import main as command_line


class Case(NamedTuple):
    command: str
    env: str
    steps: int
    episodes: int
    env_args: dict
    seats: tuple[str, ...] = ()
    """For a competitive env: each is played in turn by the trained policy, against random play."""
    flags: tuple[str, ...] = ()


MAP = {"map_size": 20, "max_cycles": 200}
BATTLE = Case("train", "magent2.environments.battle_v4", 1_000_000, 32, MAP, ("red", "blue"))
SEATS = ("player_1", "player_2")
CASES = {
    "spread": Case("train", "mpe/simple_spread-v4", 1_000_000, 400, {}),
    "battle-shared": BATTLE._replace(flags=("--assign", "*=main")),
    "battle-per-side": BATTLE,
    "knights": Case("train", "butterfly/knights_archers_zombies-v11", 400_000, 100, {}),
    "tictactoe": Case("train", "classic/tictactoe-v3", 150_000, 1000, {}, SEATS),
    "tictactoe-league": Case(
        "league", "classic/tictactoe-v3", 150_000, 1000, {}, SEATS, ("--algo", "ppo")
    ),
}


def mean_return(case, policies):
    """Over all lives of the given policies."""
    options = {"env_args": case.env_args, "episodes": case.episodes, "seed": 1000}
    if not case.seats:
        return fmean(life["return"] for life in marl.evaluate(case.env, policies, **options).lives)
    returns = []
    for seat in case.seats:
        players = {
            "ours": policies.get(seat) or next(iter(policies.values())),
            "other": marl.Random(),
        }
        result = marl.evaluate(case.env, players, {f"{seat}*": "ours", "*": "other"}, **options)
        returns.append(result.mean_return["ours"])
    return fmean(returns)


def trained(case, seed, workers):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        out = str(Path(folder) / "run")
        flags = ["--steps", case.steps, "--seed", seed, "--workers", workers, "--out", out]
        for key, value in case.env_args.items():
            flags += ["--env-arg", f"{key}={value}"]
        if command_line([case.command, case.env, *case.flags, *map(str, flags)]):
            raise SystemExit(f"training on {case.env} failed")
        return marl.load(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--skip-random", action="store_true")
    options = parser.parse_args()
    print("| Case | Decisions | Random play | Trained, by seed |\n|---|---|---|---|")
    for name in options.only:
        case = CASES[name]
        returns = [
            mean_return(case, trained(case, seed, options.workers)) for seed in options.seeds
        ]
        random = "" if options.skip_random else f"{mean_return(case, {'any': marl.Random()}):.2f}"
        shown = ", ".join(f"{value:.2f}" for value in returns)
        print(f"| {name} | {case.steps:,} | {random} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
