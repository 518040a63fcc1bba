"""The game and the player that a response is sought for."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from marl.errors import SettingsError
from marl.evaluation.referee import DEFAULT_MAX_TICKS, Outcome, Referee
from marl.league.layout import Layout
from marl.sampling.actor_table import AnyPolicy, fits
from marl.sampling.assembly import open_loop
from marl.sampling.assigners import PolicyAssigner, family
from marl.sampling.naming import Teams, chosen_name, prefix
from marl.sampling.rollout_loop import RolloutLoop
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource, Spaces


@dataclass(frozen=True, kw_only=True)
class Contest:
    source: EnvSource
    run: RunSettings
    """Its `max_ticks` is the user's own, which may be None."""
    layout: Layout
    player: Mapping[str, AnyPolicy]
    greedy: bool
    assign: Naming | None = None
    teams: Naming | None = None
    outcome: Outcome | None = None
    keep_alive: Callable[[], object] = bool
    """Called often, for the sake of any ranks that wait."""

    @property
    def needs_infos(self) -> bool:
        return any(policy.needs_infos for policy in self.player.values())

    @property
    def max_ticks(self) -> int:
        return self.run.max_ticks or DEFAULT_MAX_TICKS

    def referee(self) -> Referee:
        default_cap = None if self.run.max_ticks else DEFAULT_MAX_TICKS
        return Referee(self.source.name, self.outcome, default_cap)

    def policy_name(self, agent: Hashable, team: str, spaces: Spaces) -> str:
        """Of the policies that fit: the assigned one, the team's, the prefix's, or the first."""
        fitting = [name for name, policy in self.player.items() if fits(policy, spaces)]
        assigned = chosen_name(self.assign, agent, "assign")
        for wanted in (assigned,) if assigned else (team, prefix(agent), None):
            for name in fitting:
                if wanted in (name, family(name), None):
                    return name
        raise SettingsError(
            f"the player cannot play {agent!r} of the team {team!r}: none of its policies "
            f"{list(self.player)} {f'is {assigned!r} and ' if assigned else ''}has {spaces}"
        )

    def fix_teams(self, loop: RolloutLoop) -> Teams:
        """Make the loop follow the layout's teams, before its first tick."""
        assert loop.teams is not None
        loop.teams.close(list(self.layout.teams), solo=self.layout.solo)
        return loop.teams

    def open_loop(
        self,
        run: RunSettings,
        make_assigner: Callable[[RolloutLoop], PolicyAssigner],
        *,
        infos: bool = False,
    ) -> RolloutLoop:
        """For whole games with their results. The caller closes it."""
        return open_loop(
            self.source,
            run,
            make_assigner,
            infos=infos or self.needs_infos,
            track_teams=True,
            teams=self.teams,
            keep_lives=True,
        )
