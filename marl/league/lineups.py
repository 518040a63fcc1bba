"""Games in progress: who plays each team, with no more snapshots in memory than allowed."""

from collections.abc import Callable

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.evaluation.referee import Referee
from marl.league.layout import Layout
from marl.league.players import Game, Part, Player
from marl.league.scorer import Scorer
from marl.policies.policy import Policy
from marl.sampling.actor_table import ActorTable, PolicyBinding
from marl.sampling.assigners import Births, PolicyAssigner
from marl.sampling.episodes import Episode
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
        referee: Referee,
    ) -> None:
        super().__init__(actors)
        teams.close(list(layout.teams), solo=layout.solo)
        self.scorer = Scorer(referee)
        self.games: dict[int, Game] = {}
        """By world."""
        self.waiting: Game | None = None
        self.in_play: dict[Player, int] = {}
        """The stored players of running games, and how many games each is in."""
        self._teams, self._capacity = teams, capacity
        self._draw = draw
        self._numbers: dict[Spaces, dict[tuple[Player, str, bool], int]] = {}
        """Binding numbers: by spaces, then by player, team and whether it learns."""
        self._bindings: dict[Player, dict[tuple[str, Spaces], PolicyBinding]] = {}
        """The bindings made here: by player, then by part and spaces."""
        self._loaded: dict[Player, dict[str, Policy]] = {}
        self._pinned: dict[Player, list[str]] = {}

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
        for player in game.stored:
            if player not in self.in_play:
                needed += player.places
        if needed > self._capacity:
            raise SettingsError(
                f"one game needs {needed} snapshots in memory, but capacity is {self._capacity}; "
                f"raise capacity to at least {needed}"
            )
        return not needed or needed + self.places_in_play <= self._capacity

    @property
    def places_in_play(self) -> int:
        return sum(player.places for player in self.in_play)

    def seat(self, world: int, game: Game) -> bool:
        """False if one of its players has left."""
        for player in game.stored:
            if player not in self.in_play and not self.fetch(player):
                for seated in game.stored[: game.stored.index(player)]:
                    self._leave(seated)
                return False
            self.in_play[player] = self.in_play.get(player, 0) + 1
        self.games[world] = game
        return True

    def fetch(self, player: Player) -> bool:
        """Bring a stored player into memory, for as long as it is in play."""
        store = player.store
        assert store is not None
        loaded, pinned = self._loaded.setdefault(player, {}), self._pinned.setdefault(player, [])
        try:
            for part in player.parts:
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
            self._release(player)
            raise
        return True

    def _unbind_idle(self) -> None:
        """Idle bindings would keep alive what the cache has evicted."""
        for player in [m for m in self._bindings if m.store is not None and m not in self.in_play]:
            for binding in self._bindings.pop(player).values():
                self.actors.remove(binding)
            for numbers in self._numbers.values():
                for team in self._teams.names:
                    numbers.pop((player, team, False), None)

    # Finishing

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        for world in worlds.tolist():
            game = self.games.pop(world)
            self.record(world, game, episode_of)
            for player in game.stored:
                self._leave(player)

    def record(self, world: int, game: Game, episode_of: Callable[[int], Episode]) -> None:
        if game.rivals:
            self.scorer.record(game, episode_of(world))

    def _leave(self, player: Player) -> None:
        self.in_play[player] -= 1
        if not self.in_play[player]:
            del self.in_play[player]
            self._release(player)

    def _release(self, player: Player) -> None:
        assert player.store is not None
        del self._loaded[player]
        for name in self._pinned.pop(player):
            player.store.unpin(name)

    def close(self) -> None:
        """Abandon the running games, and give their places back to the stores."""
        for player in self.in_play:
            self._release(player)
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
            player = game.players.get(team) or _outsiders_player(game)
            key = player, team, game.trains(player)
            if key not in known:
                known[key] = self._bind(*key, births, places.index(place)).number
            numbers[place] = known[key]
        return np.array([numbers[place] for place in places])

    def _bind(
        self, player: Player, team: str, learns: bool, births: Births, birth: int
    ) -> PolicyBinding:
        self._bindings.setdefault(player, {})
        if binding := self.binding_for(player, team, learns, births):
            return binding
        reason = f"{player.name!r} has no policy for its spaces"
        return self.stand_in(births.agents[births.who[birth]], births.spaces, reason)

    def binding_for(
        self, player: Player, team: str, learns: bool, births: Births
    ) -> PolicyBinding | None:
        part = player.part_for(team, births.spaces)
        return None if part is None else self._part_binding(player, part, births.spaces)

    def binding_of(self, name: str, spaces: Spaces) -> PolicyBinding:
        playing = (player for game in self.games.values() for player in game.players.values())
        player, part = next((m, p) for m in playing for p in m.parts if p.name == name)
        return self._part_binding(player, part, spaces)

    def _part_binding(self, player: Player, part: Part, spaces: Spaces) -> PolicyBinding:
        bindings = self._bindings.setdefault(player, {})
        if (part.name, spaces) not in bindings:
            policy = self._loaded[player][part.name] if part.policy is None else part.policy
            ready = self.prepare(policy) if isinstance(policy, Policy) else policy
            bindings[part.name, spaces] = self.actors.add(part.name, ready, spaces)
        return bindings[part.name, spaces]

    def prepare(self, policy: Policy) -> Policy:
        """A frozen network, made ready to play."""
        return policy


def _outsiders_player(game: Game) -> Player:
    """Agents of no known team go with the opponent."""
    return next(player for team, player in game.players.items() if team != game.home)
