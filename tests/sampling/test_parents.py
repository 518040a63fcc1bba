import json
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import marl
from marl.testing import Timeline
from tests.sampling.dynasty import Dynasty, house_of
from tests.testing.savanna_bugs import savanna_with

HOUSES = {"house0": marl.Random(), "house1": marl.Random()}
ECOSYSTEM = "churn/ecosystem-v0"
pytestmark = pytest.mark.filterwarnings("ignore:summed rewards")


def test_parents_and_policies_equal_the_envs_ledger_over_100_000_births(tmp_path):
    env_args = {"size": 100, "ledger": str(tmp_path), "world": marl.PerWorld(0)}
    result = marl.evaluate(
        Dynasty, HOUSES, house_of, env_args=env_args, episodes=36, num_envs=4, workers=2,
        inherit=True,
    )  # fmt: skip
    expected = {
        (world, episode, life["agent"], life["born"]): (
            life["parent"] and (world, episode, *life["parent"]),
            f"house{life['house']}",
            life["died"],
        )
        for world in range(4)
        for episode, line in enumerate((tmp_path / f"{world}.jsonl").read_text().splitlines())
        for life in json.loads(line)
    }
    keys = {r["life"]: (r["world"], r["episode"], r["agent"], r["born"]) for r in result.lives}
    found = {
        keys[r["life"]]: (
            None if r["parent"] is None else keys[r["parent"]],
            r["policy"],
            r["died"],
        )
        for r in result.lives
    }
    assert sum(parent is not None for parent, _, _ in expected.values()) > 100_000
    assert found == expected


class Witness(marl.Algorithm):
    """Learns nothing, and logs how many of a policy's rows come from the other house."""

    def make_learner(self, context):
        return WitnessLearner(context)


class WitnessLearner(marl.Learner):
    def update(self, rollout):
        return {"strangers": float((rollout.batch["obs"] != int(self.name[-1])).sum())}


@pytest.mark.filterwarnings("ignore:the running episodes")
@pytest.mark.parametrize("inherit", [True, False])
def test_training_follows_the_houses_through_a_resume(tmp_path, inherit):
    logged = []

    def keep(_, metrics):
        logged.append(metrics)

    settings = {"assign": house_of, "inherit": inherit, "num_envs": 2, "out": tmp_path}
    with marl.Trainer(Dynasty, Witness(batch_size=1000), **settings) as trainer:
        trainer.train(2000, keep)
    with marl.Trainer.resume(tmp_path, assign=house_of) as trainer:
        trainer.train(2000, keep)
    for metrics in logged:
        mine, theirs = ({k[14:]: v for k, v in metrics.items() if name in k} for name in HOUSES)
        assert (mine["strangers"] + theirs["strangers"] == 0) == inherit
        assert ("share" in mine) == inherit
        if inherit:
            assert mine["share"] == pytest.approx(mine["population"] / 20)
            assert mine["share"] + theirs["share"] == pytest.approx(1)


def test_a_policy_that_does_not_learn_has_its_share_too():
    given = {"policies": {"house1": marl.Random()}, "assign": house_of, "inherit": True}
    with marl.Trainer(Dynasty, Witness(batch_size=200), **given) as trainer:
        metrics = trainer.train(1)
    assert metrics["policy/house1/share"] == pytest.approx(1 - metrics["policy/house0/share"])
    assert 0.3 < metrics["policy/house1/share"] < 0.7


def test_a_sampler_gives_each_house_its_own_rows():
    with marl.Sampler(Dynasty, HOUSES, house_of, inherit=True) as sampler:
        batches = sampler.collect(2000)
    assert [set(batches[name]["obs"].ravel()) for name in HOUSES] == [{0}, {1}]


def test_the_ecosystems_records_name_the_parents_of_its_infos():
    told = {}

    def assign(agent, birth):
        told[birth.world, agent] = birth.info["parent"], birth.tick
        assert birth.parent == birth.info["parent"]
        return "any"

    env_args = {"size": 12, "max_cycles": 30}
    plain, asked = (
        marl.evaluate(ECOSYSTEM, {"any": marl.Random()}, naming, env_args=env_args, episodes=3)
        for naming in (None, assign)
    )
    assert plain.lives == asked.lives
    ids = {None: None} | {life["life"]: life["agent"] for life in plain.lives}
    assert {(r["world"], r["agent"]): (ids[r["parent"]], r["born"]) for r in plain.lives} == told
    assert sum(life["parent"] is not None for life in plain.lives) > 50


