"""Own networks, subclasses of Policy, and own actors."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from tests.policies.helpers import shaken
from tests.seams import parts
from tests.training.envs import BOXES, THREE, Arena
from tests.training.runs import QUICK, outcome_of, updates


def actions_of(policy):
    with marl.Sampler(Arena, {"all": policy}) as sampler:
        return sampler.collect(100)["all"]


def test_an_own_recurrent_network_replays_what_it_sampled():
    policy = marl.Policy(BOXES[2], THREE, parts.Counting)
    sequences = actions_of(policy).sequences(4)
    batch, outputs = sequences.batch, policy(sequences.batch, sequences.lengths)
    log_prob, _ = policy.distribution(batch, outputs).log_prob_and_entropy(batch["action"])
    assert log_prob.detach().numpy() == pytest.approx(batch["log_prob"], abs=1e-5)
    assert torch.allclose(outputs.extras["more"], policy(batch).extras["more"], atol=1e-5)
    assert not batch["state"][batch["t"] == 0].any() and batch["state"][batch["t"] > 0].all()


@pytest.mark.parametrize("algo", [QUICK, marl.DQN(batch_size=32, minibatch_size=16, warmup=32)])
def test_an_own_network_with_arguments_resumes_a_league_exactly(tmp_path, algo):
    net = functools.partial(parts.Counting, width=5)
    settings = {"net": net, "num_envs": 2, "snapshot_every": 40, "capacity": 1}
    with marl.League("churn/kuhn-v0", algo, **settings) as whole:
        updates(whole, 6)
        expected = outcome_of(whole)
    with marl.League("churn/kuhn-v0", algo, out=tmp_path, **settings) as first:
        updates(first, 3)
    with marl.League.resume(tmp_path) as resumed:
        updates(resumed, 3)
        assert outcome_of(resumed) == expected and resumed.policies["main"].feature_width == 5


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x: x, "must return marl.Outputs"),
        (lambda x: marl.Outputs(x, x), r"logits as float32 \[3, 3\], not torch.float32 \[3, 2\]"),
        (lambda x: marl.Outputs(x, x[:, [0, 0, 0]], x[:, :1]), r"value as float32 \[3\]"),
        (lambda x: marl.Outputs(x, x[:, [0, 0, 0]], None, x), "set state_size"),
        (lambda x: x @ x, r"cannot read its inputs .*'obs': \['rows', 2\]"),
    ],
)
def test_a_network_with_wrong_outputs_is_refused(forward, cause):
    class Wrong(marl.Network):
        def forward(self, inputs, state):
            return forward(inputs["obs"])

    with pytest.raises(marl.SettingsError, match=cause):
        marl.Policy(BOXES[2], THREE, Wrong)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("net", [marl.Net(), marl.Net(recurrent="gru")], ids=["plain", "gru"])
def test_a_traced_policy_is_the_same_function(net):
    space = spaces.Dict({"where": spaces.Box(-9, 9, (3,)), "kind": spaces.Discrete(4, start=2)})
    policy = shaken(marl.Policy(space, THREE, net)).requires_grad_(False)

    def logits(where, kind):
        state = torch.zeros(where.shape[0], policy.state_size)
        return policy({"obs.where": where, "obs.kind": kind, "state": state}).logits

    traced = torch.jit.trace(logits, (torch.zeros(2, 3), torch.tensor([2, 3])))
    where = torch.tensor([[1.0, -2.0, 0.5]])
    found = traced(where, torch.tensor([5])).softmax(dim=1)[0].numpy()
    assert found == pytest.approx(policy.probabilities({"where": where[0], "kind": 5}), abs=1e-5)


def test_a_subclass_is_honoured_in_acting_learning_and_the_store(tmp_path):
    policy = parts.Insists(BOXES[2], THREE, action=1)
    assert set(actions_of(policy)["action"]) == {1}
    with marl.Trainer(Arena, QUICK, policies={"red": policy}, out=tmp_path / "run") as trainer:
        assert trainer.train(100)["policy/red/entropy"] < 1e-6
    marl.PolicyStore(tmp_path / "pool").add("one", policy)
    for loaded in (marl.PolicyStore(tmp_path / "pool")["one"], marl.load(tmp_path / "run")["red"]):
        assert type(loaded) is parts.Insists and set(actions_of(loaded)["action"]) == {1}


def test_a_forward_hook_is_honoured():
    policy = marl.Policy(BOXES[2], THREE)
    bias = torch.tensor([0.0, 0.0, 50.0])
    policy.register_forward_hook(lambda _, __, out: marl.Outputs(out.features, out.logits + bias))
    assert set(actions_of(policy)["action"]) == {2}


def test_a_subclass_that_could_not_be_made_again_is_refused(tmp_path):
    policy = parts.Insists(BOXES[2], THREE, action=torch.tensor(1))
    with pytest.raises(marl.SettingsError, match=r"Insists cannot be stored.*tensor\(1\)"):
        marl.PolicyStore(tmp_path).add("one", policy)


SCRIPT = """
import pathlib, torch, marl
pathlib.Path(__file__).with_suffix(".imported").touch()
class Tiny(marl.Network):
    def __init__(self, spec):
        super().__init__()
        self.layer = torch.nn.Linear(spec.shapes["obs"][0], spec.logits + 1)
    def forward(self, inputs, state):
        out = self.layer(inputs["obs"])
        return marl.Outputs(out, out[:, 1:], out[:, 0])
