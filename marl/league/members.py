"""Players, and the games that they are seated in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from marl.policies.policy import Policy
from marl.policies.store import PolicyStore
from marl.policies.store_index import Entry
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.assigners import family
from marl.worlds import Spaces


class Part(NamedTuple):
    """One policy of a player. Teams whose members differ in spaces need several."""

    name: str
    spaces: str | None
    """The key of its spaces. None for a bot, which fits any."""
    team: str = ""
    """The team that it is meant for, where several parts fit."""
    policy: AnyPolicy | None = None
    """None while it is in a store."""


@dataclass(eq=False, slots=True)
class Member:
    """A player: a live learner, a fixed opponent or a snapshot."""

    name: str
    parts: list[Part] = field(default_factory=list)
    store: PolicyStore | None = None
    live: bool = False

    @property
    def places(self) -> int:
        """The room that it takes in the cache."""
        return len(self.parts) if self.store is not None else 0

    def part_for(self, team: str, spaces: Spaces) -> Part | None:
        fitting = [part for part in self.parts if part.spaces in (None, spaces.key)]
        return next((part for part in fitting if part.team == team), next(iter(fitting), None))

    def can_play(self, spaces: Iterable[Spaces]) -> bool:
        return all(self.part_for("", each) is not None for each in spaces)


def member_of(name: str, player: AnyPolicy | Mapping[str, AnyPolicy]) -> Member:
    """A player that stays in memory."""
    named = player if isinstance(player, Mapping) else {name: player}
    parts = [
        Part(key, policy.spaces.key if isinstance(policy, Policy) else None, family(key), policy)
        for key, policy in named.items()
    ]
    return Member(name, parts)


def stored_players(entries: Mapping[str, Entry]) -> dict[str, list[Part]]:
    """Group a store's snapshots: `main-<key of its spaces>@3` is a part of the player `main@3`."""
    players: dict[str, list[Part]] = {}
    for name, entry in entries.items():
        player = name.replace(f"-{entry.spaces}", "")
        players.setdefault(player, []).append(Part(name, entry.spaces))
    return players


class Game:
    """A line-up. One member plays the team `home`, and results are from its side."""

    __slots__ = ("home", "members", "rivals", "stored")

    def __init__(self, home: str, members: dict[str, Member]) -> None:
        self.home, self.members = home, members
        self.rivals = [(team, m.name) for team, m in members.items() if m is not members[home]]
        """(team, player) for each result. Empty when a learner plays itself."""
        self.stored = [m for m in dict.fromkeys(members.values()) if m.store is not None]
