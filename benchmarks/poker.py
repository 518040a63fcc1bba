"""Exact exploitability of leagues on Kuhn poker, Leduc poker and biased rock-paper-scissors.

python benchmarks/poker.py [--only kuhn leduc leduc-default rps] [--seeds 0 1 2]
"""

import argparse
import time

import marl
from marl.league import Equilibrium, Latest
from marl_envs import make_native
from marl_envs.games import exploitability

BIASED = {"payoff": [[0, -1, 2], [1, 0, -3], [-2, 3, 0]]}


def regularised_self_play(game, steps, seed):
    """The last policy is judged: the point of the preset is that it needs no averaging."""
    algo = marl.PPO.regularised(steps)
    options = {"num_envs": 1024, "snapshot_every": steps // 20, "seed": seed}
    with marl.League(game, algo, matchmaking=Latest(), **options) as league:
        league.train(steps)
        return exploitability(game, league.policies["main"])


def default_league(game, steps, seed):
    with marl.League(game, seed=seed) as league:
        league.train(steps)
        return exploitability(game, league.policies["main"])


def psro(game, steps, seed):
    """The pool's equilibrium mixture is judged, since each policy in it is exploitable."""
    options = {"num_envs": 512, "snapshot_every": 30_000, "payoff_games": 4_000, "seed": seed}
    with marl.League(game, env_args=BIASED, matchmaking=Equilibrium(), **options) as league:
        league.train(steps)
        mixture = {name: share for name, share in league.equilibrium().items() if share > 0}
        members = [league.store[name] for name in mixture]
        return exploitability(make_native(game, **BIASED), members, list(mixture.values()))


CASES = {
    "kuhn": (regularised_self_play, 10_000_000),
    "leduc": (regularised_self_play, 25_000_000),
    "leduc-default": (default_league, 25_000_000),
    "rps": (psro, 900_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print("| Game | Decisions | Seed | Exploitability | CPU seconds |\n|---|---|---|---|---|")
    for name in options.only:
        run, steps = CASES[name]
        for seed in options.seeds:
            started = time.process_time()
            found = run(f"churn/{name.removesuffix('-default')}-v0", steps, seed)
            seconds = time.process_time() - started
            print(f"| {name} | {steps:,} | {seed} | {found:.3f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
