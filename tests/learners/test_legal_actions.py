"""With many actions of which few are legal, the last layer is computed at the legal ones only."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv
from torch.overrides import TorchFunctionMode

import marl
from marl.data import packed_masks
from marl.data.batch import table_of
from marl.policies import legal_actions
from tests.policies.helpers import assert_close, weights

ACTIONS = 8_999
SIZES = {"batch_size": 48, "minibatch_size": 24}
ALGORITHMS = [marl.PPO(epochs=2, **SIZES), marl.PPO.regularised(**SIZES), marl.KLENT(**SIZES)]


class FewLegal(ParallelEnv):
    """Odd actions pay. The last observation of an episode allows none."""

    possible_agents = ("a",)
    mask_space = Box(0, 1, (ACTIONS,), np.int8)
    space, actions = Dict(observation=Box(-1, 1, (3,)), action_mask=mask_space), Discrete(ACTIONS)

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.agents, self.left, self.rng = ["a"], 5, np.random.default_rng(seed)
        return self._deal(), {"a": {}}

    def _deal(self):
        self.mask = np.zeros(ACTIONS, np.int8)
        self.mask[self.rng.integers(ACTIONS, size=self.rng.integers(1, 9))] = self.left > 0
        view = self.rng.uniform(-1, 1, 3).astype(np.float32)
        return {"a": {"observation": view, "action_mask": self.mask}}

    def step(self, actions):
        assert self.mask[actions["a"]]
        self.left -= 1
        self.agents = ["a"] if self.left else []
        return self._deal(), {"a": actions["a"] % 2}, {"a": False}, {"a": not self.left}, {"a": {}}


def trained(algo, **net):
    net = marl.Net(hidden=(32,), activation="tanh", **net)
    with marl.Trainer(FewLegal, algo, net=net, num_envs=3, workers=0, device="cpu") as trainer:
        trainer.train(2 * algo.batch_size)
    return weights(*trainer.policies.values())


class Widths(TorchFunctionMode):
    """Notes the shape of each tensor of floats that has a column per action."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        shape = getattr(result, "shape", ())
        if len(shape) == 2 and shape[1] == ACTIONS and "float" in str(result.dtype):
            self.found.add(shape)
        return result


@pytest.mark.parametrize(
    ("algo", "net"),
    [(algo, {}) for algo in ALGORITHMS] + [(ALGORITHMS[0], {"frames": 2, "recurrent": "gru"})],
    ids=["ppo", "regularised", "klent", "memory"],
)
def test_the_weights_are_the_same_with_no_row_of_floats_per_action(algo, net, monkeypatch):
    with Widths() as listed:
        found = trained(algo, **net)
    monkeypatch.setattr(legal_actions, "FEWEST_ACTIONS", ACTIONS + 1)
    with Widths() as dense:
        expected = trained(algo, **net)
    assert_close(found, expected)
    # A network is probed with three blank rows when it is made.
    assert max([0, *(rows for rows, _ in listed.found)]) <= 3 < max(dense.found)[0]


def test_an_extra_loss_gets_every_action():
    widths = set()

    def extra_loss(policy, batch, outputs):
        widths.update([outputs.logits.shape[1], batch["mask"].shape[1]])
        return outputs.logits[:, 0]

    trained(marl.PPO(extra_loss=extra_loss, **SIZES))
    assert widths == {ACTIONS}


def test_lists_by_hand():
    mask = np.zeros((3, 200), np.bool_)
    mask[0, [0, 64, 199]] = mask[1] = mask[2, 63] = True
    listed = legal_actions.list_legal(mask, np.array([0, 2]))
    assert listed.tolist() == [[0, 64, 199], [-1, -1, -1], [63, -1, -1]]
    assert legal_actions.list_legal(mask) is None


class CountsInMask(FewLegal):
    """From each episode's third move on, a legal action has a 3 in the mask."""

    def _deal(self):
        dealt = super()._deal()
        self.mask *= 3 if self.left < 4 else 1
        return dealt


class FloatMask(FewLegal):
    space = Dict(observation=Box(-1, 1, (3,)), action_mask=Box(0, 1, (ACTIONS,)))


@pytest.mark.parametrize("env", [FewLegal, CountsInMask, FloatMask])
def test_masks_that_are_kept_as_bits_read_back_the_same(env, monkeypatch):
    def collected():
        policy = marl.Policy(env.space, env.actions, marl.Net(hidden=(4,)))
        with marl.Sampler(env, {"main": policy}, num_envs=2, workers=0) as sampler:
            return [sampler.collect(14)["main"] for _ in range(2)]

    packed = collected()
    assert table_of(packed[0])[0].columns["mask"].packed[0].nbytes < ACTIONS / 7
    monkeypatch.setattr(packed_masks, "FEWEST_PACKED", ACTIONS + 1)
    plain = collected()
    joined = marl.Batch.join(packed), marl.Batch.join(plain)
    for found, expected in [*zip(packed, plain, strict=True), joined]:
        for name in ("obs", "next_obs", "mask", "next_mask", "action"):
            assert found[name].dtype == expected[name].dtype
            assert np.array_equal(found[name], expected[name])
        first, other = (next(batch.transitions()).obs for batch in (found, expected))
        assert np.array_equal(first["action_mask"], other["action_mask"])


@pytest.mark.parametrize(
    "algo", [ALGORITHMS[0], marl.DQN(warmup=16, replay_size=200, replay_ratio=1, **SIZES)]
)
@pytest.mark.filterwarnings("ignore:the running episodes")
def test_a_run_with_wide_masks_resumes(algo, tmp_path):
    options = {"net": marl.Net(hidden=(4,)), "num_envs": 3, "workers": 0, "device": "cpu"}
    with marl.Trainer(FewLegal, algo, out=tmp_path / "run", **options) as trainer:
        trainer.train(algo.batch_size)
    before = weights(*trainer.policies.values())
    with marl.Trainer.resume(tmp_path / "run") as resumed:
        resumed.train(algo.batch_size)  # The env asserts that each action is legal.
    assert (weights(*resumed.policies.values()) != before).any()
