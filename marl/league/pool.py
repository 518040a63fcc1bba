"""Everyone in a league, and how they have done. Nothing here loads a policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from marl.data.batch import Array
from marl.league.equilibrium import equilibrium
from marl.league.layout import Layout
from marl.league.lineups import Member, Part
from marl.league.matchmaking import Field
from marl.league.payoff import PayoffTable
from marl.league.ratings import Rating, fit_ratings
from marl.policies.scripted import Random
from marl.policies.store import PolicyStore, index_of
from marl.sampling.lives import grown

Kind = Literal["live", "fixed", "snapshot"]


@dataclass(slots=True)
class Entrant:
    member: Member
    kind: Kind
    sides: tuple[str, ...]
    line: str = ""
    """The role that it is, or was snapshotted from, such as "main" or "league_exploiter2"."""
    steps: int = 0
    """When it joined."""
    number: int = 0
    """Its place in the arrays of recent form. Never reused."""

    @property
    def main(self) -> bool:
        return self.line.rstrip("0123456789") == "main"


class Pool:
    def __init__(self, layout: Layout, store: PolicyStore) -> None:
        self.layout, self.store = layout, store
        self.entrants: dict[str, Entrant] = {}
        self.payoff = PayoffTable()
        self._form: dict[str, Array] = {}
        """By learner: [entrants, (score, games)], both fading."""
        self._joined = 0
        self._revision = -1
        self._fields: dict[tuple[str, str], tuple[list[Entrant], dict[str, Any]]] = {}

    def add(self, entrant: Entrant) -> None:
        entrant.number, self._joined = self._joined, self._joined + 1
        self.entrants[entrant.member.name] = entrant
        self._fields.clear()

    def add_stored(self, name: str, parts: list[str], *facts: Any) -> None:
        entries = index_of(self.store).entries()
        stored = [Part(part, entries[part].spaces) for part in parts]
        self.add(Entrant(Member(name, stored, self.store), *facts))

    def follow_store(self, steps: int) -> list[str]:
        """Take in snapshots that others added, and drop those deleted. Returns the dropped."""
        index = index_of(self.store)
        if index.revision == self._revision:
            return []
        self._revision, entries = index.revision, index.entries()
        stored = [entrant.member for entrant in self.entrants.values() if entrant.member.places]
        gone = [m.name for m in stored if any(part.name not in entries for part in m.parts)]
        for name in gone:
            del self.entrants[name]
            self._fields.clear()
        known = {part.name for member in stored for part in member.parts} | self.entrants.keys()
        keys = {
            side: {part.key for part in self.layout.spaces_of(side)} for side in self.layout.sides
        }
        for name in [name for name in entries if name not in known]:
            sides = tuple(side for side in keys if entries[name].spaces in keys[side])
            self.add_stored(name, [name], "snapshot", sides, "", steps)
        return gone

    def form(self, learner: str) -> Array:
        form = self._form.get(learner, np.zeros((0, 2)))
        if len(form) < self._joined:
            form = self._form[learner] = grown(form, self._joined + self._joined // 4)
        return form

    def take_results(self, results: PayoffTable, fade: float) -> None:
        """Add games to the table, and to the learners' recent form after fading it."""
        for form in self._form.values():
            form *= fade
        self.payoff.merge(results)
        for a, b, result in results.pairs():
            for name, other, rate in ((a, b, result.win_rate), (b, a, 1 - result.win_rate)):
                if (
                    other in self.entrants
                    and name in self.entrants
                    and self.entrants[name].member.live
                ):
                    self.form(name)[self.entrants[other].number] += (
                        rate * result.games,
                        result.games,
                    )

    def names(self, side: str, *kinds: Kind) -> list[str]:
        return [name for name, e in self.entrants.items() if side in e.sides and e.kind in kinds]

    def field(self, learner: Entrant, side: str) -> tuple[list[Entrant], Field]:
        """The learner's possible opponents on a side, and what a matchmaker may know of them."""
        name = learner.member.name
        if (name, side) not in self._fields:
            kinds: tuple[Kind, ...] = ("live", "fixed", "snapshot")
            entrants = [self.entrants[key] for kind in kinds for key in self.names(side, kind)]
            self._fields[name, side] = (
                entrants,
                {
                    "names": [entrant.member.name for entrant in entrants],
                    "live": np.array([entrant.kind == "live" for entrant in entrants]),
                    "snapshot": np.array([entrant.kind == "snapshot" for entrant in entrants]),
                    "main": np.array([entrant.main for entrant in entrants]),
                    "own": np.array([entrant.line == learner.line for entrant in entrants]),
                    "allies": self.names(learner.sides[0], "snapshot"),
                    "numbers": np.array([entrant.number for entrant in entrants]),
                },
            )
        entrants, facts = self._fields[name, side]
        score, games = self.form(name).take(facts["numbers"], axis=0).T
        return entrants, Field(
            learner=name,
            win_rate=(score + 0.5) / (games + 1),
            games=games,
            payoff=self.payoff,
            symmetric=self.layout.symmetric,
            **{key: value for key, value in facts.items() if key != "numbers"},
        )

    def ratings(self) -> dict[str, Rating]:
        """Anchored at the oldest snapshot that has played. A player's parts share its rating."""
        names = sorted(self.entrants, key=lambda name: self.entrants[name].kind != "snapshot")
        anchor = next((name for name in names if self.payoff.opponents(name)), None)
        fitted = fit_ratings(self.payoff, names, anchor)
        return {
            key: fitted[name]
            for name in names
            for key in (name, *(part.name for part in self.entrants[name].member.parts))
        }

    def equilibrium(self) -> dict[str, float]:
        shares: dict[str, float] = {}
        for side in self.layout.sides:
            own = self.names(side, "fixed", "snapshot")
            rivals = [
                n for s in self.layout.rivals_of(side) for n in self.names(s, "fixed", "snapshot")
            ]
            rows, columns = (own, None) if self.layout.symmetric else (rivals, own)
            shares |= equilibrium(self.payoff, rows, columns)
        return shares

    def save(self) -> dict[str, Any]:
        return {
            "layout": self.layout.save(),
            "entrants": [
                [name, [part.name for part in e.member.parts if e.member.places]]
                + [e.kind, list(e.sides), e.line, e.steps, e.number]
                for name, e in self.entrants.items()
            ],
            "random": [
                name
                for name, entrant in self.entrants.items()
                if any(isinstance(part.policy, Random) for part in entrant.member.parts)
            ],
            "joined": self._joined,
            "payoff": self.payoff.to_json(),
            "form": self._form,
        }

    def restore(self, saved: Mapping[str, Any], bots: Mapping[str, Member]) -> list[str]:
        """Returns the names of snapshots that are no longer in the store."""
        entries, missing = index_of(self.store).entries(), []
        for name, parts, kind, sides, line, steps, number in saved["entrants"]:
            if any(part not in entries for part in parts):
                missing.append(name)
                continue
            if parts:
                self.add_stored(name, parts, kind, tuple(sides), line, steps)
            else:
                plain = [Part(name, None, Random())] if name in saved["random"] else []
                member = bots.get(name) or Member(name, plain, live=kind == "live")
                self.add(Entrant(member, kind, tuple(sides), line, steps))
            self.entrants[name].number = number
        self._joined, self._form = saved["joined"], saved["form"]
        self.payoff = PayoffTable.from_json(saved["payoff"])
        return missing
