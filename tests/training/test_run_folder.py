import json
import math
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import marl
from marl.runs import checkpoint_files
from marl.runs.run_folder import read_target
from tests.named import ppo
from tests.training.envs import Arena
from tests.training.runs import (
    NEWER,
    QUICK,
    SMALL,
    assert_each_step_once,
    checkpoint_steps,
    checkpoints,
    contents,
    flip_a_bit,
    logged,
    make_newer,
    outcome_of,
    updates,
    weights,
)
from tests.worlds.envs import Counter


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A league of four updates, with the weights at each."""
    out, history = tmp_path_factory.mktemp("original"), []
    options = SMALL | {"checkpoint_every": 0, "snapshot_every": 32}
    with marl.League("churn/rps-v0", QUICK, out=out, **options) as league:
        for _ in range(4):
            league.train(1)
            history.append(outcome_of(league))
    return out, history


@pytest.fixture
def run(original, tmp_path):
    """A copy, which also shows that a run can be moved."""
    return Path(shutil.copytree(original[0], tmp_path / "a rün [1]"))


def test_a_new_run_has_its_files_and_a_checkpoint_at_step_0(tmp_path):
    with marl.Trainer(Arena, QUICK, out=str(tmp_path / "deep/run"), seed=7, **SMALL) as trainer:
        out = tmp_path / "deep/run"
        assert checkpoint_steps(out) == [0]
        assert weights(marl.load(out)) == weights(trainer.policies)
        config = tomllib.loads((out / "config.toml").read_text())
        assert (config["version"], config["seed"], config["ppo"]["batch_size"]) == (4, 7, 32)
        lines = []
        trainer.train(100, lambda _, metrics: lines.append((logged(out)[-1], metrics)))
        assert lines and all(line == {"version": 4, **metrics} for line, metrics in lines)
        assert checkpoint_steps(out) == [0, trainer.steps]
    assert_each_step_once(out)


def test_old_checkpoints_are_pruned_and_the_pool_is_not(original):
    out, history = original
    assert checkpoint_steps(out) == [state["steps"] for state in history[-3:]]
    assert len(marl.PolicyStore(out / "pool")) == 5


def test_load_gives_working_networks_and_needs_only_the_policies_file(tmp_path):
    net = marl.Net(hidden=(8,), recurrent="gru", normalise="always")
    options = SMALL | {"net": net, "policies": {"blue": marl.Scripted(lambda obs, info: 0)}}
    with marl.Trainer(lambda: Arena(), QUICK, out=tmp_path, **options) as trainer:
        trainer.train(100)
        (checkpoints(tmp_path)[-1] / "state.safetensors").unlink()
        loaded = marl.load(tmp_path)
    assert list(loaded) == ["red"]
    obs = np.array([0.3, -0.8], np.float32)
    assert (loaded["red"].probabilities(obs) == trainer.policies["red"].probabilities(obs)).all()


def test_load_asks_for_an_encoder_and_checks_that_it_fits(tmp_path):
    def net(width):
        return marl.Net(encoder=lambda space: torch.nn.Linear(2, width))

    with marl.Trainer(Arena, QUICK, out=tmp_path, **SMALL | {"net": net(6)}) as trainer:
        trainer.train(1)
    with pytest.raises(marl.SettingsError, match=r"net=marl.Net\(encoder="):
        marl.load(tmp_path)
    with pytest.raises(marl.StorageError, match="do not fit"):
        marl.load(tmp_path, net=net(7))
    with pytest.raises(marl.SettingsError, match=r"such as marl.Net\(\)"):
        marl.load(tmp_path, net=net(6).encoder)
    assert weights(marl.load(tmp_path, net=net(6))) == weights(trainer.policies)


def test_load_does_not_import_the_runs_env_but_resume_does(tmp_path, processes):
    source, marker, out = tmp_path / "my_env.py", tmp_path / "imported", tmp_path / "run"
    source.write_text(
        f"from tests.worlds.envs import Counter\nopen({str(marker)!r}, 'w').close()\n"
    )
    marl.Trainer(f"{source}:Counter", QUICK, out=out, **SMALL).close()
    marker.unlink()
    assert processes.run(lambda: list(marl.load(out))).result() == ["adder"]
    assert not marker.exists()
    processes.run(lambda: marl.Trainer.resume(out).close()).result()
    assert marker.exists()


def test_load_follows_a_run_that_prunes_while_it_reads(tmp_path, monkeypatch):
    def read_late(path, **options):
        monkeypatch.undo()
        trainer.train(1)
        return checkpoint_files.read_archive(path, **options)

    with marl.Trainer(Counter, QUICK, out=tmp_path, keep_checkpoints=1, **SMALL) as trainer:
        monkeypatch.setattr(checkpoint_files, "read_archive", read_late)
        assert weights(marl.load(tmp_path)) == weights(trainer.policies)
        assert checkpoint_steps(tmp_path) == [trainer.steps] != [0]


def test_an_existing_folder_is_never_overwritten(run, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/thesis.txt").write_text("mine")
    before = contents(tmp_path)
    for out in (run, tmp_path / "notes", tmp_path / "notes/thesis.txt"):
        with pytest.raises(marl.StorageError, match="never overwritten"):
            marl.Trainer(Counter, QUICK, out=out, **SMALL)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("open_run", [marl.load, marl.Trainer.resume])
def test_a_folder_that_is_no_run_is_refused_and_left_alone(tmp_path, open_run):
    (tmp_path / ".thesis.tmp").write_text("mine")
    for path in (tmp_path, tmp_path / "absent", tmp_path / ".thesis.tmp"):
        with pytest.raises(marl.StorageError, match="run folder"):
            open_run(path)
    assert list(tmp_path.iterdir()) == [tmp_path / ".thesis.tmp"]


def test_a_second_process_is_refused_but_may_load(run, processes):
    with marl.League.resume(run) as league:
        before = contents(run)
        error = processes.run(lambda: marl.League.resume(run)).error
        assert isinstance(error, marl.StorageError) and "in use" in str(error)
        with pytest.raises(marl.StorageError, match="in use"):
            marl.League.resume(run)
        assert processes.run(lambda: weights(marl.load(run))).result() == weights(league.policies)
        assert contents(run) == before
        league.train(1)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "one bit": flip_a_bit,
    "an older one": lambda path: shutil.copy(checkpoints(path.parents[2])[0] / path.name, path),
    "a snapshot": lambda path: shutil.copy(next(path.parents[2].glob("pool/*.safetensors")), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["policies.safetensors", "state.safetensors"])
def test_resume_falls_back_from_a_damaged_checkpoint(run, original, name, damage):
    history = original[1]
    DAMAGE[damage](checkpoints(run)[-1] / name)
    with pytest.warns(UserWarning, match=f"{name} is (damaged|missing).*using .* instead"):
        league = marl.League.resume(run)
    with league:
        assert outcome_of(league) == history[-2]
        league.train()
        assert outcome_of(league) == history[-1]
    assert checkpoint_steps(run) == [state["steps"] for state in history[-3:]]
    assert_each_step_once(run)


def test_with_no_whole_checkpoint_nothing_is_changed(run):
    for folder in checkpoints(run):
        flip_a_bit(folder / "policies.safetensors")
    before = contents(run)
    for open_run in (marl.load, marl.League.resume):
        with pytest.raises(marl.StorageError, match=r"no whole checkpoint.*is damaged"):
            open_run(run)
    assert contents(run) == before


@pytest.mark.parametrize("fault", [PermissionError(13, "denied"), MemoryError("denied")])
def test_a_whole_checkpoint_that_cannot_be_read_is_not_passed_over(run, monkeypatch, fault):
    def refuse_the_newest(path, *arguments):
        if path == newest:
            raise fault
        return safe_open(path, *arguments)

    before, newest = contents(run), checkpoints(run)[-1] / "state.safetensors"
    monkeypatch.setattr("marl.data.archive.safe_open", refuse_the_newest)
    with pytest.raises(marl.StorageError, match="denied; try again, or move"):
        marl.League.resume(run)
    assert contents(run) == before


def test_a_save_leaves_the_users_hidden_folders_alone(run):
    (run / "checkpoints/.kept").mkdir()
    (run / "checkpoints/.kept/notes.txt").write_text("mine")
    with marl.League.resume(run) as league:
        league.save()
    assert (run / "checkpoints/.kept/notes.txt").read_text() == "mine"


def test_a_net_whose_class_is_lost_is_asked_for_and_not_guessed(tmp_path):
    class Smooth(marl.Net):
        activation = "tanh"

    net = Smooth(hidden=(64, 64))  # Its weights would fit the default net too.
    with marl.Trainer(Counter, QUICK, out=tmp_path / "a", **SMALL | {"net": net}) as trainer:
        store = marl.PolicyStore(tmp_path / "store")
        store.add("kept", trainer.policies["adder"])
    for load in (lambda: marl.load(tmp_path / "a"), lambda: marl.PolicyStore(store.path)["kept"]):
        with pytest.raises(marl.SettingsError, match=r"subclass of marl\.Net.*net="):
            load()
    assert marl.load(tmp_path / "a", net=net)["adder"].net == store["kept"].net == net
    with marl.Trainer(Counter, QUICK, start_from=tmp_path / "a", **SMALL | {"net": net}) as new:
        assert weights(new.policies) == weights(trainer.policies)


def test_torn_logs_are_mended_and_a_damaged_config_is_written_again(run):
    for file in (run / "metrics.jsonl", *run.glob("tensorboard/*")):
        file.write_bytes(file.read_bytes() + file.read_bytes()[:30])
    config = (run / "config.toml").read_text()
    (run / "config.toml").write_bytes(b"\xff= =")
    with marl.League.resume(run) as league:
        assert league.train(1)["update"] == 5
    assert_each_step_once(run)
    assert (run / "config.toml").read_text() == config


def test_a_run_resumes_without_its_logs_config_and_target(run):
    shutil.rmtree(run / "tensorboard")
    for name in ("metrics.jsonl", "config.toml", "target.json"):
        (run / name).unlink()
    with marl.League.resume(run) as league:
        assert league.target == 1_000_000
        league.train(1)
    assert [line["update"] for line in logged(run)] == [5]


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "steps": Infinity}'])
def test_a_damaged_target_is_named(run, text):
    (run / "target.json").write_text(text)
    with pytest.raises(marl.StorageError, match=r"target\.json is damaged"):
        marl.League.resume(run)


def test_a_run_whose_pool_is_gone_says_so(run):
    (run / "pool/index.jsonl").unlink()
    with pytest.raises(marl.StorageError, match=r"index\.jsonl is missing"):
        marl.League.resume(run)


@pytest.mark.parametrize(
    "pattern",
    [
        "config.toml",
        "target.json",
        "metrics.jsonl",
        "pool/index.jsonl",
        "checkpoints/*/policies.safetensors",
        "checkpoints/*/state.safetensors",
    ],
)
def test_a_newer_format_is_refused_and_nothing_is_changed(run, pattern):
    make_newer(file := max(run.glob(pattern)))
    before = contents(run)
    with pytest.raises(marl.StorageError, match=f"{file.name} has format version {NEWER}.*upgrade"):
        marl.League.resume(run)
    assert contents(run) == before


def test_every_file_has_a_format_version(run):
    for file, data in contents(run).items():
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as archive:
                assert archive.metadata()["version"] == "4"
        elif file.suffix in (".json", ".jsonl"):
            assert {json.loads(line)["version"] for line in data.splitlines()} == {4}
        elif file.suffix == ".toml":
            assert tomllib.loads(data.decode())["version"] == 4
        else:
            assert b"brain.Event:2" in data or not data


@pytest.mark.parametrize(
    "pattern",
    [
        "lock",
        "metrics.jsonl",
        "config.toml",
        "checkpoints",
        "pool",
        "tensorboard/*",
        "pool/index.*",
    ],
)
def test_links_out_of_the_folder_are_not_followed(run, tmp_path, pattern):
    (run / "lock").touch()
    (outside := tmp_path / "outside").mkdir()
    link = min(run.glob(pattern))
    link.symlink_to(link.rename(outside / link.name))
    before = contents(outside)
    with pytest.raises(marl.StorageError, match="symbolic link"):
        marl.League.resume(run)
    assert contents(outside) == before


def test_a_non_finite_loss_stops_with_the_last_checkpoint_intact(tmp_path):
    scale = [0.0]
    algo = ppo(batch_size=32, extra_loss=lambda _, batch, out: out.logits[:, 0] * scale[0])
    options = SMALL | {"checkpoint_every": 0, "keep_checkpoints": 1}
    with marl.Trainer(Counter, algo, out=tmp_path, **options) as trainer:
        updates(trainer, 2)
        good, scale[0] = outcome_of(trainer), math.nan
        with pytest.raises(marl.TrainingError, match=r"loss of 'adder'.*not finite"):
            trainer.train(1)
        with pytest.raises(marl.MarlError, match="closed"):
            trainer.save()
    with marl.Trainer.resume(tmp_path, algo=algo) as trainer:
        assert outcome_of(trainer) == good


def test_non_finite_weights_never_replace_a_checkpoint(tmp_path):
    with marl.Trainer(Counter, QUICK, out=tmp_path, keep_checkpoints=1, **SMALL) as trainer:
        good = weights(trainer.policies)
        next(trainer.policies["adder"].parameters()).data.fill_(math.nan)
        with pytest.raises(marl.TrainingError, match=r"weights of 'adder' are not finite"):
            trainer.save()
        with pytest.raises(marl.TrainingError, match="not finite"):
            trainer.train(1)
    assert weights(marl.load(tmp_path)) == good


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    with marl.Trainer(Counter, QUICK, out="~/run", **SMALL) as trainer:
        trainer.train(1)
    assert read_target("~/run") == 1
    assert weights(marl.load("~/run")) == weights(trainer.policies)
    with marl.Trainer.resume("~/run") as resumed:
        assert resumed.train(1)["update"] == 2
    (policy,) = trainer.policies.values()
    marl.PolicyStore("~/store").add("one", policy)
    assert [*marl.PolicyStore(tmp_path / "home" / "store")] == ["one"]
    with pytest.raises(marl.StorageError, match=r"home.store exists and is not an ONNX"):
        marl.export(policy, "~/store")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_target_that_the_system_cannot_read_is_not_called_damaged(tmp_path):
    (tmp_path / "target.json").mkdir()
    with pytest.raises(marl.StorageError, match=r"^cannot read .*target\.json: "):
        read_target(tmp_path)
