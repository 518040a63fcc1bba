"""Line-ups in which some members are learning."""

from collections.abc import Mapping
from typing import Any

from marl.league.lineups import Game, LineupCast, Member
from marl.league.payoff import PayoffTable
from marl.league.pool import Pool
from marl.policies.policy import Policy
from marl.sampling.cast import Births, variant
from marl.sampling.roster import Role
from marl.training.squad import Squad
from marl.worlds import Spaces


def part_name(squad: Squad, learner: str, spaces: Spaces) -> str:
    """The learner's first spaces get its name, and any others a variant of it."""
    first = squad.roles.get(learner)
    return learner if first is None or first.spaces == spaces else variant(learner, spaces)


class LeagueCast(LineupCast):
    squad: Squad

    def live_role(self, member: Member, spaces: Spaces, births: Births) -> Role | None:
        name = part_name(self.squad, member.name, spaces)
        if name not in self.squad.roles and not self.squad.full:
            self.squad.create(name, spaces, {} if births.infos is None else births.infos[0])
        return self.squad.roles.get(name)

    def prepare(self, policy: Policy) -> Policy:
        return self.squad.prepare(policy)

    def role_of(self, name: str, spaces: Spaces) -> Role:
        return self.squad.roles.get(name) or super().role_of(name, spaces)

    def save(self) -> dict[str, Any]:
        def stored(game: Game) -> tuple[str, dict[str, str]]:
            return game.home, {team: member.name for team, member in game.members.items()}

        return {
            "games": {world: stored(game) for world, game in self.games.items()},
            "waiting": [stored(game) for game in self.waiting],
            "results": self.results.to_json(),
        }

    def restore(self, saved: Mapping[str, Any], pool: Pool) -> None:
        def game(home: str, names: dict[str, str]) -> Game:
            return Game(home, {team: pool.entrants[name].member for team, name in names.items()})

        for world, stored in saved["games"].items():
            self.seat(world, game(*stored))
        self.waiting.extend(game(*stored) for stored in saved["waiting"])
        self.results = PayoffTable.from_json(saved["results"])
