"""Each argument of a resume takes effect or is refused, and config.toml stays true."""

import shutil
import tomllib

import pytest
import torch
from gymnasium import spaces

import marl
from tests.training.envs import Arena
from tests.training.runs import QUICK, SMALL, weights

pytestmark = pytest.mark.filterwarnings("ignore:the running episodes", "ignore:summed rewards")
PLAIN = SMALL | {"fused": False}


def network(seed=0, net=SMALL["net"]):
    return marl.Policy(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), net, seed=seed)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    opponents = {"main": {"old": network()}}
    runs = {
        "League": (marl.League, QUICK, {"main_exploiters": 1, "opponents": opponents}),
        "Trainer": (marl.Trainer, QUICK, {"policies": {"blue": marl.Random()}}),
        "DQN": (marl.Trainer, marl.DQN(batch_size=32, warmup=0, dueling=False), {}),
        "team": (marl.Trainer, marl.PPO(batch_size=32, epochs=1, critic="team"), {}),
    }
    for name, (kind, algo, options) in runs.items():
        with kind(Arena, algo, out=root / name, **PLAIN, **options) as trainer:
            trainer.train(64)
    return root


@pytest.fixture
def resume(originals, tmp_path):
    def resume(name, **arguments):
        shutil.copytree(originals / name, tmp_path, dirs_exist_ok=True)
        return (marl.League if name == "League" else marl.Trainer).resume(tmp_path, **arguments)

    return resume


def config(out):
    return tomllib.loads((out / "config.toml").read_text())


@pytest.mark.parametrize(
    ("run", "arguments", "cause"),
    [
        ("League", {"net": marl.Net(hidden=(32,))}, r"'main', which has hidden=.8,., not .32,."),
        ("Trainer", {"net": {"red": marl.Net(hidden=(8,), frames=2)}}, "frames=1, not 2"),
        ("Trainer", {"net": marl.Net(hidden=(8,), encoder=torch.nn.Identity)}, "encoder=None"),
        ("Trainer", {"algo": marl.DQN()}, "head"),
        ("DQN", {"algo": marl.DQN(dueling=True)}, "'dueling_q' head"),
        ("Trainer", {"policies": {"red": marl.Random()}}, "cannot replace 'red'"),
        ("Trainer", {"policies": {"red": network().frozen()}}, "cannot replace 'red'"),
        ("Trainer", {"policies": {"red": network(net=marl.Net())}}, "hidden"),
        ("League", {"symmetric": False}, "cannot change symmetric"),
        ("League", {"main_exploiters": 0}, "at least 1"),
        ("League", {"teams": {"red_0": "a", "*": "b"}}, r"\['a', 'b'\].*\['red', 'blue'\]"),
    ],
)
def test_what_cannot_take_effect_is_refused(resume, originals, tmp_path, run, arguments, cause):
    with pytest.raises(marl.SettingsError, match=cause):
        resume(run, **arguments)
    assert config(tmp_path) == config(originals / run)


@pytest.mark.parametrize(
    ("run", "algo"),
    [
        ("Trainer", marl.A2C(batch_size=32, lr=0.02)),
        ("Trainer", marl.PPO(batch_size=32, lr=0.02, critic="team")),
        ("team", marl.PPO(batch_size=32, lr=0.02)),
        (
            "DQN",
            marl.DQN(
                batch_size=32, minibatch_size=8, replay_size=40, lr=0.02, warmup=0, dueling=False
            ),
        ),
    ],
)
def test_another_algorithm_with_the_same_head_carries_on(resume, originals, run, algo):
    with resume(run, algo=algo) as trainer:
        assert weights(trainer.policies) == weights(marl.load(originals / run))
        assert trainer.train(64)["policy/red/learning_rate"] == 0.02


def test_new_policies_learners_and_players_take_effect(resume, tmp_path):
    net, bot = {"wide": marl.Net(hidden=(16,))}, marl.Scripted(lambda obs, info: 0)
    with resume("Trainer", assign={"red_1": "wide"}, net=net, policies={"blue": bot}) as trainer:
        trainer.train(64)
    assert trainer.policies["blue"] is bot
    assert {name: p.net.hidden for name, p in marl.load(tmp_path).items()} == {
        "red": (8,),
        "wide": (16,),
    }
    shutil.rmtree(tmp_path)
    with resume("League", mains=2, symmetric=True, net=SMALL["net"]) as league:
        assert "policy/main2/rows" in league.train(64)


def test_a_network_that_is_passed_over_is_named(resume, tmp_path):
    with pytest.warns(UserWarning, match="keeps the stored network 'red'"):
        resume("Trainer", policies={"red": network(5)}).close()
    shutil.rmtree(tmp_path)
    with pytest.warns(UserWarning, match="keeps the stored network 'old'"):
        resume("League", opponents={"main": {"old": network(5)}}).close()


def test_values_given_beside_a_function_take_effect(tmp_path):
    def extra_loss(policy, batch, outputs):
        return outputs.logits[:, 0] * 0

    def make(hook, lives):
        return Arena(lives)

    algo = marl.PPO(batch_size=16, lr=0.01, extra_loss=extra_loss)
    env_args = {"hook": extra_loss, "lives": {"red_0": 4}}
    marl.Trainer(make, algo, env_args=env_args, out=tmp_path, **PLAIN).close()
    env_args |= {"lives": {"red_0": 2}}
    again = {"env": make, "env_args": env_args, "algo": marl.PPO(lr=0.02, extra_loss=extra_loss)}
    with marl.Trainer.resume(tmp_path, **again) as trainer:
        metrics = trainer.train(1)
    assert (metrics["policy/red/learning_rate"], metrics["policy/red/life_length"]) == (0.02, 2)
    assert metrics["steps"] == 16


def test_a_function_that_is_given_again_leaves_the_settings_beside_it(tmp_path):
    def draw(rng):
        return 0.5

    explores = marl.EpsilonGreedy(draw, per="episode", evaluation=0.25)
    marl.Trainer(Arena, marl.DQN(exploration=explores), out=tmp_path, **PLAIN).close()
    again = marl.DQN(exploration=marl.EpsilonGreedy(draw))
    with marl.Trainer.resume(tmp_path, algo=again) as trainer:
        assert trainer.algo.exploration == explores


def test_an_env_argument_that_is_given_again_keeps_its_type(tmp_path):
    def make(seen):
        assert isinstance(seen, spaces.Dict)
        return Arena()

    arguments = {"env": make, "env_args": {"seen": spaces.Dict({"a": spaces.Discrete(2)})}}
    marl.Trainer(algo=QUICK, out=tmp_path, **arguments, **PLAIN).close()
    with marl.Trainer.resume(tmp_path, **arguments) as trainer:
        assert trainer.train(1)["update"] == 1


def test_plain_env_arguments_are_replaced_whole(tmp_path):
    marl.Trainer(Arena, QUICK, env_args={"lives": {"red_0": 4}}, out=tmp_path, **PLAIN).close()
    with marl.Trainer.resume(tmp_path, env_args={}) as trainer:
        trainer.train(1)
    assert not tomllib.loads((tmp_path / "config.toml").read_text()).get("env_args")
