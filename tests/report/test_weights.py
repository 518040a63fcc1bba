"""Every mean counts lives, episodes, ticks or rows, and never updates."""

import re

import pytest

import marl
from marl.report import write_report
from marl.report.charts import Palette
from marl.report.curves import _lines, curves_png
from marl.report.runs import final_results, read_run, read_runs
from marl.runs.metric_lines import each_update, over_policies, weighted_mean
from tests.report.made_up import logged, made_up
from tests.report.test_comparison import compared, rows

# An episode of four updates: three lives die early with 0, and then nine end with 1.
EPISODE = [{"policy/p/return": 0, "policy/p/lives": 1, "episodes": 0}] * 3 + [
    {"policy/p/return": 1, "policy/p/lives": 9, "episodes": 1}
]


@pytest.mark.parametrize(
    ("key", "count"),
    [
        ("episode_return", "episodes"),
        ("episode_length", "episodes"),
        ("decisions_per_second", "time/learn"),
        ("info/return", "info_count/return"),
        ("policy/a/b/info/x/y", "policy/a/b/info_count/x/y"),
        ("policy/info/return", "policy/info/lives"),
        ("policy/p/life_length", "policy/p/lives"),
        ("policy/p/population", "world_ticks"),
        ("policy/p/share", "agent_ticks"),
        ("policy/p/entropy", "policy/p/rows"),
        ("policy/p/win_rate", "episodes"),
        ("eval/p/against/bot/return", "eval/p/against/bot/lives"),
        ("eval/p/win_rate", "eval/p/games"),
    ],
)
def test_a_mean_is_weighed_by_its_count(key, count):
    lines = [{key: 8, count: 1}, {key: 8, count: 0}, {}, {key: 4, count: 3}]
    assert weighted_mean(lines, key) == 5
    assert weighted_mean(lines[1:3], key) is None


def test_policies_are_pooled_as_if_they_were_one():
    line = {"policy/a/return": 10, "policy/a/lives": 1, "policy/a/population": 2, "world_ticks": 7}
    line |= {"policy/b/return": 0, "policy/b/lives": 4, "policy/b/population": 30}
    assert over_policies(line, ["policy/a/return", "policy/b/return"]) == (2, 5)
    assert over_policies(line, ["policy/a/population", "policy/b/population"]) == (32, 7)


@pytest.mark.parametrize("ticks", [[{"ticks": 30}, {"ticks": 40}], [{}, {}]])
def test_older_logs_weigh_a_population_by_its_ticks(tmp_path, ticks):
    lines = [{"policy/p/population": size, "policy/p/rows": 60} for size in (2, 6)]
    run = logged(tmp_path / "run", [line | more for line, more in zip(lines, ticks, strict=True)])
    assert weighted_mean(each_update(run), "policy/p/population") == 3


@pytest.mark.parametrize(
    "lines", [EPISODE * 10, EPISODE * 300, EPISODE * 4 + EPISODE[:3], EPISODE + EPISODE[:3]]
)
def test_scores_curves_and_results_are_over_the_lives_of_whole_episodes(tmp_path, lines):
    run = logged(tmp_path / "run", lines)
    log, truth = read_run(run, "run").log, pytest.approx(0.75, abs=0.05)
    score = log.scores["return"]
    assert score.final == final_results(run)["policy/p/return"] == truth
    if len(lines) == 40:
        assert [*score.curve.values, *log.curves["return"]["p"].values] == [0.75] * 20
        assert (score.final, score.highest, score.lowest) == (0.75, 0.75, 0.75)


def test_a_run_whose_episodes_stopped_ending_is_scored_by_its_last_tenth(tmp_path):
    lines = EPISODE + [{"policy/p/return": 7, "policy/p/lives": 1, "episodes": 0}] * 36
    assert read_run(logged(tmp_path / "run", lines), "run").log.scores["return"].final == 7


