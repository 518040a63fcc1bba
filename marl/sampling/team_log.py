"""Keeps the team records of one policy whose algorithm asks for them."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.data.lives import Lives, grown
from marl.data.team_records import Members, TeamRecords
from marl.sampling.episodes import Episodes
from marl.sampling.seated import Seated
from marl.worlds import Spaces, States
from marl_envs.ticks import BORN, ENDED, OBSERVED, TRUNCATED, Tick

_COLUMNS: dict[str, Any] = {
    "reward": np.float64,
    **dict.fromkeys(("number", "next", "game", "tick"), np.int64),
    **dict.fromkeys(("terminated", "truncated"), np.bool_),
}
TEAM_BITS = 24
"""The low bits of a record's `game`. The others hold episode * worlds + world."""


class TeamLog:
    """Follows each team from the first birth of one of this policy's agents to the episode's end.

    It copies members' observations, because teammates that wait, or that another policy plays,
    have no row in this policy's batch.
    """

    def __init__(self, controller: int, worlds: int, with_state: States) -> None:
        self._controller, self._with_state = controller, with_state
        self._latest = np.full((worlds, 0), -1, np.int64)
        """[worlds, teams]: the open record, or -1."""
        self._made = self._length = 0
        self._columns = {name: np.zeros(0, dtype) for name, dtype in _COLUMNS.items()}
        self._members: dict[Spaces, list[tuple[Array, ...]]] = {}
        """Parts of (record, observation, life)."""

    def numbers(self, worlds: Array, teams: Array) -> Array:
        numbers: Array = self._columns["number"][self._latest[worlds, teams]]
        return numbers

    def add(
        self, tick: Tick, groups: Sequence[Seated], episodes: Episodes, paid: Array, lives: Lives
    ) -> None:
        """Take in a tick of the running worlds, in which teams were `paid` [worlds, teams]."""
        if (extra := paid.shape[1] - self._latest.shape[1]) > 0:
            self._latest = np.pad(self._latest, ((0, 0), (0, extra)), constant_values=-1)
        over = np.zeros(len(paid), np.bool_)
        over[tick.done] = True
        followed = (self._latest >= 0) & episodes.running[:, None]
        listed, cut_short = np.zeros_like(followed), np.zeros_like(followed)
        for seated in groups:
            place = seated.group.world, lives.team[seated.seats]
            listed[place] = True
            own = lives.controller[seated.seats] == self._controller
            truncated = seated.flags & ENDED == TRUNCATED
            followed[place[0][own], place[1][own]] = True
            cut_short[place[0][truncated], place[1][truncated]] = True
        # A team with nobody left at the end goes by what happened to the others.
        cut_short |= ~listed & cut_short.any(axis=1, keepdims=True)

        worlds, teams = np.nonzero(followed)
        added = self._append(len(worlds))
        closing = self._latest[worlds, teams] >= 0
        previous, columns = self._latest[worlds, teams][closing], self._columns
        columns["next"][previous] = added[closing]
        columns["reward"][previous] = paid[worlds, teams][closing]
        columns["terminated"][previous] = (over[worlds] & ~cut_short[worlds, teams])[closing]
        columns["truncated"][previous] = (over[worlds] & cut_short[worlds, teams])[closing]
        episode = episodes.number[worlds] * len(paid) + worlds
        columns["game"][added] = (episode << TEAM_BITS) + teams
        columns["tick"][added] = episodes.ticks[worlds]
        self._latest[worlds, teams] = added
        if self._with_state:
            self._add_states(added, worlds, tick)
        for seated in groups:
            self._add_members(seated, over, lives)

    def forget(self, worlds: Array) -> None:
        self._latest[worlds] = -1

    def _append(self, count: int) -> Array:
        start, self._length = self._length, self._length + count
        if self._length > len(self._columns["next"]):
            self._columns = {
                name: grown(column[:start], 2 * self._length, -(name == "next"))
                for name, column in self._columns.items()
            }
        self._columns["number"][start : self._length] = np.arange(count) + self._made
        self._made += count
        return np.arange(start, self._length)

    def _add_states(self, added: Array, worlds: Array, tick: Tick) -> None:
        for record, world in zip(added.tolist(), worlds.tolist(), strict=True):
            if (state := tick.states.get(world)) is None:
                continue
            if "state" not in self._columns:
                self._columns["state"] = grown(state[None][:0], len(self._columns["next"]))
            if len(state) == self._columns["state"].shape[1]:
                self._columns["state"][record] = state
            else:
                warnings.warn(
                    "state() has different sizes in different worlds, so only those of the first "
                    "size are used; give it one size",
                    stacklevel=2,
                )

    def _add_members(self, seated: Seated, over: Array, lives: Lives) -> None:
        group, flags = seated.group, seated.flags
        latest_obs = lives.memory(f"latest {seated.spaces.key}", group.obs)
        unseen = seated.seats[flags & (BORN | OBSERVED) == BORN]
        latest_obs[unseen] = seated.spaces.obs.blank(len(unseen))
        observed = flags & OBSERVED != 0
        latest_obs[seated.seats[observed]] = group.obs[observed]

        records = self._latest[group.world, lives.team[seated.seats]]
        ending = flags & ENDED
        alive = (records >= 0) & ((ending == 0) | ((ending == TRUNCATED) & over[group.world]))
        entries, seats = self._members.setdefault(seated.spaces, []), seated.seats[alive]
        entries.append((records[alive], latest_obs[seats], lives.life[seats]))

    def cut(self, awaited: Array) -> TeamRecords:
        """Hand over all records. The open ones also stay, as rows do."""
        columns = {name: column[: self._length] for name, column in self._columns.items()}
        is_open = self._latest >= 0
        carried = np.sort(self._latest[is_open])
        new_place = np.full(self._length, -1)
        new_place[carried] = np.arange(len(carried))
        members = []
        for spaces, (record, obs, life) in self._joined_members().items():
            members.append(Members(spaces, record, obs, life, self._length))
            staying = new_place[record] >= 0
            self._members[spaces] = [(new_place[record[staying]], obs[staying], life[staying])]
        self._latest[is_open] = new_place[self._latest[is_open]]
        self._columns = {name: column[carried] for name, column in columns.items()}
        self._length = len(carried)
        state = columns.pop("state", None)
        return TeamRecords(**columns, state=state, members=members, awaited=awaited)

    def _joined_members(self) -> dict[Spaces, tuple[Array, ...]]:
        return {
            spaces: tuple(map(np.concatenate, zip(*parts, strict=True)))
            for spaces, parts in self._members.items()
        }

    def save(self) -> dict[str, Any]:
        return {
            "latest": self._latest,
            "made": self._made,
            "columns": {name: column[: self._length] for name, column in self._columns.items()},
            "members": [
                (key.description, columns) for key, columns in self._joined_members().items()
            ],
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._latest, self._made = saved["latest"], saved["made"]
        self._length = len(saved["columns"]["next"])
        self._columns = saved["columns"]
        self._members = {
            Spaces.from_description(key): [columns] for key, columns in saved["members"]
        }
