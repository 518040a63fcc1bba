"""Everyone in a league, and how they have done. Nothing here touches the disk."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marl.data.batch import Array
from marl.evaluation.layout import Layout
from marl.league.competitors import Competitor
from marl.league.equilibrium import equilibrium
from marl.league.matchmaking import Field
from marl.league.payoff import PayoffTable, Results
from marl.league.ratings import Rating, fit_ratings

_KINDS = ("live", "fixed", "snapshot")


class Side:
    """The competitors that can play one side, as columns in the order of `Field.names`.

    Joining copies the columns but runs no Python per competitor, which keeps a large pool cheap.
    """

    def __init__(self) -> None:
        self.players: tuple[Competitor, ...] = ()
        self.names: tuple[str, ...] = ()
        self.snapshots: tuple[str, ...] = ()
        self.numbers = np.zeros(0, np.int64)
        self.lines = np.zeros(0, np.str_)
        self.live = self.snapshot = self.main = self.stored = np.zeros(0, np.bool_)
        self._own: dict[str, Array] = {}

    def extend(self, players: Sequence[Competitor], numbers: Mapping[str, int]) -> None:
        def longer(column: Array, values: list[Any]) -> Array:
            return _read_only(np.append(column, np.array(values, column.dtype.type)))

        self.players += tuple(players)
        self.names += tuple(player.name for player in players)
        self.snapshots += tuple(p.name for p in players if p.kind == "snapshot")
        self.numbers = longer(self.numbers, [numbers[player.name] for player in players])
        self.lines = longer(self.lines, [player.line for player in players])
        self.live = longer(self.live, [player.kind == "live" for player in players])
        self.snapshot = longer(self.snapshot, [player.kind == "snapshot" for player in players])
        self.main = longer(self.main, [player.main for player in players])
        self.stored = longer(self.stored, [player.store is not None for player in players])
        self._own.clear()

    def own(self, line: str) -> Array:
        if line not in self._own:
            self._own[line] = _read_only(self.lines == line)
        return self._own[line]

    @property
    def frozen(self) -> tuple[str, ...]:
        """The names of fixed opponents and snapshots."""
        return self.names[np.count_nonzero(self.live) :]


def _read_only(array: Array) -> Array:
    """A user's matchmaker gets these columns themselves."""
    array.flags.writeable = False
    return array


