"""What holds of default settings, whatever their numbers are."""

import dataclasses
import itertools
import math
import tomllib

import pytest

import marl
from marl.algorithms import PATHS, find_algorithm
from marl.cli import main
from marl.runs.run_config import RunConfig
from marl.settings.base import hints
from marl.settings.task import Task
from marl.training.defaults import has_open_settings, with_defaults
from tests.training.envs import Arena
from tests.training.runs import SMALL, weights

SPREAD = "fast/simple_spread-v4"
TASKS = [
    Task(steps=steps, self_play=self_play, warm_start=warm_start, **game)
    for steps, self_play, warm_start in itertools.product((0, 1, 10**6, 10**12), *[(0, 1)] * 2)
    for game in (
        {"ticks": 1, "perfect_information": True, "won_or_lost": True, "agents": 2},
        {"ticks": 25, "time_limited": True, "turn_based": False, "agents": 3, "movers": 3},
        {"agents": 10**5, "movers": 10**5, "team_size": 10**4, "inputs": 10**6, "native": True},
    )
]


def chosen(algo, task=TASKS[0], **fields):
    return with_defaults(RunConfig(env="churn/rps-v0", algo=algo, **fields), task, ())


def stored(out):
    return tomllib.loads((out / "config.toml").read_text())


@pytest.mark.parametrize("name", PATHS)
def test_every_recipe_is_whole_and_valid_for_any_task(name):
    for task in TASKS:
        config = chosen(find_algorithm(name)(), task)
        assert not has_open_settings(config)
        assert dataclasses.replace(config.algo) == config.algo  # This checks it again.


@pytest.mark.parametrize("kind", [marl.PPO, marl.KLENT, marl.DQN, marl.QMIX])
def test_the_learning_rate_follows_the_budget_and_never_reaches_zero(kind):
    short, long = (kind().for_task(Task(steps=steps)) for steps in (10**5, 10**7))
    assert 0 < short.at(10**5).lr < short.at(0).lr
    assert long.at(10**5).lr / long.at(0).lr > short.at(10**5).lr / short.at(0).lr


@pytest.mark.parametrize(
    "named", [{"lr": 0.5}, {"epochs": 7}, {"gamma": 0.3}, {"entropy_coef": 0.9}], ids=str
)
@pytest.mark.parametrize("kind", [marl.PPO, marl.KLENT])
def test_a_named_setting_changes_only_itself(kind, named):
    for task in TASKS:
        plain = chosen(kind(), task)
        expected = dataclasses.replace(plain, algo=dataclasses.replace(plain.algo, **named))
        assert chosen(kind(**named), task) == expected


def test_a_chosen_batch_holds_a_named_part_of_it():
    assert marl.PPO(minibatch_size=10**6).for_task(Task()).batch_size >= 10**6
    assert marl.KLENT(microbatch_size=10**6).for_task(Task()).batch_size >= 10**6


@pytest.mark.parametrize("net", [marl.Net(frames=2), {"a": marl.Net(frames=2)}], ids=type)
def test_each_policy_gets_the_layers_of_its_own_algorithm(net):
    algos = {"a": marl.KLENT(), "b": marl.PPO(), "*": marl.Evolution()}
    nets = chosen(algos, net=net).net
    for name, algo in algos.items():
        alone = chosen(algo, net=algo.default_net).net
        assert nets.get(name, nets["*"]).hidden == alone.hidden
    assert nets["a"].frames == 2


@pytest.mark.parametrize("algo", [marl.PPO(), marl.DQN(warmup=64, replay_ratio=1)], ids=type)
def test_ten_calls_end_where_one_does_and_training_goes_on_past_the_budget(algo):
    options = {"steps": 8000, "net": marl.Net(hidden=(8,)), "device": "cpu"}
    with marl.Trainer(SPREAD, algo, **options) as once:
        once.train()
    with marl.Trainer(SPREAD, algo, **options) as often:
        for tenth in range(1, 11):
            often.train(max(800 * tenth - often.steps, 0))
        assert (often.steps, weights(often.policies)) == (once.steps, weights(once.policies))
        (policy,) = often.policies.values()
        before = [weight.detach().clone() for weight in policy.parameters()]
        often.train(1)
    assert not any(old.equal(new) for old, new in zip(before, policy.parameters(), strict=True))


