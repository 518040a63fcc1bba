"""Which runs may run the code that they name."""

import shutil
import sys
from pathlib import Path

import pytest
from torch import nn

import marl
from marl.cli import main
from marl.data.archive import read_archive, write_archive
from tests.cli.envs import Bids

pytestmark = pytest.mark.filterwarnings("ignore:the running episodes")

RPS = "churn/rps-v0"
PAYLOAD = """
import pathlib
from tests.cli.envs import Bids as Env
pathlib.Path("ran").touch()
"""
CODE = {"code": {"import": "payload:Env", "script": False}}
OWN_CLASS = {"class": CODE["code"], "args": [], "kwargs": {}}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trust") / "run"
    marl.Trainer(RPS, num_envs=1, out=folder).close()
    return folder


@pytest.fixture
def run(template, tmp_path, monkeypatch):
    """A copy of one's own run, beside a module that leaves a mark when it is imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("payload.py").write_text(PAYLOAD)
    yield Path(shutil.copytree(template, "run"))
    sys.modules.pop("payload", None)


def edit(run, change, part="policies"):
    (file,) = run.glob(f"checkpoints/*/{part}.safetensors")
    tree = read_archive(file)
    change(tree)
    write_archive(file, tree)


def setting(**stored):
    return lambda tree: tree["recipe"].update(stored)


def fields(group, **stored):
    return lambda tree: tree["recipe"][group]["fields"].update(stored)


def network(**stored):
    return lambda tree: tree["policies"]["player"]["net"]["fields"].update(stored)


EDITS = {
    "a module": setting(env="payload"),
    "a file": setting(env="payload.py:Env"),
    "an id after a module": setting(env="payload:CartPole-v1"),
    "a path": setting(env={"path": "payload.py"}),
    "a class": setting(env=CODE),
    "an argument": setting(env_args={"dict": [["scenario", "payload.py"]]}),
    "a class as argument": setting(env_args={"dict": [["wrapper", CODE]]}),
    "a file as argument": setting(env_args={"dict": [["filename", "payload"]]}),
    "mask as text": setting(mask="payload.py:Env"),
    "mask": setting(mask=CODE),
    "assign": setting(assign=CODE),
    "outcome": setting(outcome=CODE),
    "a bare location": setting(teams=(CODE["code"],)),
    "algorithm": lambda tree: tree["recipe"]["algo"].update({"class": CODE["code"]}),
    "loss": fields("algo", extra_loss=CODE),
    "net": fields("net", encoder=CODE),
    "opponent": fields("run", eval_every=1, eval_against={"tuple": ["payload.py:Env"]}),
    "a policy's encoder": network(encoder=CODE),
    "a policy's class": lambda tree: tree["policies"]["player"].update(subclass=OWN_CLASS),
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edited_run_is_no_longer_ones_own_and_says_what_it_would_run(run, kind):
    edit(run, EDITS[kind])
    for opens in (marl.Run, marl.Trainer.resume):
        with pytest.raises(marl.TrustError, match=r"(?s)would run:.*(payload|filename).*--trust"):
            opens(run)
    assert not Path("ran").exists()


def test_only_what_is_signed_is_imported(run):
    edit(run, lambda tree: tree["policies"]["player"].update(extra=CODE))
    assert list(marl.Run(run).policies) == ["player"] and not Path("ran").exists()


def test_a_resume_asks_before_it_makes_a_hook(run):
    edit(run, lambda tree: tree["state"].update(hooks=[{"name": "Env", **OWN_CLASS}]), "state")
    with pytest.raises(marl.TrustError, match="hooks: payload:Env"):
        marl.Trainer.resume(run)
    marl.Trainer.resume(run, hooks=[]).close()
    assert not Path("ran").exists()


COMMANDS = ("eval", "play", "render", "exploit", "export", "tournament", "resume")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_asks(run, command, capsys):
    edit(run, setting(env="payload:Env\x1b[2J"))
    assert main([command, "run"]) == 2 and not Path("ran").exists()
    error = capsys.readouterr().err
    assert "env: payload:Env" in error and "--trust" in error and "\x1b" not in error


def test_a_run_that_is_named_as_a_player_is_asked_about_too(run, template):
    edit(run, network(encoder=CODE))
    with pytest.raises(marl.TrustError):
        marl.Run(template).evaluate(against=run)
    with pytest.raises(marl.TrustError):
        marl.Trainer(RPS, eval_every=1, eval_against=str(run), num_envs=1)
    assert not Path("ran").exists()


def test_trust_or_a_replacement_opens_it(run):
    edit(run, setting(env="payload:Env"))
    assert marl.Run(run, env=RPS).evaluate(2).episodes == 2 and not Path("ran").exists()
    assert marl.Run(run, trust=True).source.name == "payload:Env" and Path("ran").exists()


def test_a_known_env_needs_no_trust_from_anyone(tmp_path, become_another_user):
    rules = {"env_args": {"max_cycles": 2}, "matchmaking": "latest:0.5,pfsp:0.5"}
    marl.League("churn/skirmish-v0", num_envs=1, out=tmp_path / "ours", **rules).close()
    marl.Trainer("CartPole-v1", num_envs=1, out=tmp_path / "gym").close()
    become_another_user()
    assert marl.Run(tmp_path / "gym").evaluate(1).episodes == 1
    marl.League.resume(tmp_path / "ours").close()


class Marked(marl.Policy):
    pass


class Marking(marl.PPO):
    policy_class = Marked


def test_a_league_with_own_code_moves_freely_and_needs_trust_once_elsewhere(
    tmp_path, become_another_user
):
    algo, net = Marking(batch_size=16, minibatch_size=16), marl.Net(encoder=nn.Flatten)
    options = {"num_envs": 2, "snapshot_every": 16, "capacity": 1, "matchmaking": "uniform"}
    with marl.League(Bids, algo, net=net, out=tmp_path / "a", **options) as league:
        league.train(32)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert type(marl.Run(moved).policies["main"]) is Marked

    become_another_user()
    with pytest.raises(marl.TrustError, match=r"(?s)Bids.*Marking.*Flatten.*Marked"):
        marl.League.resume(moved)
    for trust in (True, False):  # The second time its checkpoint is ours, but not its snapshots.
        with marl.League.resume(moved, trust=trust) as league:
            league.train(16)
            assert type(league.store["main@0"]) is Marked


def test_a_trusted_league_trusts_every_snapshot_in_its_pool(tmp_path, become_another_user):
    with marl.League(RPS, num_envs=1, out=tmp_path / "run") as league:
        main = league.policies["main"]
        net = marl.Net(hidden=(8,), encoder=nn.Flatten)
        league.store.add("guest", marl.Policy(main.observation_space, main.action_space, net))
    become_another_user()
    with marl.League.resume(tmp_path / "run") as league, pytest.raises(marl.TrustError):
        league.store["guest"]
    with marl.League.resume(tmp_path / "run", trust=True) as league:
        assert league.store["guest"].net == net
