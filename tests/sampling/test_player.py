"""Policies in the user's own loop."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import marl
from marl.testing import Timeline
from tests.policies.helpers import Noise, collect, masked_noise, policy_for

OBS = np.zeros(5, np.float32)


def play(env, player, seed):
    """(agent, action) of each decision of one episode."""
    (obs, infos), rewards, ended, taken = env.reset(seed=seed), {}, [], []
    while env.agents:
        actions = player.act(obs, infos, rewards, ended)
        taken += actions.items()
        obs, rewards, terminated, truncated, infos = env.step(actions)
        ended = [agent for agent in terminated if terminated[agent] or truncated[agent]]
    return taken


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_it_acts_as_the_sampler_does(recurrent):
    env = Timeline(
        "a dies at 3, a returns at 4, b waits from 2 to 4, c is born at 1, there are extra keys, "
        "masks are in infos, the episode is truncated at 14"
    )
    inputs = {"frames": 2, "previous_action": True, "previous_reward": True, "info_keys": ("tick",)}
    policy = policy_for(env, "q", recurrent=recurrent, **inputs)
    (batch,) = collect(env, policy, 2 * env.decisions, num_envs=1)
    player = marl.Player({"main": policy})
    for episode in range(2):
        rows = batch[batch["episode"] == episode]
        tag = int(rows["obs"][0, 0])
        expected = sorted(zip(rows["agent"], rows["action"], strict=True), key=lambda x: x[0])
        assert sorted(play(env(), player, tag), key=lambda x: x[0]) == expected
        player.reset()
    assert len(set(batch["action"])) > 2


def test_state_is_per_life():
    """With Box actions, a greedy player shows its whole output."""
    policy = policy_for(lambda: Noise(action=Box(-9, 9, (1,))), recurrent="gru")
    player = marl.Player({"main": policy}, greedy=True)
    first, second, third = (player.act({"a": OBS})["a"].item() for _ in range(3))
    assert min(abs(first - second), abs(second - third)) > 1e-3

    def act(agents, **more):
        actions = player.act(dict.fromkeys(agents, OBS), **more)
        return pytest.approx({agent: action.item() for agent, action in actions.items()}, abs=1e-5)

    player.reset()
    assert act("ab") == {"a": first, "b": first}
    assert act("bc") == {"b": second, "c": first}
    assert act("abc", ended={"a": False, "b": True}) == {"a": second, "c": second}
    assert act("abd", ended=["c"]) == {"a": third, "b": first, "d": first}
    assert act("", ended="abd") == {}


def test_it_samples_the_policys_probabilities_by_its_seed():
    policy, info = policy_for(Noise), {"action_mask": np.array([1, 0, 1, 1])}
    crowd, infos = dict.fromkeys(range(2000), OBS), dict.fromkeys(range(2000), info)
    first, again, other = (marl.Player({"a": policy}, seed=s).act(crowd, infos) for s in (0, 0, 1))
    assert first == again != other
    shares = np.bincount(list(first.values())) / len(crowd)
    assert shares == pytest.approx(policy.probabilities(OBS, info), abs=0.04) and not shares[1]


def test_scripts_random_play_and_networks_mix():
    def counter(agent, rng):
        turns = iter(range(99))
        return lambda obs, info: (agent, next(turns))

    policies = {"bot": marl.Scripted.per_life(counter), "net": policy_for(Noise)}
    player = marl.Player(policies | {"any": marl.Random()})
    obs = {"bot_1": "anything", "net_1": OBS, "any_1": None}
    infos = {agent: {"action_mask": np.array([0, 0, 1, 0])} for agent in obs}
    assert player.act(obs, infos) == {"bot_1": ("bot_1", 0), "net_1": 2, "any_1": 2}
    assert player.act(obs, infos)["bot_1"] == ("bot_1", 1)
    assert "bot_1" not in player.act(obs, infos, ended=["bot_1"])
    assert player.act(obs, infos)["bot_1"] == ("bot_1", 0)


def test_random_play_needs_a_mask_or_the_env():
    assert play(masked_noise(), marl.Player({"a": marl.Random()}), 0)
    with pytest.raises(marl.SettingsError, match="env=env"):
        play(Noise(), marl.Player({"a": marl.Random()}), 0)
    env = Noise()
    assert play(env, marl.Player({"a": marl.Random()}, env=env), 0)


def test_it_follows_a_policy_that_is_still_learning():
    policy = policy_for(Noise)
    player = marl.Player({"a": policy}, greedy=True)
    for action in (2, 1):
        policy.network.actor.linears[-1].bias.data[action] = 100 / action
        assert player.act({"a": OBS}) == {"a": action}


@pytest.mark.parametrize("obs", [np.zeros(4), np.full(5, np.nan)])
def test_a_bad_observation_names_the_agent_and_harms_nothing(obs):
    player = marl.Player({"a": policy_for(Noise, recurrent="gru")})
    with pytest.raises(marl.SettingsError, match=r"observation.*'red_1'"):
        player.act({"red_1": obs})
    assert player.act({"red_1": OBS})["red_1"] in range(4)


def test_it_takes_the_untidy_dicts_that_the_sampler_takes():
    policy = marl.Policy(Box(-1, 1, (5,)), Discrete(9))
    player = marl.Player({"main": policy})
    paired = {"observation": OBS, "action_mask": np.arange(9) == 7}
    for _ in range(2):
        obs = {"a": paired, "__common__": {}}
        assert player.act(obs, {}, {"a": None}, ended=None) == {"a": 7}
    assert policy.probabilities(paired)[7] == 1


def test_a_bare_observation_is_refused():
    player = marl.Player({"main": marl.Policy(Box(-1, 1, (5,)), Discrete(2))})
    with pytest.raises(marl.SettingsError, match="dict by agent id"):
        player.act(OBS)


def test_players_and_samplers_see_later_edits_of_a_frozen_policy():
    policy = policy_for(Noise, "q").frozen()
    bias, player = policy.network.actor.linears[-1].bias, marl.Player({"main": policy})
    with marl.Sampler(Noise, {"main": policy}, num_envs=2) as sampler:
        for best in (1, 2):
            bias[best] = 100 * best
            assert player.act({"a": OBS}) == {"a": best}
            assert set(sampler.collect(20)["main"]["action"]) == {best}


def test_a_player_says_that_it_tells_no_actor_of_births():
    class Follower(marl.Random):
        follows_lives = True

    with pytest.warns(UserWarning, match="'main' follows lives"):
        marl.Player({"main": Follower()})
