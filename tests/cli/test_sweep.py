import csv
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import pytest

import marl
from marl.cli.sweep import read_arguments
from marl.runs.plan import make_plan
from marl.runs.sweep import process
from marl.runs.sweep.folder import open_sweep
from marl.runs.sweep.grid import Grid
from marl.training.periodic_evaluation import PeriodicEvaluation
from tests.cli.conftest import words
from tests.training.envs import Arena
from tests.training.runs import contents

NATIVE = "--num-envs 2 --batch-size 64 --hidden 8 --steps 256"
TINY = {"num_envs": 2, "batch_size": 16, "hidden": [8], "steps": 16}


def grid(line):
    given = read_arguments(words(f"{line} --out sweep"))
    del given["out"]
    own = [given.pop("env"), given.pop("seeds", [0]), given.pop("vary"), given.pop("league", False)]
    return Grid(*own, given)


def configs(made):
    return [make_plan(*pickle.loads(made.job(planned))).run_config for planned in made.runs]


def train_here(folder, made, planned):
    resumes = bool(folder.prepare(planned))
    process.train(made.job(planned), folder.path / planned.name, resumes, threading.Event())


def results():
    with Path("sweep/results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_combination_gets_the_settings_that_its_flags_would_give():
    made = grid(
        "a b --seeds 3,4 --vary lr=1e-3,'linear(1e-2,0,2M)' --vary hidden=[8],[8,4] --steps 2k "
        """--vary fused=true,false --vary 'env-arg.size=[1,2],"3,4"' --env-arg other=1"""
    )
    assert len({planned.name.lower() for planned in made.runs}) == len(made.runs) == 2**6
    assert [planned.seed for planned in made.runs] == [3] * 32 + [4] * 32
    first, *_, last = configs(made)
    assert (first.env, first.algo.lr, first.net.hidden, first.run.fused) == ("a", 1e-3, (8,), True)
    assert (last.env, last.net.hidden, last.run.fused, last.run.seed) == ("b", (8, 4), False, 4)
    assert last.algo.lr == marl.Linear(1e-2, 0, 2_000_000) and last.run.steps == 2000
    assert [c.env_args for c in (first, last)] == [{"other": 1, "size": s} for s in ([1, 2], "3,4")]


def test_an_algorithm_of_your_own_takes_its_own_flags(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dataclasses, marl\n"
        "@dataclasses.dataclass(frozen=True, kw_only=True)\n"
        "class Mine(marl.PPO):\n"
        "    zest: float = 1.0\n"
    )
    made = grid(f"a --vary algo={tmp_path}/mine.py:Mine --vary zest=2,3")
    assert [config.algo.zest for config in configs(made)] == [2, 3]


def test_leagues_and_odd_values_stay_inside_the_folder():
    made = grid(
        "--league --vary env=../x.py:A,../x.py:a --vary \"matchmaking=pfsp,'latest:1,pfsp:1'\""
    )
    assert configs(made)[1].matchmaking == "latest:1,pfsp:1"
    assert len({planned.name.lower() for planned in made.runs}) == 4
    assert all(len(Path(t.name).parts) == 3 and ".." not in Path(t.name).parts for t in made.runs)


def test_a_league_that_chose_its_method_is_not_taken_for_one_with_the_defaults(
    cli, sweeps_in_process
):
    line = "sweep churn/rps-v0 --league --seeds 0 --steps 1 --out sweep"
    assert cli(line).status == 0
    for flag in ("--algo ppo", "--num-envs 16"):
        status, _, err = cli(f"{line} {flag}")
        assert status == 2 and "= (chosen for the game), but this command gives" in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--vary lrr=1,2", "has no flag --lrr; did you mean '--lr'"),
        ("--vary lr=1e-3,fast", "with env=a lr=fast: lr must be"),
        ("--vary lr=1e-3,0.001", "are the same settings"),
        ("--vary lr=1,2 --lr 3", "lr is given twice"),
        ("--vary lr", "--vary takes KEY=VALUE"),
        ("--vary seed=1,2", "give --seeds"),
        ("--seed 1", "give --seeds"),
        ("--seeds 1 1", "different seeds"),
        ("--capacity 2", "only a league takes capacity"),
        ("--vary algo=ppo,dqn --clip 0.1", "with env=a algo=dqn: --clip is a setting of ppo"),
    ],
)
def test_a_mistake_is_named_before_anything_is_trained(cli, line, words):
    status, _, err = cli(f"sweep a {line} --out sweep")
    assert status == 2 and words in err and not Path("sweep").exists()


