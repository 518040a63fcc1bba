import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from torch import nn

import marl
from marl.policies.exporting.masks import MaskInputs
from marl.policies.exporting.step import GreedyStep
from marl.policies.extra_inputs import id_codes
from marl.policies.network_actors import NetworkActor
from marl.worlds.mask_forms import MaskChoice
from marl.worlds.spaces import Spaces, rebuild

EXAMPLE = Path(__file__).parents[2] / "examples" / "play_onnx.py"
BOX = spaces.Box(-np.inf, np.inf, (3,))


@pytest.fixture(autouse=True, scope="session")
def one_table_of_operators():
    """Torch would take a second to build the same table for each export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        table = staticmethod(cache(ONNXRegistry.from_torchlib))
        patch.setattr(ONNXRegistry, "from_torchlib", table)
        yield


def lively(observation_space, action_space, net=None, kind=marl.Policy, **options):
    """With weights and normalisers far from their start, so that every input matters."""
    policy, rng = kind(observation_space, action_space, net, **options), torch.Generator()
    with torch.no_grad():
        for weight in policy.parameters():
            weight.normal_(
                0, 2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1, generator=rng
            )
        for name, values in policy.named_buffers():
            if name.endswith("scaling"):
                values[:2].uniform_(0.3, 0.9, generator=rng)
    return policy


def session_of(policy, folder):
    return onnxruntime.InferenceSession(marl.export(policy, folder / "new" / "p.onnx"))


def run(session, inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def test_a_recurrent_masked_policy_plays_whole_games_without_torch_or_marl(tmp_path):
    env = pettingzoo.make("aec", "classic/connect_four-v3")
    net = marl.Net(hidden=(16,), recurrent="gru", memory_size=8)
    policy = lively(env.observation_space("player_0"), env.action_space("player_0"), net)
    script = (
        "import runpy, sys; sys.modules.update(torch=None, marl=None, marl_envs=None); "
        "del sys.argv[0]; runpy.run_path(sys.argv[0])"
    )
    command = [sys.executable, "-c", script, EXAMPLE, marl.export(policy, tmp_path / "p.onnx"), "7"]
    games = subprocess.check_output(command, text=True).splitlines()[-7:]
    masked = 0
    for first, *moves in map(json.loads, games):
        player = marl.Player({"player": policy}, greedy=True)
        env.reset()
        env.step(first)
        for move in moves:
            agent, obs = env.agent_selection, env.observe(env.agent_selection)
            assert player.act({agent: obs}) == {agent: move}
            masked += not obs["action_mask"].all()
            env.step(move)
        assert all(env.terminations.values())
    assert masked > 10


def test_every_kind_of_input_and_action(tmp_path):
    parts = {
        "x": spaces.Box(-9, 9, (2, 2), np.float64),
        "kind": spaces.Discrete(3, start=-1),
        "more": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        "screen": spaces.Box(0, 255, (100, 36), np.uint8),
    }
    moves = {"go": spaces.Discrete(3, start=5), "push": spaces.Box(-1, 3, (2,))}
    observation_space, action_space = spaces.Dict(parts, seed=0), spaces.Dict(moves)
    remembers = {"frames": 3, "previous_action": True, "previous_reward": True}
    net = marl.Net(hidden=(8,), recurrent="lstm", memory_size=4, info_keys={"hp": 2}, **remembers)
    policy = lively(observation_space, action_space, net)
    session = session_of(policy, tmp_path)
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert rebuild(facts["observation_space"]) == observation_space
    assert rebuild(facts["action_space"]) == action_space
    assert __file__.rpartition("/tests/")[0].encode() not in (tmp_path / "new/p.onnx").read_bytes()

    player, rng = marl.Player({"p": policy}, greedy=True), np.random.default_rng(0)
    state = np.zeros((4, facts["state_size"]), np.float32)
    for tick in range(5):
        obs = [observation_space.sample() for _ in range(4)]
        hp = rng.normal(size=(4, 2)).astype(np.float32)
        paid = rng.normal(size=(4, 1)).astype(np.float32) * bool(tick)
        mask = np.array([[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1, 1]], np.int8)
        infos = {i: {"hp": hp[i], "action_mask": {"go": mask[i]}} for i in range(4)}
        wanted = player.act(dict(enumerate(obs)), infos, dict(enumerate(paid[:, 0])))
        inputs = {f"obs.{k}": np.array([o[k] for o in obs]) for k in ("x", "kind", "screen")}
        inputs |= {f"obs.more.{i}": np.array([o["more"][i] for o in obs]) for i in (0, 1)}
        inputs |= {"info.hp": hp, "previous_reward": paid, "mask": mask > 0, "state": state}
        found = run(session, inputs)
        state = found["next_state"]
        for key in moves:
            played = [wanted[agent][key] for agent in range(4)]
            np.testing.assert_allclose(found[f"action.{key}"], played, atol=1e-4)


def test_a_mingru_carries_its_state(tmp_path):
    policy = lively(BOX, spaces.Discrete(3), marl.Net(hidden=(), recurrent="mingru", memory_size=4))
    obs = np.random.default_rng(0).normal(size=(3, *BOX.shape)).astype(np.float32)
    session, state = session_of(policy, tmp_path), np.zeros((1, 4), np.float32)
    expected = policy({"obs": obs, "state": state}, np.array([3])).state.detach()
    for row in obs:
        inputs = {"obs": row[None], "mask": np.ones((1, 3), np.bool_), "state": state}
        state = run(session, inputs)["next_state"]
    np.testing.assert_allclose(state, expected, atol=1e-5)


def test_each_part_of_a_dict_action_has_its_own_mask_and_probabilities(tmp_path):
    actions = spaces.Dict([("walk", spaces.Discrete(3)), ("aim", spaces.MultiDiscrete([2, 2]))])
    session = session_of(lively(BOX, actions), tmp_path)
    masks = {"walk": np.array([[0, 0, 1]]) > 0, "aim": np.array([[0, 1, 1, 0]]) > 0}
    inputs = {f"mask.{key}": mask for key, mask in masks.items()}
    found = run(session, inputs | {"obs": np.zeros((1, 3), np.float32)})
    assert (found["action.walk"].tolist(), found["action.aim"].tolist()) == ([2], [[1, 0]])
    for key, mask in masks.items():
        np.testing.assert_allclose(found[f"probabilities.{key}"], mask)


def test_a_mask_in_the_observation_is_given_once_and_can_be_overridden(tmp_path):
    space = spaces.Dict(view=BOX, allowed=spaces.Box(-np.inf, 1, (3,)))
    path = marl.export(lively(space, spaces.Discrete(3)), tmp_path / "p.onnx", mask="allowed")
    session = onnxruntime.InferenceSession(path)
    assert [given.name for given in session.get_inputs()] == ["obs.allowed", "obs.view"]
    allowed = np.float32([[1, 0, 0], [0, 0, 1], [-1e9, 0, -np.inf]])
    inputs = {"obs.allowed": allowed, "obs.view": np.zeros((3, 3), np.float32)}
    assert run(session, inputs)["action"].tolist() == [0, 2, 1]
    assert run(session, inputs | {"mask": np.eye(3)[[1, 0, 2]] > 0})["action"].tolist() == [1, 0, 2]


def test_a_dict_of_masks_in_the_observation_is_the_only_mask(tmp_path):
    actions = spaces.Dict([("walk", spaces.Discrete(2)), ("keys", spaces.MultiBinary(2))])
    masks = spaces.Dict(walk=spaces.MultiBinary(2), keys=spaces.Box(0, 2, (2,), np.int8))
    session = session_of(lively(spaces.Dict(view=BOX, action_mask=masks), actions), tmp_path)
    inputs = {"obs.view": np.zeros((2, 3), np.float32)}
    inputs["obs.action_mask.walk"] = np.int8([[0, 1], [1, 0]])
    inputs["obs.action_mask.keys"] = np.int8([[1, 0], [0, 1]])
    found = run(session, inputs)
    assert found["action.walk"].tolist() == [1, 0]
    assert found["action.keys"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("key", "part", "mask", "read"),
    [
        ("avail_actions", spaces.MultiBinary(3), None, True),
        ("legal_moves", spaces.Box(0, 2, (3,), np.int64), None, False),
        ("action_mask", spaces.MultiBinary(4), None, False),
        ("action_mask", spaces.MultiBinary(3), lambda obs: 1 - obs["action_mask"], False),
        ("mask", spaces.MultiBinary(3), None, False),
    ],
)
def test_only_flags_that_training_reads_replace_the_mask_input(key, part, mask, read):
    pair = Spaces(spaces.Dict({key: part, "view": BOX}), spaces.Discrete(3))
    assert MaskInputs(pair, MaskChoice.of(mask)).key == (key if read else None)


def test_q_values_over_any_number_of_items(tmp_path):
    policy = lively(spaces.Sequence(BOX), spaces.Discrete(4), head="dueling_q")
    policy.evaluation_epsilon = 0.2
    session, rng = session_of(policy, tmp_path), np.random.default_rng(0)
    for longest in (1, 9):
        items = rng.normal(size=(longest + 1, longest, 3)).astype(np.float32)
        present = np.tri(longest + 1, longest, -1, np.bool_)
        inputs = {"obs.items": items, "obs.present": present}
        found = run(session, inputs | {"mask": np.ones((longest + 1, 4), np.bool_)})
        wanted = [policy.probabilities(tuple(row[:count])) for count, row in enumerate(items)]
        np.testing.assert_allclose(found["probabilities"], wanted, atol=1e-6)


def test_a_graph_attention_and_ids(tmp_path):
    space = spaces.Dict(near=spaces.Sequence(BOX), map=spaces.Graph(BOX, spaces.Discrete(2)))
    policy = lively(space, spaces.Discrete(4), marl.Net(attention=True, agent_id=True))
    space.seed(0)
    obs, session = space.sample(), session_of(policy, tmp_path)
    columns = {"obs": policy.spaces.obs.pack([obs]), "agent_id": id_codes(["a"])}
    found = run(session, policy.layout.arrays(columns))["probabilities"][0]
    np.testing.assert_allclose(found, policy.probabilities(obs, agent="a"), atol=1e-5)


class Summing(marl.Network):
    state_size = 2

    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(3, spec.logits)

    def forward(self, inputs, state):
        state = state + self.layer(inputs["obs"].reshape(len(state), 3))
        return marl.Outputs(state, state, state=state)


def test_a_network_of_your_own_with_continuous_actions(tmp_path):
    policy = lively(BOX, spaces.Box(-1, 1, (2,)), Summing)
    obs, state = np.float32([[0.1, 0.2, -0.1]]), np.float32([[0.3, 5]])
    found = run(session_of({"only": policy}, tmp_path), {"obs": obs, "state": state})
    wanted = state + policy.network.layer(torch.tensor(obs)).detach().numpy()
    np.testing.assert_allclose(found["next_state"], wanted, atol=1e-6)
    np.testing.assert_allclose(found["action"], wanted.clip(-1, 1), atol=1e-6)


class Branching(Summing):
    def forward(self, inputs, state):
        return super().forward(inputs, -state if inputs["obs"].sum() > 0 else state)


class Contrary(marl.Policy):
    def make_actor(self):
        class Flipped(NetworkActor):
            def decide(self, seen, rng, greedy):
                return {"action": -super().decide(seen, rng, greedy)["action"]}

        return Flipped(self)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"net": Branching}, "cannot convert Branching"), ({"kind": Contrary}, "as marl plays it")],
)
def test_what_would_play_differently_is_not_written(tmp_path, options, words):
    with pytest.raises(marl.MarlError, match=words):
        marl.export(lively(BOX, spaces.Box(-1, 1, (2,)), **options), tmp_path / "p.onnx")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("net", [None, Summing])
def test_a_broken_exporter_is_not_blamed_on_the_network(tmp_path, monkeypatch, net):
    def broken(*args, **options):
        raise TypeError("an unknown keyword")

    monkeypatch.setattr(torch.onnx, "export", broken)
    with pytest.raises(marl.MarlError, match=r"torch .* onnxscript .* unknown keyword") as caught:
        marl.export(marl.Policy(BOX, spaces.Box(-1, 1, (2,)), net), tmp_path / "p.onnx")
    assert "Summing" not in str(caught.value) and "pure torch" not in str(caught.value)
    monkeypatch.setattr(torch, "__version__", "2.6.0+cpu")
    with pytest.raises(marl.MarlError, match=r"torch 2\.7 or newer, and this is torch 2\.6\.0"):
        marl.export(marl.Policy(BOX, spaces.Discrete(2)), tmp_path / "p.onnx")


def test_bad_arguments_are_named(tmp_path, monkeypatch):
    policy = marl.Policy(BOX, spaces.Discrete(2))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(marl.StorageError, match="is not an ONNX file"):
        marl.export(policy, tmp_path / "notes.txt")
    with pytest.raises(marl.SettingsError, match=r"pick one of \['a', 'b'\]"):
        marl.export({"a": policy, "b": policy}, tmp_path / "p.onnx")
    with pytest.raises(marl.SettingsError, match="only a network"):
        marl.export(marl.Random(), tmp_path / "p.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(marl.MarlError, match="pip install onnxruntime onnxscript"):
        marl.export(policy, tmp_path / "p.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["export", "trace"])
def test_torchs_own_capture_gives_the_same_function(how):
    step = GreedyStep(lively(BOX, spaces.Discrete(4)).frozen())
    example, other = ((torch.randn(rows, 3), torch.rand(rows, 4) < 0.7) for rows in (5, 5))
    if how == "export":
        captured = torch.export.export(step, example).module()
    else:
        captured = torch.jit.trace(step, example)
    torch.testing.assert_close(captured(*other), step(*other))
