"""Masks, observations and ids as people write them, from the env to a stored policy."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl.policies.normaliser import InputNormaliser
from marl.policies.serialization import policy_from_tree, policy_to_tree
from marl.runs.migrations import upgrade_policy
from marl.testing import check_env
from tests.named import PLAIN, ppo
from tests.worlds.envs import BOX, THREE, Script, frame, vec
from tests.worlds.play import play

SMALL = {"algo": ppo(batch_size=64, epochs=1), "net": PLAIN, "num_envs": 4}


class Guess(gymnasium.Env):
    """One decision. `draw(rng)` gives an observation and the action that earns 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, draw):
        self.observation_space, self.draw = space, draw

    def reset(self, seed=None, options=None):
        self.obs, self.right = self.draw(np.random.default_rng(seed))
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.right), True, False, {}


def final_score(space, draw, steps, **options):
    env = lambda: Guess(space, draw)  # noqa: E731
    with marl.Trainer(
        env, ppo(batch_size=256), **{"net": PLAIN, "num_envs": 16} | options
    ) as trainer:
        trainer.train(steps)
    return marl.evaluate(env, trainer.policies, greedy=True).mean_return["agent"]


def grid(high):
    return spaces.Box(0, high, (32, 32, 1), np.uint8)


def outputs(policy, picture):
    return policy({"obs": picture[None]}).features.detach()


def test_images_are_divided_by_their_bounds_and_in_format_1_by_255():
    picture = np.random.default_rng(0).integers(2, size=(32, 32, 1), dtype=np.uint8)
    dim, bright = marl.Policy(grid(1), THREE), marl.Policy(grid(255), THREE)
    torch.testing.assert_close(outputs(dim, picture), outputs(bright, picture * 255))
    tree = policy_to_tree(dim)
    assert torch.equal(outputs(policy_from_tree(tree, "", None), picture), outputs(dim, picture))

    del tree["net"]["fields"]["pixel_max"]
    tree["weights"] = {k: v for k, v in tree["weights"].items() if "brightest" not in k}
    upgrade_policy(tree)
    old = policy_from_tree(tree, "", None)
    old.observe_inputs({"obs": picture[None], "t": [0]}, lambda sums: sums)
    for policy in (old, policy_from_tree(policy_to_tree(old), "", None)):
        assert torch.equal(outputs(policy, picture), outputs(bright, picture))


def test_small_numbers_declared_as_a_picture_are_brightened_until_a_bright_value_comes():
    picture = np.random.default_rng(0).integers(2, size=(32, 32, 1), dtype=np.uint8)
    policy, plain = marl.Policy(grid(255), THREE), marl.Policy(grid(255), THREE)
    for seen, gain in ((0, 1), (1, 128), (0, 128), (3, 64), (200, 1), (1, 1)):
        policy.observe_inputs({"obs": picture[None] * np.uint8(seen), "t": [0]}, lambda sums: sums)
        torch.testing.assert_close(
            outputs(policy, picture), outputs(plain, picture * np.uint8(gain))
        )


RANGES = spaces.Box(0, np.inf, (2,))


def sensor(rng):
    """Act if the first reading is near. Nothing in sight counts as far."""
    readings = np.where(rng.random(2) < 0.3, np.inf, rng.choice([100, 101, 103, 104], 2))
    return readings.astype(np.float32), readings[0] < 102


def test_finite_readings_are_learned_beside_infinite_ones():
    assert final_score(RANGES, sensor, 5000) >= 0.95
    assert check_env(lambda: Guess(RANGES, sensor), ticks=20).ok


def test_statistics_are_those_of_the_finite_values():
    values = np.array([[1, np.inf, 5], [3, np.inf, 6], [np.inf, np.inf, 7], [-np.inf, np.inf, 6]])
    normaliser = InputNormaliser(np.ones(3, np.bool_))
    normaliser.observe(values.astype(np.float32), lambda sums: sums)
    assert normaliser.mean.tolist() == pytest.approx([2, 0, 6])
    assert normaliser.variance.tolist() == pytest.approx([1, 0, 0.5])
    assert normaliser(torch.tensor(values).float())[:, 0].tolist() == [-1, 1, 5, -5]


@pytest.mark.parametrize("reading", [-np.inf, np.nan])
def test_values_beyond_the_bounds_are_still_refused(reading):
    with pytest.raises(marl.EnvError, match="NaN or infinity"):
        play(lambda: Guess(RANGES, lambda rng: (vec(reading), 0)), 1)


ITEM = spaces.Dict(observation=RANGES, kind=spaces.Discrete(3, start=1, dtype=np.uint64))


def stacked_items(rng):
    count = rng.integers(3)
    return {"observation": np.full((count, 2), np.inf), "kind": np.ones(count, np.uint64)}, 0