def test_a_sweep_finishes_what_is_missing_and_goes_on_after_a_failure(cli):
    line = f"--vary env=@nothing,churn/rps-v0 --seeds 0 {NATIVE}"
    with open_sweep(Path("sweep"), made := grid(line)):
        half = Path("sweep", made.runs[1].name)
        arguments = make_plan(*pickle.loads(made.job(made.runs[1]))).arguments
        with marl.Trainer(**arguments, out=half) as trainer:
            trainer.train(callback=lambda *_: False)
    before = (half / "metrics.jsonl").read_bytes()

    status, out, err = cli(f"sweep {line} --out sweep --jobs 1")
    assert status == 1 and "FAILED env=-nothing" in out and "1 of 2 runs failed" in err
    failed, finished = results()
    assert (failed["env"], failed["status"], failed["final"]) == ("'@nothing", "failed", "")
    assert "@nothing" in failed["error"]
    assert finished["status"] == "finished" and int(finished["steps"]) >= 256
    assert (half / "metrics.jsonl").read_bytes().startswith(before)

    status, out, _ = cli(f"sweep churn/rps-v0 --seeds 0 {NATIVE} --out sweep")
    assert status == 0 and "0 to train" in out and results() == [finished]


def test_an_unfinished_run_from_elsewhere_goes_on_with_trust(
    cli, sweeps_in_process, become_another_user
):
    line = f"tests.training.envs:Arena --seeds 0 {NATIVE}"
    with open_sweep(Path("sweep"), made := grid(line)):
        arguments = make_plan(*pickle.loads(made.job(made.runs[0]))).arguments
        with marl.Trainer(**arguments, out=Path("sweep", made.runs[0].name)) as trainer:
            trainer.train(callback=lambda *_: False)
    become_another_user()
    assert "give --trust" in cli(f"sweep {line} --out sweep").err
    assert results()[0]["status"] == "unfinished"
    assert cli(f"sweep {line} --out sweep --trust").status == 0
    assert results()[0]["status"] == "finished"


def test_python_sweeps_a_lambda_in_processes_of_their_own(tmp_path, capfd):
    lives = {"solo": 2}
    arguments = {"seeds": [7], "out": tmp_path, **TINY}
    arguments["vary"] = {"lr": [1e-3], "fused": [False], "env_args.sizes": [{"solo": 3}]}
    (row,) = marl.sweep(lambda **given: Arena(lives, **given), **arguments)
    assert row["fused"] is False and "env_args.sizes" in row
    assert (row["lr"], row["seed"], row["status"], row["error"]) == (1e-3, 7, "finished", None)
    assert row["episode_length"] == 2 and capfd.readouterr().out == ""
    assert marl.sweep(lambda **given: Arena(lives, **given), **arguments) == [row]
    lives["solo"] = 3
    with pytest.raises(marl.SettingsError, match="does not list env=lambda-"):
        marl.sweep(lambda **given: Arena(lives, **given), **arguments)


def test_a_table_never_mixes_two_experiments(cli, sweeps_in_process):
    Path("c.toml").write_text("gamma = 0.5")
    first = {"seeds": [0], "vary": {"lr": [0.1]}, "config": "c.toml", "out": "sweep", **TINY}
    first |= {"env_args": {"lives": {"red_0": 3, "blue_0": 3}}, "assign": {"r*": "r", "*": "rest"}}
    first |= {"extra_loss": lambda policy, batch, outputs: 0 * outputs.value}
    marl.sweep(Arena, **first)
    table = Path("sweep/results.csv").read_bytes()
    for more in ({"seeds": [1]}, {"vary": {"lr": [0.2]}}):
        for other, cause in [
            ({"steps": 32}, "steps = 16"),
            ({"config": None}, "ppo.gamma = 0.5"),
            ({"env_args": {}}, "env_args.lives.blue_0 = 3"),
            ({"assign": {"*": "rest", "r*": "r"}}, r"assign.\(order\)"),
            ({"extra_loss": lambda policy, batch, outputs: 1 * outputs.value}, r"\(object\)"),
            ({"vary": {"epochs": [1]}}, "this sweep varies env, epochs"),
        ]:
            with pytest.raises(marl.SettingsError, match=cause):
                marl.sweep(Arena, **first | more | other)
    with pytest.raises(marl.SettingsError, match="would repeat"):
        marl.sweep(Arena, **first | {"vary": {"lr": ["1e-1"]}})
    Path("c.toml").write_text("gamma = 0.6")
    with pytest.raises(marl.SettingsError, match=r"ppo\.gamma = 0\.5"):
        marl.sweep(Arena, **first | {"seeds": [1]})
    assert Path("sweep/results.csv").read_bytes() == table

    Path("c.toml").write_text("gamma = 0.5")
    rows = marl.sweep(Arena, **first | {"seeds": [1], "vary": {"lr": [0.2]}})
    assert [(row["lr"], row["seed"]) for row in rows] == [(0.1, 0), (0.2, 1)]


def test_an_edit_to_the_config_during_a_sweep_reaches_no_run(cli):
    Path("c.toml").write_text("gamma = 0.5")
    made = grid("a --config c.toml")
    Path("c.toml").write_text("gamma = 0.6")
    assert configs(made)[0].algo.gamma == 0.5