class Pool:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.competitors: dict[str, Competitor] = {}
        self.payoff = PayoffTable()
        self.steps = self.games = self.unrated = 0
        """The league's totals, as of its last update."""
        self.no_winner = ""
        """Why its games have no winners, and so no ratings, if they have none."""
        self.rated_by = ""
        """What decided the games in `payoff`: "outcome" (if any), "sums" or "unknown"."""
        self.recent_games: dict[str, Array] = {}
        """By learner: the games that it won, with a draw as half, and those it played, fading."""
        self._recent: dict[str, Array] = {}
        """By learner: [(score, games), the number of a competitor], both fading."""
        self._numbers: dict[str, int] = {}
        self._joined = 0
        self._sides: dict[str, Side] = {}

    # Joining and leaving

    def add(self, competitor: Competitor) -> None:
        name = competitor.name
        for opponent in self.payoff.opponents(name):  # Of a deleted snapshot with this name.
            self.payoff.forget(name, opponent)
        self.competitors[name], self._numbers[name] = competitor, self._joined
        self._joined += 1
        if (
            competitor.kind != "snapshot" or competitor.external
        ):  # Rebuilt later, as many may follow.
            self._sides.clear()
        for side in self._sides.keys() & competitor.sides:
            self._sides[side].extend([competitor], self._numbers)

    def add_snapshot(self, snapshot: Competitor) -> None:
        """The snapshot takes over its learner's games, and other learners' results against it."""
        self.add(snapshot)
        self.payoff.rename(snapshot.learner, snapshot.name)
        for recent in map(self.recent_results, self._recent):
            recent[:, self._numbers[snapshot.name]] = recent[:, self._numbers[snapshot.learner]]

    def remove(self, name: str) -> None:
        """Its games stay in the payoff table, since they link the ratings of others."""
        del self.competitors[name], self._numbers[name]
        self._sides.clear()

    def set_sides(self, name: str, sides: tuple[str, ...]) -> None:
        self.competitors[name].sides = sides
        self._sides.clear()

    def plays(self, player: Competitor) -> bool:
        return self.competitors.get(player.name) is player and bool(player.sides)

    def side(self, side: str) -> Side:
        if side not in self._sides:
            competitors = [
                competitor for competitor in self.competitors.values() if side in competitor.sides
            ]
            competitors.sort(key=lambda competitor: _KINDS.index(competitor.kind))
            self._sides[side] = Side()
            self._sides[side].extend(competitors, self._numbers)
        return self._sides[side]

    # Recent results

    def recent_results(self, learner: str) -> Array:
        recent = self._recent.get(learner, np.zeros((2, 0)))
        if recent.shape[1] < self._joined:
            room = self._joined + self._joined // 4 - recent.shape[1]
            recent = self._recent[learner] = np.pad(recent, ((0, 0), (0, room)))
        return recent

    def recent_results_in_order(self, learner: str) -> Array:
        """A copy of a learner's recent results, with a column for each competitor in order."""
        return self.recent_results(learner).take(list(self._numbers.values()), axis=1)

    def take_results(self, results: Results, fade: float) -> None:
        """Add games to the table, and to the learners' recent results after fading those."""
        self.take_verdict(results)
        for recent in (*self._recent.values(), *self.recent_games.values()):
            recent *= 0.0 if self.no_winner else fade
        for learner, result in results.games.items():
            if learner in self.competitors and self.competitors[learner].live:
                recent = self.recent_games.setdefault(learner, np.zeros(2))
                recent += result.win_rate * result.games, result.games
        self._add_results(results.pairs)

    def take_verdict(self, results: Results) -> None:
        """If summed rewards turn out to name no winner, the games that they decided are dropped."""
        self.unrated += results.unrated
        if results.rated_by == "outcome" or not self.rated_by:
            self.rated_by = results.rated_by
        self.no_winner = "" if self.rated_by == "outcome" else results.no_winner
        if self.no_winner and self.rated_by == "sums":
            self.payoff, self.rated_by = PayoffTable(), ""

    def keep_only(self, learner: str, games: Sequence[PayoffTable]) -> None:
        """Forget a learner's games, and everyone's recent results in them, all but these."""
        for opponent in self.payoff.opponents(learner):
            self.payoff.forget(learner, opponent)
        self.recent_results(learner)[:] = 0
        self.recent_games.pop(learner, None)
        for recent in map(self.recent_results, self._recent):
            recent[:, self._numbers[learner]] = 0
        for results in games:
            self._add_results(results)

    def _add_results(self, results: PayoffTable) -> None:
        self.payoff.merge(results)
        for a, b, result in results.pairs():
            if a in self.competitors and b in self.competitors:
                for name, other, rate in ((a, b, result.win_rate), (b, a, 1 - result.win_rate)):
                    if self.competitors[name].kind == "live":
                        games = result.games
                        self.recent_results(name)[:, self._numbers[other]] += rate * games, games

    def field(self, learner: str, side: str) -> Field:
        """What a matchmaker may know of the learner's possible opponents on a side."""
        competitor, rivals = self.competitors[learner], self.side(side)
        score, games = self.recent_results(learner).take(rivals.numbers, axis=1)
        return Field(
            learner=learner,
            names=rivals.names,
            live=rivals.live,
            snapshot=rivals.snapshot,
            main=rivals.main,
            own=rivals.own(competitor.line),
            win_rate=(score + 0.5) / (games + 1),
            games=games,
            payoff=PayoffTable() if self.no_winner else self.payoff,
            allies=self.side(competitor.sides[0]).snapshots,
            symmetric=self.layout.symmetric,
        )

    # Standings

    def ratings(self) -> dict[str, Rating]:
        """Anchored at the oldest snapshot that has played. A player's policies share its rating."""
        if self.no_winner:
            return {}
        competitors = self.competitors
        names = sorted(competitors, key=lambda name: competitors[name].kind != "snapshot")
        anchor = next((name for name in names if self.payoff.opponents(name)), None)
        fitted = fit_ratings(self.payoff, names, anchor)
        newest: dict[str, Rating] = {}
        for name in (name for name in names if competitors[name].learner):
            own, learner = fitted[name], competitors[name].learner
            if not own.games and (before := newest.get(learner)) is not None:
                # With no games it stands where its learner last stood; a snapshot, give or take.
                guess = Rating(before, before + own.low, before + own.high, 0)
                fitted[name] = before if competitors[name].live else guess
            newest[learner] = fitted[name]
        policies = {
            named.name: fitted[name] for name in names for named in competitors[name].policies
        }
        return fitted | policies

    def equilibrium(self) -> dict[str, float]:
        layout, shares = self.layout, dict[str, float]()
        for side in () if self.no_winner else layout.sides:
            own = self.side(side).frozen
            rivals = [name for rival in layout.rivals_of(side) for name in self.side(rival).frozen]
            rows, columns = (own, None) if layout.symmetric else (rivals, own)
            for name, share in equilibrium(self.payoff, rows, columns).items():
                shares[name] = shares.get(name, 0.0) + share
        return shares
