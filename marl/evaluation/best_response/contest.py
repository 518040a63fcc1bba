"""The game and the player that a response is sought for."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from marl.errors import SettingsError
from marl.evaluation.arena import Arena
from marl.evaluation.layout import Layout
from marl.evaluation.seating import Roster
from marl.worlds import Spaces


@dataclass(frozen=True, kw_only=True)
class Contest(Arena):
    layout: Layout = field()
    player: Roster
    greedy: bool

    def policy_name(self, agent: Hashable, team: str, spaces: Spaces) -> str:
        if (name := self.player.policy_name(agent, team, spaces)) is None:
            raise SettingsError(
                f"the player cannot play {agent!r} of the team {team!r}: none of its policies "
                f"{list(self.player)} has {spaces}"
            )
        return name