@pytest.mark.parametrize(
    "assign",
    [
        lambda agent, birth: birth.parent_policy or house_of(agent),
        lambda agent, anything, /: anything.parent_policy or house_of(agent),
        lambda agent, birth=None: birth.parent_policy or house_of(agent),
        lambda agent, world, parent_policy, info: parent_policy or house_of(agent),
    ],
)
def test_assign_can_inherit_by_itself_from_the_birth(assign):
    with marl.Sampler(Dynasty, HOUSES, assign) as sampler:
        assert not sampler.collect(500)["house0"]["obs"].any()
    bots = {f"house{n}": marl.Scripted(lambda obs, info, n=n: n) for n in (0, 1)}
    env, player = Dynasty(), marl.Player(bots, assign)
    (obs, infos), ended = env.reset(seed=0), {}
    for _ in range(10):
        actions = player.act({a: obs[a] for a in reversed(env.agents)}, infos, ended=ended)
        obs, rewards, ended, _, infos = env.step(actions)
        assert set(rewards.values()) == {1.0}


def test_a_function_of_the_id_keeps_its_defaults_and_a_strange_one_is_refused():
    result = marl.evaluate(Dynasty, HOUSES, lambda agent, world="house1": world, episodes=1)
    assert set(result.mean_return) == {"house1"}
    with pytest.raises(marl.SettingsError, match=r"takes \['x', 'y'\]"):
        marl.evaluate(Dynasty, HOUSES, lambda agent, x, y: "house0")
    with pytest.raises(marl.SettingsError, match="teams takes the agent's id alone"):
        marl.evaluate(Dynasty, HOUSES, house_of, teams=lambda agent, birth: "all")


def test_in_a_tournament_children_play_for_their_founder():
    loyal = marl.Scripted(lambda obs, info: int(obs[0]))
    rebel = marl.Scripted(lambda obs, info: 1 - int(obs[0]))
    seen = []

    def outcome(episode):
        seen.extend(episode.lives)
        return episode.returns

    env_args = {"size": 2, "ticks": 10, "strangers": 0}
    players = {"loyal": loyal, "rebel": rebel}
    with warnings.catch_warnings(action="ignore"):
        marl.league.tournament(
            Dynasty, players, games=4, env_args=env_args, outcome=outcome, inherit=True
        )
    lives = {life["life"]: life for life in seen}
    children = [(life, lives[life["parent"]]) for life in seen if life["parent"] is not None]
    assert len(children) > 20 and {life["team"] for life in seen} == {"cell_0", "cell_1"}
    assert all((a["team"], a["policy"]) == (b["team"], b["policy"]) for a, b in children)


def test_inheriting_says_so_where_it_cannot():
    with pytest.warns(UserWarning, match="has named no parent"):
        marl.evaluate(
            Dynasty, HOUSES, house_of, env_args={"strangers": 1}, episodes=1, inherit=True
        )

    class Moulting(Dynasty):
        def action_space(self, agent):
            return spaces.Discrete(2 + (self.tick > 0))

    with pytest.warns(UserWarning, match="cannot inherit the policy 'house"):
        marl.evaluate(Moulting, HOUSES, house_of, episodes=1, inherit=True)


def test_an_env_with_no_parents_gives_founders():
    lives = marl.evaluate(
        Timeline("a dies at 3, b is born at 2"), HOUSES, {"*": "house0"}, episodes=1
    )
    found = [(r["life"], r["parent"], r["born"], r["died"]) for r in lives.lives]
    assert found == [(0, None, 0, 3), (1, None, 2, 5)]


def test_parents_carry_on_exactly_after_a_resume(tmp_path):
    def run(out, stops):
        settings = {"env_args": {"size": 12}, "num_envs": 2, "inherit": True, "out": out}
        assign = {"prey_*[02468]": "even"}
        marl.Trainer(ECOSYSTEM, marl.PPO(batch_size=256), assign=assign, **settings).close()
        for steps in stops:
            with marl.Trainer.resume(out, steps=steps) as trainer:
                metrics, lives = trainer.train(), trainer._loop.lives
        return metrics["policy/even/share"], np.where(
            lives.controller < 0, -2, lives.parent
        ).tolist()

    whole = run(tmp_path / "a", [1500])
    assert whole == run(tmp_path / "b", [700, 1500]) and max(whole[1]) > 60


def test_an_env_that_wants_the_action_of_an_unobserved_newborn_is_told_why_it_has_none():
    forgetful = savanna_with("newborns are not observed")
    with pytest.raises(marl.EnvError, match="the last tick gave it no observation"):
        marl.evaluate(forgetful, {"any": marl.Random()}, episodes=1)
