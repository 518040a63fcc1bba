"""The state of own learners and hooks, and own code that has moved, across a resume."""

import dataclasses
import enum
import importlib
import sys
import tomllib
from collections import Counter, deque

import numpy as np
import pytest
import torch

import marl
from marl.cli import main
from marl.settings import own_code
from marl.settings.base import filled
from tests.seams import parts
from tests.training.runs import QUICK, SMALL, outcome_of, updates

RPS = "churn/rps-v0"


class Keeping(marl.Algorithm):
    batch_size = 32
    keeps_rows: bool = False

    def make_learner(self, context):
        return Keeper(context)


class Keeper(marl.Learner):
    def __init__(self, context):
        super().__init__(context)
        self.optimisers = {self.name: (self.policy, self.gradient_step(self.policy))}
        self.recent, self.counts, self.seen = deque(maxlen=3), Counter(), set()
        self.noise, self.rows = np.random.default_rng(0), []

    def update(self, rollout):
        batch = rollout.batch
        self.recent.append(batch["action"].mean())
        self.counts.update(batch["action"].tolist())
        self.seen.add((len(self.seen), "update"))
        self.rows += [batch] * self.algo.keeps_rows
        aim = sum(self.recent) + self.counts[0] + len(self.seen) + self.noise.random()
        policy, step = self.optimisers[self.name]
        step([batch], lambda part: (policy(part).logits[:, 0] - aim).square(), 0.01)
        return {"aim": aim}


def test_a_learners_lists_dicts_and_generators_resume_exactly(tmp_path):
    with marl.Trainer(RPS, Keeping(), **SMALL) as whole:
        expected = updates(whole, 6)["policy/player/aim"]
    with marl.Trainer(RPS, Keeping(), out=tmp_path, **SMALL) as first:
        updates(first, 3)
    with marl.Trainer.resume(tmp_path) as resumed:
        assert updates(resumed, 3)["policy/player/aim"] == expected
    assert outcome_of(resumed) == outcome_of(whole)


def test_an_attribute_that_cannot_be_kept_is_named(tmp_path):
    trainer = marl.Trainer(RPS, Keeping(keeps_rows=True), out=tmp_path, **SMALL)
    with trainer, pytest.warns(UserWarning, match="Keeper.rows holds a Batch"):
        trainer.train(1)


@dataclasses.dataclass(frozen=True)
class Hoarding(marl.Hook):
    raises: bool
    things: list = dataclasses.field(default_factory=list)

    def after_update(self, trainer, metrics):
        self.things.append(object())

    def state_dict(self):
        return {"things": [1 / 0 if self.raises else thing for thing in self.things]}


@pytest.mark.parametrize("raises", [False, True])
def test_a_state_that_turns_unstorable_does_not_cost_the_weights(tmp_path, raises):
    trainer = marl.Trainer(RPS, QUICK, hooks=[Hoarding(raises)], out=tmp_path, **SMALL)
    with trainer, pytest.warns(UserWarning, match=r"saved without Hoarding.state_dict"):
        trainer.train(1)
    with pytest.warns(UserWarning, match="Hoarding starts afresh"):
        resumed = marl.Trainer.resume(tmp_path)
    with resumed:
        assert outcome_of(resumed) == outcome_of(trainer)


def small_features(policy, batch, outputs):
    return outputs.logits.square().mean(dim=1)


def test_extra_loss_is_added_beside_a_subclasss_own():
    algo = parts.Predicting(batch_size=32, extra_loss=small_features)
    with marl.Trainer("churn/kuhn-v0", algo, **SMALL) as trainer:
        assert {"policy/player/extra_loss", "policy/player/obs_loss"} <= trainer.train(1).keys()


def test_a_learner_that_ignores_extra_loss_says_so():
    trainer = marl.Trainer(RPS, Keeping(extra_loss=small_features), **SMALL)
    with trainer, pytest.warns(UserWarning, match="extra_loss has no effect"):
        trainer.train(1)


def test_subclasses_and_mixins_combine_their_fields_and_defaults():
    class Slow:
        gamma = 0.5

    class First(marl.PPO):
        one: int = 1

    class Second(marl.PPO):
        two: int = 2
        lr = 0.25

    class Both(First, Second):
        pass

    class Mixed(Slow, marl.PPO):
        pass

    assert (Both(two="3").two, Both().one, Both().lr, Mixed().gamma) == (3, 1, 0.25, 0.5)


