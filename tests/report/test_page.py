import base64
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import marl
from marl.evaluation.layout import Layout
from marl.league import Uniform
from marl.league.competitors import Competitor
from marl.league.pool import Pool
from marl.report import write_report
from marl.report.charts import Exhibits
from marl.report.comparison import over_seeds
from marl.report.leaders import leaders
from marl.report.logs import Curve, Log
from marl.report.runs import read_runs
from marl.report.standings import standings
from tests.league.bids import Bids
from tests.league.players import NET, bot, league, still

ODD = ("<script>alert(1)</script>", '"><img src=x>', r"$\frac{$", "_under", "a/b &amp; c")


class Page(HTMLParser):
    """What a browser would make of it."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and data.strip():
            self.texts.setdefault(self.tags[-1][0], []).append(data)

    def values(self, attribute):
        return [found[attribute] for _, found in self.tags if attribute in found]


def trained(out, seed=0, steps=128, **options):
    with marl.Trainer(Bids, still(), net=NET, num_envs=2, seed=seed, out=out, **options) as run:
        run.train(steps)
    return out


def test_a_leagues_page_is_self_contained_and_keeps_names_as_text(tmp_path, monkeypatch):
    folder = tmp_path / "<b>run"
    opponents = {"main": {name: bot(place + 1) for place, name in enumerate(ODD)}}
    options = {"matchmaking": Uniform(), "snapshot_every": 128, "out": folder}
    with league(bid=3, opponents=opponents, **options) as run:
        run.train(256)
    monkeypatch.setattr(marl.Policy, "__init__", lambda *_, **__: pytest.fail("loaded a policy"))
    assert write_report(folder) == folder / "report.html"

    page = Page((folder / "report.html").read_text())
    assert page.texts["h1"] == ["<b>run"]
    assert page.texts["h2"] == ["League", "Learning", "Population", "Store", "Other metrics"]
    assert {*ODD} <= {*page.texts["td"]} & {*page.texts["th"]}
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    for source in page.values("src"):
        assert b"<svg" in base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
    games = run.payoff.result("main@1", "_under").games
    assert f"main@1 against _under: {games} games" in page.values("title")
    assert f"{round(run.ratings()['_under']):,}" in page.texts["td"]


def test_plain_runs_are_compared_and_seeds_share_a_curve(tmp_path):
    assign = {"red*": ODD[2], "blue*": ODD[4]}
    runs = [trained(tmp_path / f"s{seed}", seed, assign=assign) for seed in (0, 1)]
    runs.append(trained(tmp_path / "_unfused", assign=assign, fused=False))
    page = Page(write_report(runs, tmp_path / "new/page.html").read_text())
    assert page.texts["h2"][:4] == ["Which is better?", "Runs", "Learning", "Population"]
    assert page.texts["th"][-2:] == ["seed", "fused"]
    groups = ("A2C fused=True", "A2C fused=False")
    assert page.texts["li"][2:6] == [f"{g} · {name}" for g in groups for name in assign.values()]


def test_the_mean_and_range_over_seeds():
    short = Curve(np.array([0.0, 2.0]), np.array([0.0, 4.0]))
    long = Curve(np.array([0.0, 1.0, 5.0]), np.array([2.0, 0.0, 4.0]))
    curve = over_seeds([short, long])
    assert curve.values.tolist() == [1, 1, 4]
    assert [edge.tolist() for edge in curve.band] == [[0, 0, 4], [2, 2, 4]]


def test_a_long_log_is_thinned_and_its_damage_skipped(tmp_path):
    run = trained(tmp_path / "run", steps=0)
    assert "no update has been logged" in write_report([run]).read_text()
    lines = [{"version": 1, "steps": step, "policy/a/b/return": 2 * step} for step in range(3998)]
    lines += [{"version": 1, "steps": 4000, "policy/a/b/return": bad} for bad in (np.nan, "x")]
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + "{torn")
    curve = read_runs([run])[0][0].log.curves["return"]["a/b"]
    assert curve.values == pytest.approx([19 + 40 * stretch for stretch in range(199)] + [7977])


def test_a_pool_of_thousands_makes_a_small_section():
    pool = Pool(Layout({"red": [], "blue": []}, solo=False, symmetric=True))
    main = {"sides": ("main",), "learner": "main", "role": "main", "line": "main"}
    pool.add(Competitor("main", "live", **main))
    for number in range(2000):
        pool.steps = number
        if number:
            pool.payoff.record("main", f"main@{number // 2}", 1.0)
        pool.add_snapshot(Competitor(f"main@{number}", "snapshot", steps=number, **main))
    text = "".join(standings(pool, Log(), "decisions", Exhibits()))
    assert len(text) < 100_000
    cells = re.findall(r'title="main@(\d+) [^"]*against main@(\d+)[^"]*">(\d+)<', text)
    assert len(cells) > 24
    assert all(
        rate == ("100" if int(a) > int(b) else "0" if a != b else "50") for a, b, rate in cells
    )


def test_a_league_that_names_no_winner_shows_returns_and_no_ratings(blank_charts):
    pool = Pool(Layout({"red": [], "blue": []}, solo=False, symmetric=True))
    pool.payoff.record("a", "b", 1.0)
    pool.incomparable = "its <sides> differ"
    log = Log(curves={"return": {"main": Curve(np.arange(2.0), np.ones(2))}})
    page = Page("".join(standings(pool, log, "decisions", Exhibits())))
    assert page.texts.keys() == {"p", "figcaption", "li"} and page.texts["li"] == ["main"]
    assert page.texts["p"] == ["There are no ratings or win rates, since its <sides> differ."]


def test_bad_input_is_named_and_nothing_is_overwritten(tmp_path):
    run = trained(tmp_path / "run")
    before = (run / "metrics.jsonl").read_bytes()
    for out in (run / "metrics.jsonl", run):
        with pytest.raises(marl.StorageError, match="is not an HTML page"):
            write_report(run, out)
    assert (run / "metrics.jsonl").read_bytes() == before
    with pytest.raises(marl.SettingsError, match="at least one run"):
        write_report([])
    with pytest.raises(marl.SettingsError, match="runs must be"):
        write_report(None)
    shutil.rmtree(run)
    with pytest.raises(marl.StorageError, match="no run folder"):
        write_report(run)
    assert not run.exists()


def test_the_leaders_are_listed_with_the_anchor_and_the_fixed_opponents():
    pool = Pool(Layout({"red": [], "blue": []}, solo=False, symmetric=True))
    main = {"sides": ("main",), "learner": "main", "role": "main", "line": "main"}
    pool.add(Competitor("main", "live", **main))
    pool.add(Competitor("bot", "fixed", sides=("main",)))
    for number in range(15):
        pool.payoff.record("main", f"main@{number - 1}" if number else "bot", 1.0)
        pool.add_snapshot(Competitor(f"main@{number}", "snapshot", **main))
    cells = Page("".join(standings(pool, Log(), "decisions", Exhibits()))).texts["td"]
    assert cells[cells.index("main@0") :][:3] == ["main@0", "0", "0 to 0"]
    assert [*leaders(pool, pool.ratings())][-3:] == ["main@6", "main@0", "bot"]
