"""Graph observations, attention over a Sequence, and the agent's id as an input."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance

import marl
from marl.testing import Timeline, check_env
from marl.worlds.spaces import Spaces
from tests.named import a2c, ppo
from tests.policies.helpers import shaken
from tests.training.envs import Arena

BOX, TWO = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
GRAPHS = [spaces.Graph(BOX, None), spaces.Graph(spaces.Discrete(4), BOX)]


def logits(policy, observations):
    with torch.no_grad():
        return policy({"obs": policy.spaces.obs.pack(observations)}).logits


def random_graph(space, rng, nodes, edges):
    space.seed(int(rng.integers(1000)))
    links = rng.integers(max(nodes, 1), size=(edges, 2))
    parts = [(space.node_space, nodes), (space.edge_space, edges)]
    values = [part and np.array([part.sample() for _ in range(count)]) for part, count in parts]
    return GraphInstance(*values, links)


@pytest.mark.parametrize("space", GRAPHS)
def test_a_graph_is_stored_as_it_is_and_comes_back(space):
    graph, pair = random_graph(space, np.random.default_rng(0), 5, 7), Spaces(space, TWO)
    packed = pair.obs.pack([GraphInstance(graph.nodes[:1], None, None), graph])
    assert [len(cell) for cell in packed["nodes"]] == [1, 5]
    for found, given in zip(pair.obs.unpack(packed, 1), graph, strict=True):
        assert np.array_equal(found, given)
    assert Spaces.from_description(pair.description).obs.space == space


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"edge_links": np.array([[0, 3]])}, "node 3, but only 3 nodes"),
        ({"edges": None}, "0 edges"),
    ],
)
def test_a_graph_that_does_not_hang_together_is_refused(change, cause):
    graph = random_graph(GRAPHS[1], np.random.default_rng(0), 3, 1)._replace(**change)
    with pytest.raises(ValueError, match=cause):
        Spaces(GRAPHS[1], TWO).obs.pack([graph])


@pytest.mark.parametrize("space", GRAPHS)
def test_a_graphs_features_ignore_numbering_and_other_rows_but_not_links(space):
    rng, policy = np.random.default_rng(0), shaken(marl.Policy(space, TWO), size=0.1)
    graph, order = random_graph(space, rng, 6, 9), rng.permutation(6)
    renumbered = graph._replace(
        nodes=graph.nodes[order], edge_links=order.argsort()[graph.edge_links]
    )
    others = [random_graph(space, rng, *size) for size in ((9, 20), (0, 0), (2, 0))]
    alone, among = logits(policy, [graph]), logits(policy, [*others, renumbered])
    assert torch.allclose(alone[0], among[-1], atol=1e-5) and among.isfinite().all()
    reversed_links = graph._replace(edge_links=graph.edge_links[:, ::-1])
    assert not torch.allclose(alone, logits(policy, [reversed_links]), atol=1e-4)


def test_attention_ignores_order_and_padding():
    space = spaces.Dict(own=BOX, seen=spaces.Sequence(BOX, stack=True))
    policy = shaken(marl.Policy(space, TWO, marl.Net(attention=True)), size=0.1)
    own, *items = np.random.default_rng(0).uniform(-1, 1, (9, 3))
    rows = [items[:3], items[2::-1], items, []]
    found = logits(policy, [{"own": own, "seen": np.reshape(row, (-1, 3))} for row in rows])
    alone = logits(policy, [{"own": own, "seen": np.array(items[:3])}])
    assert torch.allclose(found[:2], alone, atol=1e-5) and found.isfinite().all()
    assert not torch.allclose(found[2], alone, atol=1e-4)


class OneQuestion(gymnasium.Env):
    action_space = TWO

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        self.obs = self.question(self.np_random, int(self.np_random.integers(2, 5)))
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}


class Neighbour(OneQuestion):
    """Which colour does the marked node point to? There is always a node of each."""

    observation_space = spaces.Graph(spaces.Discrete(3), None)

    def question(self, rng, count):
        nodes = np.r_[2, 0, 1, rng.integers(2, size=count - 2)]
        return GraphInstance(nodes, None, np.array([[0, 1 + self.answer]]))


class LookUp(OneQuestion):
    """Each item is a key and a value. What is the value of the key that is asked for?"""

    item = spaces.MultiDiscrete([4, 2])
    observation_space = spaces.Dict(asked=spaces.Discrete(4), items=spaces.Sequence(item))

    def question(self, rng, count):
        keys, values = rng.permutation(4)[:count], np.r_[self.answer, 1 - self.answer, 0, 1]
        return {"asked": keys[0], "items": tuple(np.c_[keys, values[:count]])}


@pytest.mark.parametrize(("env", "steps"), [(Neighbour, 2000), (LookUp, 8000)])
def test_a_question_about_the_parts_is_learned(env, steps, tmp_path):
    algo = ppo(batch_size=256, minibatch_size=128, lr=1e-3, entropy_coef=0.1)
    net = marl.Net(hidden=(64, 64), attention=True)
    with marl.Trainer(env, algo, net=net, num_envs=16, out=tmp_path) as trainer:
        trainer.train(steps)
    assert marl.evaluate(env, marl.load(tmp_path), greedy=True).mean_return["agent"] > 0.9
    assert check_env(env, ticks=20).ok


class Duties(Arena):
    """All see the same, and each is paid for the action that its id ends in."""

    def __init__(self):
        super().__init__({"unit_0": 2, "unit_1": 2, "unit_2": 2})

    def look(self, agents):
        return dict.fromkeys(agents, np.zeros(2, np.float32))

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, {agent: float(actions[agent] == int(agent[-1])) for agent in obs}, *rest


@pytest.mark.parametrize(("agent_id", "share"), [(True, 1), (False, 1 / 3)])
def test_ids_let_one_policy_give_out_duties(agent_id, share):
    net = marl.Net(hidden=(64, 64), agent_id=agent_id)
    with marl.Trainer(Duties, ppo(batch_size=256), net=net, num_envs=16) as trainer:
        trainer.train(2000)
    found = marl.evaluate(Duties, trainer.policies, greedy=True, episodes=1).mean_return["unit"]
    assert found == pytest.approx(2 * share)
    if agent_id:
        obs, player = (
            Duties().look(["unit_2", "unit_1"]),
            marl.Player(trainer.policies, greedy=True),
        )
        assert player.act(obs) == {"unit_2": 2, "unit_1": 1}
        assert trainer.policies["unit"].probabilities(obs["unit_1"], agent="unit_1").argmax() == 1
        with pytest.raises(marl.SettingsError, match="agent="):
            trainer.policies["unit"].probabilities(obs["unit_1"])


def test_a_native_envs_agents_get_their_own_ids_from_the_first_tick():
    def note(policy, batch, outputs):
        codes.update(map(bytes, batch["agent_id"][batch["t"] == 0]))
        return torch.zeros(len(batch))

    codes, algo = set(), a2c(extra_loss=note)
    with marl.Trainer("fast/simple_spread-v4", algo, net=marl.Net(agent_id=True)) as trainer:
        trainer.train(1)
    assert len(codes) == 3


def test_ids_that_never_repeat_get_a_warning():
    policy = marl.Policy(
        Timeline("a dies at 1")().observation_space("a"), TWO, marl.Net(agent_id=True)
    )
    player, obs = marl.Player({"all": policy}), policy.observation_space.sample()
    with pytest.warns(UserWarning, match="agent_id has met over 1,000 ids"):
        player.act(dict.fromkeys(range(1001), obs))
