"""The game and the player that a response is sought for."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from marl.errors import SettingsError
from marl.evaluation.arena import Arena, MakeAssigner
from marl.evaluation.layout import Layout
from marl.evaluation.seating import Roster
from marl.sampling.naming import Teams
from marl.sampling.rollout_loop import RolloutLoop, open_loop
from marl.settings.run import RunSettings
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

    def fix_teams(self, loop: RolloutLoop) -> Teams:
        return self.layout.fix(loop.teams)

    def open_loop(  # type: ignore[override]
        self, run: RunSettings, make_assigner: MakeAssigner, *, infos: bool = False
    ) -> RolloutLoop:
        """For whole games with their results. The caller closes it."""
        return open_loop(
            self.source,
            run,
            make_assigner,
            infos=infos or self.player.needs_infos,
            track_teams=True,
            teams=self.team_naming,
            keep_lives=True,
        )
