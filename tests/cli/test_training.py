"""marl train, league and resume."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

import marl
from marl.training.progress import Progress
from tests.cli.conftest import SMALL


def logged_steps(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["steps"] for line in lines]


def test_a_run_repeats_from_its_own_config_in_a_fresh_folder(cli):
    first = cli(f"train BIDS {SMALL} --steps 128 --seed 3 --env-arg prize=2")
    assert first.status == 0 and "128/128 decisions" in first.out and "\x1b" not in first.out
    (one,) = Path("runs").iterdir()
    assert cli(f"train --config {one}/config.toml").status == 0
    (two,) = set(Path("runs").iterdir()) - {one}
    torch.testing.assert_close(*(marl.load(run)["red"].state_dict() for run in (one, two)))

    again = cli(f"train BIDS --out {one}")
    assert again.status == 1 and "never overwritten" in again.err
    assert logged_steps(one) == [64, 128]


def test_a_module_in_the_working_directory_is_an_env(cli):
    Path("my_cli_envs").mkdir()
    shutil.copy(Path(__file__).with_name("envs.py"), "my_cli_envs/mine.py")
    assert cli("train my_cli_envs.mine:Bids --algo dqn --steps 1 --out run").status == 0
    assert tomllib.loads(Path("run/config.toml").read_text())["workers"] == 0


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_saves_and_resume_reaches_the_target(cli, name, status):
    stopped = cli(f"train BIDS {SMALL} --steps 128 --env-arg mischief={name} --out 'my run'")
    assert stopped.status == status and "marl resume 'my run'" in stopped.err
    assert logged_steps("my run") == [64]
    resumed = cli("resume 'my run'")
    assert resumed.status == 0 and logged_steps("my run") == [64, 128]
    assert "reached its target" in cli("resume 'my run'").out
    assert cli("resume 'my run' --steps 64 --device cpu").status == 0
    assert logged_steps("my run") == [64, 128, 192]


def test_a_league_resumes_and_ends_with_ratings_and_traffic(cli):
    assert cli(f"league BIDS {SMALL} --steps 64 --snapshot-every 64 --out run").status == 0
    out = cli("resume run --steps 128").out
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert f"Store: {last['store/loads']} loads, {last['store/hits']} hits" in out
    ratings = [int(elo) for elo in re.findall(r"(?m)^main@\d+ +(-?\d+)", out)]
    assert len(ratings) == 4 and ratings == sorted(ratings, reverse=True)


def test_a_leagues_opponents_are_kept_in_its_config_and_found_by_a_resume(cli):
    Path("bots.py").write_text("def miser(obs, info):\n    return 0\n")
    assert cli(f"league BIDS {SMALL} --steps 64 --opponents bots.py:miser --out run").status == 0
    resumed = cli("resume run --steps 256")
    assert resumed.status == 0 and re.search(r"(?m)^miser +-?\d", resumed.out)
    assert cli("league --config run/config.toml --print-config").toml["opponents"] == [
        "bots.py:miser"
    ]


def test_a_league_without_winners_shows_returns(cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    unlike = """--env-arg 'agents=["a_0","a_1","b_0"]' --env-arg 'wide=["b_0"]'"""
    out = cli(f"league BIDS {SMALL} --steps 256 {unlike} --out run").out
    assert "life length" in out and "returns but no ratings" in out
    assert "win rate" not in out and "Elo" not in out


def test_an_env_error_shows_only_the_envs_traceback(cli):
    result = cli(f"train BIDS {SMALL} --env-arg mischief=raise")
    assert result.status == 1 and "ZeroDivisionError: planted" in result.err
    assert {Path(file).name for file in re.findall(r'File "(.*)"', result.err)} == {"envs.py"}


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(cli):
    result = cli(f"train BIDS {SMALL} --steps 1 --env-arg mischief=warn")
    assert "marl: warning: two lines" in result.err.splitlines()


def test_the_live_display_keeps_names_as_text(cli, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    out = cli(f"league BIDS {SMALL} --steps 1 --no-symmetric --teams 'red*=[/a]:cat:\x07'").out
    for part in ("[/a]:cat:\\x07", "ETA", "decisions/s", "population", "learn", "pool:", "\x1b["):
        assert part in out


@pytest.mark.parametrize(
    "line",
    [
        f"train BIDS {SMALL} --steps 1 --out LONG",
        f"league BIDS {SMALL} --steps 1 --out runs/LONG/run",
        "train BIDS --config LONG.toml",
        *(f"{command} LONG" for command in ("resume", "eval", "report", "render", "tournament")),
    ],
)
def test_a_path_that_is_too_long_is_named(cli, line):
    result = cli(line.replace("LONG", "x" * 300))
    assert result.status in (1, 2) and result.err.startswith("marl: error:")
    assert "x" * 50 in result.err and not list(Path().glob("runs/*"))


def test_the_eta_leaves_out_the_update_that_compiles():
    progress, lines = Progress(0, 1200), []
    for steps, seconds in ((100, 50.0), (200, 1.0)):
        phases = {"time/env": 0.0, "time/act": 0.0, "time/learn": seconds, "time/other": 0.0}
        progress.add({"steps": steps, **phases})
        lines.append(progress.line())
    assert lines[0].endswith("ETA unknown") and lines[1].endswith("ETA 0:00:10")
