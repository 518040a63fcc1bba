"""The metrics of an update, from every rank's counts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from marl.data.batch import Array
from marl.sampling.actor_table import Controller, LifeCounts
from marl.sampling.rollout_loop import RolloutLoop


@dataclass
class Counts:
    """What one rank saw since the last update."""

    rows: dict[str, int]
    lives: dict[str, LifeCounts]
    episodes: Array
    world_ticks: int
    env_steps: int
    agent_ticks: int
    shares: dict[str, float]
    """With `inherit`: the part of `agent_ticks` that each of the run's policies played."""

    @classmethod
    def take(
        cls, loop: RolloutLoop, controllers: Mapping[str, Controller], names: Iterable[str]
    ) -> "Counts":
        """`controllers` are those that train, and `names` are of all the run's policies."""
        shares = dict.fromkeys(names if loop.life_cycle.inherit else (), 0.0)
        for controller in loop.actors.controllers.values():
            if controller.name in shares:
                shares[controller.name] += controller.counts.agent_ticks
        counts = cls(
            {
                name: controller.rows.closed
                for name, controller in controllers.items()
                if controller.rows
            },
            {name: controller.counts for name, controller in controllers.items()},
            loop.episodes.totals.copy(),
            loop.world_ticks,
            loop.env_steps,
            loop.life_cycle.agent_ticks,
            shares,
        )
        for controller in loop.actors.controllers.values():
            controller.counts = LifeCounts()
        loop.life_cycle.agent_ticks = 0
        loop.episodes.totals[:], loop.world_ticks, loop.env_steps = 0, 0, 0
        return counts


def policy_key(name: str, metric: str) -> str:
    return f"policy/{name}/{metric}"


def sampling_metrics(counts: Sequence[Counts], previous: Mapping[str, float]) -> dict[str, float]:
    """Each mean comes with its count. While that is 0, the mean keeps its previous value."""
    metrics: dict[str, float] = {}

    def mean(key: str, total: float, count: float) -> None:
        if count or key in previous:
            metrics[key] = total / count if count else previous[key]

    episodes, returns, ticks = np.sum([part.episodes for part in counts], axis=0).tolist()
    metrics["episodes"] = int(episodes)
    mean("episode_return", returns, episodes)
    mean("episode_length", ticks, episodes)
    world_ticks = metrics["world_ticks"] = sum(part.world_ticks for part in counts)
    if "ticks" in previous or not previous:  # A run of format 1 has not counted them.
        metrics["ticks"] = previous.get("ticks", 0) + sum(part.env_steps for part in counts)
    for name in counts[0].lives:
        by_rank = np.array([astuple(part.lives[name]) for part in counts], np.float64)
        births, lives, returns, lengths, deaths, agent_ticks = by_rank.sum(axis=0).tolist()
        rows = sum(part.rows[name] for part in counts)
        tallies = {"rows": rows, "births": births, "lives": lives, "deaths": deaths}
        metrics |= {policy_key(name, metric): int(count) for metric, count in tallies.items()}
        mean(policy_key(name, "return"), returns, lives)
        mean(policy_key(name, "life_length"), lengths, lives)
        mean(policy_key(name, "population"), agent_ticks, world_ticks)
    everyone = sum(part.agent_ticks for part in counts)
    if any(part.shares for part in counts):
        metrics["agent_ticks"] = everyone
    for name in dict.fromkeys(name for part in counts for name in part.shares):
        mean(policy_key(name, "share"), sum(part.shares.get(name, 0) for part in counts), everyone)
    return metrics
