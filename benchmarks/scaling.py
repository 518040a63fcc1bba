"""How speed and memory scale, as ratios between two set-ups that take turns on the machine.

Run: python benchmarks/scaling.py [--only update ranks] [--repeats 5] [--seconds 1.5]
Every set-up has a fresh process, and uses PPO with 4 epochs, batch 8,192 and minibatch 2,048;
`learners` uses PPO's defaults.
A ratio is the median over pairs of turns, with its range in brackets.
"""

import contextlib
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal

import pettingzoo
import tyro
from churn_env import ChurnEnv

import marl
import marl_envs  # noqa: F401  (registers the churn/ ids)

BATCH, MINIBATCH, EPOCHS = 8192, 2048, 4
SKIRMISH = "churn/skirmish-v0"
NATIVE_WORLDS = {SKIRMISH: 64, "churn/ecosystem-v0": 16}
Part = Literal[
    "update", "learners", "native", "ranks", "opponents", "agents", "ids", "pool", "help"
]


# Set-ups. Each yields a function that works for some seconds and returns what it measured.


def ppo():
    return marl.PPO(batch_size=BATCH, minibatch_size=MINIBATCH, epochs=EPOCHS)


def train_for(trainer, seconds):
    updates, before, started = [], trainer.steps, time.perf_counter()

    def keep_going(trainer, metrics):
        updates.append(metrics | {"elapsed": time.perf_counter() - started})
        return updates[-1]["elapsed"] < seconds

    trainer.train(10**12, keep_going)
    decisions = trainer.steps - before
    return {
        "rate": decisions / updates[-1]["elapsed"],
        "update_rate": decisions / sum(metrics["time/learn"] for metrics in updates),
        "in_play": min(metrics.get("league/in_play", 0) for metrics in updates),
        "pool": updates[-1].get("league/pool", 0),
    }


@contextlib.contextmanager
def training(env, **settings):
    with marl.Trainer(env, ppo(), device="cpu", workers=0, **settings) as trainer:
        yield partial(train_for, trainer)


@contextlib.contextmanager
def training_with_defaults(**change):
    with marl.Trainer(ChurnEnv, device="cpu", workers=0, **change) as trainer:
        yield partial(train_for, trainer)


@contextlib.contextmanager
def plain_torch():
    from plain_ppo import PlainPPO

    env = ChurnEnv()
    inputs, actions = env.observation_space(None).shape[0], env.action_space(None).n
    learner = PlainPPO(inputs, actions, BATCH, MINIBATCH, EPOCHS)

    def update_for(seconds):
        updates, started = 0, time.perf_counter()
        while not updates or time.perf_counter() - started < seconds:
            learner.update()
            updates += 1
        return {"update_rate": updates * BATCH / (time.perf_counter() - started)}

    yield update_for


@contextlib.contextmanager
def training_after(ids):
    """Nearly everyone dies each tick until `ids` have been seen. Then deaths are as usual."""
    envs = []

    def make():
        envs.append(ChurnEnv(death_rate=0.9))
        return envs[-1]

    def seen():
        return sum(env.born for env in envs)

    with marl.Trainer(make, ppo(), device="cpu", workers=0) as trainer:
        trainer.train(10**12, lambda *_: seen() < ids)
        for env in envs:
            env.death_rate = ChurnEnv().death_rate
        yield lambda seconds: train_for(trainer, seconds) | {"ids": seen()}


def fill(store, count):
    """Add snapshots, of up to 32 different networks. Returns the seconds that each add took."""
    env = pettingzoo.make("parallel", SKIRMISH)
    agent = next(iter(env.reset(seed=0)[0]))
    spaces = env.observation_space(agent), env.action_space(agent)
    networks = [marl.Policy(*spaces, seed=seed) for seed in range(32)]
    seconds = []
    for number in range(count):
        started = time.perf_counter()
        store.add(f"rival{number}", networks[number % len(networks)])
        seconds.append(time.perf_counter() - started)
    return seconds


