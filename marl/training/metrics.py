"""The metrics of an update, from every rank's counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from marl.data.batch import Array
from marl.sampling.actor_table import PolicyBinding
from marl.sampling.rollout_loop import RolloutLoop


@dataclass
class Counts:
    """What one rank saw since the last update."""

    rows: dict[str, int]
    bindings: dict[str, Array]
    episodes: Array
    world_ticks: int

    @classmethod
    def take(cls, loop: RolloutLoop, bindings: Mapping[str, PolicyBinding]) -> "Counts":
        counts = cls(
            {name: binding.rows.closed for name, binding in bindings.items() if binding.rows},
            {name: binding.totals.copy() for name, binding in bindings.items()},
            loop.episodes.totals.copy(),
            loop.world_ticks,
        )
        for binding in bindings.values():
            binding.totals[:] = 0
        loop.episodes.totals[:], loop.world_ticks = 0, 0
        return counts


def policy_key(name: str, metric: str) -> str:
    return f"policy/{name}/{metric}"


def sampling_metrics(counts: Sequence[Counts], previous: Mapping[str, float]) -> dict[str, float]:
    """Means over lives or episodes keep their previous value while none ends."""
    metrics: dict[str, float] = {}

    def mean(key: str, total: float, count: float) -> None:
        if count or key in previous:
            metrics[key] = total / count if count else previous[key]

    episodes, returns, ticks = sum(
        (part.episodes for part in counts[1:]), counts[0].episodes
    ).tolist()
    metrics["episodes"] = int(episodes)
    mean("episode_return", returns, episodes)
    mean("episode_length", ticks, episodes)
    world_ticks = sum(part.world_ticks for part in counts)
    for name, first in counts[0].bindings.items():
        totals = sum((part.bindings[name] for part in counts[1:]), first)
        births, lives, returns, lengths, deaths, agent_ticks = totals.tolist()
        rows = sum(part.rows[name] for part in counts)
        for metric, count in {
            "rows": rows,
            "births": births,
            "lives": lives,
            "deaths": deaths,
        }.items():
            metrics[policy_key(name, metric)] = int(count)
        mean(policy_key(name, "return"), returns, lives)
        mean(policy_key(name, "life_length"), lengths, lives)
        mean(policy_key(name, "population"), agent_ticks, world_ticks)
    return metrics
