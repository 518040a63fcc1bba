"""An env with its teams and its referee, in which players meet without learning."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from marl.data.batch import Array
from marl.distributed.communicator import Communicator
from marl.evaluation.layout import Layout, check_rivals, starting_layout
from marl.evaluation.partners import find_partners
from marl.evaluation.referee import (
    DEFAULT_MAX_TICKS,
    Outcome,
    Referee,
    check_outcome,
    won_and_drawn,
)
from marl.evaluation.seating import Roster, RosterAssigner, TeamAssigner
from marl.sampling.actor_table import Controller
from marl.sampling.assigners import Births, PolicyAssigner
from marl.sampling.episodes import Episode, Episodes, LifeRecord
from marl.sampling.naming import Teams
from marl.sampling.rollout_loop import RolloutLoop, open_loop
from marl.sampling.threads import torch_threads
from marl.settings.per_policy import Naming
from marl.settings.run import RunSettings
from marl.worlds import EnvSource, Spaces, Worlds, open_worlds
from marl.worlds.calls import dict_outcome
from marl.worlds.trial import safe_workers

_WORLDS_TO_LOOK_AT = 4


@dataclass(frozen=True, kw_only=True)
class Arena:
    source: EnvSource
    run: RunSettings
    """Its `max_ticks` is the user's own, which may be None."""
    teams: Naming | None = None
    outcome: Outcome | None = None
    finds_partners: bool = True
    """Whether seats that share a reward are joined, if there are no `teams` and no `outcome`."""
    first_world: int = 0
    """The number of its first world, so that `PerWorld` values differ from other open worlds'."""
    keep_alive: Callable[[], object] = bool
    """Called at every tick, to tell waiting ranks that this one is not lost."""

    @property
    def max_ticks(self) -> int:
        return self.run.max_ticks or DEFAULT_MAX_TICKS

    @cached_property
    def layout(self) -> Layout:
        """The teams at the start of an episode. Raises SettingsError if there is only one."""
        count = min(self.run.num_envs, _WORLDS_TO_LOOK_AT)
        workers, first = min(self.run.workers, count), self.first_world
        with closing(open_worlds(self.source, count, workers=workers, first_world=first)) as worlds:
            return self.layout_in(worlds, Episodes(count, 0, count, self.run.seed))

    def layout_in(self, worlds: Worlds, episodes: Episodes) -> Layout:
        teams = Teams(self.teams, worlds.teams)
        layout = starting_layout(worlds, episodes, teams, Communicator())
        # A user's outcome function knows the teams by the names that they have without this.
        free = self.finds_partners and self.teams is None and self.outcome is None
        after = self.first_world + len(episodes.number)
        if free and len(layout.teams) > 2:
            teams.name_by(find_partners(self.source, self.run, rivals=True, first_world=after))
            if teams.naming is not None:
                layout = starting_layout(worlds, episodes, teams, Communicator())
        check_rivals(layout, teams, worlds.name)
        return layout

    def restart_apart(self) -> Self:
        """The arena in which to start over, once partners have turned out to be rivals."""
        return replace(self, finds_partners=False)

    @property
    def team_naming(self) -> Naming | None:
        """The `teams=` that gives the layout's teams."""
        return self.layout.naming if self.teams is None else self.teams

    def referee(self, layout: Layout | None = None, *, sides_swap: bool = False) -> Referee:
        """Given the `layout`, it checks that the partners who were joined still share a reward."""
        cap = None if self.run.max_ticks else DEFAULT_MAX_TICKS
        partners = layout.joined if layout and self.teams is None else ()
        return Referee(
            self.source.name, self.outcome, cap, sides_swap=sides_swap, partners=partners
        )

    def assigner(
        self,
        loop: RolloutLoop,
        own: Callable[[Teams | None], PolicyAssigner],
        against: Roster,
        team: str,
        greedy: bool,
    ) -> PolicyAssigner:
        """The opponent's policies all count under its name in brackets."""
        teams, label = self.layout.fix(loop.teams), f"({against.name})"
        opponent = RosterAssigner(loop.actors, against, teams, greedy=greedy, label=label)
        return TeamAssigner(teams.names.index(team), own(teams), opponent)

    def open_loop(
        self,
        roster: Roster,
        against: Roster | None = None,
        team: str | None = None,
        *,
        greedy: bool = False,
        greedy_opponent: bool | None = None,
        episodes: int | None = None,
    ) -> RolloutLoop:
        """The player has every agent, or else one `team` against an opponent. The caller closes it.

        With `episodes`, the loop's assigner is a Quota of that many.
        """

        def make_assigner(loop: RolloutLoop) -> PolicyAssigner:
            def own(teams: Teams | None) -> PolicyAssigner:
                return RosterAssigner(loop.actors, roster, teams, greedy=greedy)

            if against is None or team is None:
                assigner = own(loop.teams)
            else:
                theirs = greedy if greedy_opponent is None else greedy_opponent
                assigner = self.assigner(loop, own, against, team, theirs)
            return assigner if episodes is None else Quota(assigner, loop, episodes)

        infos = roster.needs_infos or (against is not None and against.needs_infos)
        teams = self.teams if against is None else self.team_naming
        return self.open_with(make_assigner, infos, teams, episodes)

    def open_with(
        self,
        assigner: Callable[[RolloutLoop], PolicyAssigner],
        infos: bool,
        teams: Naming | None,
        most_worlds: int | None = None,
    ) -> RolloutLoop:
        """A loop that keeps the lives and the teams' returns of whole games."""
        count = min(self.run.num_envs, most_worlds or self.run.num_envs)
        return open_loop(
            self.source,
            replace(self.run, num_envs=count, max_ticks=self.max_ticks, ranks=1),
            assigner,
            first_world=self.first_world,
            infos=infos,
            track_teams=True,
            teams=teams,
            keep_lives=True,
        )

    def play(self, loop: RolloutLoop) -> list[Episode]:
        """Run a loop that was opened with `episodes` to its end, and close it."""
        quota = loop.assigner
        assert isinstance(quota, Quota)
        with closing(loop), torch_threads(1):
            while len(quota.finished) < quota.episodes:
                loop.tick()
                self.keep_alive()
        return sorted(quota.finished, key=lambda episode: (episode.world, episode.number))

    def judge(
        self, env: Any, totals: Mapping[Hashable, float], *, ticks: int, cut: bool = False
    ) -> dict[Hashable, Literal["won", "lost", "drew"]]:
        """Each agent's result in a game that was played on an env object, if it has one."""
        if len(totals) < 2:
            return {}
        team_of = {agent: self.layout.team_of(agent) for agent in totals}
        answer = dict_outcome(env, cut=cut)
        episode = Episode(
            world=0,
            number=0,
            ticks=ticks,
            returns=dict.fromkeys(team_of.values(), 0.0),
            scores=None if isinstance(answer, str) else answer,
            lives=[],
            broken=False,
            cut=cut,
            _problem=answer if isinstance(answer, str) else "",
            _team_of={str(agent): team for agent, team in team_of.items()},
        )
        for life, (agent, team) in enumerate(team_of.items()):
            episode.returns[team] += totals[agent]
            episode.lives.append(_whole_life(life, agent, team, totals[agent], episode))
            spaces = Spaces(env.observation_space(agent), env.action_space(agent))
            episode._spaces_of[life] = spaces.key
        episode._count_lives()
        scores = self.referee().judge([episode])[0] or {}
        results: dict[Hashable, Literal["won", "lost", "drew"]] = {}
        for agent in (agent for agent in totals if team_of[agent] in scores):
            won, drawn = won_and_drawn(scores, [team_of[agent]])
            results[agent] = "won" if won else "drew" if drawn else "lost"
        return results


