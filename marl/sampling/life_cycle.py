"""Begins and ends lives: whose child each is, who plays it, and what is noted of it."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np

from marl.data.batch import Array, objects
from marl.sampling.assigners import Births, PolicyAssigner
from marl.sampling.episodes import Episodes, LifeRecord
from marl.sampling.life_log import LifeLog
from marl.sampling.naming import Birth, Teams, identify
from marl.sampling.seated import Seated
from marl.worlds.base import Worlds
from marl_envs.ticks import BORN, TERMINATED, Group

_MANY_ORPHANS = 50


class LifeCycle:
    def __init__(
        self,
        worlds: Worlds,
        episodes: Episodes,
        assigner: PolicyAssigner,
        teams: Teams | None,
        inherit: bool,
        keep_ids: bool,
        keep_lives: bool,
    ) -> None:
        self.worlds, self.episodes, self.assigner, self.teams = worlds, episodes, assigner, teams
        self.actors, self.lives = assigner.actors, assigner.actors.lives
        self.inherit, self._keep_ids, self._keep_lives = inherit, keep_ids, keep_lives
        self.agent_ticks = 0
        """Of all policies together. Counted only with `inherit`, for their shares."""
        self.log: LifeLog | None = None
        """Set this to have the first world's episodes logged, if descent matters in them."""
        self._count = self.lives.worlds
        self._has_parents = self._warned_of_spaces = self._warned_of_orphans = False
        self._orphans = 0

    def begin(self, groups: Sequence[Seated]) -> None:
        """Parents first, since one may itself be born in this tick, and in any group."""
        waiting = [(seated, seated.born) for seated in groups]
        while waiting := [(seated, born) for seated, born in waiting if len(born)]:
            for place, (seated, born) in enumerate(waiting):
                group, parents, later = seated.group, None, born[:0]
                if group.parent is not None:
                    self._has_parents, slots = True, group.parent[born]
                    parents = np.where(slots < 0, -1, slots * self._count + group.world[born])
                    ready = (slots < 0) | self.lives.holds(np.maximum(parents, 0))
                    born, parents, later = born[ready], parents[ready], born[~ready]
                if len(born):
                    self._begin_lives(seated, born, parents)
                waiting[place] = seated, later
        if self.log and (self.inherit or self._has_parents or self.actors.following):
            self._log_births(self.log, groups)

    def _begin_lives(self, seated: Seated, born: Array, parents: Array | None) -> None:
        """`parents` are seats, or -1."""
        group, lives, teams = seated.group, self.lives, self.teams
        seats, worlds = seated.seats[born], group.world[born]
        named_teams = teams is not None and not teams.from_env
        ids = self._keep_ids or self.assigner.reads_ids or named_teams
        agents, who = identify(self.worlds, group, born, ids)
        controllers, team = self._assign(seated, born, parents, agents, who)
        # Only now, since assigning may have made the first actor that reads them.
        if not ids and any(each.actor.needs_ids for each in self.actors.controllers.values()):
            ids, (agents, who) = True, identify(self.worlds, group, born, ids=True)
        lives.begin(seats, controllers)
        lives.born[seats] = self.episodes.ticks[worlds]
        lives.parent[seats] = (
            -1 if parents is None else np.where(parents < 0, -1, lives.life[parents])
        )
        if self.assigner.reads_results:
            self.episodes.add_to_fingerprints(worlds, group.slot[born], group.obs[born])
        if ids or group.ids is not None:
            lives.agent[seats] = objects(agents)
        if teams is not None:
            lives.team[seats] = team
            self.episodes.make_room(len(teams.names))
            self.episodes.present[worlds, team] = True
            if self.assigner.reads_results:
                self.episodes.count_births(worlds, team, seated.spaces.key)
            if self.assigner.reads_results and not teams.from_env:
                self.episodes.note_teams(worlds, agents, [teams.names[t] for t in team.tolist()])
        for controller in self.actors.exploring:
            if controller.explorer and (own := controllers == controller.number).any():
                lives.epsilon[seats[own]] = controller.explorer.at_birth(worlds[own], self.episodes)
        for controller in self.actors.following:
            if (own := controllers == controller.number).any():
                known = np.full(own.sum(), -1) if parents is None else parents[own]
                ticks = lives.born[seats[own]]
                controller.actor.begin_lives(seats[own], worlds[own], known, ticks, self.actors.rng)
        if not self._has_parents and (self.inherit or self.actors.following):
            self._notice_orphans(int(np.count_nonzero(lives.born[seats])))

    def _notice_orphans(self, count: int) -> None:
        self._orphans += count
        if self._orphans >= _MANY_ORPHANS and not self._warned_of_orphans:
            self._warned_of_orphans = True
            warnings.warn(
                f"{self.worlds.name} has named no parent for {self._orphans:,} newborns, so they "
                'inherit nothing; give the id of each one\'s parent in its first info["parent"]',
                stacklevel=2,
            )

    def _assign(
        self,
        seated: Seated,
        born: Array,
        parents: Array | None,
        agents: Sequence[Hashable],
        who: Array,
    ) -> tuple[Array, Array]:
        """The controllers and the teams of newborns: their parents', or the assigner's."""
        group, lives, teams = seated.group, self.lives, self.teams
        controllers, team = np.zeros(len(born), np.int64), np.zeros(len(born), np.int64)
        rest: Array | slice = slice(None)
        if self.inherit and parents is not None:
            heirs = self._heirs(seated, parents)
            controllers[heirs], team[heirs] = (
                lives.controller[parents[heirs]],
                lives.team[parents[heirs]],
            )
            rest = np.flatnonzero(~heirs)
        entries, who = born[rest], who[rest]
        if teams is not None and teams.from_env and group.team is not None:
            team[:] = group.team[born] + 1
        elif teams is not None:
            team[rest] = [teams.number_of(agents[index]) for index in who.tolist()]
        if len(entries):
            infos = None if group.infos is None else objects([group.infos[i] for i in entries])
            worlds = group.world[entries]

            def describe(index: int) -> Birth:
                return self._birth(group, born[index], -1 if parents is None else parents[index])

            births = Births(seated.spaces, worlds, team[rest], who, agents, infos, describe)
            controllers[rest] = self.assigner.controllers(births)
        return controllers, team

    def _heirs(self, seated: Seated, parents: Array) -> Array:
        heirs: Array = parents >= 0
        for number in np.unique(self.lives.controller[parents[heirs]]).tolist():
            controller = self.actors.controllers[number]
            if controller.spaces == seated.spaces:
                continue
            heirs[heirs] = self.lives.controller[parents[heirs]] != number
            if not self._warned_of_spaces:
                self._warned_of_spaces = True
                warnings.warn(
                    f"{self.worlds.name}: a child with {seated.spaces} cannot inherit the policy "
                    f"{controller.name!r}, which plays {controller.spaces}; such children are "
                    "assigned a policy as founders are",
                    stacklevel=2,
                )
        return heirs

    def _birth(self, group: Group, entry: int, parent: int) -> Birth:
        lives, world, known = self.lives, int(group.world[entry]), parent >= 0
        return Birth(
            world=self.episodes.first_world + world,
            parent=lives.agent[parent] if known else None,
            info={} if group.infos is None else group.infos[entry],
            tick=int(self.episodes.ticks[world]),
            parent_policy=self.actors.controllers[lives.controller[parent]].name if known else None,
        )

    def _log_births(self, log: LifeLog, groups: Sequence[Seated]) -> None:
        if not log.open and self.episodes.running[0] and not self.episodes.ticks[0]:
            log.start()
        for seated in groups if log.open else ():
            born = np.flatnonzero(seated.flags[: seated.group.world.searchsorted(1)] & BORN)
            agents, _ = identify(self.worlds, seated.group, born, ids=True)
            log.add(self.lives, self.actors, seated.seats[born], agents)

    def end(self, seated: Seated, done: Array) -> None:
        lives, ended = self.lives, seated.ended
        seats = seated.seats[ended]
        if self._keep_lives:
            self._note_lives(seated, ended[seated.flags[ended] & BORN == 0])
        if self.teams is not None and self.assigner.reads_results:
            self.episodes.count_ends(
                seated.group.world[ended], lives.team[seats], lives.born[seats]
            )
        log = self.log if self.log and self.log.open else None
        if log or self.actors.following:
            worlds, terminated = seated.group.world[ended], seated.flags[ended] & TERMINATED != 0
            for controller in self.actors.following:
                if (own := lives.controller[seats] == controller.number).any():
                    last = np.isin(worlds[own], done)
                    controller.actor.end_lives(seats[own], worlds[own], last, terminated[own])
            if log:
                log.end(seats[worlds == 0], terminated[worlds == 0], int(self.episodes.ticks[0]))
        lives.end(seats)

    def finish_tick(self, done: Array) -> None:
        if self.log and self.log.open:
            self.log.finish_tick(int(self.episodes.ticks[0]), last=0 in done)

    def count_population(self, controllers: Array) -> None:
        """Count living agents by controller. The loop counts those whose rows are recorded."""
        self.agent_ticks += len(controllers)
        for number, count in enumerate(np.bincount(controllers).tolist()):
            if count and self.actors.controllers[number].rows is None:
                self.actors.controllers[number].counts.agent_ticks += count

    def _note_lives(self, seated: Seated, entries: Array) -> None:
        lives, episodes = self.lives, self.episodes
        for entry in entries.tolist():
            seat, world = seated.seats[entry], int(seated.group.world[entry])
            record: LifeRecord = {
                "world": episodes.first_world + world,
                "episode": int(episodes.number[world]),
                "agent": lives.agent[seat],
                "policy": self.actors.controllers[lives.controller[seat]].name,
                "team": self.teams.names[lives.team[seat]] if self.teams else "",
                "return": float(lives.total[seat]),
                "length": int(lives.t[seat]),
                "ended": "terminated" if seated.flags[entry] & TERMINATED else "truncated",
                "life": int(lives.life[seat]),
                "parent": int(lives.parent[seat]) if lives.parent[seat] >= 0 else None,
                "born": int(lives.born[seat]),
                "died": int(episodes.ticks[world]),
            }
            episodes.lives.setdefault(world, []).append(record)
            episodes.spaces_of.setdefault(world, {})[record["life"]] = seated.spaces.key
