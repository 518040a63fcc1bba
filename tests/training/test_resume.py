import os
import signal
import warnings
from functools import partial

import pytest
import torch
from gymnasium import spaces

import marl
from tests.training.envs import Arena, noted_seeds
from tests.training.runs import (
    QUICK,
    SMALL,
    assert_each_step_once,
    logged,
    outcome_of,
    repeatable,
    updates,
    weights,
)
from tests.worlds.envs import Counter

SKIRMISH = {"env": "churn/skirmish-v0", "env_args": {"units": 2, "max_cycles": 14}}
ECOSYSTEM = {"env": "churn/ecosystem-v0", "env_args": {"size": 8, "max_cycles": 20}}
KUHN = {"env": "churn/kuhn-v0"}
PPO = marl.PPO(
    batch_size=48, minibatch_size=24, epochs=2, optimiser="muon", lr=marl.Linear(1e-2, 1e-3, 500)
)
TEAM = marl.PPO(batch_size=48, epochs=1, critic="team", critic_state=True, own_credit=1.0)
REMEMBERING = marl.Net(hidden=(8,), recurrent="lstm", memory_size=8, frames=2, previous_action=True)
DQN = {"batch_size": 32, "minibatch_size": 16, "warmup": 64, "replay_size": 200, "target_every": 7}
LEAGUE = {"capacity": 2, "snapshot_every": 90, "num_envs": 4}
EXPLOITERS = {"main_exploiters": 1, "exploiter_timeout": 60, "payoff_games": 2}

EXACT = {
    "ppo": (marl.Trainer, ECOSYSTEM | {"algo": PPO}),
    "recurrent ppo with a team critic": (
        marl.Trainer,
        SKIRMISH | {"algo": TEAM, "net": REMEMBERING},
    ),
    "ppo with a reference": (
        marl.Trainer,
        KUHN | {"algo": marl.PPO.regularised(9000, batch_size=32)},
    ),
    "a2c": (marl.Trainer, SKIRMISH | {"algo": marl.A2C(batch_size=32)}),
    "a2c in a worker": (
        marl.Trainer,
        {"env": Counter, "algo": marl.A2C(batch_size=9), "workers": 1},
    ),
    "dqn": (marl.Trainer, SKIRMISH | {"algo": marl.DQN(**DQN)}),
    "klent with openings": (
        marl.League,
        LEAGUE | {"env": "fast/tictactoe-v3", "algo": marl.KLENT(batch_size=48, opening_moves=4)},
    ),
    "qmix": (marl.Trainer, ECOSYSTEM | {"algo": marl.QMIX(**DQN), "teams": {"*": "all"}}),
    "recurrent vdn league": (
        marl.League,
        SKIRMISH | LEAGUE | {"algo": marl.VDN(**DQN), "net": REMEMBERING},
    ),
    "league": (marl.League, SKIRMISH | LEAGUE | {"algo": PPO}),
    "recurrent league": (marl.League, SKIRMISH | LEAGUE | {"algo": TEAM, "net": REMEMBERING}),
    "league with exploiters": (marl.League, KUHN | LEAGUE | EXPLOITERS | {"algo": PPO}),
}


def carry_on(kind, out, count):
    warnings.simplefilter("error", UserWarning)
    with kind.resume(out) as trainer:
        updates(trainer, count)
        return outcome_of(trainer)


@pytest.mark.parametrize("case", EXACT)
def test_ten_updates_equal_five_a_new_process_and_five_more(case, tmp_path, processes):
    kind, options = EXACT[case]
    whole, parted = tmp_path / "whole", tmp_path / "parted"
    with kind(out=whole, **SMALL | options) as trainer:
        updates(trainer, 10)
        expected = outcome_of(trainer)
    with kind(out=parted, **SMALL | options) as trainer:
        updates(trainer, 5)
        assert weights(trainer.policies) != expected["weights"]
    assert processes.run(partial(carry_on, kind, parted, 5)).result() == expected
    assert repeatable(parted) == repeatable(whole)
    assert_each_step_once(parted)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resume_from_step_0_or_from_the_middle_of_a_batch_is_exact(tmp_path):
    ticks = []

    def interrupt():
        ticks.append(None)
        if len(ticks) == 13:
            os.kill(os.getpid(), signal.SIGINT)

    with marl.Trainer(Counter, QUICK, **SMALL) as trainer:
        trainer.train(200)
        expected = outcome_of(trainer)
    env_args = {"on_step": interrupt}
    marl.Trainer(Counter, QUICK, env_args=env_args, out=tmp_path, **SMALL).close()
    with marl.Trainer.resume(tmp_path, env_args=env_args) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.train(200)
        assert trainer._loop.closed > 0
    # The same env under another spelling.
    with marl.Trainer.resume(tmp_path, env=Counter, env_args=env_args) as trainer:
        trainer.train()
        assert outcome_of(trainer) == expected