def _whole_life(life: int, agent: Hashable, team: str, total: float, game: Episode) -> LifeRecord:
    return {
        "world": 0,
        "episode": 0,
        "agent": agent,
        "policy": None,
        "team": team,
        "return": total,
        "length": game.ticks,
        "ended": "truncated" if game.cut else "terminated",
        "life": life,
        "parent": None,
        "born": 0,
        "died": game.ticks,
    }


def arena_for(
    source: EnvSource,
    players: Sequence[Roster],
    teams: Naming | None,
    outcome: Outcome | None,
    workers: int | None,
    most_worlds: int | None = None,
    **settings: Any,
) -> Arena:
    """From a user's arguments, with enough workers that no two open worlds share a simulator.

    `teams` and the setting `inherit` default to what the players were trained with.
    """
    check_outcome(outcome)
    if teams is None:
        teams = next((player.teams for player in players if player.teams is not None), None)
    if settings["inherit"] is None:
        settings["inherit"] = any(player.inherit for player in players)
    run = RunSettings(workers=workers or 0, **settings)
    worlds = min(run.num_envs, most_worlds or run.num_envs)
    run = replace(run, workers=safe_workers(source, worlds, workers and run.workers))
    return Arena(source=source, run=run, teams=teams, outcome=outcome)


class Quota(PolicyAssigner):
    """Each world plays its share of the episodes, since the first to end are the short ones."""

    reads_results = True

    def __init__(self, inner: PolicyAssigner, loop: RolloutLoop, episodes: int) -> None:
        super().__init__(inner.actors)
        self._inner, self.reads_ids, self.episodes = inner, inner.reads_ids, episodes
        worlds = len(loop.episodes.number)
        self._left = (np.arange(worlds) + episodes) // worlds
        self.finished: list[Episode] = []

    def controllers(self, births: Births) -> Array:
        return self._inner.controllers(births)

    def controller_of(self, name: str, spaces: Spaces) -> Controller:
        return self._inner.controller_of(name, spaces)

    def admit(self, worlds: Array) -> Array:
        worlds = worlds[self._left[worlds] > 0]
        self._left[worlds] -= 1
        return worlds

    def finish(self, worlds: Array, episode_of: Callable[[int], Episode]) -> None:
        for world in worlds.tolist():
            if (episode := episode_of(world)).broken:  # It has no result, so another is played.
                self._left[world] += 1
            else:
                self.finished.append(episode)
