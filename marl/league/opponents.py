"""The fixed opponents that a user brings to a league."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from marl.data.genealogy import prefix
from marl.errors import SettingsError
from marl.evaluation.layout import SHARED_SIDE, Layout
from marl.evaluation.players import as_roster, name_players
from marl.evaluation.seating import UNNAMED, Roster
from marl.league.competitors import Competitor, NamedPolicy
from marl.league.pool import Pool, needs_code
from marl.league.store_sync import StoreSync
from marl.policies.policy import Policy, runs_own_code
from marl.policies.scripted import Random
from marl.policies.store import PolicyStore
from marl.sampling.assigners import family
from marl.settings.base import suggestion
from marl.training.resume_changes import warn_if_passed_over
from marl.worlds import EnvSource

Opponents = Any
"""A player in any form, a list of them, {name: player}, or {team: {name: player}}."""


class _Given(NamedTuple):
    key: str | None
    """In the user's dict: a team's name, or a player's."""
    players: dict[str, Roster]
    single: bool
    """Whether the key's value was one player."""


def fixed_competitor(roster: Roster) -> Competitor:
    roster = roster.without_fixed()
    for name in roster.nested:
        raise SettingsError(
            f"the player {roster.name!r} has several policies with equal spaces under {name!r}; "
            "give it one policy for each team or prefix"
        )
    policies = [
        NamedPolicy(
            key, policy.spaces.key if isinstance(policy, Policy) else None, family(key), policy
        )
        for key, policy in roster.items()
    ]
    # The first policy that fits plays an agent that no policy is named after.
    policies.sort(key=lambda named: not getattr(named.policy, "plays_the_rest", False))
    has_rule = len(policies) > 1 and (roster.assign is not None or not roster.by_team)
    rule = Roster({}, roster.assign, name=roster.name, by_team=roster.by_team)
    return Competitor(roster.name, "fixed", policies, rule=rule if has_rule else None)


class FixedOpponents:
    """They are found before the env's teams are known, and given their sides afterwards."""

    def __init__(
        self, given: Opponents, saved: Mapping[str, Any], source: EnvSource, trust: bool
    ) -> None:
        """`saved` is a resumed league's state."""
        self.rosters: dict[str, Roster] = {}
        self._given: list[_Given] = []
        self._source, self._trust = source, trust
        self._references: dict[str, str] = dict(saved.get("opponents", {}))
        self._rules: dict[str, Any] = dict(saved.get("opponent_rules", {}))
        if isinstance(given, Mapping) and not isinstance(given, Roster):
            # An agent that is its own team may be named by its int id.
            self._given = [self._under(str(key), own) for key, own in given.items()]
        elif given is not None:
            self._given = [_Given(None, self._find(name_players(given)), False)]
        names = {name for key, own, single in self._given for name in [*own, key if single else ""]}
        self._found_again = self._find(
            {name: text for name, text in self._references.items() if name not in names}
        )
        if lacking := [n for n in saved.get("bots", ()) if n not in names | {*self._references}]:
            raise SettingsError(
                "this league used functions or objects that cannot be stored; give them to "
                f"resume() again: opponents= with the scripted {lacking}"
            )

    def _under(self, key: str, players: Any) -> _Given:
        several = isinstance(players, Mapping | list | tuple) and not isinstance(players, Roster)
        return _Given(key, self._find(name_players(players)), not several)

    def _find(self, players: Mapping[Any, Any]) -> dict[str, Roster]:
        for name in (name for name in players if not isinstance(name, str) or not name):
            raise SettingsError(f"opponents must have text for names, not {name!r}")
        return {
            name: as_roster(
                player, self._source, name=name, argument=f"opponents[{name!r}]", trust=self._trust
            )
            for name, player in players.items()
        }

    @property
    def keys(self) -> set[str]:
        """Any of these may be a team's name."""
        return {key for key, _, _ in self._given if key}

    @property
    def needs_infos(self) -> bool:
        found = [*(own for _, own, _ in self._given), self._found_again]
        return any(roster.needs_infos for own in found for roster in own.values())

    def competitors(self, pool: Pool) -> list[Competitor]:
        """Each opponent, with its sides and the policies that these need."""
        layout, sides = pool.layout, dict[str, dict[str, None]]()
        # As in what `marl.load` gives, nameless policies under teams' names are one player.
        loose = {
            key: players[UNNAMED]
            for key, players, single in self._given
            if key and single and UNNAMED in players and family(key) in _policy_names(layout)
        }
        given = [each for each in self._given if each.key not in loose]
        given += [_Given(None, {UNNAMED: as_roster(loose)}, False)] if loose else []
        wanted = [pair for each in given for pair in self._with_sides(*each, layout)]
        wanted += [
            (roster, pool.competitors[name].sides)
            for name, roster in self._found_again.items()
            if name in pool.competitors
        ]
        for roster, own in wanted:
            if not _same(self.rosters.setdefault(roster.name, roster), roster):
                raise SettingsError(f"two different opponents are both named {roster.name!r}")
            sides.setdefault(roster.name, {}).update(dict.fromkeys(own))
        return [_on_sides(self.rosters[name], [*own], layout) for name, own in sides.items()]

    def _with_sides(
        self, key: str | None, players: dict[str, Roster], single: bool, layout: Layout
    ) -> list[tuple[Roster, Sequence[str]]]:
        if key in layout.teams or (layout.symmetric and key == SHARED_SIDE):
            return [(roster, [layout.side_of(key or "")]) for roster in players.values()]
        if key is not None and single:
            players = {key: dataclasses.replace(next(iter(players.values())), name=key)}
        elif key is not None:
            # It may be the name of one player, whose policies `marl.load` gave.
            known = _policy_names(layout)
            if (hint := suggestion(key, layout.teams)) or not {*map(family, players)} <= known:
                hint = hint or f"; the teams are {list(layout.teams)}"
                raise SettingsError(f"opponents names the team {key!r}, which the env lacks{hint}")
            players = {key: as_roster(players, name=key)}
        return [(roster, _sides_for(roster, layout)) for roster in players.values()]

    def enter(self, competitors: Sequence[Competitor], sync: StoreSync) -> None:
        """Networks go into the store, and load only to play. Code cannot, so it stays in memory."""
        pool = sync.pool
        for name, rule in self._rules.items():
            if name in pool.competitors:
                pool.competitors[name].rule = Roster({}, rule["assign"], by_team=rule["by_team"])
        for competitor in competitors:
            if (known := pool.competitors.get(competitor.name)) is None:
                networks = [named.policy for named in competitor.policies]
                if all(isinstance(p, Policy) and not runs_own_code(p) for p in networks):
                    sync.write(competitor)
                competitor.steps = pool.steps
                pool.add(competitor)
                continue
            known.rule = competitor.rule
            if known.store is None:
                known.policies = competitor.policies
            elif competitor.name not in self._found_again:
                store = PolicyStore(sync.store.path)  # The league's own cache is for its games.
                for kept, given in zip(known.policies, competitor.policies, strict=False):
                    warn_if_passed_over("opponents=", kept.name, store[kept.name], given.policy)

    def save(self, pool: Pool) -> dict[str, Any]:
        """A resume needs `bots` again, and finds those that `opponents` has a reference for."""
        fixed = {name: each for name, each in pool.competitors.items() if each.kind == "fixed"}
        rules = {name: each.rule for name, each in fixed.items() if each.rule is not None}
        plain = {name: rule for name, rule in rules.items() if not callable(rule.assign)}
        bots = [n for n, each in fixed.items() if needs_code(each) or n in rules.keys() - plain]
        references = {name: self.rosters[name].reference for name in bots if name in self.rosters}
        return {
            "bots": bots,
            "opponents": {name: text for name, text in references.items() if text},
            "opponent_rules": {
                name: {"assign": rule.assign, "by_team": rule.by_team}
                for name, rule in plain.items()
            },
        }


