import gc
import math
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.test.example_envs import generated_agents_parallel_v0

import marl
from marl.testing import Timeline
from tests.named import a2c, ppo
from tests.training.envs import Arena
from tests.training.runs import QUICK, SMALL, logged, updates, weights
from tests.worlds.envs import Colony


def trainer_of(lives=None, algo=QUICK, **options):
    env_args = options.pop("env_args", {}) | ({"lives": lives} if lives else {})
    return marl.Trainer(Arena, algo, env_args=env_args, **SMALL | options)


def network(size=2, **options):
    return marl.Policy(spaces.Box(-1, 1, (size,)), spaces.Discrete(3), SMALL["net"], **options)


def test_policies_are_named_by_prefix_and_exist_from_construction():
    lives = {"red_0": 2, "red_1": 2, "big_blue_7": 2, "solo": 2, 5: 2, (1, 2): 2}
    with trainer_of(lives) as trainer:
        assert list(trainer.policies) == ["red", "big_blue", "agent"]
        assert all(isinstance(policy, torch.nn.Module) for policy in trainer.policies.values())
        assert trainer.steps == 0


def test_a_prefix_met_with_other_spaces_gets_a_variant():
    with trainer_of(env_args={"sizes": {"red_1": 5}}) as trainer:
        sizes = {name: p.observation_space.shape for name, p in trainer.policies.items()}
        (variant,) = sizes.keys() - {"red", "blue"}
        assert variant.startswith("red-")
        assert sizes == {"red": (2,), variant: (5,), "blue": (2,)}
        assert trainer.train(1)[f"policy/{variant}/rows"] > 0


@pytest.mark.parametrize("assign", [lambda agent: "all", {"*": "all"}])
def test_assign_shares_a_policy(assign):
    with trainer_of(assign=assign) as trainer:
        assert list(trainer.policies) == ["all"]


def test_an_assigned_policy_that_does_not_fit_is_an_error_naming_both_spaces():
    with pytest.raises(marl.SettingsError, match=r"(?s)'red_1'.*\(5,\).*'all'.*\(2,\)"):
        trainer_of(assign={"*": "all"}, env_args={"sizes": {"red_1": 5}})


def test_among_endless_prefixes_newcomers_join_a_learner_with_their_spaces():
    lives = {f"kind{number}_0": 3 for number in range(20)}
    with pytest.warns(UserWarning, match="max_policies=1"):
        trainer = trainer_of(lives, ppo(batch_size=4), max_policies=1, num_envs=1)
    with trainer:
        assert list(trainer.policies) == ["kind0"]
        assert trainer.train(1)["policy/kind0/births"] == 20


def test_beyond_max_policies_agents_share_a_policy_with_one_warning():
    lives = {"a_0": 3, "b_0": 3, "c_0": 3, "d_0": 3}
    with pytest.warns(UserWarning, match="max_policies=2") as caught:
        with trainer_of(lives, max_policies=2) as trainer:
            trainer.train(100)
        assert list(trainer.policies) == ["a", "b"]
    assert len(caught) == 1
    with pytest.raises(marl.SettingsError, match="max_policies=2"):
        trainer_of(lives, max_policies=2, assign=lambda agent: agent)


def test_only_networks_that_are_not_frozen_train_and_count_as_steps():
    lives = dict.fromkeys(["own_0", "ice_0", "bot_0", "dice_0", "new_0"], 4)
    own, actions = network(), []
    given = {"own": own, "ice": network(seed=1).frozen(), "dice": marl.Random()}
    given["bot"] = marl.Scripted(lambda obs, info: 2)
    before = {name: weights({name: policy}) for name, policy in given.items()}
    with trainer_of(lives, policies=given, env_args={"actions": actions}) as trainer:
        trainer.train(1)
        assert trainer.policies["own"] is own
        assert trainer.steps == sum(agent in ("own_0", "new_0") for agent, _ in actions) == 32
    assert weights({"own": own}) != before["own"]
    assert weights({"ice": given["ice"]}) == before["ice"]
    assert {action for agent, action in actions if agent == "bot_0"} == {2}
    assert "new" not in given


def test_metrics_match_hand_worked_numbers():
    # Two worlds play one episode each: red decides 3 + 5 times, and the bot earns 4 * 2.
    actions, algo = [], ppo(batch_size=16)
    bot = {"blue": marl.Scripted(lambda obs, info: 2)}
    with trainer_of(algo=algo, policies=bot, env_args={"actions": actions}) as trainer:
        metrics = trainer.train(1)
    red = sum(action for agent, action in actions if agent != "blue_0")
    expected = {"steps": 16, "update": 1, "episodes": 2, "episode_length": 5}
    expected |= {"episode_return": red / 2 + 8, "policy/red/return": red / 4}
    expected |= {f"policy/red/{count}": 4 for count in ("births", "lives", "deaths", "life_length")}
    assert {key: metrics[key] for key in expected} == expected


