"""What `marl.Evolution` learns, how fast it samples, and whether its memory is flat.

Run: python -m benchmarks.evolution cue | ecosystem | speed
"""

import resource
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from statistics import fmean, median

import tyro

import marl
from tests.learners.cue import Cue

ECOSYSTEM = "churn/ecosystem-v0"


def cue(seeds: tuple[int, ...] = (0, 1, 2), cues: int = 3, steps: int = 1_000_000) -> None:
    """The share of actions that follow the cue, in the first 3 ticks and in the last 100."""
    print("| Parents | Seed | At first | At last |\n|---|---|---|---|")
    for shuffled in (False, True):
        for seed in seeds:
            env = Cue(cues, shuffled=shuffled)
            with marl.Trainer(lambda env=env: env, marl.Evolution(), seed=seed) as trainer:
                trainer.train(steps)
            first, last = fmean(env.followed[:3]), fmean(env.followed[-100:])
            print(f"| {'shuffled' if shuffled else 'true'} | {seed} | {first:.2f} | {last:.2f} |")


def ecosystem(seconds: float = 300, seed: int = 0, episodes: int = 16) -> None:
    """Evolve both species for so many CPU seconds, then let prey compete with their ancestors."""
    algo = marl.Evolution(ancestors_every=5_000_000, ancestors=16)
    births, peaks, started = 0, {}, time.process_time()

    def watch(_, metrics):
        nonlocal births
        births += metrics["policy/prey/births"] + metrics["policy/predator/births"]
        peaks[births // 250_000] = births, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return time.process_time() - started < seconds

    with tempfile.TemporaryDirectory() as folder:
        with marl.Trainer(ECOSYSTEM, algo, seed=seed, out=folder) as trainer:
            metrics = trainer.train(10**12, watch)
        print(f"{trainer.steps:,} decisions, generation {metrics['policy/prey/generation']:.0f}")
        print("Peak MB by births:", ", ".join(f"{n:,}: {mb:.0f}" for n, mb in peaks.values()))
        store, samples = marl.PolicyStore(Path(folder, "ancestors")), {}
        for name in [name for name in store if name.startswith("prey@")]:
            samples.setdefault(int(name[5:].partition(".")[0]), []).append(store[name])
    print("| Rivals | Children of the evolved | Of the rivals |\n|---|---|---|")
    rivals = {f"Prey at {steps:,} decisions": samples[steps] for steps in sorted(samples)[:2]}
    for title, policies in (rivals | {"Random play": [marl.Random()]}).items():
        children = compete(trainer.policies, policies, episodes, seed + 1)
        print(f"| {title} | {children[True]:,} | {children[False]:,} |")


def compete(evolved, rivals, episodes, seed):
    """Half of the founding prey are the evolved policy. Returns children by whether they are."""

    def assign(agent):
        species, number = agent.split("_")
        pair, odd = divmod(int(number), 2)
        return f"rival{pair % len(rivals)}" if species == "prey" and odd else species

    policies = {**evolved, **{f"rival{place}": rival for place, rival in enumerate(rivals)}}
    with warnings.catch_warnings(action="ignore"):
        result = marl.evaluate(
            ECOSYSTEM, policies, assign, episodes=episodes, seed=seed, inherit=True
        )
    prey = [life for life in result.lives if life["team"] == "prey" and life["parent"] is not None]
    return Counter(life["policy"] == "prey" for life in prey)


def speed(size: int = 250, rounds: int = 8) -> None:
    """Decisions sampled per second in one large world, env included, in alternating rounds."""
    net, batch = marl.Evolution.default_net, 100_000
    shared = marl.PPO(batch_size=batch, minibatch_size=batch, epochs=1, lr=0)
    settings = {"net": net, "env_args": {"size": size}, "num_envs": 1}
    with (
        marl.Trainer(ECOSYSTEM, shared, **settings) as one,
        marl.Trainer(ECOSYSTEM, marl.Evolution(batch_size=batch), **settings) as many,
    ):
        trainers = {"One network for each species": one, "A network for each life": many}
        logs = {title: [] for title in trainers}
        for _ in range(rounds + 2):
            for title, trainer in trainers.items():
                logs[title].append(trainer.train(1))
    print("| Networks | Alive | Decisions a second |\n|---|---|---|")
    for title, log in logs.items():

        def total(metrics, name):
            return metrics[f"policy/prey/{name}"] + metrics[f"policy/predator/{name}"]

        alive = median(total(metrics, "population") for metrics in log[2:])
        rate = median(total(m, "rows") / (m["time/env"] + m["time/act"]) for m in log[2:])
        print(f"| {title} | {alive:,.0f} | {rate:,.0f} |")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"cue": cue, "ecosystem": ecosystem, "speed": speed})
