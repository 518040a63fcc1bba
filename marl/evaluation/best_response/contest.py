"""The game and the player that a response is sought for."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from marl.errors import SettingsError
from marl.evaluation.arena import Arena, MakeAssigner
from marl.evaluation.layout import Layout
from marl.evaluation.players import as_roster
from marl.evaluation.seating import Roster
from marl.sampling.actor_table import AnyPolicy
from marl.sampling.naming import Teams
from marl.sampling.rollout_loop import RolloutLoop, open_loop
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import Spaces


@dataclass(frozen=True, kw_only=True)
class Contest(Arena):
    layout: Layout = field()
    player: Mapping[str, AnyPolicy]
    greedy: bool
    assign: Naming | None = None

    @cached_property
    def roster(self) -> Roster:
        return as_roster(self.player, assign=self.assign).without_fixed()

    @property
    def needs_infos(self) -> bool:
        return self.roster.needs_infos

    def policy_name(self, agent: Hashable, team: str, spaces: Spaces) -> str:
        if (name := self.roster.policy_name(agent, team, spaces)) is None:
            raise SettingsError(
                f"the player cannot play {agent!r} of the team {team!r}: none of its policies "
                f"{list(self.roster)} has {spaces}"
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
            infos=infos or self.needs_infos,
            track_teams=True,
            teams=self.team_naming,
            keep_lives=True,
        )
