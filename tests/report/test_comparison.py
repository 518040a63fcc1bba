import csv
import subprocess
import sys
from textwrap import shorten
from xml.etree import ElementTree

import numpy as np
import pytest

import marl
from marl.report import write_report
from marl.report.charts import Line, bare_chart
from marl.report.comparison import compare
from marl.report.logs import Curve, split_key
from marl.report.runs import group_runs, read_runs
from tests.report.made_up import made_up
from tests.report.test_page import Page


def compared(folder, metric=None, **options):
    runs, _ = read_runs([folder], metric=metric)
    return compare(group_runs(runs), metric, **options)


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_of_runs_gives_the_scores_worked_by_hand(tmp_path):
    odd = r"=é$\frac{$"
    finals = {
        ("a", marl.PPO): [4, 6, 10],
        ("a", marl.DQN): [0, 2, 5],
        (odd, marl.PPO): [-50, -30, -10],
        (odd, marl.DQN): [-110, -70, -30],
    }
    for number, ((env, algo), scores) in enumerate(finals.items()):
        for seed, final in enumerate(scores):
            # The second tenth is the best, and the last tenth averages to the final score.
            values = [-200, -200, 20, 30, *[-200] * 14, final - 1, final + 1]
            folder = tmp_path / f"runs/{number}/{seed}"
            made_up(folder, values, env=env, algo=algo(), seed=seed, workers=seed)
    page = write_report(tmp_path / "runs", save=tmp_path / "paper")

    first, *others = rows(tmp_path / "paper/scores.csv")
    assert [*first.values()][:4] == ["a", "PPO", "return", "3"]
    reach = 4.302653 * (28 / 3 / 3) ** 0.5  # Student's t, and the variance of 4, 6 and 10.
    final = [float(first[column]) for column in ("final", "final_low", "final_high")]
    assert final == pytest.approx([20 / 3, 20 / 3 - reach, 20 / 3 + reach])
    assert (float(first["best"]), first["best_low"], first["best_high"]) == (25, "", "")
    assert [row["env"] for row in others] == ["a", f"'{odd}", f"'{odd}"]
    # Normalised, PPO has .4 .6 .6 .8 1 1 and DQN 0 0 .2 .4 .5 .8.
    iqm = {row["method"]: float(row["iqm"]) for row in rows(tmp_path / "paper/iqm.csv")}
    assert iqm == pytest.approx({"PPO": 3 / 4, "DQN": 1.1 / 4})
    (pair,) = rows(tmp_path / "paper/improvement.csv")
    assert (pair["method"], pair["over"], pair["verdict"]) == ("PPO", "DQN", "too few seeds")
    assert float(pair["probability"]) == pytest.approx((8 / 9 + 7.5 / 9) / 2)
    assert "Too few seeds" in page.read_text()
    texts = {node.text for node in ElementTree.parse(tmp_path / "paper/scores.svg").iter()}
    assert {"PPO", "DQN", odd, "decisions", "return"} <= texts
    assert (tmp_path / "paper/scores.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(("lead", "verdict"), [(10, "better"), (0.5, "no clear difference")])
def test_enough_seeds_give_a_verdict(tmp_path, lead, verdict):
    for seed in range(5):
        made_up(tmp_path / f"old/{seed}", [seed], seed=seed, key="loss")
        made_up(tmp_path / f"new/{seed}", [seed + lead], seed=seed, key="loss")
    (pair,) = compared(tmp_path, "loss").pairs
    assert (pair.first, pair.second, pair.verdict) == ("PPO (new/*)", "PPO (old/*)", verdict)
    (pair,) = compared(tmp_path, "loss", minimise=True).pairs
    assert (pair.first, pair.verdict) == ("PPO (old/*)", verdict)
    with pytest.raises(marl.SettingsError, match="did you mean 'loss'"):
        compared(tmp_path, "los")


def test_settings_tuned_for_each_env_make_no_new_method(tmp_path):
    for env, lr in (("a", 0.1), ("b", 0.2)):
        for clip in (0.1, 0.3):
            made_up(tmp_path / f"{env}{clip}", [1], env=env, algo=marl.PPO(lr=lr, clip=clip))
    made_up(tmp_path / "dqn", [1], env="a", algo=marl.DQN())
    comparison = compared(tmp_path)
    assert {*comparison.aggregates} == {"PPO clip=0.1", "PPO clip=0.3"}
    assert any("left out of the interquartile mean: DQN" in text for text in comparison.caveats)


def test_names_show_code_by_its_path_and_an_env_without_its_folder(tmp_path):
    for name, loss in (("plain", None), ("own", shorten)):
        made_up(tmp_path / name, [1], env="game:Duel@/home", algo=marl.PPO(extra_loss=loss))
    assert {(row.task, row.method) for row in compared(tmp_path).results} == {
        ("game:Duel", "PPO extra_loss=None"),
        ("game:Duel", "PPO extra_loss=textwrap:shorten"),
    }


def test_evaluations_are_the_score_only_if_every_run_has_them(tmp_path):
    made_up(tmp_path / "0", [9] + [0] * 28 + [3], key="eval/p/return", more={"policy/p/return": 1})
    (row,) = compared(tmp_path).results
    assert (row.metric, row.final.value, row.best.value) == ("eval/return", 3, 9)
    made_up(tmp_path / "1", [2], seed=1)
    (row,) = compared(tmp_path).results
    assert (row.metric, row.final.value) == ("return", 1.5)


def test_runs_that_would_mislead_are_named(tmp_path):
    made_up(tmp_path / "whole", [1, 2])
    made_up(tmp_path / "longer", [1, 2, 3], seed=1, more={"policy/q/return": 0})
    made_up(tmp_path / "empty", [], seed=2)
    cut = made_up(tmp_path / "cut", [1], seed=3)
    (cut / "target.json").write_text('{"version": 1, "steps": 200}')
    (tmp_path / "broken/checkpoints").mkdir(parents=True)
    with pytest.warns(UserWarning, match="left out: .*broken"):
        text = write_report(tmp_path).read_text()
    for words in ("as they stand: cut", "return: empty", "200 to 300", "play each other", "broken"):
        assert words in text


def test_a_name_keeps_its_colour_and_a_hooks_metric_is_drawn(tmp_path):
    made_up(tmp_path / "0", [1, 2])
    made_up(tmp_path / "1", [1, 2], algo=marl.DQN(), more={"mine/x": 1.0})
    page = Page(write_report(tmp_path).read_text())
    styles = [found["style"] for tag, found in page.tags if tag == "li"]
    assert page.texts["figcaption"][-1] == "mine/x" and page.texts["li"][-1] == "DQN"
    assert len({*zip(page.texts["li"], styles, strict=True)}) == len({*styles}) == 2


def test_ticks_are_an_x_axis_for_runs_that_have_them(tmp_path):
    run = made_up(tmp_path / "new", [1], more={"ticks": 7})
    assert read_runs([run], "ticks")[0][0].log.curves["return"]["p"].x.tolist() == [7]
    made_up(tmp_path / "old", [1], seed=1)
    with pytest.raises(marl.SettingsError, match=r"old was trained.* did not log ticks"):
        write_report(tmp_path, x="ticks")


def test_a_policys_name_is_told_from_its_metric():
    assert split_key("policy/a/b/info/hp", ["a", "a/b"]) == ("info/hp", "a/b")
    assert split_key("eval/a/against/x/return", ["a"]) == ("eval/against/x/return", "a")
    assert split_key("eval/mine", ["a"]) == ("eval/mine", "")


@pytest.mark.parametrize("place", [0, 17, 49])
def test_one_outlier_does_not_flatten_a_chart(place):
    x, values = np.arange(50.0), np.linspace(0, 1, 50)
    values[place] = -1e6
    axes = bare_chart([Line("", Curve(x, values), "red")], "").axes[0]
    assert axes.get_ylim() == pytest.approx((0, 1), abs=0.06)
    assert axes.texts[0].get_text() == "off the chart: -1e+06"


def test_a_steep_start_is_no_outlier_and_a_diverging_run_flattens_no_other():
    x = np.arange(50.0)
    calm = Line("", Curve(x, 1 - 2 * np.exp(-x / 2)), "red")
    assert bare_chart([calm], "").axes[0].get_ylim()[0] < -1
    wild = Line("", Curve(x, np.where(x < 30, 1, 1e9)), "blue")
    assert bare_chart([calm, wild], "").axes[0].get_yscale() == "symlog"


def test_a_report_needs_no_torch(tmp_path):
    made_up(tmp_path / "run", [])
    script = "import sys, marl.cli; marl.cli.main(sys.argv[1:]); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "report", tmp_path], text=True)
    assert printed.split()[-1] == "False" and (tmp_path / "report.html").exists()


def test_a_method_is_named_by_its_budget_and_not_by_the_defaults_that_follow_it(tmp_path):
    for env, scale in (("a", 1), ("b", 2)):
        for steps in (100, 200):
            algo = marl.PPO(batch_size=scale * steps)
            made_up(tmp_path / f"{env}{steps}", [1], env=env, algo=algo, steps=steps)
    assert {*compared(tmp_path).aggregates} == {"PPO steps=100", "PPO steps=200"}


def test_runs_on_envs_that_were_not_stored_are_named(tmp_path):
    for seed in range(2):
        made_up(tmp_path / str(seed), [1], env=lambda: None, seed=seed)
    assert any("is not stored: 0, 1" in text for text in compared(tmp_path).caveats)


def test_saved_files_are_named_in_any_script_and_stay_in_their_folder(
    tmp_path, monkeypatch, blank_charts
):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    made_up(tmp_path / "run", [1], more={"能量": 1, "../../up": 1, "長" * 200: 1})
    assert write_report("~/run", "~/page.html", save="~/paper") == tmp_path / "page.html"
    assert {"能量", "up", "長" * 26} <= {path.stem for path in (tmp_path / "paper").iterdir()}
    assert {path.name for path in tmp_path.iterdir()} == {"run", "page.html", "paper"}
