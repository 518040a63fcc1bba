"""Epsilon in every form."""

import numpy as np
import pytest

import marl
from marl.sampling.actor_table import ActorTable
from marl.testing import Timeline
from marl.worlds import Spaces
from tests.learners.tasks import Matching
from tests.policies.helpers import UNIT_BOX, Noise, collect, masked_noise, policy_for

ALWAYS_ZERO = marl.Scripted(lambda obs, info: 0)


def uniform(per):
    return marl.EpsilonGreedy(lambda rng: rng.uniform(0, 1), per=per)


def sampled(exploration, env=Noise, policy=ALWAYS_ZERO, cuts=(7, 50, 150), **options):
    return marl.Batch.join(collect(env, policy, *cuts, exploration=exploration, **options))


def epsilons_by(batch, *columns):
    found = {}
    for *key, epsilon in zip(*(batch[name] for name in (*columns, "epsilon")), strict=True):
        found.setdefault(tuple(key), set()).add(epsilon)
    return found


def assert_one_each_and_all_different(groups):
    assert len(groups) > 3 and all(len(epsilons) == 1 for epsilons in groups.values())
    assert len(set.union(*groups.values())) == len(groups)


@pytest.mark.parametrize("kind", ["script", "stacked network", "recurrent network"])
def test_a_constant_explores_that_share_of_any_policys_decisions(kind):
    policy = ALWAYS_ZERO
    if kind != "script":
        net = marl.Net(recurrent="gru" if kind == "recurrent network" else None)
        policy = marl.Policy(Matching().kinds[0].observation_space, Noise().action, net)
        policy.network.actor.linears[-1].bias.data[0] = 50
    batch = sampled(marl.EpsilonGreedy(0.4), Matching, policy, [5000], num_envs=16)
    assert set(batch["epsilon"]) == {0.4}
    assert np.bincount(batch["action"]) / len(batch) == pytest.approx([0.7, *[0.1] * 3], abs=0.025)


def test_exploring_respects_masks():
    first_legal = marl.Scripted(lambda obs, info: info["action_mask"].argmax())
    for policy in (first_legal, policy_for(masked_noise, "q")):
        batch = sampled(marl.EpsilonGreedy(1.0), masked_noise, policy)
        assert batch["mask"][np.arange(len(batch)), batch["action"]].all()


def test_a_schedule_applies_at_every_decision():
    env = Timeline("a starts, the episode ends at 9")
    schedule = marl.EpsilonGreedy(marl.Linear(1.0, 0.5, 5))
    batch = sampled(schedule, env, cuts=[2, 1, 5], num_envs=1)
    assert batch["epsilon"] == pytest.approx([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.5, 0.5])


@pytest.mark.parametrize(("worlds", "rungs"), [(4, [0.001, 0.01, 0.1, 1]), (1, [0.001])])
def test_a_ladder_goes_by_world(worlds, rungs):
    batch = sampled(marl.EpsilonGreedy.ladder(0.001, 1), num_envs=worlds)
    assert batch["epsilon"] == pytest.approx(np.array(rungs)[batch["world"]])


@pytest.mark.parametrize("env", [Noise, Matching])
def test_each_life_keeps_its_own_draw(env):
    assert_one_each_and_all_different(epsilons_by(sampled(uniform("life"), env), "life"))


def test_an_episode_keeps_its_draw_through_deaths_and_other_worlds_resets():
    class Uneven(Noise):
        def reset(self, seed=None, options=None):
            self.ticks = 2 + seed % 9
            return super().reset(seed)

    batch = sampled(uniform("episode"), Uneven)
    assert batch["terminated"].any()
    assert_one_each_and_all_different(epsilons_by(batch, "world", "episode"))


def test_policies_in_one_world_share_its_episodes_draw():
    policies = {"a": ALWAYS_ZERO, "b": marl.Random()}
    assign = {"agent_0": "a", "*": "b"}
    with marl.Sampler(Noise, policies, assign, exploration=uniform("episode")) as sampler:
        batch = marl.Batch.join(list(sampler.collect(200).values()))
    assert_one_each_and_all_different(epsilons_by(batch, "world", "episode"))


@pytest.mark.parametrize("per", ["life", "episode"])
def test_a_worlds_draws_do_not_depend_on_the_others(per):
    env = Timeline("a dies at 2, a returns at 3, b starts")
    alone, crowded = (sampled(uniform(per), env, num_envs=count) for count in (1, 3))
    keys = ("world", "episode", "agent", "t")
    alone, crowded = (epsilons_by(rows[rows["episode"] < 3], *keys) for rows in (alone, crowded))
    assert alone and all(crowded[key] == drawn for key, drawn in alone.items())


@pytest.mark.parametrize("exploration", [uniform("life"), marl.EpsilonGreedy.ladder(0.1, 0.9)])
def test_workers_change_nothing(exploration):
    env = Timeline("a dies at 2, a returns at 3, b starts")
    alone, spread = (sampled(exploration, env, num_envs=3, workers=count) for count in (0, 2))
    for name in ("world", "epsilon", "action"):
        assert (alone[name] == spread[name]).all()


def test_dqn_trains_with_its_draws_and_plays_with_its_evaluation_epsilon(tmp_path):
    seen = set()

    def note(policy, rows, outputs):
        seen.update(rows["epsilon"])
        return 0 * outputs.logits[:, 0]

    exploration = marl.EpsilonGreedy(lambda rng: rng.choice([0.25, 0.5]), evaluation=0.2)
    algo = marl.DQN(batch_size=64, warmup=0, exploration=exploration, extra_loss=note)
    with marl.Trainer(Noise, algo, num_envs=4, out=tmp_path / "run") as trainer:
        trainer.train(64)
    assert seen == {0.25, 0.5}
    policy = marl.load(tmp_path / "run")["agent"]
    assert sorted(policy.probabilities(np.zeros(5))) == pytest.approx([0.05, 0.05, 0.05, 0.85])
    assert set(collect(Noise, policy, 9)[0]["epsilon"]) == {0.2}
    crowd = dict.fromkeys(range(100), np.zeros(5))
    for greedy, distinct in ((False, 4), (True, 1)):
        assert len(set(marl.Player({"a": policy}, greedy=greedy).act(crowd).values())) == distinct


@pytest.mark.parametrize("drawn", [1.5, np.nan, "half", None])
def test_a_bad_draw_is_refused(drawn):
    with pytest.raises(marl.SettingsError, match="not a number from 0 to 1"):
        sampled(marl.EpsilonGreedy(lambda rng: drawn))


def test_continuous_actions_are_refused():
    with pytest.raises(marl.SettingsError, match="needs discrete actions"):
        sampled(marl.EpsilonGreedy(0.1), lambda: Noise(action=UNIT_BOX), marl.Random())


def test_settings_that_nobody_else_keeps_are_not_taken_for_each_other():
    """As when an algorithm's `needs_exploration` makes them anew for each policy."""
    actors, spaces = ActorTable(0), Spaces(UNIT_BOX, Noise().action)
    epsilons = [number / 10 for number in range(10)]
    added = [
        actors.add("bot", ALWAYS_ZERO, spaces, exploration=marl.EpsilonGreedy(epsilon))
        for epsilon in epsilons
    ]
    assert [controller.explorer.at_birth(None, None) for controller in added] == epsilons
