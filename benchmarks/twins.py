"""Each compiled twin against its original, with the same seeds and actions.

Run: python benchmarks/twins.py [--ticks 100000] [--only spread]

The twin plays many worlds at once, as in training, and the original then replays each episode.
That takes a third of the time of `assert_same_env`, which the tests use. Where an env has
arguments, a quarter of the ticks are at random ones. The first difference stops the run.
"""

import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import mpe2  # noqa: F401 (registers its ids)
import numpy as np
import pettingzoo
import tyro
from gymnasium import spaces

from marl_envs import ACTS, OBSERVED, TERMINATED, TRUNCATED, Orders, make_native

sys.path.append(str(Path(__file__).resolve().parents[1]))

from tests.envs.twins import PARTICLES, Forgetful, foraging_arguments, particle_arguments

WORLDS, TOLERANCE = 16, 1e-6
FORAGING = "fast/Foraging-10x10-3p-3f-v3"
ORIGINALS = PARTICLES | {
    FORAGING: "lbforaging:Foraging-10x10-3p-3f-v3",
    "fast/tictactoe-v3": "classic/tictactoe-v3",
    "fast/connect_four-v3": "classic/connect_four-v3",
}


class Entry(NamedTuple):
    agent: str
    flags: int
    reward: float
    obs: Any
    action: Any


def random_actions(space, group, rng):
    if isinstance(space, spaces.Box):
        return rng.random((len(group.slot), *space.shape), np.float32)
    scores = rng.random((len(group.slot), space.n))
    return (scores if group.mask is None else scores + group.mask).argmax(axis=1)


def play_twin(env, seeds, rng):
    """An episode for each seed, as a list of ticks, each a list of entries."""
    running, episodes = np.arange(len(seeds)), [[] for _ in seeds]
    env.reset(running, seeds)
    while len(running):
        tick, orders = env.observe(running), []
        for world in running:
            episodes[world].append([])
        for group in tick.groups:
            actions = random_actions(env.kinds[group.kind].action_space, group, rng)
            numbers = group.slot if group.number is None else group.number
            teams = np.full_like(numbers, group.kind) if group.team is None else group.team
            agents = [
                f"{env.prefix(group.kind, t)}_{n}" for t, n in zip(teams, numbers, strict=True)
            ]
            columns = group.flags.tolist(), group.reward.tolist(), group.obs.copy(), actions
            for world, *values in zip(group.world, agents, *columns, strict=True):
                episodes[world][-1].append(Entry(*values))
            acts = group.flags & ACTS > 0
            world, slot = group.world[acts], group.slot[acts]
            orders.append(Orders(kind=group.kind, world=world, slot=slot, action=actions[acts]))
        running = np.setdiff1d(running, tick.done)
        if len(running):
            env.step(running, orders)
    return episodes


def replay_pettingzoo(env, seed, episode):
    """For each entry: the original's observation, reward, termination and truncation."""
    env.reset(seed=seed)
    for entries in episode:
        for agent, flags, *_ in entries:
            obs = env.observe(agent) if flags & OBSERVED else None
            if isinstance(obs, dict) and env.terminations[agent]:
                del obs["action_mask"]  # after the end, it shows whose turn it would have been
            yield obs, env.rewards[agent], env.terminations[agent], env.truncations[agent]
        for entry in entries:
            if entry.flags & ACTS:
                if env.agent_selection != entry.agent:
                    raise AssertionError(f"it is {env.agent_selection}'s turn, not {entry.agent}'s")
                env.step(entry.action)


def replay_foraging(env, seed, episode):
    observations, _ = env.reset(seed=seed)
    rewards, ending = [0] * len(observations), (False, False)
    for entries in episode:
        for obs, reward in zip(observations, rewards, strict=True):
            yield obs, reward, *ending
        if not any(ending):
            observations, rewards, *ending, _ = env.step([entry.action for entry in entries])


def gap(ours, theirs):
    if isinstance(theirs, dict):
        return max(gap(ours[key], part) for key, part in theirs.items())
    if ours.shape != theirs.shape:
        return np.inf
    return 0.0 if ours.tobytes() == theirs.tobytes() else np.abs(ours - theirs.astype(float)).max()


def compare(name, arguments, ticks, rng):
    """At least this many ticks. Returns how many, and the largest gap between two numbers."""
    twin = make_native(name, **arguments)
    twin.allocate(WORLDS)
    if name == FORAGING:
        original, replay = Forgetful(**arguments), replay_foraging
    else:
        original = pettingzoo.make("aec", ORIGINALS[name], **arguments).unwrapped
        replay = replay_pettingzoo
    played, largest = 0, 0.0
    while played < ticks:
        seeds = rng.integers(2**31, size=WORLDS)
        for seed, episode in zip(seeds.tolist(), play_twin(twin, seeds, rng), strict=True):
            entries = [(tick, entry) for tick, part in enumerate(episode) for entry in part]
            answers = replay(original, seed, episode)
            for (tick, entry), answer in zip(entries, answers, strict=True):
                obs, reward, *ending = answer
                gaps = abs(entry.reward - reward), 0 if obs is None else gap(entry.obs, obs)
                flags = [entry.flags & flag > 0 for flag in (TERMINATED, TRUNCATED)]
                if flags != ending or not all(found <= TOLERANCE for found in gaps):
                    sys.exit(f"{name} {arguments}, seed {seed}, tick {tick}:\n{entry}\n{answer}")
                largest = max(largest, *gaps)
            played += len(episode) - 1
    return played, largest


def main(ticks: int = 100_000, only: str = ""):
    """Prints a Markdown table.

    Args:
        ticks: The least for each twin.
        only: A part of the ids to run.
    """
    print("| Twin | Original | Ticks | Random settings | Largest gap | CPU seconds |")
    print("|---|---|---|---|---|---|")
    for name in [name for name in ORIGINALS if only in name]:
        rng, started, results = np.random.default_rng(1), time.process_time(), []
        while (name in PARTICLES or name == FORAGING) and sum(n for n, _ in results) < ticks / 4:
            drawn = foraging_arguments(rng) if name == FORAGING else particle_arguments(name, rng)
            results.append(compare(name, drawn, 1, rng))
        plain = gymnasium.spec(name.removeprefix("fast/")).kwargs if name == FORAGING else {}
        results.append(compare(name, plain, ticks - sum(n for n, _ in results), rng))
        played, gaps = zip(*results, strict=True)
        cells = name, ORIGINALS[name], f"{sum(played):,}", len(results) - 1, f"{max(gaps):.0e}"
        print(
            f"| {' | '.join(map(str, cells))} | {time.process_time() - started:.0f} |", flush=True
        )


if __name__ == "__main__":
    tyro.cli(main)