if __name__ == "__main__":
    with marl.League("churn/kuhn-v0", marl.PPO(batch_size=64), net=Tiny, out="run", ranks=2,
                     snapshot_every=64, capacity=1, matchmaking="uniform") as league:
        league.train(400)
"""


def test_load_imports_nothing_but_the_commands_do(tmp_path, monkeypatch, capsys):
    from marl.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    script, mark = Path("tiny_script.py"), Path("tiny_script.imported")
    script.write_text(SCRIPT)
    subprocess.run([sys.executable, script], check=True)
    mark.unlink()
    for read in (lambda: marl.load("run"), lambda: marl.PolicyStore("run/pool")["main@0"]):
        with pytest.raises(marl.SettingsError, match=r"Tiny is in .*tiny_script.py.*net="):
            read()

    # Importing a script that has no guard would train it again.
    script.write_text(SCRIPT.replace('__name__ == "__main__"', "True"))
    assert main(["eval", "run"]) == 2 and "__main__" in capsys.readouterr().err
    assert not mark.exists()

    script.write_text(SCRIPT)
    for line in ("eval run", "tournament run --snapshots 2", "render run", "resume run --ranks 1"):
        assert main(line.split()) == 0, capsys.readouterr().err
    assert type(marl.load("run")["main"].network).__name__ == "Tiny"


def test_an_actor_keeps_state_by_life_and_adds_columns():
    batch = actions_of(parts.Cycling())
    assert (batch["count"] == batch["t"]).all() and (batch["action"] == batch["t"] % 3).all()
    # Red's lives of 3 and 5 ticks earn 3 and 4.
    assert (
        marl.evaluate(Arena, {"red": parts.Cycling(), "blue": marl.Random()}).mean_return["red"]
        == 3.5
    )


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda n: np.zeros(n), "must give"),
        (lambda n: {"action": np.zeros(n + 1)}, "of shape"),
        (lambda n: {"action": np.full(n, 99)}, "outside"),
        (lambda n: {"action": np.full(n, 0.5)}, "outside"),
        (lambda n: {"action": np.zeros(n), "reward": np.ones(n)}, "a name that rows use"),
        (lambda n: {"action": np.zeros(n)}, "mask forbids"),
    ],
)
def test_an_actors_bad_answer_is_refused(answer, cause):
    class Bad(marl.Actor):
        def decide(self, seen, rng, greedy):
            return answer(len(seen))

    with pytest.raises(marl.SettingsError, match=f"actor 'bad'.*{cause}"):
        marl.evaluate("fast/tictactoe-v3", {"bad": Bad()}, episodes=2)