def test_a_final_population_does_not_depend_on_where_in_an_episode_the_run_stopped(tmp_path):
    growing = [{"policy/p/population": size, "episodes": size // 3} for size in (1, 2, 3)]
    run = logged(tmp_path / "run", growing * 3 + growing[:1])
    assert final_results(run)["population"] == pytest.approx(2)


def test_a_carried_value_is_no_point_and_no_score(tmp_path):
    lines = [{"episode_return": 9, "episodes": 1}] + [{"episode_return": 9, "episodes": 0}] * 37
    lines += [{"episode_return": 1, "episodes": 1}, {"episode_return": 1, "episodes": 0}]
    log = read_run(logged(tmp_path / "run", lines), "run").log
    assert log.curves["episode_return"][""].x.tolist() == [100, 3900]
    assert log.scores["episode_return"].final == 1


def colonies(folder, **run):
    for lr, each, size in ((0.1, 5, 2), (0.2, 3, 10)):
        line = {"policy/p/return": each, "policy/p/lives": size, "policy/p/population": size}
        line |= {"episodes": 1, "episode_return": each * size}
        logged(folder / str(lr), [line], algo=marl.PPO(lr=lr), **run)
    return folder


def test_totals_stand_beside_the_return_per_life_and_can_rank(tmp_path, blank_charts):
    page = write_report(colonies(tmp_path / "a"), save=tmp_path / "paper").read_text()
    assert "total are larger with PPO lr=0.2" in page
    found = rows(tmp_path / "paper/scores.csv")
    columns = [[float(row[name]) for row in found] for name in ("episode_return", "population")]
    assert columns == [[10, 30], [2, 10]]
    for metric, final in (("episode_return", 30), ("population", 10)):
        by_setting = colonies(tmp_path / metric, eval_metric=metric)
        for leader, _ in (compared(tmp_path / "a", metric).results, compared(by_setting).results):
            assert (leader.method, leader.final.value) == ("PPO lr=0.2", final)
        assert final_results(by_setting / "0.2")["final"] == final


@pytest.mark.parametrize(
    ("updates", "evaluated", "finished"), [(4, [2], False), (4, [2, 4], True), (5, [2, 4], True)]
)
def test_a_run_whose_last_evaluation_failed_is_not_finished(tmp_path, updates, evaluated, finished):
    result = {"eval/p/return": 1, "time/eval": 1}
    lines = [result if update + 1 in evaluated else {} for update in range(updates)]
    run = logged(tmp_path / "run", lines, eval_every=200)
    assert read_run(run, "run").finished == ("final" in final_results(run)) == finished


def test_three_seeds_that_all_lead_claim_no_certainty(tmp_path, blank_charts):
    for seed in range(3):
        made_up(tmp_path / f"a{seed}", [1], seed=seed, key="eval/p/win_rate")
        made_up(tmp_path / f"b{seed}", [0], seed=seed, key="eval/p/win_rate", algo=marl.DQN())
    page = write_report(tmp_path, metric="eval/win_rate").read_text()
    (low,) = re.findall(r"<td>100% \((\d+)% to 100%\)</td>", page)
    assert "<td>1.000</td>" in page and int(low) < 50


def test_win_rates_that_a_run_stopped_giving_are_left_out(tmp_path):
    returns = {"policy/p/return": 1, "eval/p/return": 1}
    rates = {"policy/p/win_rate": 1, "eval/p/win_rate": 1}
    for name, lines in (("kept", [returns, returns | rates]), ("gone", [returns | rates, returns])):
        run = logged(tmp_path / name, lines)
        found = {*read_run(run, name).log.curves, *final_results(run)}
        assert sum("win_rate" in key for key in found) == (4 if name == "kept" else 0)


def test_a_notebook_gets_the_curves_as_a_picture(tmp_path):
    assert curves_png(logged(tmp_path / "new", [])) is None
    assert curves_png(logged(tmp_path / "run", EPISODE))[1:4] == b"PNG"


@pytest.mark.parametrize("key", ["win_rate", "eval/win_rate", "eval/mine/win_rate"])
def test_a_win_rate_that_a_hook_logs_now_and_then_is_kept(tmp_path, key):
    returns = {"policy/p/return": 1, "eval/p/return": 1}
    log = read_run(
        logged(tmp_path / "run", [returns | {key: 0.25}, returns]), "run", metric=key
    ).log
    assert log.scores[key].final == 0.25 and any("win_rate" in name for name in log.curves)


@pytest.mark.parametrize(
    ("saved", "shown"),
    [
        (lambda text: (text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"), None),
        (lambda text: text.rstrip().encode(), None),
        (lambda text: text[:-9].encode(), "200 of its 300 decisions"),
        (lambda text: text.encode("utf-16"), "of its 3 updates"),
    ],
)
def test_a_log_that_was_saved_anew_is_read_whole_or_named(tmp_path, blank_charts, saved, shown):
    lines = [{"update": number, "policy/p/return": number} for number in (1, 2, 3)]
    log = logged(tmp_path / "run", lines) / "metrics.jsonl"
    clean = write_report(log.parent).read_text()
    log.write_bytes(saved(log.read_text()))
    if shown is None:
        assert write_report(log.parent).read_text() == clean
        return
    with pytest.warns(UserWarning, match=f"{shown}.*UTF-8"):
        assert "The rest of its metrics.jsonl" in write_report(log.parent).read_text()
    assert final_results(log.parent).get("final") == (3 if "updates" in shown else None)


def test_lines_that_are_no_updates_do_not_widen_a_curves_bins(tmp_path):
    log = made_up(tmp_path / "run", [1, 2, 3]) / "metrics.jsonl"
    log.write_text(log.read_text() + "\n" * 300 + "{torn\n" * 300)
    assert read_run(log.parent, "run").log.curves["return"]["p"].values.tolist() == [1, 2, 3]


@pytest.mark.parametrize("by_method", [False, True])
@pytest.mark.parametrize(("total", "drawn"), [(2, [2]), (5, [2, 5])])
def test_the_whole_runs_curve_is_drawn_if_bots_add_to_it(tmp_path, total, drawn, by_method):
    line = {"eval/p/episode_return": 2, "eval/episode_return": total}
    run = read_run(logged(tmp_path / "run", [line]), "run")
    lines = _lines({"PPO": [run]}, "eval/episode_return", Palette(), by_method, False)
    assert [line.curve.values.item() for line in lines] == drawn
    assert len({line.label for line in lines}) == len(drawn)


def test_linked_runs_are_found_and_each_counts_once(tmp_path):
    folder = made_up(tmp_path / "all" / "own", [1]).parent
    (folder / "latest").symlink_to(folder / "own")
    (folder / "linked").symlink_to(made_up(tmp_path / "far", [2]))
    (folder / "sweep").symlink_to(made_up(tmp_path / "many" / "one", [3]).parent)
    (tmp_path / "many" / "loop").symlink_to(folder)
    (folder / "up").symlink_to(made_up(tmp_path / "unrelated", [4]).parent)
    runs, faults = read_runs([folder])
    assert sorted(run.label for run in runs) == ["linked", "own", "sweep/one"] and not faults
