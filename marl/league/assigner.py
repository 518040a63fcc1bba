"""Line-ups in which some members are learning, and others may leave the pool at any time."""

from collections.abc import Mapping
from typing import Any

from marl.errors import MarlError
from marl.league.careers import part_name
from marl.league.draws import Draws
from marl.league.lineups import LineupAssigner
from marl.league.members import Game, Member
from marl.league.payoff import PayoffTable
from marl.league.shelf import Shelf
from marl.policies.policy import Policy
from marl.sampling.actor_table import ActorTable, PolicyBinding
from marl.sampling.assigners import Births
from marl.sampling.episodes import Outcome
from marl.sampling.naming import Teams
from marl.training.learner_group import LearnerGroup
from marl.worlds import Spaces


class LeagueAssigner(LineupAssigner):
    def __init__(
        self,
        actors: ActorTable,
        teams: Teams,
        outcome: Outcome | None,
        learner_group: LearnerGroup,
        shelf: Shelf,
        draws: Draws,
    ) -> None:
        super().__init__(actors, shelf.pool.layout, teams, shelf.store.capacity, draws, outcome)
        self._learner_group, self._shelf, self._pool, self._draws = (
            learner_group,
            shelf,
            shelf.pool,
            draws,
        )

    def follow_store(self) -> None:
        if self._shelf.follow():
            self._draws.refresh()

    def fetch(self, member: Member) -> bool:
        self.follow_store()
        try:
            return self._pool.plays(member) and super().fetch(member)
        except (KeyError, MarlError) as error:
            # Another process may have deleted it just now.
            self._shelf.follow()
            if self._pool.plays(member):
                if not self._pool.entrants[member.name].guest:
                    raise
                self._shelf.bench(member.name, str(error))
            self._draws.refresh()
            return False

    def binding_for(self, member: Member, team: str, births: Births) -> PolicyBinding | None:
        if not member.live:
            return super().binding_for(member, team, births)
        name = part_name(self._learner_group, member.name, births.spaces)
        if name not in self._learner_group.bindings and not self._learner_group.full:
            self._learner_group.create(
                name, births.spaces, {} if births.infos is None else births.infos[0]
            )
        return self._learner_group.bindings.get(name)

    def binding_of(self, name: str, spaces: Spaces) -> PolicyBinding:
        return self._learner_group.bindings.get(name) or super().binding_of(name, spaces)

    def prepare(self, policy: Policy) -> Policy:
        return self._learner_group.prepare(policy)

    def void_games(self, learner: str) -> None:
        """It was reset, and its running games would credit it with its predecessor's play."""
        member = self._pool.entrants[learner].member
        self.unrated.update(w for w, game in self.games.items() if member in game.members.values())

    def take_results(self) -> PayoffTable:
        results, self.results = self.results, PayoffTable()
        return results

    def save(self) -> dict[str, Any] | None:
        """None if a running game has a member that is no longer in the pool."""
        if not all(map(self._pool.plays, self.in_play)):
            return None
        waits = self.waiting is not None and all(map(self._pool.plays, self.waiting.stored))
        return {
            "games": {world: _saved(game) for world, game in self.games.items()},
            "waiting": _saved(self.waiting) if self.waiting and waits else None,
            "unrated": sorted(self.unrated),
            "results": self.results.to_json(),
            "draws": self._draws.save(),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        entrants = self._pool.entrants

        def game(home: str, names: Mapping[str, str]) -> Game:
            return Game(home, {team: entrants[name].member for team, name in names.items()})

        for world, stored in saved["games"].items():
            self.seat(world, game(*stored))
        self.waiting = saved["waiting"] and game(*saved["waiting"])
        self.unrated = set(saved["unrated"])
        self.results = PayoffTable.from_json(saved["results"])
        self._draws.restore(saved["draws"])


def _saved(game: Game) -> tuple[str, dict[str, str]]:
    return game.home, {team: member.name for team, member in game.members.items()}
