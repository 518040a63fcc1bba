"""Every supported space trains. The env asserts that each action is legal."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)

import marl
from marl.testing import Timeline
from tests.named import a2c, dqn, ppo
from tests.policies.helpers import (
    FOUR,
    UNIT_BOX,
    Noise,
    assert_close,
    collect,
    policy_for,
    some_of_four,
    weights,
)

IMAGE = Box(0, 255, (32, 36, 3), np.uint8)
ENTITIES = Sequence(Box(-9, 9, (2,)))
OBSERVATIONS = {
    "scalar": Box(-np.inf, np.inf, (), np.float64),
    "grid": Box(-3, 300, (2, 3, 2), np.int16),
    "flags": Box(0, 1, (3,), np.bool_),
    "image": IMAGE,
    "grey image": Box(0, 255, (100, 33), np.uint8),
    "channels first": Box(0, 255, (2, 32, 32), np.uint8),
    "discrete": Discrete(3, start=7),
    "multi-discrete": MultiDiscrete([[2, 3], [4, 1]], start=[[1, -5], [0, 3]]),
    "multi-binary": MultiBinary((2, 2)),
    "sequence": ENTITIES,
    "stacked sequence": Sequence(Dict(kind=Discrete(2), place=Box(0, 9, (2,))), stack=True),
    "nested": Dict(view=IMAGE, rest=Tuple([Discrete(2), Dict(near=ENTITIES, own=UNIT_BOX)])),
}


def two_choices(rng):
    return some_of_four(rng), some_of_four(rng)


def both_legal(action, mask):
    return mask[0][action[0]] and mask[1][action[1]]


ACTIONS = {
    "discrete": (Discrete(4, start=-2), some_of_four, lambda action, mask: mask[action + 2]),
    "box": (Box(np.float32([[0, -100]]), np.float32([[0.1, np.inf]])), None, None),
    "scalar box": (Box(-1, 1, (), np.float64), None, None),
    "whole box": (Box(0, 5, (2,), np.int32), None, None),
    "multi-discrete": (MultiDiscrete([4, 4]), two_choices, both_legal),
    "multi-binary": (
        MultiBinary(3),
        lambda rng: rng.integers(3, size=3, dtype=np.int8),
        lambda action, mask: ((mask == 2) | (mask == action)).all(),
    ),
    "nested": (
        Dict(aim=Box(-1, 1, (2,)), keys=Tuple([FOUR, FOUR])),
        lambda rng: {"aim": None, "keys": two_choices(rng)},
        lambda action, mask: both_legal(action["keys"], mask["keys"]),
    ),
}
SMALL_PPO = ppo(batch_size=24, minibatch_size=12, epochs=1)
SMALL_DQN = dqn(batch_size=24, minibatch_size=12, warmup=0, replay_size=40, replay_ratio=1)


def assert_trains(env, algo, net=None, steps=48, **options):
    """Every weight that a loss depends on moves."""
    with marl.Trainer(env, algo, net=net, num_envs=2, device="cpu", **options) as trainer:
        before = {name: policy.frozen() for name, policy in trainer.policies.items()}
        metrics = trainer.train(steps)
    assert np.isfinite(list(metrics.values())).all()
    for name, old in before.items():
        new = trainer.policies[name]
        assert weights(new).isfinite().all()
        for (key, parameter), first in zip(new.named_parameters(), old.parameters(), strict=True):
            unused = key.startswith("network.critic") and getattr(algo, "critic", "") == "team"
            assert torch.equal(parameter, first) == unused, key
    return trainer.policies


@pytest.mark.parametrize("space", OBSERVATIONS.values(), ids=OBSERVATIONS)
@pytest.mark.parametrize(
    ("algo", "net"),
    [
        (SMALL_PPO, {}),
        (a2c(batch_size=24, critic="team"), {"recurrent": "lstm"}),
        (SMALL_DQN, {"frames": 2}),
    ],
    ids=["ppo", "team", "dqn"],
)
def test_observations(space, algo, net):
    assert_trains(lambda: Noise(obs=space), algo, marl.Net(hidden=(8,), memory_size=4, **net))


@pytest.mark.parametrize("parts", ACTIONS.values(), ids=ACTIONS)
def test_actions(parts):
    def env():
        return Noise(UNIT_BOX, *parts)

    algo = ppo(batch_size=24, epochs=1, kl_coef=0.1)
    policies = assert_trains(env, algo, marl.Net(hidden=(8,), previous_action=True))
    for player in (policies["agent"], policy_for(env), marl.Random()):
        for greedy in (False, True):
            assert marl.evaluate(env, {"a": player}, episodes=2, greedy=greedy).episodes == 2


@pytest.mark.parametrize("where", ["observations", "infos"])
@pytest.mark.parametrize("algo", [SMALL_PPO, SMALL_DQN], ids=["ppo", "dqn"])
def test_masks_hold_and_an_empty_one_allows_everything(where, algo):
    env = Timeline(f"masks are in {where}, a has an empty mask at 1, b dies at 2, b returns at 3")
    policies = assert_trains(env, algo)
    (batch,) = collect(env, policies["agent"], 300, exploration=marl.EpsilonGreedy(1.0))
    assert set(batch["action"][(batch["agent"] == "a") & (batch["t"] == 1)]) == {0, 1, 2, 3}


def test_images_stay_uint8_and_get_a_cnn():
    def env():
        return Noise(obs=IMAGE)

    policy = policy_for(env, frames=2)
    (batch,) = collect(env, policy, 4)
    assert batch["obs"].dtype == batch["past"].dtype == np.uint8
    assert next(m for m in policy.modules() if isinstance(m, torch.nn.Conv2d)).in_channels == 6


def test_discrete_observations_are_one_hot_from_their_start():
    policy = marl.Policy(Tuple([Discrete(3, start=7), MultiDiscrete([2, 2], start=[-1, 4])]), FOUR)
    obs = policy.spaces.obs.pack([(9, [-1, 5])])
    assert policy.network.encoder.encode(obs).tolist() == [[0, 0, 1, 1, 0, 0, 1]]


def test_entities_are_a_set_that_may_be_empty():
    policy = policy_for(lambda: Noise(obs=ENTITIES))
    a, b = np.float32([[1, 2], [-3, 0]])
    sets = [(a, b), (), (b, a), (a,), (a, a)]
    together = policy({"obs": policy.spaces.obs.pack(sets)}).logits
    apart = torch.cat([policy({"obs": policy.spaces.obs.pack([one])}).logits for one in sets])
    assert_close(together, apart)
    assert_close(together[0], together[2])
    assert len(together[1:].round(decimals=4).unique(dim=0)) == 4


def test_what_cannot_be_learned_is_refused_at_the_start():
    with pytest.raises(marl.MarlError, match=r"agent_0.*Text"):
        marl.Trainer(lambda: Noise(obs=Text(5)))
    with pytest.raises(marl.SettingsError, match="DQN needs Discrete actions"):
        marl.Trainer(lambda: Noise(action=UNIT_BOX), marl.DQN())


def test_spaces_met_mid_episode_get_a_policy_of_their_own():
    env = Timeline("a starts, b is born at 2 with other spaces, the episode ends at 5")
    with marl.Trainer(env, SMALL_PPO, num_envs=2) as trainer:
        assert list(trainer.policies) == ["agent"]
        metrics = trainer.train(48)
    _, (name, late) = trainer.policies.items()
    assert late.action_space == Discrete(6) and f"policy/{name}/entropy" in metrics

    with marl.Trainer(env, SMALL_PPO, assign=lambda agent: "all") as trainer:
        named = r"'b'.*Discrete\(6\).*'all'.*Discrete\(4\)"
        with pytest.raises(marl.SettingsError, match=named):
            trainer.train(48)
    with marl.Trainer(env, SMALL_PPO, max_policies=1) as trainer:
        with pytest.warns(UserWarning, match="'b' plays randomly.*max_policies=1"):
            trainer.train(48)
        assert list(trainer.policies) == ["agent"]


def test_a_space_with_no_values_is_refused_at_the_start():
    with pytest.raises(marl.SettingsError, match=r"agent_0.*holds no values"):
        marl.Trainer(lambda: Noise(Box(0, 1, (0,))))