@contextlib.contextmanager
def league_against(rivals):
    """A league reuses an opponent over consecutive games, to spare the disk. With long games and
    ample capacity it draws afresh for each, so that every rival is in play at once."""
    from marl.league.matchmaking import Matchmaker

    class Rivals(Matchmaker):
        def weights(self, field):
            return [float(name.startswith("rival")) for name in field.names]

    settings = {"num_envs": 128, "capacity": 256, "snapshot_every": 10**12, "device": "cpu"}
    settings |= {"env_args": {"max_cycles": 2000}, "matchmaking": Rivals()}
    with tempfile.TemporaryDirectory() as out:
        fill(marl.PolicyStore(Path(out, "pool")), rivals)
        with marl.League(SKIRMISH, ppo(), out=out, **settings) as league:
            yield partial(train_for, league)


@contextlib.contextmanager
def league_with_pool(size):
    # Snapshots are still taken, but too rarely for the small pool to outgrow the cache.
    settings = {"num_envs": 64, "capacity": 16, "snapshot_every": 300_000, "device": "cpu"}
    with marl.League(SKIRMISH, ppo(), **settings) as league:
        last_adds = median(fill(league.store, size - len(league.store))[-5:])
        # The first games were drawn before the pool was filled.
        league.train(1)
        league.train(10**6, lambda _, metrics: metrics["league/games"] < 64)
        yield lambda seconds: train_for(league, seconds) | {"add": last_adds}


# Taking turns


def serve(set_up, pipe):
    with set_up() as work:
        work(0.5)
        pipe.send("warm")
        while seconds := pipe.recv():
            found = work(seconds)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            pipe.send(found | {"megabytes": peak / (1e6 if sys.platform == "darwin" else 1e3)})


