"""A league's part of the report: ratings over time, the leaders, and the payoff heat map."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from marl.league.payoff import PayoffTable
from marl.league.pool import Pool
from marl.league.ratings import Rating
from marl.report.charts import Exhibits
from marl.report.leaders import leaders
from marl.report.logs import Curve, Log, thinned
from marl.report.markup import Markup, caveat, note, table, tag

_MAP_SIDE = 24

_UNMEASURED = (
    "These ratings compare the league only with its own past. To see what a best response earns "
    "against it, run `marl exploit`, or train with --exploit-every."
)
_OLDER_RATINGS = (
    "An earlier release rated these games. Without an outcome it went by summed rewards, which "
    "name a winner only in constant-sum games or between like sides."
)
_RESPONSE_CHARTS = {
    "Return of a best response": {
        "against sampled actions": "exploit/return",
        "against the likeliest actions": "exploit/return_against_greedy",
    },
    "Win rate of a best response": {"against sampled actions": "exploit/win_rate"},
}


def standings(pool: Pool, log: Log, x: str, exhibits: Exhibits, scope: str = "") -> list[Markup]:
    ratings, responses = pool.ratings(), _best_responses(log, x, exhibits, scope)
    if pool.no_winner:
        parts = [caveat(f"There are no ratings or win rates, since {pool.no_winner}.")]
        if returns := exhibits.lines(log.curves.get("return", {})):
            chart = exhibits.chart("Learners' return per life, against the pool", returns, x, scope)
            parts.append(tag("div", chart, class_="pair"))
        return [*parts, *(responses if "exploit/return" in log.last else [])]
    rated = [name for name in pool.competitors if ratings[name].games]
    if not rated:
        return [
            note("No rated games yet. Games of a learner against itself are not rated."),
            *responses,
        ]
    exhibits.keep_table(
        f"{scope} ratings",
        ("player", "elo", "elo_low", "elo_high", "games"),
        [(name, float(r := ratings[name]), r.low, r.high, r.games) for name in rated],
    )
    parts = [_leaders(pool, ratings, rated)]
    if curves := _rating_curves(pool, ratings):
        title = "Elo of snapshots, with 95% intervals"
        parts.insert(0, exhibits.chart(title, exhibits.lines(curves), "decisions", scope))
    origin = [note(_OLDER_RATINGS)] if pool.rated_by == "unknown" else []
    return [tag("div", *parts, class_="pair"), *origin, *responses, *_heat_map(pool)]


def _best_responses(log: Log, x: str, exhibits: Exhibits, scope: str) -> list[Markup]:
    """Elo compares a league with its own past, so it can climb while play stays weak."""
    if "exploit/return" not in log.last:
        return [note(_UNMEASURED)]
    charts = []
    for title, metrics in _RESPONSE_CHARTS.items():
        curves = {label: log.curves[key][""] for label, key in metrics.items() if key in log.curves}
        charts += [exhibits.chart(title, exhibits.lines(curves), x, scope)] if curves else []
    found = "an exact search" if log.last.get("exploit/exact") else "training, so may fall short"
    wins = log.last.get("exploit/win_rate")
    last = (
        f"When last measured, a best response earned {log.last['exploit/return']:.3g}"
        + ("" if wins is None else f" and won {wins:.0%} of games")
        + f". Lower is stronger. It was found by {found}."
    )
    return [tag("div", *charts, class_="pair"), note(last)]


def _rating_curves(pool: Pool, ratings: Mapping[str, Rating]) -> dict[str, Curve]:
    points = defaultdict(list)
    for name, competitor in pool.competitors.items():
        if competitor.learner and not competitor.live and (rating := ratings[name]).games:
            points[competitor.learner].append((competitor.steps, rating, rating.low, rating.high))
    curves = {}
    for learner, rows in points.items():
        steps, elo, low, high = map(thinned, np.array(rows, np.float64).T)
        curves[learner] = Curve(steps, elo, (low, high))
    return curves


def _leaders(pool: Pool, ratings: Mapping[str, Rating], rated: list[str]) -> Markup:
    shares = defaultdict(float, pool.equilibrium())
    mixed = sorted((n for n in rated if shares[n] >= 0.005), key=shares.__getitem__, reverse=True)
    rows = [
        (
            name,
            f"{round(rating):,}",
            f"{round(rating.low):,} to {round(rating.high):,}",
            f"{rating.games:,}",
            f"{shares[name]:.0%}" if shares[name] >= 0.005 else "",
        )
        for name, rating in leaders(pool, ratings, mixed).items()
    ]
    head = ("Player", "Elo", "95% interval", "Games", "Equilibrium")
    return tag("div", table(head, rows), note(f"{len(rows)} of {len(rated):,} rated players."))


def _heat_map(pool: Pool) -> list[Markup]:
    """Rows are the first side and columns its rivals. Neighbours share a cell in a large pool."""
    layout = pool.layout
    first = next(iter(layout.sides))
    rows = _neighbour_groups(_in_order(pool, [first]))
    columns = _neighbour_groups(_in_order(pool, layout.rivals_of(first)))
    score, games = _totals(pool.payoff, rows, columns)
    lines = [tag("tr", tag("td"), *(tag("th", tag("span", _label(group))) for group in columns))]
    for i, row in enumerate(rows):
        cells = (
            _cell(f"{_label(row)} against {_label(column)}", score[i, j], games[i, j])
            for j, column in enumerate(columns)
        )
        lines.append(tag("tr", tag("th", _label(row)), *cells))
    return [
        tag("h3", "Payoffs"),
        note("The row's win rate against the column, in percent. A draw is half a win."),
        tag("div", tag("table", *lines, class_="heat"), class_="wide"),
    ]


def _in_order(pool: Pool, sides: Sequence[str]) -> list[list[str]]:
    """The players with games, in families: a learner's snapshots, or one fixed opponent."""
    families: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for side in sides:
        played = filter(pool.payoff.opponents, pool.side(side).names)
        for name in sorted(played, key=lambda name: not pool.competitors[name].main):
            competitor = pool.competitors[name]
            families[side, competitor.line, name if competitor.kind == "fixed" else ""].append(name)
    ordered = [sorted(names, key=lambda n: pool.competitors[n].live) for names in families.values()]
    return ordered if len(ordered) <= _MAP_SIDE else [[n for names in ordered for n in names]]