def test_a_sweep_whose_record_has_command_lines_goes_on(cli, sweeps_in_process):
    line = "sweep churn/rps-v0 --num-envs 2 --batch-size 16 --steps 16 --out sweep --seeds 0"
    line += " --assign player_1=second --assign *=first"
    assert cli(f"{line} --vary lr=0.1").status == 0
    record = json.loads(Path("sweep/sweep.json").read_text())
    record["version"] = 2
    record["runs"][0] |= {"argv": ["train", "churn/rps-v0"]}
    del record["runs"][0]["values"], record["runs"][0]["settings"]["assign.(order)"]
    Path("sweep/sweep.json").write_text(json.dumps(record))
    assert cli(f"{line} --vary lr=0.2").status == 0 and len(results()) == 2


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_sweep_of_format_2_keeps_the_defaults_that_it_had(algo, cli, sweeps_in_process):
    line = f"sweep churn/rps-v0 --algo {algo} --batch-size 16 --steps 16 --out sweep"
    once_default = "--lr 0.01 --hidden 8 --num-envs 3" + " --epsilon 0.5" * (algo == "dqn")
    assert cli(f"{line} {once_default} --vary gamma=0.5 --seeds 0").status == 0
    record = json.loads(Path("sweep/sweep.json").read_text())
    del record["runs"][0]["earlier_defaults"]
    Path("sweep/sweep.json").write_text(json.dumps(record | {"version": 2}))
    assert "0 to train" in cli(f"{line} --vary gamma=0.5 --seeds 0").out
    assert cli(f"{line} --vary gamma=0.6 --seeds 1").status == 0
    old, new = (
        tomllib.loads(Path("sweep", r["run"], "config.toml").read_text()) for r in results()
    )
    assert (old[algo]["lr"], old["net"]["hidden"], old["num_envs"]) == (0.01, [8], 3)
    assert new == old | {"seed": 1, algo: old[algo] | {"gamma": 0.6}}
    assert "max_grad_norm = " in cli(f"{line} --vary gamma=0.5 --max-grad-norm 2").err


def test_a_run_that_fails_in_its_last_evaluation_is_tried_again(cli, monkeypatch):
    def fail(*arguments):
        raise marl.EnvError("in the evaluation")

    made = grid(f"churn/rps-v0 {NATIVE} --eval-every 1M --eval-episodes 1 --checkpoint-every 0")
    (planned,) = made.runs
    with open_sweep(Path("sweep"), made) as folder:
        with monkeypatch.context() as broken, pytest.raises(marl.EnvError):
            broken.setattr(PeriodicEvaluation, "_evaluate", fail)
            train_here(folder, made, planned)
        assert folder.saved_steps(planned) >= planned.steps and not folder.is_finished(planned)
        assert 0 < folder.prepare(planned) < planned.steps
        train_here(folder, made, planned)
        assert folder.is_finished(planned)


def test_a_run_that_was_trained_further_by_hand_keeps_its_checkpoints(cli, monkeypatch):
    made = grid(f"churn/rps-v0 {NATIVE} --eval-every 256 --eval-episodes 1 --eval-against random")
    (planned,) = made.runs
    with open_sweep(Path("sweep"), made) as folder:
        train_here(folder, made, planned)
        monkeypatch.setattr(PeriodicEvaluation, "_evaluate", lambda *_: 1 / 0)
        run = marl.Trainer.resume(Path("sweep", planned.name))
        with run, pytest.raises(ZeroDivisionError):
            run.train(256)
        assert folder.is_finished(planned) and folder.prepare(planned) == run.steps


def test_a_run_whose_checkpoints_were_deleted_keeps_its_metrics(cli, sweeps_in_process):
    line = f"sweep churn/rps-v0 --seeds 0 {NATIVE} --out sweep"
    assert cli(line).status == 0
    run = Path("sweep", results()[0]["run"])
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert cli(line).status == 1 and "has files but no checkpoint" in results()[0]["error"]
    assert contents(run) == before


def test_varying_mains_says_that_the_chosen_matchmaking_may_vary_too():
    with pytest.warns(UserWarning, match="give --matchmaking to vary mains alone"):
        grid("a --league --vary mains=1,2")


def test_a_folder_with_other_files_or_another_sweep_at_work_is_refused(cli):
    Path("mine").mkdir()
    Path("mine/results.csv").write_text("mine")
    assert "holds no sweep" in cli("sweep a --out mine").err
    assert os.listdir("mine") == ["results.csv"]
    with open_sweep(Path("sweep"), grid("a")):
        assert "in use" in cli("sweep a --out sweep").err


def test_a_run_ends_when_its_sweep_is_killed():
    program = (
        "import time; from marl.runs.sweep import process; "
        "process.train = lambda *job, trust: (print(flush=True), job[-1].wait(), "
        "print(flush=True), time.sleep(600)); process.main()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as run:
        try:
            for order in (pickle.dumps((b"", None, False, False)), b"\n"):  # The job, then "stop".
                run.stdin.write(order)
                assert run.stdout.readline() == b"\n"
            assert run.poll() is None
            run.stdin.close()
            assert run.wait(60) == 1
        finally:
            run.kill()