def take_turns(*set_ups, repeats, seconds):
    """For each set-up, a list of values under each name. A waiting set-up uses no CPU."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    try:
        for set_up in set_ups:
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(set_up, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        turns = {pipe: [] for pipe in pipes}
        for repeat in range(repeats):
            for pipe in pipes[:: -1 if repeat % 2 else 1]:
                pipe.send(seconds)
                turns[pipe].append(pipe.recv())
    finally:
        for pipe in pipes:
            with contextlib.suppress(BrokenPipeError):
                pipe.send(None)
        for process in processes:
            process.join()
    return [{key: [turn[key] for turn in own] for key in own[0]} for own in turns.values()]


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def ratio_row(what, values, baseline, target, unit="{:,.0f}/s"):
    ratios = [value / base for value, base in zip(values, baseline, strict=True)]
    ratio = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    row(what, unit.format(median(values)), unit.format(median(baseline)), ratio, target)


def memory_row(what, large, small, target):
    large, small = large["megabytes"][-1], small["megabytes"][-1]
    row(
        f"{what}: peak memory",
        f"{large:.0f} MB",
        f"{small:.0f} MB",
        f"{large - small:+.0f} MB",
        target,
    )


# The comparisons


def update(turns):
    ours, plain = turns(partial(training, ChurnEnv), plain_torch)
    what = "The update alone against plain eager torch, one thread"
    ratio_row(what, ours["update_rate"], plain["update_rate"], "1.8x")


def learners(turns):
    memories = ({"net": marl.Net(recurrent=kind)} for kind in ("gru", "mingru"))
    changes = {}, {"algo": marl.PPO(critic="team")}, *memories
    plain, team, gru, mingru = turns(*(partial(training_with_defaults, **each) for each in changes))
    ratio_row(
        "The team critic against the local one, on churn", team["rate"], plain["rate"], "0.7x"
    )
    ratio_row("A GRU against feed-forward, on churn", gru["rate"], plain["rate"], "0.5x")
    ratio_row("A minGRU against feed-forward, on churn", mingru["rate"], plain["rate"], "0.5x")


def native(turns):
    set_ups = [partial(training, env, num_envs=worlds) for env, worlds in NATIVE_WORLDS.items()]
    for (env, worlds), run in zip(NATIVE_WORLDS.items(), turns(*set_ups), strict=True):
        what = f"Training on `{env}` ({worlds} worlds) against its updates alone"
        ratio_row(what, run["rate"], run["update_rate"], "0.75x")


def ranks(turns):
    for name, env, worlds in (("churn", ChurnEnv, 16), (f"`{SKIRMISH}`", SKIRMISH, 64)):
        two, one = turns(*(partial(training, env, num_envs=worlds, ranks=n) for n in (2, 1)))
        ratio_row(f"Two ranks against one, on {name}", two["rate"], one["rate"], "1.6x")


def opponents(turns):
    many, one = turns(partial(league_against, 16), partial(league_against, 1))
    fewest = min(many["in_play"]), min(one["in_play"])
    if fewest != (16, 1):
        raise RuntimeError(f"{fewest} opponents were in play, not (16, 1)")
    ratio_row("16 distinct opponents in play against one", many["rate"], one["rate"], "0.8x")


def agents(turns):
    sizes = 4000, 400
    runs = turns(*(partial(training, partial(ChurnEnv, size), num_envs=1) for size in sizes))
    ticks = [[1e3 * n / rate for rate in run["rate"]] for n, run in zip(sizes, runs, strict=True)]
    what = "4,000 living agents against 400"
    ratio_row(f"{what}: time per tick", *ticks, "at most 10x", unit="{:.1f} ms")
    memory_row(what, *runs, "at most linear")


def ids(turns):
    old, young = turns(partial(training_after, 500_000), partial(training_after, 30_000))
    what = f"{old['ids'][-1]:,} ids ever seen against {young['ids'][-1]:,}"
    ratio_row(f"{what}: speed", old["rate"], young["rate"], "flat")
    memory_row(what, old, young, "flat")


def pool(turns, size):
    large, small = turns(partial(league_with_pool, size), partial(league_with_pool, 10))
    what = f"A pool of {size:,} against 10, at capacity 16"
    ends = f"ending at {large['pool'][-1]:,} and {small['pool'][-1]}"
    ratio_row(f"{what} ({ends}): speed", large["rate"], small["rate"], "0.9x")
    memory_row(what, large, small, "under +100 MB")
    adds = [1e3 * run["add"][0] for run in (large, small)]
    cells = *(f"{add:.2f} ms" for add in adds), f"{adds[0] / adds[1]:.2f}x"
    row(f"{what}: an add (median of the last five)", *cells, "flat")


def command_help(repeats):
    def timed(*command):
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    command = Path(sys.executable).with_name("marl")
    timed(command, "--help")  # Fills the caches.
    pairs = [(timed(command, "--help"), timed(sys.executable, "-c", "")) for _ in range(repeats)]
    what = "`marl --help` against starting Python"
    ratio_row(what, *zip(*pairs, strict=True), "under 0.5 s", unit="{:.2f} s")


def main(
    only: tuple[Part, ...] = (), repeats: int = 5, seconds: float = 1.5, pool_size: int = 10_000
) -> None:
    """Print a row for each comparison.

    Args:
        only: The comparisons to run. By default, all.
        repeats: Turns for each set-up.
        seconds: The length of a turn.
        pool_size: Snapshots in the large pool.
    """
    if repeats < 1 or seconds <= 0 or pool_size < 10:
        sys.exit("repeats and seconds must be positive, and pool-size at least 10")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    turns = partial(take_turns, repeats=repeats, seconds=seconds)
    parts = {
        f.__name__: partial(f, turns)
        for f in (update, learners, native, ranks, opponents, agents, ids)
    }
    parts |= {"pool": partial(pool, turns, pool_size), "help": partial(command_help, repeats)}
    row("Comparison", "Measured", "Against", "Ratio", "Target")
    row(*["---"] * 5)
    failed = False
    for name in only or parts:
        try:
            parts[name]()
        except (EOFError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
            failed = True
            row(name, f"failed: {str(error) or 'see the error above'}", "", "", "")
    sys.exit(int(failed))


if __name__ == "__main__":
    tyro.cli(main)
