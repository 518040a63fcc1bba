"""Who is there at an env's first reset, and in which team."""

from collections.abc import Hashable
from contextlib import closing

import numpy as np

from marl.data.genealogy import prefix
from marl.errors import SettingsError
from marl.sampling.episodes import Episodes
from marl.sampling.naming import chosen_name, identify
from marl.settings.per_policy import Naming
from marl.worlds import EnvSource, open_worlds

_WORLDS = 4


class Starters:
    """The teams as a league would find them, so that they can be told from agents' ids."""

    def __init__(
        self,
        source: EnvSource,
        naming: Naming | None,
        most_worlds: int = _WORLDS,
        first_world: int = 0,
    ) -> None:
        self._naming = naming
        self._by_prefix: dict[str, set[str]] = {}
        self.agents: dict[Hashable, str] = {}
        """Those of the first reset, each with its team."""
        count = min(most_worlds, _WORLDS)
        every = np.arange(count)
        with closing(open_worlds(source, count, first_world=first_world)) as worlds:
            seeds = Episodes(count, 0, count, 0).seeds(every, 0)
            native = self.native = naming is None and bool(worlds.teams)
            for prefixes in worlds.prefixes if native else ():
                for name, team in zip(prefixes, worlds.teams, strict=True):
                    self._by_prefix.setdefault(name, set()).add(team)
            seen: dict[str, set[str]] = {}
            for group in worlds.advance(every[:0], [], every, seeds).groups:
                agents, _ = identify(worlds, group, np.arange(len(group.world)), ids=True)
                for entry, agent in enumerate(agents):
                    team = self._named(agent)
                    if native and group.team is not None:
                        team = worlds.teams[group.team[entry]]
                        seen.setdefault(prefix(agent), set()).add(team)
                    self.agents[agent] = team
        self._by_prefix |= seen
        self.solo = len(set(self.agents.values())) < 2
        if self.solo:
            self.agents = {agent: str(agent) for agent in self.agents}
        self.teams = list(dict.fromkeys(self.agents.values()))

    def team_of(self, agent: Hashable) -> str:
        if agent in self.agents or self.solo:
            return self.agents.get(agent, str(agent))
        teams = self._by_prefix.get(prefix(agent), {self._named(agent)})
        if len(teams) > 1:
            raise SettingsError(
                f"the id {agent!r} does not tell its team; give each team its own prefix()"
            )
        return next(iter(teams))

    def _named(self, agent: Hashable) -> str:
        return chosen_name(self._naming, agent, "teams") or prefix(agent)
