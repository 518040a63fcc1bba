"""Everyone in a league, and how they have done. Nothing here touches the disk or loads a policy."""

import string
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.evaluation.layout import FOR_PARTNERS, Layout
from marl.league.competitors import Competitor, NamedPolicy
from marl.league.equilibrium import equilibrium
from marl.league.matchmaking import Field
from marl.league.payoff import PayoffTable, Results
from marl.league.ratings import Rating, fit_ratings
from marl.policies.scripted import Random

if TYPE_CHECKING:  # A report reads a pool, and needs no torch.
    from marl.policies.store import PolicyStore

_KINDS = ("live", "fixed", "snapshot")
_ONLY_DRAWS = f"every game so far has been a draw. {FOR_PARTNERS}"


class PastGames(NamedTuple):
    """The games of one update, under the names that their players had then."""

    results: PayoffTable
    snapshots: dict[str, str]
    """By learner: its first snapshot since, which is credited with its games in the table."""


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
        self.incomparable = ""
        """Why the teams' results cannot be compared, if they cannot."""
        self.drawn = self.decisive = 0
        """The rated games so far that were draws, and that were not."""
        self.rated_by = ""
        """What decided the games in `payoff`: "outcome" (if any), "sums" or "unknown"."""
        self.recent_games: dict[str, Array] = {}
        """By learner: the games that it won, with a draw as half, and those it played, fading."""
        self._recent: dict[str, Array] = {}
        """By learner: [(score, games), the number of a competitor], both fading."""
        self.numbers: dict[str, int] = {}
        """Each competitor's column in the recent results. A number is never used again."""
        self._joined = 0
        self._sides: dict[str, Side] = {}

    @property
    def no_winner(self) -> str:
        """Why there are no ratings or win rates. After only draws, they would all be even."""
        only_draws = self.drawn and not self.decisive
        return self.incomparable or (_ONLY_DRAWS if only_draws else "")

    def count_draws(self, games: PayoffTable) -> None:
        for _, _, result in games.pairs():
            self.drawn += result.draws
            self.decisive += result.wins + result.losses

    # Joining and leaving

    def add(self, competitor: Competitor) -> None:
        name = competitor.name
        self.payoff.forget_all(name)  # A deleted snapshot may have had this name.
        self.competitors[name], self.numbers[name] = competitor, self._joined
        self._joined += 1
        if competitor.kind != "snapshot" or competitor.external:
            self._sides.clear()  # Rebuilt when next needed, as many more may join first.
        for side in self._sides.keys() & competitor.sides:
            self._sides[side].extend([competitor], self.numbers)

    def add_snapshot(self, snapshot: Competitor) -> None:
        """The snapshot takes over its learner's games, and other learners' results against it."""
        self.add(snapshot)
        self.payoff.rename(snapshot.learner, snapshot.name)
        for recent in map(self.recent_results, self._recent):
            recent[:, self.numbers[snapshot.name]] = recent[:, self.numbers[snapshot.learner]]

    def remove(self, name: str) -> None:
        """Its games stay in the payoff table, since they link the ratings of others."""
        del self.competitors[name], self.numbers[name]
        self._sides.clear()

    def set_sides(self, name: str, sides: tuple[str, ...]) -> None:
        self.competitors[name].sides = sides
        self._sides.clear()

    def plays(self, player: Competitor) -> bool:
        return self.competitors.get(player.name) is player and bool(player.sides)

    def side(self, side: str) -> Side:
        if side not in self._sides:
            competitors = [each for each in self.competitors.values() if side in each.sides]
            competitors.sort(key=lambda competitor: _KINDS.index(competitor.kind))
            self._sides[side] = Side()
            self._sides[side].extend(competitors, self.numbers)
        return self._sides[side]

    # Recent results

    def recent_results(self, learner: str) -> Array:
        recent = self._recent.get(learner, np.zeros((2, 0)))
        if recent.shape[1] < self._joined:
            room = self._joined + self._joined // 4 - recent.shape[1]
            recent = self._recent[learner] = np.pad(recent, ((0, 0), (0, room)))
        return recent

    def take_results(self, results: Results, fade: float) -> None:
        """Add games to the table, and to the learners' recent results after fading those."""
        self.take_verdict(results)
        for recent in (*self._recent.values(), *self.recent_games.values()):
            recent *= 0.0 if self.incomparable else fade
        for learner, result in results.games.items():
            if learner in self.competitors and self.competitors[learner].live:
                recent = self.recent_games.setdefault(learner, np.zeros(2))
                recent += result.win_rate * result.games, result.games
        self.payoff.merge(results.pairs)
        self._add_recent(results.pairs)

    def take_verdict(self, results: Results) -> None:
        """If summed rewards turn out to name no winner, the games that they decided are dropped."""
        self.unrated += results.unrated
        if results.rated_by == "outcome" or not self.rated_by:
            self.rated_by = results.rated_by
        self.count_draws(results.pairs)
        self.incomparable = "" if self.rated_by == "outcome" else results.no_winner
        if self.incomparable and self.rated_by == "sums":
            self.payoff, self.rated_by = PayoffTable(), ""

    def keep_only(self, learner: str, games: Sequence[PastGames]) -> None:
        """Forget all of a learner's games but these, in the table and in the recent results."""
        self.payoff.forget_all(learner)
        self.recent_results(learner)[:] = 0
        self.recent_games.pop(learner, None)
        for recent in map(self.recent_results, self._recent):
            recent[:, self.numbers[learner]] = 0
        for results, snapshots in games:
            self._add_recent(results)
            for a, b, result in results.pairs():
                self.payoff.add(snapshots.get(a, a), snapshots.get(b, b), result)

    def _add_recent(self, results: PayoffTable) -> None:
        for a, b, result in results.pairs():
            if a in self.competitors and b in self.competitors:
                for name, other, rate in ((a, b, result.win_rate), (b, a, 1 - result.win_rate)):
                    if self.competitors[name].kind == "live":
                        games = result.games
                        self.recent_results(name)[:, self.numbers[other]] += rate * games, games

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
            payoff=PayoffTable() if self.incomparable else self.payoff,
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


