"""Games in progress: who plays each team, with no more snapshots in memory than allowed."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.league.layout import Layout
from marl.league.payoff import PayoffTable
from marl.policies.policy import Policy
from marl.policies.store import PolicyStore
from marl.sampling.cast import Births, Cast, family
from marl.sampling.episodes import Episode, Outcome, scores_of
from marl.sampling.naming import Teams
from marl.sampling.roster import AnyPolicy, Role, Roster
from marl.worlds import Spaces


class Part(NamedTuple):
    """One policy of a player. Teams whose members differ in spaces need several."""

    name: str
    spaces: str | None
    """The key of its spaces. None for a bot, which fits any."""
    policy: AnyPolicy | None = None
    """None while it is in a store."""


@dataclass(eq=False, slots=True)
class Member:
    """A player: a live learner, a fixed opponent or a snapshot."""

    name: str
    parts: list[Part] = field(default_factory=list)
    store: PolicyStore | None = None
    live: bool = False

    def part_for(self, team: str, spaces: Spaces) -> Part | None:
        """The part that fits, and among several, the one that is named after the team."""
        fitting = [part for part in self.parts if part.spaces in (None, spaces.key)]
        return next((p for p in fitting if family(p.name) == team), fitting[0] if fitting else None)

    @property
    def places(self) -> int:
        """The room that it takes in the cache."""
        return len(self.parts) if self.store is not None else 0


def member_of(name: str, policies: AnyPolicy | Mapping[str, AnyPolicy]) -> Member:
    named = policies if isinstance(policies, Mapping) else {name: policies}
    return Member(
        name,
        [Part(key, p.spaces.key if isinstance(p, Policy) else None, p) for key, p in named.items()],
    )


class Game(NamedTuple):
    """One member plays the team `home`, and every game's result is from its side."""

    home: str
    members: dict[str, Member]
    """By team."""


class LineupCast(Cast):
    """Starts games in the order drawn, and keeps each one's line-up to its end.

    A game whose snapshots do not fit beside those in play waits for a running game to end. It is
    never redrawn, so that the games played are exactly the games drawn.
    """

    def __init__(
        self,
        roster: Roster,
        layout: Layout,
        teams: Teams,
        capacity: int,
        draw: Callable[[], Game | None],
        outcome: Outcome | None,
    ) -> None:
        super().__init__(roster)
        teams.close(list(layout.teams), solo=layout.solo)
        self.results = PayoffTable()
        self.games: dict[int, Game] = {}
        """By world."""
        self.waiting: deque[Game] = deque()
        self.in_play: Counter[Member] = Counter()
        """The stored members of running games."""
        self._teams, self._capacity = teams, capacity
        self._draw, self._outcome = draw, outcome
        self._roles: dict[Member, dict[tuple[str, Spaces], Role]] = {}
        """By member, then by team and spaces."""
        self._mounted: dict[Member, dict[tuple[str, Spaces], Role]] = {}
        """The roles made here: by member, then by part and spaces."""
        self._loaded: dict[tuple[Member, str], Policy] = {}

    def live_role(self, member: Member, spaces: Spaces, births: Births) -> Role | None:
        """A learner's role. Only a league has learners."""
        return None

    def prepare(self, policy: Policy) -> Policy:
        """A snapshot from the store, made ready to play."""
        return policy

    def admit(self, worlds: Array) -> Array:
        admitted = 0
        for world in worlds.tolist():
            game = self.waiting.popleft() if self.waiting else self._draw()
            if game is None:
                break
            if not self._has_room(game):
                self.waiting.appendleft(game)
                break
            self.seat(world, game)
            admitted += 1
        return worlds[:admitted]

    def _has_room(self, game: Game) -> bool:
        new = {m for m in game.members.values() if m.store is not None and m not in self.in_play}
        if not new:
            return True
        needed = sum(member.places for member in new)
        if needed > self._capacity:
            raise SettingsError(
                f"one game needs {needed} snapshots in memory, but capacity is {self._capacity}; "
                f"raise capacity to at least {needed}"
            )
        return needed + sum(member.places for member in self.in_play) <= self._capacity

    def seat(self, world: int, game: Game) -> None:
        self.games[world] = game
        for member in game.members.values():
            if member.store is not None:
                if member not in self.in_play:
                    self._pin(member, member.store)
                self.in_play[member] += 1

    def _pin(self, member: Member, store: PolicyStore) -> None:
        if member not in self._mounted:
            # Idle roles go first: they would keep alive what the cache is about to evict.
            self._release_idle()
        for part in member.parts:
            self._loaded[member, part.name] = store.pin(part.name)

    def _release_idle(self) -> None:
        for member in [m for m in self._mounted if m.store is not None and m not in self.in_play]:
            self._roles.pop(member, None)
            for role in self._mounted.pop(member).values():
                self.roster.remove(role)

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        for world in worlds.tolist():
            game = self.games.pop(world)
            home = game.members[game.home]
            if any(member is not home for member in game.members.values()):
                self._record(game, episode_of(world))
            for member in game.members.values():
                if member.store is not None:
                    self._leave(member, member.store)

    def _leave(self, member: Member, store: PolicyStore) -> None:
        self.in_play[member] -= 1
        if not self.in_play[member]:
            del self.in_play[member]
            for part in member.parts:
                store.unpin(part.name)
                del self._loaded[member, part.name]

    def _record(self, game: Game, episode: Episode) -> None:
        if episode.broken or game.home not in episode.returns:
            return
        scores, home = scores_of(episode, self._outcome), game.members[game.home]
        for team, member in game.members.items():
            if team in episode.returns:
                self.results.record(home.name, member.name, scores[game.home] - scores[team])

    def roles(self, births: Births) -> Array:
        names, games = self._teams.names, self.games
        # One look-up per world and team, however many are born there.
        places = (births.world * len(names) + births.team).tolist()
        numbers = {}
        for place in dict.fromkeys(places):
            world, team = divmod(place, len(names))
            game = games[world]
            member = game.members.get(names[team]) or self._outsiders_member(game)
            role = self._roles.get(member, {}).get((names[team], births.spaces))
            numbers[place] = (
                role or self._enlist(member, names[team], births, places.index(place))
            ).number
        return np.array([numbers[place] for place in places])

    def _outsiders_member(self, game: Game) -> Member:
        """Agents of no known team go with the opponent."""
        return next(member for team, member in game.members.items() if team != game.home)

    def _enlist(self, member: Member, team: str, births: Births, birth: int) -> Role:
        spaces = births.spaces
        if member.live:
            role = self.live_role(member, spaces, births)
        else:
            part = member.part_for(team, spaces)
            role = None if part is None else self._role_of_part(member, part, spaces)
        if role is None:
            agent = births.agents[births.who[birth]]
            role = self.stand_in(agent, spaces, f"{member.name!r} has no policy for its spaces")
        self._roles.setdefault(member, {})[team, spaces] = role
        return role

    def _role_of_part(self, member: Member, part: Part, spaces: Spaces) -> Role:
        mounted = self._mounted.setdefault(member, {})
        if (part.name, spaces) not in mounted:
            policy = part.policy or self.prepare(self._loaded[member, part.name])
            mounted[part.name, spaces] = self.roster.add(part.name, policy, spaces)
        return mounted[part.name, spaces]

    def playing(self) -> Iterable[Member]:
        return {member: None for game in self.games.values() for member in game.members.values()}

    def role_of(self, name: str, spaces: Spaces) -> Role:
        member, part = next((m, p) for m in self.playing() for p in m.parts if p.name == name)
        return self._role_of_part(member, part, spaces)
