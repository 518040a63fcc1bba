"""The metrics of an update, from every rank's counts and from the entries of `log_infos`."""

import math
import numbers
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from marl.data.batch import Array
from marl.distributed.communicator import Communicator
from marl.runs.metric_lines import count_keys
from marl.sampling.actor_table import Controller, LifeCounts
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.base import suggestion
from marl.training.hooks import Hook, Metrics

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

_ABSENT = object()
_PATIENCE = 10
"""Updates to wait for a key while no episode ends, since many are given only at the end."""
_MOST_NAMES = 50

_Sums = dict[tuple[str, str], list[float]]
"""(policy, key) -> [total, count]"""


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
            {name: each.rows.closed for name, each in controllers.items() if each.rows},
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


class InfoMetrics(Hook):
    """Counts the info that comes with each decision of a trainable policy, and a life's last."""

    every_rank = True

    def __init__(self, keys: Sequence[str], loop: RolloutLoop, comm: Communicator) -> None:
        self._keys, self._comm = list(dict.fromkeys(keys)), comm
        self._sums: _Sums = defaultdict(lambda: [0.0, 0])
        self._means: Metrics = {}
        self._problems: dict[str, str] = {}
        self._names_seen: dict[str, None] = {}
        self._warned: set[str] = set()
        loop.on_infos = self._add

    def _add(self, controller: Controller, infos: Sequence[Mapping[str, Any]]) -> None:
        for key in self._keys:
            total, count = 0.0, 0
            for info in infos:
                if (value := _entry(info, key)) is _ABSENT:
                    if not self._means and len(self._names_seen) < _MOST_NAMES:
                        self._names_seen |= dict.fromkeys(map(str, info))
                elif (number := _number(value)) is None:
                    self._problems.setdefault(key, f"{value!r:.60}")
                else:
                    total, count = total + number, count + 1
            if count:
                sums = self._sums[str(controller.name), key]
                sums[:] = sums[0] + total, sums[1] + count

    def after_update(self, trainer: "Trainer", metrics: Metrics) -> Metrics:
        """While a key is not seen, its mean keeps its last value and its count is 0."""
        pooled: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        for sums, problems in self._comm.gather((dict(self._sums), self._problems)):
            self._problems = problems | self._problems
            for (policy, key), (total, count) in sums.items():
                for name in (f"info/{key}", policy_key(policy, f"info/{key}")):
                    pooled[name] = [pooled[name][0] + total, pooled[name][1] + count]
        self._sums.clear()
        self._means |= {name: total / count for name, (total, count) in pooled.items()}
        if not self._comm.rank:
            waited = metrics["episodes"] or metrics["update"] >= _PATIENCE
            self._warn(bool(waited) or trainer.steps >= trainer.target)
        counts = {count_keys(name)[0]: pooled[name][1] for name in self._means}
        return self._means | counts

    def _warn(self, of_missing: bool) -> None:
        for key in [key for key in self._keys if key not in self._warned]:
            if key in self._problems:
                problem = (
                    f"info[{key!r}] was {self._problems[key]}, which is not one finite number; "
                    "such values are left out of its mean"
                )
            elif of_missing and f"info/{key}" not in self._means:
                seen = list(self._names_seen)
                hint = suggestion(key, seen) or f"; the infos have {seen or 'no keys'}"
                problem = f"no info of a trainable policy's agent has had {key!r} so far{hint}"
            else:
                continue
            self._warned.add(key)
            warnings.warn(f"log_infos: {problem}", stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        return {"sums": [(*name, *sums) for name, sums in self._sums.items()], "means": self._means}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        endings = tuple(f"info/{key}" for key in self._keys)
        self._means = {
            name: mean for name, mean in state["means"].items() if name.endswith(endings)
        }
        for policy, key, *sums in state["sums"] if not self._comm.rank else ():
            if key in self._keys:
                self._sums[policy, key] = sums


def _entry(info: Any, key: str) -> Any:
    """A key such as "stats.hits" also reaches into a dict."""
    if key in info:
        return info[key]
    outer, dot, inner = key.partition(".")
    return _entry(info[outer], inner) if dot and isinstance(info.get(outer), Mapping) else _ABSENT


def _number(value: Any) -> float | None:
    if not isinstance(value, numbers.Real):
        if isinstance(value, str | bytes | Mapping):
            return None
        try:
            values = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            return None
        if values.size != 1 or values.dtype.kind not in "biuf":
            return None
        value = values.item()
    return float(value) if abs(value) < math.inf else None