@pytest.mark.parametrize("save_replay", [True, False])
def test_dqn_keeps_its_replay_unless_told_not_to(tmp_path, save_replay):
    with marl.Trainer(
        Counter, marl.DQN(**DQN, save_replay=save_replay), out=tmp_path, **SMALL
    ) as t:
        assert "policy/adder/td_loss" in updates(t, 3)
    with marl.Trainer.resume(tmp_path) as trainer:
        # Without its replay it has to warm up again.
        assert ("policy/adder/td_loss" in trainer.train(1)) == save_replay
        assert "policy/adder/td_loss" in trainer.train(1)


@pytest.mark.parametrize("algo", [QUICK, marl.PPO(batch_size=32, critic="team"), marl.DQN(**DQN)])
def test_other_envs_restart_say_so_and_reuse_no_seed(tmp_path, algo):
    out, env_args = tmp_path / "run", {"notes": str(tmp_path)}
    with marl.Trainer(Arena, algo, env_args=env_args, out=out, **SMALL) as trainer:
        trainer.train(100)
    for num_envs in (2, 5, 1):
        before, seeds = outcome_of(trainer), len(noted_seeds(tmp_path))
        with pytest.warns(UserWarning, match="episodes of .*Arena restart"):
            trainer = marl.Trainer.resume(out, num_envs=num_envs)
        with trainer:
            assert outcome_of(trainer) == before
            trainer.train(100)
        assert len(noted_seeds(tmp_path)) > seeds
    assert len(set(noted_seeds(tmp_path))) == len(noted_seeds(tmp_path))
    assert_each_step_once(out)


def test_a_native_env_restarts_if_its_settings_change(tmp_path):
    with marl.Trainer(**SKIRMISH, algo=QUICK, out=tmp_path, **SMALL) as trainer:
        trainer.train(1)
    for change in ({"num_envs": 3}, {"env_args": {"units": 3}}):
        with (
            pytest.warns(UserWarning, match="restart"),
            marl.Trainer.resume(tmp_path, **change) as t,
        ):
            t.train(1)


def test_infos_that_cannot_be_stored_only_cost_the_running_episodes(tmp_path):
    class Chatty(Counter):
        def info(self, world, slot):
            return {"handle": object()}

    bot = {"bot": marl.Scripted(lambda obs, info: 10)}
    objects = {"env": Chatty, "policies": bot, "assign": {"adder_0": "bot"}}
    with (
        pytest.warns(UserWarning, match="will restart.*object cannot be stored"),
        marl.Trainer(algo=QUICK, out=tmp_path, **objects, **SMALL) as trainer,
    ):
        trainer.train(1)
    with pytest.warns(UserWarning, match="restart"), marl.Trainer.resume(tmp_path, **objects) as t:
        assert outcome_of(t) == outcome_of(trainer)


def test_resume_heads_for_the_original_target_unless_given_another(tmp_path):
    with marl.Trainer(Counter, QUICK, out=tmp_path, **SMALL) as trainer:
        trainer.train(200, lambda *_: False)
    with marl.Trainer.resume(tmp_path) as trainer:
        assert 200 <= trainer.train()["steps"] < 240
    with marl.Trainer.resume(tmp_path, steps=300) as trainer:
        trainer.train(callback=lambda *_: False)
    with marl.Trainer.resume(tmp_path) as trainer:
        assert 300 <= trainer.train()["steps"] < 340


encoder = lambda space: torch.nn.Linear(2, 6)  # noqa: E731  No import leads to a lambda.


