"""One cheap env of each family of benchmarks/zoo.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import marl

ZOO = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "zoo.py"))
GENERATED = "pettingzoo.test.example_envs.generated_agents_parallel_v0"
CASES = {
    "classic": ("classic/tictactoe-v3", {"player"}),
    "butterfly": ("butterfly/knights_archers_zombies-v11", {"archer", "knight"}),
    "sisl": ("sisl/multiwalker-v10", {"walker"}),
    "mpe": ("mpe/simple_speaker_listener-v4", {"speaker", "listener"}),
    "generated": (GENERATED, {"type0", "type1", "type2"}),
    "magent2": ("magent2.environments.battlefield_v5", {"red", "blue"}),
    "lbforaging": ("lbforaging:Foraging-8x8-2p-2f-v3", {"agent"}),
    "gymnasium": ("CartPole-v1", {"agent"}),
}


def test_every_family_has_a_case():
    zoo = ZOO["zoo"]()
    assert zoo.keys() == CASES.keys()
    assert all(env in zoo[family] for family, (env, _) in CASES.items())


@pytest.mark.parametrize(("env", "names"), CASES.values(), ids=CASES)
def test_trains_and_evaluates_with_no_glue(env, names):
    policies, result = ZOO["train_and_evaluate"](env, steps=200)
    assert result.episodes == 2
    assert result.mean_return.keys() <= policies.keys()
    # The generated env invents more kinds of agent as it goes.
    assert names <= policies.keys() if env == GENERATED else names == policies.keys()
    for name in names:
        trained = policies[name]
        # Biases start at zero.
        assert trained.network.actor.linears[-1].bias.any()


def test_a_policy_learns_from_one_row_of_a_dict_of_mixed_dtypes():
    """As the generated envs' rare kinds of agent must."""

    class OneDecision:
        observation_space = Dict(
            observation=Box(0, 1, (2,), np.float32), action_mask=Box(0, 1, (3,), np.int8)
        )
        action_space = Discrete(3)

        def reset(self, seed=None, options=None):
            return {"observation": np.ones(2, np.float32), "action_mask": np.ones(3, np.int8)}, {}

        def step(self, action):
            return self.reset()[0], 1.0, True, False, {}

    with marl.Trainer(OneDecision, marl.A2C(batch_size=1), num_envs=1) as trainer:
        assert trainer.train(2)["policy/agent/rows"] == 1
