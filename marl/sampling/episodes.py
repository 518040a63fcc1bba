"""What is known per world: its episode's number, seed, length and returns."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypedDict

import numpy as np

from marl.data.batch import Array
from marl.sampling.naming import Teams
from marl.sampling.tick_kernels import episode_seed, finish_episodes, start_episodes
from marl_envs.ticks import Tick

LifeRecord = TypedDict(
    "LifeRecord",
    {
        "world": int,
        "episode": int,
        "agent": Hashable,
        "policy": str | None,
        "team": str,
        "return": float,
        "length": int,
        "ended": Literal["terminated", "truncated"],
        "life": int,
        "parent": int | None,
        "born": int,
        "died": int,
    },
)


@dataclass(slots=True)
class Episode:
    """A finished episode."""

    world: int
    number: int
    ticks: int
    returns: dict[str, float]
    """Every reward paid to each team, summed."""
    scores: Mapping[str, float] | None
    """The env's own outcome, if it names one."""
    lives: list[LifeRecord]
    broken: bool
    """Lost with a worker, so it has no result."""
    cut: bool = False
    """Ended by `max_ticks`, and not by the env."""
    _problem: str = ""
    """Why the env's `outcome()` gave no scores that can be read."""
    _team_of: Mapping[str, str] = field(default_factory=dict)
    """By agent id. Empty where a native env names the teams."""
    _fingerprint: int = 0
    """Equal for episodes with the same first observations of lives, and the same actions."""
    _census: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By team, its row of `Episodes.census`. Only for episodes with no `scores`."""
    _spaces_of: dict[int, str] = field(default_factory=dict)
    """By the number of each of `lives`, the key of its spaces."""

    def _count_lives(self) -> None:
        """Take the census afresh, after `lives` were given other teams."""
        census = {team: np.zeros(3, np.int64) for team in self.returns}
        for life in (life for life in self.lives if life["team"] in census):
            spaces = _spaces_hash(self._spaces_of.get(life["life"], "0"))
            census[life["team"]] += 1, spaces, life["died"] - life["born"]
        self._census = {team: row.tolist() for team, row in census.items()}


def _spaces_hash(key: str) -> int:
    return int(key[:8], 16)


class Episodes:
    """Arrays by world. `first_world` and `total_worlds` place these worlds among all ranks'."""

    _SAVED = (
        *("number", "ticks", "running", "returns", "present", "totals", "lives"),
        *("fingerprints", "team_of", "census"),
    )

    def __init__(self, count: int, first_world: int, total_worlds: int, seed: int) -> None:
        self.first_world, self.total_worlds, self.seed = first_world, total_worlds, seed
        self.number = np.full(count, -1, np.int64)
        self.ticks = np.zeros(count, np.int64)
        self.running = np.zeros(count, np.bool_)
        self.returns = np.zeros((count, 1))
        """[worlds, teams]"""
        self.present = np.zeros((count, 1), np.bool_)
        self.census = np.zeros((count, 1, 3), np.int64)
        """[worlds, teams]: lives begun, a sum of hashes of their spaces, and their ticks."""
        self.fingerprints = np.zeros(count, np.int64)
        self.team_of: dict[int, dict[str, str]] = {}
        self.lives: dict[int, list[LifeRecord]] = {}
        self.spaces_of: dict[int, dict[int, str]] = {}
        self.totals = np.zeros(3)
        """Finished episodes, and their summed returns and ticks, since this was last cleared."""
        self._keys = tuple(np.random.default_rng(seed).integers(2**31, size=2).tolist())

    def start(self, worlds: Array) -> Array:
        """Begin an episode in each world. Returns their seeds."""
        seeds = np.empty(len(worlds), np.int64)
        by_world = self.number, self.running, self.ticks, self.fingerprints
        columns = *by_world, self.returns, self.present, self.census
        start_episodes(worlds, self.first_world, self.total_worlds, self._keys, columns, seeds)
        return seeds

    def seeds(self, worlds: Array, numbers: Array | int) -> Array:
        places: Array = numbers * self.total_worlds + self.first_world + worlds
        seeds: Array = episode_seed(places, self._keys)
        return seeds

    def add_to_fingerprints(self, worlds: Array, slots: Array, rows: Array) -> None:
        """Hash a row per agent, with its slot and the tick. The order of agents does not matter."""
        mixed = slots * _SLOT_FACTOR + self.ticks[worlds] * _TICK_FACTOR + row_hashes(rows)
        np.add.at(self.fingerprints, worlds, mixed ^ (mixed >> 32))

    def note_teams(self, worlds: Array, agents: Sequence[Hashable], teams: Sequence[str]) -> None:
        """An env's outcome may name agents, or teams by other names than the user's."""
        for world, agent, team in zip(worlds.tolist(), agents, teams, strict=True):
            self.team_of.setdefault(world, {})[str(agent)] = team

    def count_births(self, worlds: Array, teams: Array, spaces_key: str) -> None:
        births = self._by_team(worlds, teams)
        self.census[..., 0] += births
        self.census[..., 1] += births * _spaces_hash(spaces_key)

    def count_ends(self, worlds: Array, teams: Array, born: Array) -> None:
        lived = self._by_team(worlds, teams, self.ticks[worlds] - born)
        self.census[..., 2] += lived.astype(np.int64)

    def _by_team(self, worlds: Array, teams: Array, amounts: Array | None = None) -> Array:
        """Sums, or counts, as [worlds, teams]."""
        places = worlds * self.returns.shape[1] + teams
        return np.bincount(places, amounts, self.returns.size).reshape(self.returns.shape)

    def make_room(self, teams: int) -> None:
        if (extra := teams - self.returns.shape[1]) > 0:
            self.returns = np.pad(self.returns, ((0, 0), (0, extra)))
            self.present = np.pad(self.present, ((0, 0), (0, extra)))
            self.census = np.pad(self.census, ((0, 0), (0, extra), (0, 0)))

    def finish(self, worlds: Array) -> None:
        finish_episodes(worlds, self.running, self.returns, self.ticks, self.totals)
        for world in worlds.tolist() if self.lives or self.team_of else ():
            self.lives.pop(world, None)
            self.team_of.pop(world, None)
            self.spaces_of.pop(world, None)

    def describe(self, world: int, teams: Teams, tick: Tick, *, cut: bool) -> Episode:
        answer = tick.outcomes.get(world)
        returns, present = self.returns[world].tolist(), self.present[world].tolist()
        rows = zip(teams.names, returns, present, strict=True)
        episode = Episode(
            world=self.first_world + world,
            number=self.number.item(world),
            ticks=self.ticks.item(world),
            returns={name: total for name, total, played in rows if name and played},
            scores=None if isinstance(answer, str) else answer,
            lives=self.lives.get(world, []),
            broken=world in tick.broken,
            cut=cut,
            _problem=answer if isinstance(answer, str) else "",
            _team_of=self.team_of.get(world, {}),
            _fingerprint=self.fingerprints.item(world),
            _spaces_of=self.spaces_of.get(world, {}),
        )
        if episode.scores is None:
            census = zip(teams.names, self.census[world].tolist(), strict=False)
            episode._census = {team: row for team, row in census if team and row[0]}
        return episode

    def save(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SAVED}

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name in self._SAVED:
            setattr(self, name, saved[name])


_SLOT_FACTOR, _TICK_FACTOR = np.int64(0x2545F4914F6CDD1D), np.int64(0x5851F42D4C957F2D)


def row_hashes(rows: Array) -> Array:
    if rows.dtype.hasobject:  # Sequence observations, which have no fixed bytes.
        return np.zeros(len(rows), np.int64)
    data = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    hashes: Array = data @ _byte_factors(data.shape[1])
    return hashes


@cache
def _byte_factors(count: int) -> Array:
    return np.random.default_rng(0).integers(2**63, size=count)
