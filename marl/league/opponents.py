"""The fixed opponents that a user brings to a league."""

from collections.abc import Mapping
from typing import Any

from marl.errors import SettingsError
from marl.league.layout import SHARED_SIDE, Layout
from marl.league.lineups import Member, member_of
from marl.policies.scripted import Random
from marl.sampling.roster import check_policies
from marl.settings.base import suggestion

Opponents = Mapping[str, Mapping[str, Any]]
"""{team: {name: a bot, a policy, or a dict of policies for a team with several spaces}}"""


def opponent_members(opponents: Opponents) -> dict[str, Member]:
    shaped = isinstance(opponents, Mapping) and all(
        isinstance(t, Mapping) for t in opponents.values()
    )
    if not shaped:
        raise SettingsError(f"opponents must be {{team: {{name: policy}}}}, not {opponents!r}")
    players: dict[str, Any] = {}
    for team in opponents.values():
        for name, player in team.items():
            check_policies(player if isinstance(player, Mapping) else {name: player}, "opponents")
            earlier = players.setdefault(name, player)
            both_random = isinstance(earlier, Random) and isinstance(player, Random)
            if earlier is not player and not both_random:
                raise SettingsError(f"two different opponents are both named {name!r}")
    return {name: member_of(name, player) for name, player in players.items()}


def opponent_sides(opponents: Opponents, member: Member, layout: Layout) -> tuple[str, ...]:
    """The sides that it was given for. It must be able to play them."""
    sides = {}
    for team in (team for team in opponents if member.name in opponents[team]):
        if team not in layout.teams and not (layout.symmetric and team == SHARED_SIDE):
            hint = suggestion(team, layout.teams) or f"; the teams are {list(layout.teams)}"
            raise SettingsError(f"opponents names the team {team!r}, which the env lacks{hint}")
        sides[side := layout.side_of(team)] = None
        for spaces in layout.spaces_of(side):
            if member.part_for(team, spaces) is None:
                raise SettingsError(
                    f"the opponent {member.name!r} cannot play {team!r}, which has {spaces}"
                )
    return tuple(sides)