@pytest.mark.filterwarnings("ignore:the running episodes")
def test_resume_names_what_is_missing_and_takes_only_that_from_what_is_given(tmp_path):
    def extra_loss(policy, batch, outputs):
        calls.append(len(batch))
        return outputs.logits[:, 0] * 0

    calls = []
    objects = {
        "env": lambda lives: Arena(lives),
        "assign": lambda agent: agent.split("_")[0],
        "policies": {"blue": marl.Scripted(lambda obs, info: 0)},
    }
    with marl.Trainer(
        algo=marl.PPO(batch_size=16, lr=0.0123, extra_loss=extra_loss),
        net=marl.Net(hidden=(5,), encoder=encoder),
        env_args={"lives": {"red_0": 4, "blue_0": 4}},
        num_envs=2,
        out=tmp_path,
        **objects,
    ) as trainer:
        trainer.train(1)
    with pytest.raises(marl.SettingsError) as error:
        marl.Trainer.resume(tmp_path)
    for part in ("env=", "assign=", "algo= with extra_loss", "net= with encoder", "['blue']"):
        assert part in str(error.value)
    with pytest.raises(marl.SettingsError, match=r"again: algo= with extra_loss$"):
        marl.Trainer.resume(tmp_path, algo=marl.PPO(), net=marl.Net(encoder=encoder), **objects)

    calls.clear()
    objects |= {"algo": marl.PPO(extra_loss=extra_loss), "net": marl.Net(encoder=encoder)}
    with marl.Trainer.resume(tmp_path, **objects) as resumed:
        assert outcome_of(resumed) == outcome_of(trainer)
        metrics = resumed.train(1)
    assert (metrics["steps"], metrics["policy/red/learning_rate"]) == (32, 0.0123)
    assert calls


@pytest.mark.filterwarnings("ignore:the running episodes")
def test_given_networks_are_stored_and_one_passed_again_only_lends_its_encoder(tmp_path):
    def network(net):
        return marl.Policy(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), net)

    own = marl.Net(encoder=encoder)
    given = {"red": network(own), "blue": network(marl.Net()).frozen(), "green": marl.Random()}
    with marl.Trainer(Arena, QUICK, policies=given, out=tmp_path, **SMALL) as trainer:
        trainer.train(1)
    with pytest.raises(marl.SettingsError, match="'red' has its own encoder"):
        marl.Trainer.resume(tmp_path)
    with marl.Trainer.resume(tmp_path, policies={"red": network(own)}) as resumed:
        assert outcome_of(resumed) == outcome_of(trainer)
        assert isinstance(resumed.policies["green"], marl.Random)
        assert "policy/blue/rows" not in resumed.train(1)


def test_a_bot_with_memory_plays_on_after_an_exact_resume(tmp_path):
    def make(agent, rng):
        agents.append(agent)
        return lambda obs, info: 10

    agents, bot = [], {"bot": marl.Scripted.per_life(make)}
    options = SMALL | {"policies": bot, "assign": {"adder_1": "bot"}}
    with marl.Trainer(Counter, marl.A2C(batch_size=2), out=tmp_path, **options) as trainer:
        trainer.train(1)
    agents.clear()
    with marl.Trainer.resume(tmp_path, policies=bot) as trainer:
        trainer.train(1)
    assert agents == ["adder_1"] * 2


def test_changed_settings_stay_changed(tmp_path):
    marl.Trainer(Counter, QUICK, out=tmp_path, **SMALL).close()
    with pytest.warns(UserWarning, match="restart"):
        trainer = marl.Trainer.resume(tmp_path, algo=marl.PPO(batch_size=32, lr=0.02))
    with trainer:
        trainer.train(1)
    with marl.Trainer.resume(tmp_path) as trainer:
        trainer.train(1)
    assert [line["policy/adder/learning_rate"] for line in logged(tmp_path)] == [0.02, 0.02]


def test_mistakes_in_a_resume_are_named(tmp_path):
    marl.Trainer(Counter, QUICK, out=tmp_path, **SMALL).close()
    with pytest.raises(marl.SettingsError, match=r"marl\.Trainer\.resume"):
        marl.League.resume(tmp_path)
    with pytest.raises(marl.SettingsError, match="did you mean 'ranks'"):
        marl.Trainer.resume(tmp_path, rank=2)
    marl.Trainer.resume(tmp_path).close()
