"""The teams of a competitive env, found from its first reset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl.distributed.communicator import Communicator
from marl.errors import SettingsError
from marl.sampling.episodes import Episodes
from marl.sampling.naming import Teams
from marl.worlds import Spaces, Worlds

SHARED_SIDE = "main"


@dataclass(frozen=True)
class Layout:
    """A side is the teams that share learners and a pool: all of them, or each by itself."""

    teams: dict[str, list[Spaces]]
    solo: bool
    """Whether each agent is a team of its own."""
    symmetric: bool

    @property
    def sides(self) -> dict[str, list[str]]:
        return {SHARED_SIDE: [*self.teams]} if self.symmetric else {t: [t] for t in self.teams}

    def side_of(self, team: str) -> str:
        return SHARED_SIDE if self.symmetric else team

    def rivals_of(self, side: str) -> list[str]:
        return [other for other in self.sides if self.symmetric or other != side]

    def spaces_of(self, side: str) -> list[Spaces]:
        return list(dict.fromkeys(part for team in self.sides[side] for part in self.teams[team]))

    @property
    def places_per_game(self) -> int:
        """The most snapshots that one learner's opponents need in memory."""
        return max(
            sum(len(self.spaces_of(rival)) for rival in self.rivals_of(side)) for side in self.sides
        )

    def save(self) -> dict[str, Any]:
        teams = {team: [part.description for part in parts] for team, parts in self.teams.items()}
        return {"teams": teams, "solo": self.solo, "symmetric": self.symmetric}

    @classmethod
    def restore(cls, saved: Mapping[str, Any]) -> "Layout":
        teams = {
            team: [Spaces.from_description(part) for part in parts]
            for team, parts in saved["teams"].items()
        }
        return cls(teams, saved["solo"], saved["symmetric"])


def find_layout(
    worlds: Worlds,
    episodes: Episodes,
    teams: Teams,
    comm: Communicator,
    symmetric: bool | None = None,
    info_keys: Sequence[str] = (),
) -> tuple[Layout, dict[Spaces, dict[str, Any]]]:
    """Reset every world once, just to look. Also returns an example of the infos, by spaces."""
    from marl.sampling.life_cycle import identify  # It imports torch, which reports do without.

    every = np.arange(len(episodes.number))
    tick = worlds.advance(every[:0], [], every, episodes.seeds(every, 0))
    seen: dict[tuple[str, str, int], dict[str, Any]] = {}
    for group in tick.groups:
        agents, _ = identify(worlds, group, np.arange(len(group.world)), ids=True)
        for entry, agent in enumerate(agents):
            if teams.from_env and group.team is not None:
                team = worlds.teams[group.team[entry]]
            else:
                team = teams.name_of(agent)
            info = group.infos[entry] if group.infos else {}
            seen.setdefault(
                (team, str(agent), group.kind), {k: info[k] for k in info_keys if k in info}
            )
    kinds = [kind.description for kind in worlds.kinds]

    found = []
    for theirs, descriptions in comm.gather((seen, kinds)):
        spaces = [Spaces.from_description(description) for description in descriptions]
        found += [(team, agent, spaces[kind], info) for (team, agent, kind), info in theirs.items()]
    solo = len({team for team, *_ in found}) < 2
    members: dict[str, dict[Spaces, None]] = {}
    for team, agent, part, _ in found:
        members.setdefault(agent if solo else team, {})[part] = None
    if len(members) < 2:
        raise SettingsError(
            f"{worlds.name} starts with the agents {list(members)}, but a league needs at least "
            "two teams; use marl.Trainer, or `marl train`"
        )
    teams.warn_if_split({agent: agent if solo else team for team, agent, *_ in found})
    if symmetric is None:
        symmetric = len({frozenset(parts) for parts in members.values()}) == 1
    layout = Layout({team: list(parts) for team, parts in members.items()}, solo, symmetric)
    return layout, {part: info for *_, part, info in reversed(found)}
