"""Line-ups in which some members are learning, and others may leave the pool at any time."""

from collections.abc import Mapping
from typing import Any

from marl.errors import MarlError
from marl.league.learners import part_name
from marl.league.lineups import LineupAssigner
from marl.league.members import Game, Member
from marl.league.payoff import PayoffTable
from marl.league.scheduler import GameScheduler
from marl.league.store_sync import StoreSync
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
        sync: StoreSync,
        scheduler: GameScheduler,
    ) -> None:
        super().__init__(actors, sync.pool.layout, teams, sync.store.capacity, scheduler, outcome)
        self._learner_group, self._sync, self._pool, self._scheduler = (
            learner_group,
            sync,
            sync.pool,
            scheduler,
        )

    def follow_store(self) -> None:
        if self._sync.follow():
            self._scheduler.refresh()

    def fetch(self, member: Member) -> bool:
        self.follow_store()
        try:
            return self._pool.plays(member) and super().fetch(member)
        except (KeyError, MarlError) as error:
            # Another process may have deleted it just now.
            self._sync.follow()
            if self._pool.plays(member):
                if not self._pool.entrants[member.name].external:
                    raise
                self._sync.exclude(member.name, str(error))
            self._scheduler.refresh()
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
            "draws": self._scheduler.save(),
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
        self._scheduler.restore(saved["draws"])


def _saved(game: Game) -> tuple[str, dict[str, str]]:
    return game.home, {team: member.name for team, member in game.members.items()}