@pytest.mark.parametrize(
    ("space", "draw", "options"),
    [
        (RANGES, sensor, {"net": marl.Net(normalise="never")}),
        (RANGES, sensor, {"net": marl.Net(encoder=lambda: torch.nn.Linear(2, 4))}),
        (
            RANGES,
            sensor,
            {"net": marl.Net(frames=2), "algo": ppo(batch_size=64, critic="team")},
        ),
        (spaces.Discrete(3, start=2, dtype=np.uint64), lambda rng: (np.uint64(4), 0), {}),
        (spaces.Discrete(3, dtype=np.uint16), lambda rng: (2, 0), {"fused": False}),
        (spaces.MultiDiscrete([2, 3], np.uint64), lambda rng: ([1, 2], 0), {}),
        (spaces.Sequence(ITEM, stack=True), stacked_items, {}),
        (spaces.Sequence(ITEM, stack=True), stacked_items, {"net": marl.Net(frames=2)}),
        (
            spaces.Dict(seen=spaces.Sequence(spaces.Tuple([BOX, THREE]), stack=True)),
            lambda rng: ({"seen": (np.ones((2, 2), np.float32), np.array([0, 2]))}, 0),
            {},
        ),
    ],
)
def test_unusual_observations_train_and_play(space, draw, options):
    with marl.Trainer(lambda: Guess(space, draw), **SMALL | options) as trainer:
        trainer.train(128)
    policy = policy_from_tree(policy_to_tree(trainer.policies["agent"]), "", options.get("net"))
    obs, _ = draw(np.random.default_rng(3))
    assert policy.probabilities(obs).sum() == pytest.approx(1)
    assert marl.Player({"agent": policy}).act({"agent_0": obs})["agent_0"] in (0, 1)
    assert check_env(lambda: Guess(space, draw), ticks=5).ok


def test_the_team_critic_reads_the_state_while_a_side_dies_out():
    pytest.importorskip("magent2")
    algo = ppo(batch_size=256, epochs=1, critic="team", critic_state=True)
    options = {"env_args": {"map_size": 12}, "num_envs": 1, "net": marl.Net(hidden=(8,))}
    with marl.Trainer("magent2.environments.tiger_deer_v4", algo, **options) as trainer:
        lengths = []
        trainer.train(2000, lambda _, metrics: lengths.append(metrics.get("episode_length")))
    assert 0 < min(filter(None, lengths)) < 500


def test_agents_beyond_max_policies_share_one_that_fits_in_evaluation_too(tmp_path):
    lights = [f"J{number}_{number}" for number in range(7)]
    pairs = {lights[-1]: (BOX, spaces.Discrete(2)), lights[-2]: (BOX, spaces.Discrete(2))}
    env = lambda: Script(frame(lights), frame([], dead=lights), pairs=pairs)  # noqa: E731
    with pytest.warns(UserWarning, match="share the policy 'J0'.*max_policies=3") as caught:
        with marl.Trainer(env, max_policies=3, out=tmp_path / "run", **SMALL) as trainer:
            trainer.train(1)
        lives = marl.evaluate(env, marl.load(tmp_path / "run"), episodes=1).lives
    assert not [warning for warning in caught if "randomly" in str(warning.message)]
    assert [life["policy"] for life in lives] == ["J0", "J1", "J0", "J0", "J0", "J5", "J5"]


class Strict(Script):
    """Only the action in `info["only"]` is legal, and any other is an error."""

    def __init__(self, render_mode=None):
        agents = ["red_0", "blue_0"]
        infos = {agent: {"only": [2]} for agent in agents}
        super().__init__(frame(agents, infos=infos), frame([], dead=agents))

    def step(self, actions):
        assert set(actions.values()) == {2}
        return super().step(actions)


def only(obs, info):
    return info["only"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mask", ["only", only])
def test_every_way_to_play_takes_a_mask(mask, tmp_path):
    random = {"all": marl.Random()}
    with pytest.raises(marl.EnvError, match="AssertionError"):
        marl.evaluate(Strict, random)
    assert marl.evaluate(Strict, random, episodes=20, mask=mask).episodes == 20
    with marl.Sampler(Strict, random, mask=mask) as sampler:
        assert set(sampler.collect(20)["all"]["action"].tolist()) == {2}
    player = marl.Player(random, env=Strict(), mask=mask)
    assert {player.act({"a": vec(0)}, {"a": {"only": [2]}})["a"] for _ in range(20)} == {2}
    for kind in (marl.Trainer, marl.League):
        with kind(Strict, mask=mask, out=tmp_path / kind.__name__, **SMALL) as trainer:
            trainer.train(1)
        with kind.resume(tmp_path / kind.__name__) as trainer:
            assert trainer.train(1)["steps"] >= 128


def test_a_mask_that_cannot_be_stored_is_asked_for_again(tmp_path):
    with marl.Trainer(Strict, mask=lambda obs, info: [2], out=tmp_path / "run", **SMALL) as trainer:
        trainer.train(1)
    with pytest.raises(marl.SettingsError, match="again: mask="):
        marl.Trainer.resume(tmp_path / "run")
    with marl.Trainer.resume(tmp_path / "run", mask="only") as trainer:
        assert trainer.train(1)["steps"] >= 128