def test_a_run_is_the_one_that_its_stored_choices_give(tmp_path):
    with marl.Trainer(Arena, steps=100, out=tmp_path) as first:
        first.train()
    assert not has_open_settings(first._launch.run_config)
    assert stored(tmp_path)["ppo"]["batch_size"] == first.algo.batch_size
    with marl.Trainer.from_config(tmp_path / "config.toml") as second:
        second.train()
    assert (second.algo, weights(second.policies)) == (first.algo, weights(first.policies))


def test_how_a_run_is_carried_out_changes_no_choice(tmp_path):
    def choices(number, **options):
        marl.Trainer(Arena, steps=20_000, out=tmp_path / str(number), **options).close()
        return [stored(tmp_path / str(number))[key] for key in ("ppo", "net", "num_envs")]

    assert choices(0) == choices(1, workers=1, worker_restarts=2, seed=5, fused=False)


def test_a_resume_keeps_the_choices_that_it_does_not_name(tmp_path):
    def with_a_loss(**settings):
        return marl.DQN(extra_loss=lambda policy, batch, outputs: 0, **settings)

    with marl.Trainer(SPREAD, with_a_loss(), steps=5000, out=tmp_path, **SMALL) as first:
        pass
    exploration = marl.EpsilonGreedy(evaluation=0.1)
    changes = {"algo": with_a_loss(gamma=0.5, exploration=exploration), "net": marl.Net()}
    with marl.Trainer.resume(tmp_path, steps=10**6, **changes) as second:
        assert (second.algo.gamma, second.algo.exploration.evaluation) == (0.5, 0.1)
        assert second.algo.lr == first.algo.lr
        assert second.algo.exploration.epsilon == first.algo.exploration.epsilon
    assert stored(tmp_path)["net"]["hidden"] == [8]


def test_a_warm_start_keeps_the_layers_and_the_printed_config_shows_them(tmp_path, capsys):
    marl.Trainer(SPREAD, out=tmp_path, **SMALL).close()
    with marl.Trainer(SPREAD, net=marl.Net(activation="relu"), start_from=tmp_path) as trainer:
        assert [policy.net.hidden for policy in trainer.policies.values()] == [(8,)]
    assert main(["train", SPREAD, "--start-from", str(tmp_path), "--print-config"]) == 0
    assert tomllib.loads(capsys.readouterr().out)["net"]["hidden"] == [8]


def test_a_named_or_stored_choice_called_auto_is_kept(tmp_path, monkeypatch):
    recipe = marl.KLENT.recipe
    monkeypatch.setattr(marl.KLENT, "recipe", lambda *both: recipe(*both) | {"normalise": "never"})
    assert chosen(marl.KLENT(), net=marl.Net(hidden=(8,))).net.normalise == "never"
    assert chosen(marl.KLENT(), net=marl.Net(normalise="auto")).net.normalise == "auto"
    marl.Trainer(SPREAD, out=tmp_path, **SMALL).close()
    with marl.Trainer(SPREAD, marl.KLENT(), start_from=tmp_path) as trainer:
        assert [policy.net.normalise for policy in trainer.policies.values()] == ["auto"]


def test_a_subclass_sees_numbers_and_keeps_its_own_defaults():
    class Mine(marl.PPO):
        epochs = 3

        def rewards(self, policy, batch):
            return batch["reward"] * (1 - self.gamma) / self.batch_size

    with marl.Trainer(SPREAD, Mine(), steps=100, device="cpu") as trainer:
        assert all(map(math.isfinite, trainer.train().values()))
    plain = marl.Trainer(SPREAD, marl.PPO(epochs=3), steps=100, device="cpu")
    plain.close()
    assert all(getattr(trainer.algo, name) == getattr(plain.algo, name) for name in hints(Mine))


@pytest.mark.parametrize(("kind", "left"), [(marl.PPO, "gamma"), (marl.DQN, "epsilon")])
def test_a_recipe_that_leaves_a_setting_open_is_told_which(kind, left):
    class Mine(kind):
        def recipe(self, task):
            return {"lr": 1e-3}

    with pytest.raises(marl.SettingsError, match=rf"Mine.recipe\(\) gives no value for .*{left}"):
        chosen(Mine())
