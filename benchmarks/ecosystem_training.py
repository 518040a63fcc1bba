"""Train prey and predators together for five minutes, then compare each with random play.

python benchmarks/ecosystem_training.py [--seconds 300] [--ranks 2] [--out runs/ecosystem]
"""

import argparse
import time

import marl

ENV = "churn/ecosystem-v0"
EPISODES = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    settings = {"ranks": options.ranks, "seed": options.seed, "out": options.out}
    with marl.Trainer(ENV, marl.PPO(batch_size=16_384), **settings) as trainer:
        trainer.train(10**12, lambda trainer, metrics: time.monotonic() < deadline)
    print(f"{trainer.steps:,} decisions\n")
    print("| Prey | Predators | Prey's return | Predators' return | Both last the episode |")
    print("|---|---|---|---|---|")
    for random in ((), ("prey",), ("predator",), ("prey", "predator")):
        policies = {**trainer.policies, **dict.fromkeys(random, marl.Random())}
        result = marl.evaluate(ENV, policies, episodes=EPISODES, seed=1000)
        survivors = {}
        for life in result.lives:
            if life["ended"] == "truncated":
                survivors.setdefault((life["world"], life["episode"]), set()).add(life["policy"])
        lasted = sum(len(species) == 2 for species in survivors.values())
        cells = ["random" if name in random else "trained" for name in ("prey", "predator")]
        cells += [f"{result.mean_return[name]:.2f}" for name in ("prey", "predator")]
        print(f"| {' | '.join(cells)} | {lasted} of {EPISODES} |", flush=True)


if __name__ == "__main__":
    main()
