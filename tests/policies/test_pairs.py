"""Masks of legal pairs, against the joint distribution written out pair by pair."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from pettingzoo.utils import parallel_to_aec

import marl
from marl.policies.distribution import distribution_of, sample_actions
from marl.worlds.codecs import ActionCodec
from marl.worlds.groups import join_by_kind
from marl_envs.ticks import Group
from tests.named import PLAIN, ppo
from tests.policies.aiming import Aiming
from tests.policies.helpers import Noise, assert_close, collect, policy_for

LEGAL = np.array([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 1]], np.int8)
ORDERS = MultiDiscrete([3, 4])
NAMED = Dict({"verb": Discrete(3), "target": Discrete(4)})


def allowed(codec, mask):
    """Every action that the mask allows, in the env's own form."""
    actions = np.array([*np.ndindex(*codec.sizes)])
    masks = codec.pack_masks([mask]).repeat(len(actions), axis=0)
    return codec.to_env(actions[codec.allows(masks, actions)])


@pytest.mark.parametrize(
    ("space", "mask", "keys"),
    [
        (ORDERS, LEGAL, (0, 1)),
        (ORDERS, LEGAL.tolist(), (0, 1)),
        (ORDERS, np.where(LEGAL, 0, -np.inf), (0, 1)),
        (ORDERS, (None, LEGAL), (0, 1)),
        (ORDERS, ([1, 0, 1], LEGAL | [[0], [1], [0]]), (0, 1)),
        (Tuple([Discrete(3), Discrete(4)]), LEGAL, (0, 1)),
        (MultiDiscrete([3, 2, 4]), LEGAL, (0, 2)),
        (NAMED, LEGAL, ("verb", "target")),
        (NAMED, {"target": LEGAL}, ("verb", "target")),
        (Dict({"order": Discrete(3), "enemy": Discrete(4)}), LEGAL, ("order", "enemy")),
        (Dict({"order": Discrete(4), "enemy": Discrete(3)}), LEGAL.T, ("enemy", "order")),
    ],
)
def test_each_form_gives_the_same_pairs(space, mask, keys):
    found = {tuple(action[key] for key in keys) for action in allowed(ActionCodec(space), mask)}
    assert found == {(0, 0), (0, 1), (2, 1), (2, 3)}


def test_masks_per_part_keep_their_meaning():
    for sizes, mask in [([3, 3], np.eye(3)[:2]), ([2, 2], ([1, 0], [0, 1])), ([3] * 3, np.eye(3))]:
        (action,) = allowed(ActionCodec(MultiDiscrete(sizes)), mask)
        assert action.tolist() == [*range(len(sizes))]


def test_an_empty_table_is_no_mask():
    assert len(allowed(ActionCodec(ORDERS), 0 * LEGAL)) == 12


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (MultiDiscrete([2, 2]), np.eye(2), r"each part or the legal pairs.*\(None, table\)"),
        (Tuple([Discrete(2)] * 2), np.eye(2), "each part or the legal pairs"),
        (Dict({"a": Discrete(3), "b": Discrete(3)}), np.eye(3), "Name one part 'verb'"),
        (MultiDiscrete([3, 4, 4]), LEGAL, r"each of the parts \['1', '2'\]"),
        (MultiDiscrete([3, 3]), (np.eye(3), None), "which is the verb"),
        (ORDERS, LEGAL.T, r"a table \[verbs, targets\]"),
        (ORDERS, 2 * LEGAL, "more than flags"),
    ],
)
def test_an_ambiguous_or_wrong_table_is_refused(space, mask, message):
    with pytest.raises(ValueError, match=message):
        ActionCodec(space).pack_masks([mask])


def joint(logits, legal, by_verb):
    """Log-probabilities [rows, 3, 4], from the definition."""
    targets = logits[:, 3:].view(-1, 3, 4) if by_verb else logits[:, None, 3:].expand(-1, 3, -1)
    verbs = logits[:, :3].masked_fill(~legal.any(2), -1e4).log_softmax(1)
    return verbs[:, :, None] + targets.masked_fill(~legal, -1e4).log_softmax(2)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("by_verb", "table"), [(True, True), (True, False), (False, True)])
def test_the_distribution_is_the_joint_one(fused, by_verb, table):
    codec, rng = ActionCodec(ORDERS), np.random.default_rng(0)
    legal = rng.random((40, 3, 4)) < (0.4 if table else 1)
    legal[:, 2, 1] = True
    mask = codec.pack_masks(list(legal)) if table else None
    logits, others = torch.tensor(rng.normal(size=(2, 40, 15 if by_verb else 7))).float()
    logits.requires_grad_()
    given, other = (distribution_of(codec, x, None, mask, fused) for x in (logits, others))
    log_p, log_q = (joint(x, torch.tensor(legal), by_verb) for x in (logits, others))
    drawn = sample_actions(codec, logits.detach().numpy(), None, mask, np.zeros(40), False, rng)
    verb, target = drawn["action"].T
    assert legal[np.arange(40), verb, target].all()
    p = log_p.exp()
    expected = [log_p[range(40), verb, target], -(p * log_p).sum((1, 2))]
    expected.append((p * (log_p - log_q)).sum((1, 2)))
    found = [*given.log_prob_and_entropy(drawn["action"]), given.kl(other)]
    assert_close(drawn["log_prob"], expected[0])
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)
        assert_close(
            *(torch.autograd.grad(x.sum(), logits, retain_graph=True)[0] for x in (ours, theirs))
        )
    assert_close(given.log_p.exp(), torch.cat([p.sum(2), p.sum(1)], dim=1))
    best = p.sum(2).argmax(1)
    assert given.mode().T.tolist() == [best.tolist(), p[range(40), best].argmax(1).tolist()]