def test_algo_and_net_may_differ_by_policy():
    algo = {"red": QUICK, "*": marl.DQN(batch_size=32, minibatch_size=8, warmup=0)}
    net = {"red": marl.Net(hidden=(5,)), "blue": marl.Net(hidden=(7,), recurrent="gru")}
    with trainer_of(algo=algo, net=net) as trainer:
        metrics = trainer.train(100)
        assert {name: policy.net for name, policy in trainer.policies.items()} == net
    assert {"policy/red/approx_kl", "policy/blue/td_loss"} <= metrics.keys()
    assert not {"policy/blue/approx_kl", "policy/red/td_loss"} & metrics.keys()


def test_train_adds_at_least_that_many_steps_and_calls_back_after_each_update():
    seen = []
    with trainer_of() as trainer:
        last = trainer.train(100, callback=lambda t, metrics: seen.append((t.steps, metrics)))
        assert [metrics["update"] for _, metrics in seen] == list(range(1, len(seen) + 1))
        assert all(steps == metrics["steps"] for steps, metrics in seen)
        assert seen[-2][0] < 100 <= trainer.steps
        assert last == seen[-1][1] == trainer.train(0)
        assert trainer.train("0.1k")["steps"] >= last["steps"] + 100


@pytest.mark.parametrize(("verdict", "count"), [(False, 1), (np.False_, 1), (0, 3), (None, 3)])
def test_only_false_stops_training(verdict, count):
    with trainer_of({"red_0": 4}) as trainer:
        assert trainer.train(96, lambda *_: verdict)["update"] == count


def test_train_without_a_number_goes_to_the_target():
    with trainer_of({"red_0": 4}, steps=96) as trainer:
        trainer.train(callback=lambda *_: False)
        assert (trainer.steps, trainer.target) == (32, 96)
        assert trainer.train()["steps"] == 96


@pytest.mark.parametrize(("budget", "end"), [({"steps": 96}, 96), ({}, 32)])
def test_train_after_a_finished_call_goes_to_the_end_of_a_given_budget(budget, end):
    with trainer_of({"red_0": 4}, **budget) as trainer:
        trainer.train(32)
        assert trainer.train()["steps"] == end


def test_an_error_in_the_callback_leaves_the_trainer_usable():
    with trainer_of() as trainer:
        with pytest.raises(ZeroDivisionError):
            trainer.train(500, lambda *_: 1 / 0)
        assert trainer.train(1)["update"] == 2
        with pytest.raises(marl.MarlError, match="return False"):
            trainer.train(500, lambda trainer, _: trainer.close())


def test_schedules_count_absolute_decisions(tmp_path):
    algo = ppo(batch_size=32, epochs=1, lr=marl.Linear(0.004, 0.0, 128))
    with trainer_of({"red_0": 4}, algo, out=tmp_path) as trainer:
        trainer.train(64)
        trainer.train(128)
    rates = [line["policy/red/learning_rate"] for line in logged(tmp_path)]
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001, 0, 0])


def test_policies_outlive_the_trainer_and_have_learned():
    with trainer_of({"red_0": 1}, ppo(batch_size=64, lr=0.02), num_envs=16) as trainer:
        trainer.train(1000)
    assert trainer.policies["red"].probabilities(np.zeros(2))[2] > 0.9
    assert marl.Player(trainer.policies, greedy=True).act({"red_9": np.zeros(2)}, {}) == {
        "red_9": 2
    }
    with pytest.raises(marl.MarlError, match="closed"):
        trainer.train(1)


@pytest.mark.filterwarnings("ignore:policies has")
def test_a_policy_with_no_rows_is_left_alone():
    idle = network()
    before = weights({"idle": idle})
    with trainer_of(policies={"idle": idle}) as trainer:
        metrics = trainer.train(100)
    assert metrics["policy/idle/rows"] == 0
    assert all(map(math.isfinite, metrics.values()))
    assert weights({"idle": idle}) == before


def test_an_endless_env_that_invents_spaces_trains():
    env = generated_agents_parallel_v0.parallel_env
    with marl.Trainer(env, ppo(batch_size=256, epochs=1), **SMALL) as trainer:
        first = len(trainer.policies)
        metrics = trainer.train(3000)
        assert len(trainer.policies) > first
    assert all(map(math.isfinite, metrics.values()))


def test_a_tick_cap_ends_an_endless_episode():
    with trainer_of({"red_0": math.inf}, max_ticks=4) as trainer:
        metrics = trainer.train(1)
    assert (metrics["episode_length"], metrics["policy/red/deaths"]) == (4, 0)