def pool_to_tree(pool: Pool) -> dict[str, Any]:
    """For a checkpoint. Tables are columns, so that 10,000 snapshots are quick to write."""
    competitors = list(pool.competitors.values())
    policies = [(row, named) for row, each in enumerate(competitors) for named in each.policies]
    learners, in_order = [each.name for each in competitors if each.live], [*pool.numbers.values()]
    sides = list(pool.layout.sides)
    return {
        "layout": pool.layout.save(),
        "steps": pool.steps,
        "games": pool.games,
        "unrated": pool.unrated,
        "no_winner": pool.incomparable,
        "rated_by": pool.rated_by,
        "recent_games": pool.recent_games,
        "entrants": {
            "name": list(pool.competitors),
            "kind": [competitor.kind for competitor in competitors],
            "line": [competitor.line for competitor in competitors],
            "steps": np.array([competitor.steps for competitor in competitors], np.int64),
            "sides": np.array([[side in e.sides for side in sides] for e in competitors], np.bool_),
        },
        "parts": {
            "entrant": np.array([row for row, _ in policies], np.int64),
            "name": [named.name for _, named in policies],
            "spaces": [named.spaces for _, named in policies],
            "team": [named.team for _, named in policies],
            "source": [_source(named) for _, named in policies],
        },
        "payoff": _payoff_to_tree(pool.payoff),
        "form": {name: pool.recent_results(name).take(in_order, axis=1) for name in learners},
    }


def pool_from_tree(tree: Mapping[str, Any], store: "PolicyStore | None" = None) -> Pool:
    """Loads nothing. Without a store the pool is for reading only.

    Policies that are the user's code come back with no policy, for the league to supply.
    """
    layout = tree["layout"]
    if store is None:  # A stranger's spaces may be of any size, and only playing needs them.
        layout = layout | {"teams": {team: [] for team in layout["teams"]}}
    pool = Pool(Layout.restore(layout))
    pool.incomparable, pool.rated_by = tree["no_winner"], tree["rated_by"]
    pool.recent_games = {name: np.array(own) for name, own in tree["recent_games"].items()}
    pool.steps, pool.games, pool.unrated = tree["steps"], tree["games"], tree["unrated"]
    sides = list(pool.layout.sides)
    learners: dict[tuple[str, tuple[str, ...]], str] = {}
    for name, kind, line, steps, flags in _rows(tree["entrants"], "name kind line steps sides"):
        own = tuple(side for side, plays in zip(sides, flags, strict=True) if plays)
        # A learner joins before its snapshots, which have its line and its side.
        learner, role = line and learners.setdefault((line, own), name), line.rstrip(string.digits)
        pool.add(
            Competitor(name, kind, sides=own, learner=learner, role=role, line=line, steps=steps)
        )
    players = list(pool.competitors.values())
    for row, name, spaces, team, source in _rows(tree["parts"], "entrant name spaces team source"):
        players[row].policies.append(
            NamedPolicy(name, spaces, team, Random() if source == "random" else None)
        )
        players[row].store = store if source == "store" else None
    names = tree["payoff"]["names"]
    pairs = _rows(tree["payoff"], "first second wins draws losses margin")
    pool.payoff = PayoffTable.from_json([(names[a], names[b], *rest) for a, b, *rest in pairs])
    pool.count_draws(pool.payoff)
    for learner, recent in tree["form"].items():
        pool.recent_results(learner)[:, : len(players)] = recent
    return pool


def needs_code(player: Competitor) -> bool:
    """Whether the user must give it again to resume."""
    return any(_source(named) == "code" for named in player.policies)


def _source(named: NamedPolicy) -> str:
    if named.policy is None:
        return "store"
    return "random" if isinstance(named.policy, Random) else "code"


def _payoff_to_tree(payoff: PayoffTable) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    pairs = list(payoff.pairs())
    rows = [
        (numbers.setdefault(a, len(numbers)), numbers.setdefault(b, len(numbers)), *result[:3])
        for a, b, result in pairs
    ]
    counts = np.array(rows, np.int64).reshape(-1, 5).T
    return {
        "names": list(numbers),
        **dict(zip(("first", "second", "wins", "draws", "losses"), counts, strict=True)),
        "margin": np.array([result.margin for *_, result in pairs], np.float64),
    }


def _rows(table: Mapping[str, Any], names: str) -> "zip[tuple[Any, ...]]":
    columns = (table[name] for name in names.split())
    return zip(*(c.tolist() if isinstance(c, np.ndarray) else c for c in columns), strict=True)
