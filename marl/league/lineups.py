"""Games in progress: who plays each team, with no more snapshots in memory than allowed."""

from collections.abc import Callable

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.league.layout import Layout
from marl.league.members import Game, Member, Part
from marl.league.payoff import PayoffTable
from marl.policies.policy import Policy
from marl.sampling.actor_table import ActorTable, PolicyBinding
from marl.sampling.assigners import Births, PolicyAssigner
from marl.sampling.episodes import Episode, Outcome, scores_of
from marl.sampling.naming import Teams
from marl.worlds import Spaces


class LineupAssigner(PolicyAssigner):
    """Starts games in the order drawn, and keeps each one's line-up to its end.

    A game whose snapshots do not fit beside those in play waits for a running game to end. It is
    never redrawn, so that the games played are exactly the games drawn.
    """

    reads_results = True

    def __init__(
        self,
        actors: ActorTable,
        layout: Layout,
        teams: Teams,
        capacity: int,
        draw: Callable[[], Game | None],
        outcome: Outcome | None,
    ) -> None:
        super().__init__(actors)
        teams.close(list(layout.teams), solo=layout.solo)
        self.results = PayoffTable()
        self.games: dict[int, Game] = {}
        """By world."""
        self.waiting: Game | None = None
        self.in_play: dict[Member, int] = {}
        """The stored members of running games, and how many games each is in."""
        self.unrated: set[int] = set()
        """Worlds whose running game will have no result."""
        self._teams, self._capacity = teams, capacity
        self._draw, self._outcome = draw, outcome
        self._numbers: dict[Spaces, dict[tuple[Member, str], int]] = {}
        """Binding numbers: by spaces, then by member and team."""
        self._bindings: dict[Member, dict[tuple[str, Spaces], PolicyBinding]] = {}
        """The bindings made here: by member, then by part and spaces."""
        self._loaded: dict[Member, dict[str, Policy]] = {}
        self._pinned: dict[Member, list[str]] = {}

    # Seating

    def admit(self, worlds: Array) -> Array:
        for admitted, world in enumerate(worlds.tolist()):
            while True:
                game, self.waiting = self.waiting or self._draw(), None
                if game is None or (game.stored and not self._has_room(game)):
                    self.waiting = game
                    return worlds[:admitted]
                if self.seat(world, game):
                    break
        return worlds

    def has_next_game(self) -> bool:
        self.waiting = self.waiting or self._draw()
        return self.waiting is not None

    def _has_room(self, game: Game) -> bool:
        needed = 0
        for member in game.stored:
            if member not in self.in_play:
                needed += member.places
        if needed > self._capacity:
            raise SettingsError(
                f"one game needs {needed} snapshots in memory, but capacity is {self._capacity}; "
                f"raise capacity to at least {needed}"
            )
        return not needed or needed + self.places_in_play <= self._capacity

    @property
    def places_in_play(self) -> int:
        return sum(member.places for member in self.in_play)

    def seat(self, world: int, game: Game) -> bool:
        """False if one of its members has left."""
        for member in game.stored:
            if member not in self.in_play and not self.fetch(member):
                for seated in game.stored[: game.stored.index(member)]:
                    self._leave(seated)
                return False
            self.in_play[member] = self.in_play.get(member, 0) + 1
        self.games[world] = game
        return True

    def fetch(self, member: Member) -> bool:
        """Bring a stored member into memory, for as long as it is in play."""
        store = member.store
        assert store is not None
        loaded, pinned = self._loaded.setdefault(member, {}), self._pinned.setdefault(member, [])
        try:
            for part in member.parts:
                loads = store.stats.loads
                try:
                    loaded[part.name] = store.pin(part.name)
                    pinned.append(part.name)
                except SettingsError:
                    # A league's running games may have pinned every place of this store.
                    loaded[part.name] = store[part.name]
                if store.stats.loads > loads:
                    self._unbind_idle()
        except BaseException:
            self._release(member)
            raise
        return True

    def _unbind_idle(self) -> None:
        """Idle bindings would keep alive what the cache has evicted."""
        for member in [m for m in self._bindings if m.store is not None and m not in self.in_play]:
            for binding in self._bindings.pop(member).values():
                self.actors.remove(binding)
            for numbers in self._numbers.values():
                for team in self._teams.names:
                    numbers.pop((member, team), None)

    # Finishing

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        for world in worlds.tolist():
            game = self.games.pop(world)
            if world in self.unrated:
                self.unrated.remove(world)
            elif game.rivals:
                self._record(game, episode_of(world))
            for member in game.stored:
                self._leave(member)

    def _record(self, game: Game, episode: Episode) -> None:
        if episode.broken or game.home not in episode.returns:
            return
        scores, home = scores_of(episode, self._outcome), game.members[game.home].name
        for team, rival in game.rivals:
            if team in episode.returns:
                self.results.record(home, rival, scores[game.home] - scores[team])

    def _leave(self, member: Member) -> None:
        self.in_play[member] -= 1
        if not self.in_play[member]:
            del self.in_play[member]
            self._release(member)

    def _release(self, member: Member) -> None:
        assert member.store is not None
        del self._loaded[member]
        for name in self._pinned.pop(member):
            member.store.unpin(name)

    def close(self) -> None:
        """Abandon the running games, and give their places back to the stores."""
        for member in self.in_play:
            self._release(member)
        self.in_play.clear()
        self.games.clear()
        self._unbind_idle()

    # Binding agents to policies

    def bindings(self, births: Births) -> Array:
        names, games, count = self._teams.names, self.games, len(self._teams.names)
        known = self._numbers.setdefault(births.spaces, {})
        # One look-up per world and team, however many are born there.
        places = (births.world * count + births.team).tolist()
        numbers = dict.fromkeys(places, 0)
        for place in numbers:
            game, team = games[place // count], names[place % count]
            key = game.members.get(team) or _outsiders_member(game), team
            if key not in known:
                known[key] = self._bind(*key, births, places.index(place)).number
            numbers[place] = known[key]
        return np.array([numbers[place] for place in places])

    def _bind(self, member: Member, team: str, births: Births, birth: int) -> PolicyBinding:
        self._bindings.setdefault(member, {})
        if binding := self.binding_for(member, team, births):
            return binding
        reason = f"{member.name!r} has no policy for its spaces"
        return self.stand_in(births.agents[births.who[birth]], births.spaces, reason)

    def binding_for(self, member: Member, team: str, births: Births) -> PolicyBinding | None:
        part = member.part_for(team, births.spaces)
        return None if part is None else self._part_binding(member, part, births.spaces)

    def binding_of(self, name: str, spaces: Spaces) -> PolicyBinding:
        playing = (member for game in self.games.values() for member in game.members.values())
        member, part = next((m, p) for m in playing for p in m.parts if p.name == name)
        return self._part_binding(member, part, spaces)

    def _part_binding(self, member: Member, part: Part, spaces: Spaces) -> PolicyBinding:
        bindings = self._bindings.setdefault(member, {})
        if (part.name, spaces) not in bindings:
            policy = self._loaded[member][part.name] if part.policy is None else part.policy
            ready = self.prepare(policy) if isinstance(policy, Policy) else policy
            bindings[part.name, spaces] = self.actors.add(part.name, ready, spaces)
        return bindings[part.name, spaces]

    def prepare(self, policy: Policy) -> Policy:
        """A frozen network, made ready to play."""
        return policy


def _outsiders_member(game: Game) -> Member:
    """Agents of no known team go with the opponent."""
    return next(member for team, member in game.members.items() if team != game.home)
