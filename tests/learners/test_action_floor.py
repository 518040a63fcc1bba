import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import marl
from marl.algorithms.actor_critic.action_floor import rarity_bonus
from marl.data.batch import Batch, Table
from marl.policies.legal_actions import LISTED, with_listed_actions
from marl.worlds.codecs import ActionCodec
from tests.learners.helpers import learner_for, update
from tests.learners.test_fused_gradient import one_step_lives


@pytest.mark.parametrize("listed", [False, True])
def test_only_actions_below_the_floor_earn_a_bonus(listed):
    actions, legal = np.array([0] * 18 + [1, 2]), np.zeros((20, 300), bool)
    legal[:, 100:102] = legal[18:, 102] = True
    columns = {"obs": np.zeros(20), "action": actions + 100, "mask": legal, "next": np.full(20, 19)}
    batch = Batch(Table(columns), np.arange(20))
    batch = with_listed_actions(batch) if listed else batch
    assert (LISTED in batch) == listed
    # Random play would take action 101 in 9 + 2/3 rows, and action 102 in 2/3 of a row.
    bonus = rarity_bonus(batch, ActionCodec(Discrete(300)), 0.6, lambda sums: sums)
    np.testing.assert_allclose(bonus, [0] * 18 + [3 * np.log(0.6 * (9 + 2 / 3)), 0])


@pytest.mark.parametrize(
    ("inputs", "actions", "floor", "rises"),
    [(96, 12, 0.7, True), (96, 12, 0.0, False), (95, 12, 0.7, False), (96, 11, 0.7, False)],
)
def test_a_rare_bad_action_is_kept_only_where_the_floor_applies(inputs, actions, floor, rises):
    policy = marl.Policy(Box(-1, 1, (inputs,)), Discrete(actions))
    batch = one_step_lives(policy, 600, 0.1)
    keep = (batch["action"] != 0) | (np.arange(600) < 60)
    table = batch._table.columns
    table["reward"][table["action"] == 0] = -1.0
    table["terminated"][:] = True
    table["log_prob"][:] = -np.log(actions)
    advantages = []

    def note(policy, rows, outputs):
        advantages.extend(rows["advantage"][rows["action"] == 0])
        return outputs.logits[:, 0] * 0

    update(learner_for(policy, marl.PPO(action_floor=floor, extra_loss=note)), batch[keep])
    assert advantages
    assert (np.mean(advantages) > 0) == rises
