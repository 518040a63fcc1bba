"""The central critic and SAC across resumes, ranks, leagues and export."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces

import marl
from marl.algorithms.sac.policy import SquashedPolicy
from tests.named import ppo
from tests.policies.helpers import Noise
from tests.policies.test_export import lively, run, session_of
from tests.training.runs import SMALL, outcome_of, updates, weights
from tests.training.test_ranks import on_machines

THRUST = {"continuous_actions": True, "max_cycles": 5}
SPREAD = {"env": "fast/simple_spread-v4", "env_args": THRUST}
TAG = {"env": "fast/simple_tag-v4", "env_args": THRUST, "snapshot_every": 60, "num_envs": 4}
SKIRMISH = {"env": "churn/skirmish-v0", "env_args": {"units": 2, "max_cycles": 14}}
BOARD = {"env": "fast/tictactoe-v3"}
MEMORY = {"net": marl.Net(hidden=(8,), recurrent="gru", memory_size=8, previous_action=True)}
CENTRAL = ppo(batch_size=32, minibatch_size=16, epochs=1, critic="central")
SOFT = {"batch_size": 32, "minibatch_size": 16, "warmup": 16, "replay_ratio": 1, "replay_size": 90}
SAC, CENTRAL_SAC = marl.SAC(**SOFT), marl.SAC(**SOFT, critic="central")


@pytest.mark.filterwarnings("error:the running episodes")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (marl.League, SKIRMISH | MEMORY | {"algo": CENTRAL, "snapshot_every": 60}),
        (marl.Trainer, SPREAD | MEMORY | {"algo": CENTRAL_SAC}),
        (marl.League, TAG | {"algo": SAC}),
    ],
)
def test_a_resume_is_exact(kind, options, tmp_path):
    with kind(out=tmp_path / "whole", **SMALL | options) as trainer:
        updates(trainer, 7)
        expected = outcome_of(trainer)
    with kind(out=tmp_path / "parted", **SMALL | options) as trainer:
        updates(trainer, 4)
        assert weights(trainer.policies) != expected["weights"]
    with kind.resume(tmp_path / "parted") as trainer:
        updates(trainer, 3)
        assert outcome_of(trainer) == expected


def test_replayed_rows_keep_their_own_states_when_episodes_restart(tmp_path):
    with marl.Trainer(out=tmp_path, algo=CENTRAL_SAC, **SMALL | SPREAD) as trainer:
        updates(trainer, 4)
    with pytest.warns(UserWarning, match="restart"):
        trainer = marl.Trainer.resume(tmp_path, num_envs=3)
    with trainer:
        updates(trainer, 1)
        learner = trainer._learner_group.learners["agent"]
    ring, states = learner.replay.table.columns, learner.critic.team.history.tables[None]
    places, rows = states.of(ring["record"])
    assert rows.tolist() == list(range(90)) and ring["record"].min() < 0 <= ring["record"].max()
    # This env's state is its agents' observations, end to end.
    views = states["obs"][places].reshape(90, 3, -1)
    assert (views == ring["obs"][:, None]).all(axis=2).any(axis=1).all()


def test_ranks_hold_equal_weights(processes):
    def work(rank):
        outcomes = []
        for algo in (CENTRAL, SAC, CENTRAL_SAC):
            # Each rank has a policy that the other has no rows for, with spaces of its own.
            shown = {"obs": spaces.Box(-1, 1, (2 + rank,)), "action": spaces.Box(-1, 1, (2,))}
            with marl.Trainer(Noise, algo, env_args=shown, **SMALL) as trainer:
                before = weights(trainer.policies)
                updates(trainer, 4)
                after = weights(trainer.policies)
                assert len({name for name in after if after[name] != before[name]}) > 1
                outcomes.append(outcome_of(trainer))
        return outcomes

    first, second = (ending.result() for ending in on_machines(processes, work))
    assert first == second


def test_an_exported_policy_plays_as_greedy_play_does(tmp_path):
    seen, actions = spaces.Box(-1, 1, (3,), seed=0), spaces.Box(2, 7, (2,))
    policy = lively(seen, actions, marl.Net(hidden=(8,)), SquashedPolicy)
    obs = np.stack([seen.sample() for _ in range(5)])
    played = marl.Player({"p": policy}, greedy=True).act(dict(enumerate(obs)), {})
    exported = run(session_of(policy, tmp_path), {"obs": obs})["action"]
    np.testing.assert_allclose(exported, list(played.values()), atol=1e-4)
    assert exported.std() > 0.1


REPLAYS = {"batch_size": 32, "minibatch_size": 16, "warmup": 16, "replay_ratio": 2}


@pytest.mark.filterwarnings("error:the running episodes")
@pytest.mark.parametrize(
    "options",
    [
        SKIRMISH | {"algo": marl.Evolution(batch_size=32)},
        SKIRMISH | {"algo": marl.DQN(**REPLAYS)},
        SKIRMISH | {"algo": marl.QMIX(**REPLAYS)},
        TAG | {"algo": CENTRAL_SAC},
        BOARD | {"algo": marl.AlphaZero(batch_size=32, minibatch_size=16, simulations=2)},
    ],
    ids=lambda options: type(options["algo"]).__name__,
)
def test_a_resume_is_exact_before_and_just_after_an_exploiter_is_reset(options, tmp_path):
    options = SMALL | options | {"num_envs": 4, "main_exploiters": 1, "exploiter_timeout": 24}
    with marl.League(out=tmp_path / "whole", **options) as league:
        controllers = league._learner_group.controllers.values()
        for reset in range(1, 20):
            shutil.copytree(tmp_path / "whole", tmp_path / str(reset - 1))
            updates(league, 1)
            if any(controller.started for controller in controllers):
                break
        shutil.copytree(tmp_path / "whole", tmp_path / str(reset))
        assert league.steps in [controller.started for controller in controllers]
        updates(league, 3)
        expected = outcome_of(league)
    for stop in (reset - 1, reset):
        with marl.League.resume(tmp_path / str(stop)) as league:
            updates(league, reset + 3 - stop)
            assert outcome_of(league) == expected