def test_the_barrier_covers_the_legal_verbs_and_their_targets():
    codec = ActionCodec(ORDERS)
    given = distribution_of(codec, torch.zeros(1, 15), None, codec.pack_masks([LEGAL]), True)
    assert_close(given.log_barrier(), [2 * np.log(2) + 2 * np.log(2)])


def test_the_compiled_barrier_is_torchs():
    codec, rng = ActionCodec(MultiDiscrete([6, 9, 3])), np.random.default_rng(0)
    mask = codec.pack_pairs(rng.random((30, 6, 12)) < rng.random((30, 1, 1)))
    logits = torch.tensor(rng.normal(size=(30, 6 + 6 * 12))).float().requires_grad_()
    found = [distribution_of(codec, logits, None, mask, x).log_barrier() for x in (True, False)]
    assert_close(*found, 1e-4)
    assert_close(
        *(torch.autograd.grad(each @ torch.arange(30.0) / 30, logits)[0] for each in found)
    )


def test_exploring_draws_legal_pairs_at_the_rate_that_it_records():
    codec, rng, rows = ActionCodec(NAMED), np.random.default_rng(0), 20_000
    logits = np.tile(rng.normal(size=15).astype(np.float32), (rows, 1))
    mask = codec.pack_masks([LEGAL]).repeat(rows, axis=0)
    drawn = sample_actions(codec, logits, None, mask, np.full(rows, 0.3), False, rng)
    actions, first, counts = np.unique(drawn["action"], True, return_counts=True, axis=0)
    assert actions.tolist() == [[0, 0], [1, 0], [1, 2], [3, 2]]
    assert_close(counts / rows, np.exp(drawn["log_prob"][first]), 0.01)
    assert np.unique(codec.random(200, mask[:200], rng), axis=0).tolist() == actions.tolist()


def any_form(rng):
    """Tables, masks per part and no mask, mixed in every tick."""
    table = rng.random((3, 4)) < 0.3
    table[rng.integers(3), rng.integers(4)] = True
    return [table, (table.any(axis=1), table.any(axis=0)), None][rng.integers(3)]


def is_legal(action, mask):
    verb, target = action
    if isinstance(mask, tuple):
        return mask[0][verb] and mask[1][target]
    return mask is None or mask[verb, target]


def mixed():
    return Noise(action=Tuple([Discrete(3), Discrete(4)]), masks=any_form, legal=is_legal)


@pytest.mark.parametrize("player", [marl.Random(), policy_for(mixed)], ids=["random", "policy"])
def test_forms_may_be_mixed(player):
    batch = marl.Batch.join(collect(mixed, player, 1, 200, num_envs=1))
    assert batch["mask"].shape[1] == 3 + 4 + 12
    assert len(np.unique(batch["action"], axis=0)) == 12


def test_workers_masks_of_both_widths_are_joined():
    def group(world, mask):
        one = np.array([world])
        return Group(kind=0, world=one, slot=one, flags=one, reward=one, obs=one, mask=mask)

    codec = ActionCodec(ORDERS)
    masks = [None, codec.pack_masks([([0, 1, 0], [1, 1, 0, 0])]), codec.pack_masks([LEGAL])]
    (joined,) = join_by_kind(map(group, range(3), masks))
    assert codec.pair_tables(joined.mask).sum(axis=(1, 2)).tolist() == [12, 2, 4]


class Orders(gymnasium.Env):
    observation_space = Dict({"action_mask": Box(0, 1, (3, 4), np.int8), "x": Discrete(2)})
    action_space = Dict({**NAMED, "speed": Box(0, 1, (1,))})

    def reset(self, seed=None, options=None):
        return {"action_mask": LEGAL, "x": 0}, {}

    def step(self, action):
        assert LEGAL[action["verb"], action["target"]]
        return self.reset()[0], float(action["target"] == 3), True, False, {}


def test_ppo_learns_among_the_pairs_in_an_observation():
    algo = ppo(batch_size=64, lr=0.01, epochs=2, kl_coef=0.01, barrier_coef=0.001)
    with marl.Trainer(Orders, algo, net=PLAIN, num_envs=16, workers=0) as trainer:
        trainer.train(640)
    assert marl.evaluate(Orders, trainer.policies, episodes=50).mean_return["agent"] > 0.8


def test_turns_and_the_checker_follow_the_pairs():
    def turns():
        return parallel_to_aec(Aiming(verbs=True, agents=2))

    (batch,) = collect(turns, marl.Random(), 100)
    assert batch["mask"].shape[1] == 3 + 24 + 72
    assert marl.testing.check_env(mixed).ok
