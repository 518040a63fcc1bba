"""Plain self-play, PFSP, the default and the full league on skirmish, at an equal budget.

Each final main policy meets the scripted bots, which it never saw in training, and a fresh
exploiter that is trained against it alone. The budget counts every learner's decisions.

    python benchmarks/skirmish_leagues.py [--steps N] [--seeds 0 1 2] [--only pfsp ...] [--no-bots]
"""

import argparse
from statistics import fmean

import marl
from marl_envs.skirmish import BOTS

ENV = "churn/skirmish-v0"
LEAGUES = {
    "self-play": {"matchmaking": "latest"},
    "pfsp": {"matchmaking": "pfsp"},
    "default": {},
    "full": {"main_exploiters": 1, "league_exploiters": 1},
}


def team_ppo(steps):
    """Games are won by teams, and the team critic is what lets a unit play for its own."""
    lr = marl.Linear(2e-3, 0, steps)
    return marl.PPO(critic="team", batch_size=8192, gamma=0.99, gae_lambda=0.95, lr=lr)


def win_rate(policy, opponent):
    """Of 400 games, half on each side."""
    return fmean(
        marl.evaluate(
            ENV, {own: policy, other: opponent}, episodes=200, num_envs=200, seed=1000
        ).win_rate[own]
        for own, other in (("red", "blue"), ("blue", "red"))
    )


def exploiter_of(policy, steps, seed):
    with marl.Trainer(
        ENV, team_ppo(steps), policies={"blue": policy.frozen()}, num_envs=128, seed=seed + 100
    ) as trainer:
        trainer.train(steps)
        return trainer.policies["red"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LEAGUES, default=list(LEAGUES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=5_000_000)
    parser.add_argument("--exploiter-steps", type=int, default=2_000_000)
    parser.add_argument("--no-bots", action="store_true", help="they take longer than small runs")
    options = parser.parse_args()
    bots = {} if options.no_bots else BOTS
    headings = ["League", "Seed", *bots, "Fresh exploiter"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for seed in options.seeds:
        for name in options.only:
            settings = {"num_envs": 128, "seed": seed, **LEAGUES[name]}
            with marl.League(ENV, team_ppo(options.steps), **settings) as league:
                league.train(options.steps)
            main_policy = league.policies["main"]
            opponents = [
                *map(marl.Scripted, bots.values()),
                exploiter_of(main_policy, options.exploiter_steps, seed),
            ]
            rates = " | ".join(f"{win_rate(main_policy, opponent):.0%}" for opponent in opponents)
            print(f"| {name} | {seed} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
