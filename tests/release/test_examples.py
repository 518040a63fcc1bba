"""Every example, and the README's code, runs."""

import re
import runpy
from pathlib import Path

import pytest

from marl.testing import SCENARIOS

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
COLLECTOR = "test_own_collector.py"
TESTED_ELSEWHERE = ("play_onnx.py", "track_mlflow.py")
# Script -> its arguments, and a pattern for what it must print.
SCRIPTS = {
    "curriculum.py": (["4000"], r"(?s)at the stop: [2-9].*at the end: [2-9]"),
    "dots_and_boxes.py": ([], r"after each opening: \[1\."),
    "episode_epsilon.py": (["1"], r"world 1, episode 0: \d+ lives, epsilon 0\.\d+"),
    "fixed_slots.py": ([], r"\d+ lives passed through 64 slots"),
    "frame_stack_leak.py": ([], r"tick 5: a starts life 2, but .* from lives \[0, 0, 2\]"),
    "league_asymmetric.py": (["1"], "learners: adversary, agent"),
    "league_battle.py": (["1"], "main_exploiter"),
    "league_connect_four.py": (["1"], "pool/main@0"),
    "league_matchmaker.py": (["1"], "main@1 against main@0"),
    "native_env.py": ([], r"\d+ cells lived"),
    "own_algorithm.py": (["2000"], r"return -\d+"),
    "own_hook.py": (["1"], r"have moved by \d"),
    "own_learner.py": (["1"], r"agrees with the bot on \d+%"),
    "own_network.py": (["1"], r"highest bidder in \d+%"),
    "own_encoder.py": (["1"], r"wins \d+% against random play"),
    "recurrent_info.py": (["1"], r"recurrent=gru: \d+% delivered\nrecurrent=None: \d+% delivered"),
    "tune_optuna.py": (["1", "4"], r"best: \{'lr': .*on a fresh seed"),
}


def test_every_example_is_listed_here():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*SCRIPTS, COLLECTOR, *TESTED_ELSEWHERE}


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_example_runs(name, monkeypatch, capsys):
    arguments, printed = SCRIPTS[name]
    monkeypatch.setattr("sys.argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert re.search(printed, capsys.readouterr().out)


def test_mlflow_gets_every_update_across_a_resume(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    pytest.importorskip("mlflow")
    monkeypatch.setattr("sys.argv", ["track_mlflow.py", "1", str(tmp_path)])
    for updates in (1, 2):
        runpy.run_path(str(EXAMPLES / "track_mlflow.py"), run_name="__main__")
        assert f"MLflow has {updates} returns" in capsys.readouterr().out


def test_the_example_collector_passes_its_own_test():
    test = runpy.run_path(str(EXAMPLES / COLLECTOR))["test_my_collector"]
    for scenario in SCENARIOS.values():
        test(scenario)


def test_the_readmes_code_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))
    code = re.sub(r"steps=\d[\d_]*", "steps=1", "\n".join(blocks))
    Path("readme.py").write_text(re.sub(r"episodes=\d[\d_]*", "episodes=4", code), "utf-8")
    runpy.run_path("readme.py", run_name="__main__")
    assert capsys.readouterr().out