def _neighbour_groups(families: list[list[str]]) -> list[list[str]]:
    """Cut the families into at most _MAP_SIDE groups of neighbours."""
    size = 1
    while sum(-(-len(names) // size) for names in families) > _MAP_SIDE:
        size += 1
    return [names[at : at + size] for names in families for at in range(0, len(names), size)]


def _totals(payoff: PayoffTable, rows: list[list[str]], columns: list[list[str]]) -> np.ndarray:
    """[(score, games), rows, columns]"""
    row_of, column_of = (
        {name: place for place, group in enumerate(axis) for name in group}
        for axis in (rows, columns)
    )
    totals = np.zeros((2, len(rows), len(columns)))
    for a, b, result in payoff.pairs():
        for row, column, rate in ((a, b, result.win_rate), (b, a, 1 - result.win_rate)):
            if row in row_of and column in column_of:
                totals[0, row_of[row], column_of[column]] += rate * result.games
                totals[1, row_of[row], column_of[column]] += result.games
    return totals


def _label(group: list[str]) -> str:
    return group[0] if len(group) == 1 else f"{group[0]} … {group[-1]}"


def _cell(pairing: str, score: float, games: float) -> Markup:
    if not games:
        return tag("td")
    rate = float(score / games)
    colour = to_hex(colormaps["RdBu"](0.2 + 0.6 * rate))
    title = f"{pairing}: {games:,.0f} games"
    return tag("td", f"{100 * rate:.0f}", style=f"background:{colour}", title=title)