class Stream(Arena):
    """Fifty agents a tick, each with an id of its own."""

    def reset(self, seed=None, options=None):
        self.rng, self.now, self.first = np.random.default_rng(seed), 0, seed
        self.agents = self.newborn()
        return self.look(self.agents), {}

    def newborn(self):
        return [f"fly_{self.first + 50 * self.now + n}" for n in range(50)]

    def look(self, agents):
        return dict.fromkeys(agents, np.zeros(2, np.float32))

    def step(self, actions):
        self.now += 1
        self.agents = self.newborn() if self.now < 100 else []
        dead = dict.fromkeys(actions, True) | dict.fromkeys(self.agents, False)
        return self.look(dead), dict.fromkeys(dead, 1.0), dead, dict.fromkeys(dead, False), {}


def test_memory_does_not_grow_with_the_ids_that_pass_through(tmp_path):
    def held():
        gc.collect()
        return sys.getallocatedblocks()

    algo = a2c(batch_size=2000)
    with marl.Trainer(Stream, algo, out=tmp_path, **SMALL) as trainer:
        trainer.train(10_000)
        before = held()
        trainer.train(100_000)
        assert held() - before < 2000
        assert len(trainer._loop.lives.controller) < 1000


@pytest.mark.filterwarnings("ignore:.*plays randomly")
def test_results_depend_on_the_seed_but_not_on_workers():
    def run(workers, seed=0):
        options = SMALL | {"num_envs": 8, "workers": workers, "seed": seed}
        with marl.Trainer(Colony, ppo(batch_size=128, epochs=1), **options) as trainer:
            return updates(trainer, 4)["steps"], weights(trainer.policies)

    assert run(0) == run(1) == run(2) != run(0, seed=1)


def test_the_callers_threads_signals_and_random_streams_are_left_alone():
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return torch.get_num_threads(), handlers, streams

    before = state()
    with trainer_of(threads=2) as trainer:
        trainer.train(1)
    assert state() == before


def test_training_works_outside_the_main_thread():
    with trainer_of() as trainer:
        thread = threading.Thread(target=trainer.train, args=(1,))
        thread.start()
        thread.join()
        assert trainer.steps >= 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_env": 4}, "did you mean 'num_envs'"),
        ({"polices": {}}, "did you mean 'policies'"),
        ({"algo": marl.PPO}, r"such as marl.PPO\(\)"),
        ({"algo": {"red": QUICK}}, "no entry for the trainable policy 'blue'"),
        ({"net": (64, 64)}, r"such as marl.Net\(\)"),
        ({"policies": {"red": 3}}, "red"),
        ({"policies": dict.fromkeys(["red", "blue"], network())}, "given twice"),
        ({"policies": {"red": network(head="q")}}, "PPO cannot train 'red'"),
        ({"assign": "red"}, "assign must be"),
        ({"ranks": 3}, "raise num_envs"),
        ({"device": "cuda:99"}, "GPU 99"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_folder(tmp_path, options, message):
    with pytest.raises(marl.SettingsError, match=message):
        trainer_of(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_bad_calls_are_refused():
    with trainer_of() as trainer:
        with pytest.raises(marl.SettingsError, match="steps must be a whole number"):
            trainer.train(-1)
        with pytest.raises(marl.SettingsError, match="callback must be a function"):
            trainer.train(1, callback="stop")
        with pytest.raises(marl.SettingsError, match="out="):
            trainer.save()
        assert trainer.steps == 0


def test_a_trainer_with_nothing_to_train_says_so(monkeypatch):
    monkeypatch.setattr("marl.sampling.rollout_loop._PATIENCE", 50)
    bots = {"red": marl.Random(), "blue": marl.Random()}
    with trainer_of(policies=bots) as trainer, pytest.raises(marl.EnvError, match="trainable"):
        trainer.train(1)


@pytest.mark.parametrize(
    "options",
    [
        {"policies": {"blu": marl.Random()}},
        {"policies": {"blu": network()}},
        {"net": {"blu": marl.Net(recurrent="gru"), "*": SMALL["net"]}},
    ],
)
def test_a_name_that_no_agent_uses_gets_one_warning(options):
    with trainer_of(**options) as trainer, pytest.warns(UserWarning, match="'blu'") as caught:
        trainer.train(100)
    assert len(caught) == 1 and "['red', 'blue']" in str(caught[0].message)


def test_having_nobody_to_train_gets_a_warning_long_before_the_error(monkeypatch):
    monkeypatch.setattr("marl.sampling.rollout_loop._PATIENCE", 600)
    trainer = trainer_of(policies={"red": marl.Random(), "blue": marl.Random()})
    with pytest.warns(UserWarning, match="in 500 ticks"), pytest.raises(marl.EnvError):
        trainer.train(1)


def test_an_assign_pattern_that_matches_nobody_is_reported():
    env = Timeline("red_0 starts, the episode ends at 4")
    with (
        marl.Trainer(env, ppo(batch_size=8), assign={"rde_*": "ours"}) as trainer,
        pytest.warns(UserWarning, match=r"assign has \['ours'\].*in use are \['red'\]"),
    ):
        trainer.train(1)
