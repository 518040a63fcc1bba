"""The records behind the team critic, and the credit that it gives."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import marl
from marl.algorithms.actor_critic.team_critic import TeamCritic, TeamLearner
from marl.testing import Timeline
from tests.learners.helpers import assert_same_gradient, flat
from tests.named import a2c
from tests.policies.helpers import Noise, assert_close, shaken
from tests.worlds.envs import Litters

Estimates = namedtuple("Estimates", "advantage value")


@pytest.fixture
def train(monkeypatch):
    """Trains with weights held still. Gives each update's rollout, rows' estimates and learner."""

    def run(env, steps, name="agent", algo=(), **options):
        updates, update = [], TeamLearner.update

        def watched(learner, rollout, *more):
            result = update(learner, rollout, *more)
            if learner._learner.name == name:
                updates.append((rollout, Estimates(*result[:2]), learner))
            return result

        algo = a2c(**{"batch_size": steps, "critic": "team", "lr": 0.0} | dict(algo))
        with monkeypatch.context() as patch:
            patch.setattr(TeamLearner, "update", watched)
            with marl.Trainer(env, algo, **{"num_envs": 1, "device": "cpu"} | options) as trainer:
                trainer.train(steps)
        return updates

    return run


def members(records, record):
    """(life, tick of its latest observation) of each member."""
    seen = [part.of(np.array([record]))[0] for part in records.members]
    return sorted((int(obs[2]), int(obs[3])) for part in seen for obs in part)


def story(records):
    """The members and the reward of each closed record."""
    closed = np.flatnonzero(records.next >= 0)
    return [(members(records, record), records.reward[record]) for record in closed]


@pytest.mark.parametrize("quirk", ["a starts", "keys are shuffled", "buffers are reused"])
def test_two_deaths_in_one_tick_a_pause_a_birth_and_strays(train, quirk):
    env = Timeline(
        "rewards are 1, a and b die at 2, c waits at 1, d is born at 3, d gets 20 at 3, "
        f"a gets 300 at 4, the episode ends at 4, {quirk}"
    )
    ((rollout, _, _),) = train(env, env.decisions)
    assert story(rollout.team) == [
        ([(0, 0), (1, 0), (2, 0)], 3),
        ([(0, 1), (1, 1), (2, 0)], 3),
        ([(2, 2)], 21),
        ([(2, 3), (3, 3)], 302),
    ]
    assert rollout.team.terminated[:4].tolist() == [False, False, False, True]
    assert (rollout.batch["record"] == rollout.batch["obs"][:, 3]).all()


def test_the_dead_are_credited_with_what_their_team_earns_later(train):
    env = Timeline("rewards are 0, a dies at 1, b gets 8 at 3, the episode ends at 3")
    ((rollout, rows, _),) = train(env, 4, algo={"gamma": 0.5, "gae_lambda": 1.0})
    keys = zip(rollout.batch["obs"][:, 2], rollout.batch["t"], strict=True)
    returns = dict(zip(keys, rows.advantage + rows.value, strict=True))
    assert returns == {(0, 0): 2, (1, 0): 2, (1, 1): 4, (1, 2): 8}
    # The untrained critic's constant: 8 earned over ticks that fade by 0.5, 0.5 and 1.
    assert rows.value.tolist() == [4] * 4


@pytest.mark.parametrize(
    ("ending", "options", "terminated"),
    [("ends", {}, True), ("is truncated", {}, False), ("ends", {"max_ticks": 3}, False)],
)
def test_only_a_truncated_episode_bootstraps(train, ending, options, terminated):
    length = 9 if options else 3
    env = Timeline(f"red_1 starts, blue_1 dies at 1, the episode {ending} at {length}")
    for name, survivors in (("red", [(0, 3)]), ("blue", [])):
        records = train(env, 4, name, **options)[0][0].team
        assert records.next.tolist() == [1, 2, 3, -1] and records.terminated[2] == terminated
        assert members(records, 3) == ([] if terminated else survivors)


def test_teammates_of_other_policies_and_spaces_count_and_rivals_do_not(train):
    env = Timeline(
        "rewards are 1, a starts, b starts with other spaces, c starts, x gets 50 at 1, "
        "the episode ends at 2"
    )
    options = {"teams": {"x": "them", "*": "us"}, "policies": {"c": marl.Random()}, "assign": str}
    ((rollout, _, _),) = train(env, 6, "a", **options)
    assert story(rollout.team) == [([(0, t), (1, t), (2, t)], 3) for t in range(2)]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_cuts_lose_no_record_and_waiting_rows_keep_their_own(train, size):
    env = Timeline("a waits from 1 to 6, b starts, c dies at 2, the episode ends at 8")
    ((whole, _, _),) = train(env, env.decisions)
    updates = train(env, env.decisions, algo={"batch_size": size, "gamma": 0.0})
    assert [part for rollout, _, _ in updates for part in story(rollout.team)][:8] == story(
        whole.team
    )
    # A record is valued once, so every row that was decided in a tick has the same estimates.
    by_tick = {}
    for rollout, rows, _ in updates:
        for record, advantage, value in zip(rollout.batch["record"], *rows, strict=True):
            by_tick.setdefault(record, []).append((advantage, value))
    assert len(by_tick[0]) == 3 and all(len(set(values)) == 1 for values in by_tick.values())
    assert sum(by_tick[0][0]) == pytest.approx(whole.team.reward[0], abs=1e-12)


def test_the_state_is_read_only_on_request(train):
    class Stated(Noise):
        def state(self):
            return np.array([[self.tick, 7.0]])

    assert train(Stated, 9)[0][0].team.state is None
    updates = train(Stated, 20, algo={"batch_size": 5, "critic_state": True})
    for rollout, _, _ in updates:
        assert rollout.team.state.tolist() == [[tick, 7] for tick in rollout.team.number]


def test_the_critic_ignores_order_and_counts_heads(train):
    values = []
    for text in ("a starts", "keys are shuffled"):
        env = Timeline(f"a and b die at 2, c starts, d starts, {text}")
        ((rollout, _, learner),) = train(env, env.decisions)
        (part,) = rollout.team.members
        part.obs[:, 4] = 0  # The last action, which was drawn in another order.
        critic = TeamCritic(learner._policy, 0)
        critic.add_members(part.spaces, 0)
        with torch.no_grad():
            for parameter in critic.head.parameters():
                parameter.zero_()
        values.append(shaken(critic).on(rollout.team, None)(np.arange(3)))
    assert_close(*values)
    part.obs[:] = 1
    four, also_four, two = critic.on(rollout.team, None)(np.arange(3)).tolist()
    assert four == pytest.approx(also_four, abs=1e-5) and abs(four - two) > 1e-3


def test_microbatches_do_not_change_the_critics_gradient(train):
    gradients = []
    for size in (None, 7):
        *_, (_, _, learner) = train(
            Noise, 90, algo={"batch_size": 30, "microbatch_size": size, "lr": 0.01}
        )
        gradients.append(flat(learner._step.gradients))
    assert_same_gradient(*gradients)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_native_agent_that_is_born_and_ended_at_once_earns_for_its_team(train, workers):
    ((rollout, _, _),) = train(Litters, 4, "cub", num_envs=2, workers=workers)
    assert rollout.team.reward[rollout.team.next >= 0].tolist() == [7] * 4
