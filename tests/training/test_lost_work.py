"""Errors in a user's code, folders that vanish, and ranks that stop: no work is lost in silence."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import marl
from tests.named import ppo
from tests.training.envs import Arena, noted_pids
from tests.training.processes import ROOT
from tests.training.runs import (
    QUICK,
    SMALL,
    assert_each_step_once,
    checkpoint_steps,
    contents,
    outcome_of,
    weights,
)
from tests.worlds.envs import Counter

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="moves open files, and sends signals"),
    pytest.mark.filterwarnings("ignore:the running episodes"),
]
PLAIN = SMALL | {"fused": False}


def at_update(number, act):
    def callback(trainer, metrics):
        if metrics["update"] == number:
            act()

    return callback


class Typo(marl.Hook):
    def after_update(self, trainer, metrics):
        return {"x": metrics["typo"]} if metrics["update"] == 3 else None


@pytest.mark.parametrize("where", ["callback", "hook"])
def test_an_error_between_updates_is_saved_exactly(tmp_path, where):
    with marl.Trainer(Counter, QUICK, **PLAIN) as unbroken:
        unbroken.train(200)
    hooks, callback = ([Typo()], None) if where == "hook" else ([], Typo().after_update)
    trainer = marl.Trainer(Counter, QUICK, out=tmp_path, hooks=hooks, **PLAIN)
    with trainer, pytest.raises(KeyError):
        trainer.train(200, callback)
    assert checkpoint_steps(tmp_path) == [0, trainer.steps]
    with marl.Trainer.resume(tmp_path) as resumed:
        resumed.train()
    assert outcome_of(resumed) == outcome_of(unbroken)
    assert_each_step_once(tmp_path)


def test_an_error_in_a_users_loss_keeps_the_updates_before_it(tmp_path):
    def extra_loss(policy, batch, outputs):
        return outputs.logits[:, 0] * (0 / (trainer.steps < 64))

    algo = ppo(batch_size=32, extra_loss=extra_loss)
    trainer = marl.Trainer(Arena, algo, out=tmp_path, **PLAIN)
    with pytest.raises(ZeroDivisionError):
        trainer.train(1000)
    assert checkpoint_steps(tmp_path) == [0, trainer.steps] and trainer.steps >= 64
    assert weights(marl.load(tmp_path)) == weights(trainer.policies)


def league(out):
    return marl.League(Arena, QUICK, out=out, snapshot_every=32, **PLAIN)


@pytest.mark.parametrize("moved", ["runs/a", "runs"])
def test_a_moved_run_is_saved_where_it_now_is(tmp_path, moved):
    out, now = tmp_path / "runs/a", tmp_path / "runs/a".replace(moved, "elsewhere")
    move = at_update(3, lambda: (tmp_path / moved).rename(tmp_path / "elsewhere"))
    with league(out) as run, pytest.raises(marl.StorageError, match=f"moved to {now} .*is saved"):
        run.train(1000, move)
    assert not (tmp_path / moved).exists()
    with marl.League.resume(now) as resumed:
        assert weights(resumed.policies) == weights(run.policies)
        assert resumed.payoff.to_json() == run.payoff.to_json()
        assert list(resumed.store) == [f"main@{n}" for n in range(4)]
        assert resumed.train(1)["update"] == 4
    assert_each_step_once(now)


def test_a_move_in_the_middle_of_an_update_loses_no_line_of_the_log(tmp_path):
    def move():
        if trainer.steps and (tmp_path / "a").exists():
            (tmp_path / "a").rename(tmp_path / "b")

    trainer = marl.Trainer(Counter, QUICK, env_args={"on_step": move}, out=tmp_path / "a", **PLAIN)
    with pytest.raises(marl.StorageError, match="moved to"):
        trainer.train(1000)
    with marl.Trainer.resume(tmp_path / "b", env_args={"on_step": move}) as resumed:
        assert resumed.train(1)["update"] == 3
    assert_each_step_once(tmp_path / "b")


@pytest.mark.parametrize("fate", ["deleted", "replaced", "emptied and reused"])
def test_a_run_whose_folder_is_gone_is_saved_beside_it_and_harms_no_other(tmp_path, fate):
    def lose():
        for path in list(out.iterdir()) if fate == "emptied and reused" else [out]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if fate != "deleted":
            with league(out) as other:
                other.train(200)
        others.update(contents(out))

    out, others = tmp_path / "a", {}
    with league(out) as run, pytest.raises(marl.StorageError, match=r"deleted or .*a-rescued-1"):
        run.train(1000, at_update(3, lose))
    assert contents(out) == others
    with pytest.warns(UserWarning, match="4 snapshots have left the pool"):
        resumed = marl.League.resume(tmp_path / "a-rescued-1")
    with resumed:
        assert (weights(resumed.policies), resumed.target) == (weights(run.policies), 1000)
        resumed.train(1)


def test_a_pool_that_is_moved_away_stops_the_league_until_it_is_put_back(tmp_path):
    out, away = tmp_path / "a", tmp_path / "away"
    with league(out) as run, pytest.raises(marl.StorageError, match=r"pool .* was moved"):
        run.train(1000, at_update(3, lambda: (out / "pool").rename(away)))
    away.rename(out / "pool")
    with marl.League.resume(out) as resumed:
        assert resumed.steps == run.steps and "main@3" in resumed.store


def test_a_deleted_lock_is_taken_again(tmp_path):
    with marl.Trainer(Arena, QUICK, out=tmp_path, **PLAIN) as trainer:
        trainer.train(100, at_update(1, (tmp_path / "lock").unlink))
        with pytest.raises(marl.StorageError, match="in use"):
            marl.Trainer.resume(tmp_path)


def test_a_damaged_snapshot_is_named_with_a_remedy_that_works(tmp_path):
    league(tmp_path).close()
    os.truncate(next(tmp_path.glob("pool/*.safetensors")), 100)
    with pytest.raises(marl.StorageError, match="snapshot 'main@0' cannot be loaded") as error:
        marl.League.resume(tmp_path, matchmaking="uniform").train(100)
    exec(str(error.value).split("`")[1], {"marl": marl})
    with pytest.warns(UserWarning, match="left the pool"), marl.League.resume(tmp_path) as run:
        run.train(100)


@pytest.mark.parametrize("name", ["x" * 300, "a\0b"], ids=["long", "null"])
@pytest.mark.parametrize("use", [league, marl.load, marl.Trainer.resume, marl.PolicyStore])
def test_a_path_that_the_system_refuses_is_named(tmp_path, use, name):
    with pytest.raises(marl.StorageError, match=r"too long|null character"):
        use(tmp_path / name)


def test_two_ranks_outlast_a_worker_that_hangs(tmp_path, processes):
    def work():
        options = {"ranks": 2, "workers": 2, "worker_restarts": 1, "timeout": 4}
        env_args = {"notes": str(tmp_path)}

        def hang_a_worker_of_rank_1():
            own = {share.worker._process.pid for share in trainer._loop.worlds._shares}
            (other,) = noted_pids(tmp_path) - own
            os.kill(other, signal.SIGSTOP)

        with marl.Trainer(Arena, QUICK, env_args=env_args, **PLAIN, **options) as trainer:
            assert trainer.train(200, at_update(2, hang_a_worker_of_rank_1))["steps"] >= 200
        assert len(noted_pids(tmp_path)) == 3

    processes.run(work).result()


FORKED = """
import os, signal, sys
import numpy as np
import marl
from tests.training.envs import Arena, noted_pids
from tests.training.runs import QUICK, SMALL

class Drawing(Arena):
    def __init__(self, notes):
        super().__init__(notes=notes)
        sys.stdout.write(f"{np.random.randint(2**62)} {hasattr(marl, 'set_by_the_script')}\\n")

def stop(trainer, metrics):
    if metrics["update"] == 2:
        for pid in noted_pids(notes) - {os.getpid()}:
            os.kill(pid, signal.SIGTERM)

notes, marl.set_by_the_script = sys.argv[1], True
np.random.seed(0)
options = SMALL | {"ranks": 2, "fused": False, "out": notes + "/run"}
with marl.Trainer(Drawing, QUICK, env_args={"notes": notes}, **options) as trainer:
    trainer.train(10**6, stop)
"""


def test_a_forked_rank_has_its_own_draws_and_its_sigterm_stops_the_job(tmp_path):
    command = [sys.executable, "-c", FORKED, str(tmp_path)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 128 + signal.SIGTERM, ended.stderr
    assert "rank 1 received SIGTERM" in ended.stderr and "Fatal" not in ended.stderr
    draws, copied = zip(*map(str.split, ended.stdout.splitlines()), strict=True)
    assert len(set(draws)) == 2 and copied == ("True", "True")
    assert checkpoint_steps(tmp_path / "run")[-1] >= 64