def test_a_default_that_the_decorator_ignores_is_named():
    @dataclasses.dataclass(frozen=True)
    class Decorated(marl.PPO):
        lr = 0.25

    with pytest.warns(UserWarning, match="Decorated.lr has no type annotation"):
        Decorated()


class Fixed(marl.PPO):
    def __init__(self):
        super().__init__(batch_size=32)


def test_a_subclass_with_its_own_constructor_is_given_again(tmp_path):
    (first := marl.Trainer(RPS, Fixed(), out=tmp_path, **SMALL)).close()
    with marl.Trainer.resume(tmp_path, algo=Fixed()) as resumed:
        assert 32 <= resumed.train(1)["steps"] < 64 and resumed.algo == first.algo


Mode = enum.Enum("Mode", "SOFT HARD")


class Capped(marl.PPO):
    cap: float | None = 0.5
    exploration: float = 0.1
    mode: Mode = Mode.SOFT
    layer: type = torch.nn.ReLU
    sizes: tuple = (1, 2)


def test_own_fields_come_back_from_a_runs_config_and_checkpoint(tmp_path, capsys):
    algo = Capped(cap=None, exploration=0.3, mode=Mode.HARD, layer=torch.nn.Tanh)
    (first := marl.Trainer(RPS, algo, out=tmp_path, **SMALL)).close()
    with marl.Trainer.resume(tmp_path) as resumed:
        assert resumed.algo == first.algo == filled(algo, vars(first.algo))
    assert main(["train", "--config", str(tmp_path / "config.toml"), "--print-config"]) == 0
    table = tomllib.loads(capsys.readouterr().out)["Capped"]
    assert (table["cap"], table["exploration"], table["mode"]) == ("none", 0.3, "HARD")
    assert table["layer"].endswith(":Tanh") and table["sizes"] == [1, 2]


def test_a_resume_with_another_learner_keeps_the_weights_and_says_what_it_drops(tmp_path):
    with marl.Trainer(RPS, Keeping(), out=tmp_path, **SMALL) as first:
        first.train(1)
    with pytest.warns(UserWarning, match="PPOLearner starts afresh.*Keeper"):
        resumed = marl.Trainer.resume(tmp_path, algo=QUICK)
    with resumed:
        assert outcome_of(resumed) == outcome_of(first) and resumed.train(1)


def test_rows_of_another_actor_cannot_train_a_memory():
    class Watching(parts.PlainTorch):
        def make_actor(self, policy):
            return parts.Cycling()

    trainer = marl.Trainer(RPS, Watching(batch_size=8), net=marl.Net(recurrent="gru"))
    with trainer, pytest.raises(marl.SettingsError, match="only its own actor adds it"):
        trainer.train(1)


CODE = """
import torch, marl
class Moving{0}(marl.Network):
    def __init__(self, spec):
        super().__init__()
        self.out = torch.nn.Parameter(torch.zeros(spec.logits + 1))
    def forward(self, inputs, state):
        out = self.out.expand(len(inputs["mask"]), -1)
        return marl.Outputs(out, out[:, 1:], out[:, 0])
"""


@pytest.mark.parametrize("left", ["Nothing", "Import", "Gone"])
def test_code_that_has_moved_is_found_or_taken_again(tmp_path, monkeypatch, left):
    monkeypatch.syspath_prepend(tmp_path)
    name, old, run = f"Moving{left}", tmp_path / f"old_{left}.py", tmp_path / "run"
    (tmp_path / f"new_{left}.py").write_text(CODE.format(left))
    old.write_text(f"from new_{left} import {name}" if left == "Import" else "")
    network = getattr(importlib.import_module(f"new_{left}"), name)
    importlib.import_module(old.stem)
    with monkeypatch.context() as earlier:
        earlier.setattr(network, "__module__", old.stem)
        earlier.setattr(sys.modules[old.stem], name, network, raising=False)
        earlier.setattr(own_code, "_known", {})
        with marl.Trainer(RPS, QUICK, net=network, out=run, num_envs=2) as trainer:
            trainer.train(1)
    if left == "Nothing":
        with pytest.raises(marl.SettingsError, match=f"net=.*has no '{name}'"):
            marl.Trainer.resume(run)
        with marl.Trainer.resume(run, net=network) as resumed:
            found = resumed.policies
    elif left == "Gone":
        old.unlink()
        with pytest.warns(UserWarning, match=f"is gone, so .*new_Gone.py:{name} is used"):
            found = marl.load(run)
    else:
        found = marl.load(run)
    assert torch.equal(found["player"].network.out, trainer.policies["player"].network.out)
