"""Which policy plays whom."""

import numpy as np
import pytest

import marl
from marl.data.genealogy import prefix
from marl.sampling.naming import chosen_name
from marl.testing import Timeline
from tests.named import a2c
from tests.policies.helpers import policy_for

TEAMS = Timeline("red_1 dies at 2, red_1 returns at 3, blue_1 starts, blue_2 is born at 1")
UNLIKE = Timeline("a starts, b is born at 1 with other spaces")


def players(env, policies, assign=None):
    with marl.Sampler(env, policies, assign, num_envs=1) as sampler:
        return {
            name: set(batch["agent"]) if len(batch) else set()
            for name, batch in sampler.collect(20).items()
        }


def randoms(*names):
    return dict.fromkeys(names, marl.Random())


@pytest.mark.parametrize(
    ("agent", "name"),
    [("red_3", "red"), ("big_red_3", "big_red"), (np.str_("a_b"), "a")]
    + [(agent, "agent") for agent in ("solo", "_3", 7, ("red_1", 2))],
)
def test_prefixes(agent, name):
    assert prefix(agent) == name


def test_the_first_matching_pattern_wins():
    naming = {"red_1": "hero", "red_*": "red", ("x", 1): "pair", "a[0]": "cell", "1?": "teen"}
    agents = ["red_1", "red_10", ("x", 1), "a[0]", 12, "Red_1"]
    expected = ["hero", "red", "pair", "cell", "teen", None]
    assert [chosen_name(naming, agent, "assign") for agent in agents] == expected


def test_by_prefix_by_pattern_or_all_for_one():
    red, blue = {"red_1"}, {"blue_1", "blue_2"}
    assert players(TEAMS, randoms("red", "blue", "x")) == {"red": red, "blue": blue, "x": set()}
    assert players(TEAMS, randoms("red", "x"), {"blue_*": "x"}) == {"red": red, "x": blue}
    assert players(TEAMS, randoms("x")) == {"x": red | blue}


def test_assign_is_asked_once_per_life():
    asked = []

    def assign(agent):
        asked.append(agent)
        return "ab"[len(asked) % 2]

    with marl.Sampler(TEAMS, randoms("a", "b"), assign, num_envs=1) as sampler:
        batches = sampler.collect(TEAMS.decisions)
    assert asked == ["red_1", "blue_1", "blue_2", "red_1"]
    assert [set(batches[name]["life"]) for name in "ab"] == [{1, 3}, {0, 2}]


def test_agents_left_without_a_policy_play_randomly_with_one_warning():
    with pytest.warns(UserWarning, match="'blue_1' plays randomly.*did you mean 'bleu'") as warned:
        assert players(TEAMS, randoms("red", "bleu")) == {"red": {"red_1"}, "bleu": set()}
    assert len(warned) == 1
    with pytest.warns(UserWarning, match="'b' plays randomly"):
        assert players(UNLIKE, {"main": policy_for(UNLIKE)}) == {"main": {"a"}}


def test_a_trainers_variants_find_their_agents_again():
    with marl.Trainer(UNLIKE, a2c(batch_size=8), num_envs=1) as trainer:
        trainer.train(8)
    _, variant = trainer.policies
    assert players(UNLIKE, trainer.policies) == {"agent": {"a"}, variant: {"b"}}
    actions = marl.Player(trainer.policies).act(dict.fromkeys(range(99), np.zeros(7)))
    assert set(actions.values()) == set(range(6))


@pytest.mark.parametrize(
    ("assign", "message"),
    [
        (lambda agent: "nobody", "'red_1' cannot play.*no policy 'nobody'"),
        (lambda agent: None, "must give a name, but gave None for agent 'red_1'"),
        ("red", "assign must be a function"),
        ({"*": 3}, "assign must be a function"),
    ],
)
def test_a_wrong_assign_is_an_error(assign, message):
    with pytest.raises(marl.SettingsError, match=message):
        players(TEAMS, randoms("red"), assign)