def _policy_names(layout: Layout) -> set[str]:
    """The names that a run on this env may have given its policies."""
    return {SHARED_SIDE, *layout.teams, *(prefix(starter.agent) for starter in layout.starters)}


def _same(one: Roster, other: Roster) -> bool:
    if one.reference is not None:
        return one.reference == other.reference
    return len(one) == len(other) and all(
        a is b or type(a) is type(b) is Random or getattr(a, "act", 0) is getattr(b, "act", 1)
        for a, b in zip(one.values(), other.values(), strict=True)
    )


def _sides_for(roster: Roster, layout: Layout) -> list[str]:
    """Those that it can play. Where its policies are named after some of them, only these."""
    able = [side for side in layout.sides if all(map(roster.fitting, layout.spaces_of(side)))]
    names = {*map(family, roster.without_fixed())}
    return [side for side in able if side in names] or able or [*layout.sides]


def _on_sides(roster: Roster, sides: list[str], layout: Layout) -> Competitor:
    """Policies take the opponent's name, since another run's "main" is not this league's."""
    competitor, used = fixed_competitor(roster), set()
    prefixes = {prefix(starter.agent) for starter in layout.starters}
    for team in (team for side in sides for team in layout.sides[side]):
        for spaces in layout.teams[team]:
            if not (fitting := {named.team for named in competitor.fitting(spaces)}):
                raise SettingsError(
                    f"the opponent {competitor.name!r} cannot play {team!r}, which has {spaces}"
                )
            if competitor.rule is None and {team, SHARED_SIDE} & fitting:
                fitting &= {team} if team in fitting else {SHARED_SIDE, *prefixes}
            used |= fitting
    competitor.sides = tuple(sides)
    competitor.policies = [
        named._replace(
            name=f"{competitor.name}/{named.name}" if place else competitor.name,
            policy=named.policy.frozen() if isinstance(named.policy, Policy) else named.policy,
        )
        for place, named in enumerate(named for named in competitor.policies if named.team in used)
    ]
    return competitor
