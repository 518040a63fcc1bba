"""Each example of an own part goes through a league or ranks, a resume and `marl eval`."""

import ast
import re
import shlex
import tomllib
from functools import partial
from pathlib import Path

import pytest

import marl
from marl.cli import main
from marl.settings.own_code import import_code
from tests.cli.conftest import cli  # noqa: F401
from tests.training.runs import logged, weights

EXAMPLES = Path(__file__).parents[2] / "examples"
OWN = {"own_algorithm.py": 60, "own_learner.py": 80, "own_network.py": 80, "own_hook.py": 80}
SMALL = "--num-envs 2 --workers 0 --batch-size 64 --hidden 8 --lr 0.05 --entropy-coef 0"


def named(file, name):
    return shlex.quote(f"{EXAMPLES / file}:{name}")


@pytest.fixture
def run(cli):  # noqa: F811
    def succeed(line):
        result = cli(line)
        assert result.status == 0, result.err
        return result

    return succeed


@pytest.mark.parametrize("file", OWN)
def test_they_are_short_and_use_only_public_names(file):
    text = (EXAMPLES / file).read_text()
    assert len(text.splitlines()) < OWN[file]
    assert not re.search(r"\._[a-z]|from marl[. ]", text)
    used = {
        node.attr
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "marl"
    }
    assert used and used <= set(marl.__all__)


def test_an_algorithm_in_a_league(run):
    algo = named("own_algorithm.py", "DualClipPPO")
    run(
        f"league BIDS --algo {algo} --dual-clip 1.5 {SMALL} --snapshot-every 200 "
        "--steps 320 --out r"
    )
    config = tomllib.loads(Path("r/config.toml").read_text())
    assert config["DualClipPPO"]["dual_clip"] == 1.5
    assert run("league --config r/config.toml --print-config").toml == config
    run("resume r --steps 320")
    assert run("eval r --against random --greedy --json").json
    assert (
        marl.load("r")["main"].probabilities(marl.load("r")["main"].observation_space.sample())[1]
        > 0.9
    )
    assert "--dual-clip" in run(f"train --algo {algo} --help").out


def test_a_learner_on_two_ranks(run, processes, tmp_path):
    algo, env = named("own_learner.py", "Cloning"), "churn/skirmish-v0 --assign '*=clone'"
    line = shlex.split(f"train {env} --algo {algo} --bot hunter --ranks 2 --steps 10k")
    assert processes.run(partial(main, [*line, "--out", str(tmp_path / "r")])).result() == 0
    run("resume r --ranks 1 --steps 10k")
    first, *_, last = logged(Path("r"))
    assert last["policy/clone/cloning_loss"] < first["policy/clone/cloning_loss"] / 2
    assert last["policy/clone/agreement"] > 0.85
    assert "clone" in run("eval r --episodes 2").out


def test_a_network_on_two_ranks(run, processes, tmp_path):
    env, net = named("own_network.py", "Auction"), named("own_network.py", "Attention")
    flags = "--ranks 2 --num-envs 64 --batch-size 512 --lr 5e-3 --steps 10k"
    line = [*shlex.split(f"train {env} --net {net} {flags}"), "--out", str(tmp_path / "r")]
    assert processes.run(partial(main, line)).result() == 0
    run("resume r --ranks 1 --steps 10k")
    auction = f"{EXAMPLES / 'own_network.py'}:Auction"
    # The commonest bidder is the highest in about two thirds of auctions.
    assert (
        marl.evaluate(auction, marl.load("r"), episodes=300, greedy=True).mean_return["agent"]
        > 0.85
    )
    assert "agent" in run("eval r --episodes 10").out


def test_a_hook_in_a_league_is_made_again_by_a_resume(run):
    drift = import_code(f"{EXAMPLES / 'own_hook.py'}:WeightDrift")
    settings = {"algo": marl.PPO(batch_size=64), "num_envs": 2, "net": marl.Net(hidden=(8,))}
    for out, steps in ("whole", 600), ("r", 300):
        with marl.League("churn/rps-v0", hooks=[drift(every=2)], out=out, **settings) as league:
            league.train(steps)
    run(f"resume r --steps {600 - league.steps}")
    whole, resumed = ([line.get("drift/main") for line in logged(Path(o))] for o in ("whole", "r"))
    assert whole == resumed and whole[:3] == [None, 0, None] and max(whole[1::2]) > 0
    assert weights(marl.load("whole")) == weights(marl.load("r"))
    assert "main" in run("eval r --episodes 2").out
