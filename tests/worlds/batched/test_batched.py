"""To run these on the real libraries, install them and set MARL_REAL_SIMULATORS=1."""

import importlib
import os
import random
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import marl
from marl.errors import EnvError, SettingsError
from marl.search.examination import examine
from marl.settings.run import RunSettings
from marl.training.survey import survey
from marl.worlds import EnvSource, list_envs, open_worlds
from marl_envs import Orders
from tests import named
from tests.worlds.batched import stand_ins
from tests.worlds.play import Play, indices, plain

ADAPTERS = tuple(f"marl.worlds.batched.{name}" for name in ("jax", "pgx", "vmas"))


@pytest.fixture(scope="module")
def envs():
    fakes = {} if os.environ.get("MARL_REAL_SIMULATORS") else stand_ins.modules()
    sys.modules.update(fakes)
    yield importlib.import_module(f"{__package__}.envs")
    stand_ins.forget((*fakes, *ADAPTERS, f"{__package__}.envs"))


def first_episode(env, num_envs=1, **env_args):
    """By agent, its rows in world 0."""
    rows = {}
    with marl.Sampler(env, "random", env_args=env_args, num_envs=num_envs, keep_infos=True) as run:
        for batch in run.collect(14 * num_envs).values():
            for row in sorted(batch.transitions(), key=lambda row: row.t):
                if (row.world, row.episode) == (0, 0):
                    rows.setdefault(row.agent, []).append(row)
    return rows


def ending(row):
    return "terminated" if row.terminated else "truncated" if row.truncated else None


def test_the_dead_make_no_rows_and_the_time_limit_keeps_the_final_observation(envs):
    rows = first_episode(envs.Squad)
    assert {agent: [(row.reward, ending(row)) for row in own] for agent, own in rows.items()} == {
        "ally_0": [(1, None), (2, "terminated")],
        "ally_1": [(1, None), (2, None), (3, None), (4, "truncated")],
    }
    # The last number sums both actions: the mask's 1 for the living, and its 2 for the dead.
    seen = [row.next_obs[[0, 2]].tolist() for row in rows["ally_1"]]
    assert seen == [[1, 2], [2, 2], [3, 3], [4, 3]]
    infos = [plain(row.info) for row in rows["ally_1"][:2]]
    assert infos == [{"action_mask": [0, 1, 0]}, {"own": -1, "shared": 1, "action_mask": [0, 1, 0]}]


@pytest.mark.parametrize(
    ("env_args", "endings"),
    [
        ({"deaths": (4, 99)}, ["terminated", "truncated"]),
        ({"deaths": (99, 99), "victory": 4}, ["terminated", "terminated"]),
        ({"deaths": (99, 99), "victory": 3}, ["terminated", "terminated"]),
    ],
)
def test_a_real_end_at_the_time_limit_is_no_truncation(envs, env_args, endings):
    rows = first_episode(envs.Squad, **env_args)
    assert [ending(rows[agent][-1]) for agent in sorted(rows)] == endings


def test_wrappers_and_an_own_step_do_their_work_without_the_reset(envs):
    last = first_episode(lambda: envs.Negated(envs.Tenfold()))["ally_1"][-1]
    assert (last.reward, last.next_obs[0], last.truncated, last.action) == (-40, 4, True, 1)


def test_the_next_episodes_start_is_never_bootstrapped_from(envs):
    last = first_episode(envs.ResetsItself)["ally_1"][-1]
    assert (last.obs[0], last.next_obs[0], last.truncated) == (3, 3, True)


def test_what_the_dead_are_paid_counts_for_the_team_which_gets_the_team_critic(envs):
    source, returns = EnvSource(envs.Squad), []
    with marl.Trainer(source, marl.PPO(batch_size=64), steps=600, num_envs=4) as trainer:
        trainer.train(64, lambda _, metrics: returns.append(metrics["episode_return"]))
        assert trainer.algo.critic == "team"
        assert trainer.algo.own_credit == marl.PPO(own_credit="linear(1.5, 0, 300)").own_credit
    assert set(returns) == {2 * (1 + 2 + 3 + 4)}
    nobody_dies = survey(EnvSource(envs.Squad, {"deaths": (99, 99)}), RunSettings())
    assert marl.PPO().for_task(nobody_dies).critic == "local"


def test_what_the_dead_are_paid_must_be_finite(envs):
    class PaysTheDeadNaN(envs.Squad):
        def step_env(self, key, state, actions):
            obs, after, rewards, *rest = super().step_env(key, state, actions)
            paid = envs.jnp.where(state.unit_alive[0], rewards["ally_0"], np.nan)
            return obs, after, rewards | {"ally_0": paid}, *rest

    with pytest.raises(EnvError, match=r"ally_0.*tick 3.*reward nan is not a finite number"):
        first_episode(PaysTheDeadNaN)


@pytest.mark.parametrize(
    ("env_args", "won", "drawn"),
    [
        ({"victory": 3}, 1, 0),
        ({"deaths": (1, 2)}, 0, 0),
        ({"deaths": (1, 2), "victory": 2}, 0, 1),
        ({}, 0, 1),
    ],
)
def test_smax_is_won_by_the_side_that_is_left(envs, env_args, won, drawn):
    result = marl.evaluate(envs.SMAX, "random", env_args=env_args, episodes=3)
    assert (result.win_rate, result.draw_rate) == ({"random": won}, {"random": drawn})
    assert result.decided_by == {"env": 3}


@pytest.mark.parametrize("name", ["Squad", "Nim", "Walk"])
def test_a_worlds_episode_depends_on_its_seed_alone(envs, name):
    def second_tick(seeds, world):
        play = Play(open_worlds(EnvSource(getattr(envs, name)), len(seeds)), len(seeds))
        play.action = lambda group, acts: np.ones((acts.sum(), 2) if name == "Walk" else acts.sum())
        everyone = np.arange(len(seeds))
        play.tick = play.worlds.advance(indices(), [], everyone, indices(seeds))
        orders = play.orders(everyone)
        for order in orders if name != "Walk" else ():
            order.action = order.action.astype(int)
        group = play.worlds.advance(everyone, orders, indices(), indices()).groups[0]
        return plain([column[group.world == world] for column in (group.obs, group.flags)])

    alone = [second_tick([seed], 0) for seed in range(6)]
    assert second_tick([*range(9, 75), 5, 8], 66) == alone[5]
    assert any(other != alone[5] for other in alone)


def test_jax_worlds_may_wait_and_resume_exactly(envs):
    def opened():
        return Play(open_worlds(EnvSource(envs.Squad), 3, states=True), 3)

    play, other = opened(), opened()
    play.run(2)
    other.worlds.restore(play.worlds.save())
    orders = play.orders(indices([1]))
    play.worlds.advance(indices([0]), play.orders(indices([0])), indices([2]), indices([7]))
    ticks = [
        each.worlds.advance(indices([1]), orders, indices(), indices()) for each in (play, other)
    ]
    assert plain(ticks[0]) == plain(ticks[1])
    assert plain(ticks[0].states) == {1: [0, 1, 1]}


def test_equal_envs_are_compiled_once_and_never_in_a_child(envs, monkeypatch):
    monkeypatch.setattr("marl.training.survey.attempts", None)
    monkeypatch.setattr("marl.worlds.trial.attempts", None)

    def env():
        return envs.Squad(max_steps=3)

    with mock.patch("jax.jit", wraps=sys.modules["jax"].jit) as jit:
        with marl.Trainer(env, named.ppo(batch_size=32), steps=32) as trainer:
            trainer.train()
        assert marl.evaluate(env, trainer.policies, episodes=2).mean_return == {"ally": 4.5}
        assert jit.call_count == 2  # The reset and the step.
        monkeypatch.setattr(envs, "PAY", 2.0)
        assert marl.evaluate(env, trainer.policies, episodes=2).mean_return == {"ally": 9}


@pytest.mark.parametrize(("backend", "expected"), [("cpu", {64}), ("gpu", {64, 70})])
def test_the_cpu_has_one_compiled_step_for_any_number_of_worlds(envs, backend, expected):
    env = EnvSource(envs.Nim).make()
    env.allocate(70)
    env.reset(np.arange(70), np.zeros(70, np.int64))
    with (
        mock.patch("jax.default_backend", return_value=backend),
        mock.patch.object(env._compiled, "_advance", wraps=env._compiled._advance) as step,
    ):
        for count in (70, 67, 1):
            env.step(np.arange(count), [])
    assert {len(call.args[0]) for call in step.call_args_list} == expected


def test_pgx_pays_the_loser_on_the_winners_move(envs):
    rows = first_episode(envs.Nim(stones=3))
    last = sorted((own[-1] for own in rows.values()), key=lambda row: row.obs[0])
    assert [(row.reward, ending(row)) for row in last] == [(1, "terminated"), (-1, "terminated")]
    assert sum(row.action + 1 for own in rows.values() for row in own) == 3


def test_a_truncated_pgx_game_gives_each_player_its_own_final_view(envs):
    rows = first_episode(envs.Nim, stones=9, limit=2)
    left = 9 - sum(row.action + 1 for (row,) in rows.values())
    assert {agent: (row.next_obs.tolist(), ending(row)) for agent, (row,) in rows.items()} == {
        "player_0": ([left, 0], "truncated"),
        "player_1": ([left, 1], "truncated"),
    }


def test_only_pgxs_own_board_games_declare_perfect_information_unasked(envs):
    board_game = type("Hex", (envs.Nim,), {"__module__": "pgx.hex"})
    games = [board_game, type("Dark", (board_game,), {}), envs.Nim]
    made = [EnvSource(game, {"declared": False}).make() for game in games]
    assert [env.metadata["perfect_information"] for env in made] == [True, False, False]
    with mock.patch("marl.search.probe._GAMES", 2):
        assert examine(EnvSource(envs.Nim), RunSettings()).searchable


def vmas_forms(envs, **args):
    make_env = sys.modules["vmas"].make_env
    return [
        (envs.Walk, args),
        (envs.Walk(), args),
        (lambda **given: make_env(envs.Walk(), 2, **given), args),
        (make_env(envs.Walk(), 2, **args), {}),
    ]


def test_every_form_of_a_vmas_env_gives_the_same_rows(envs):
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    found = [first_episode(env, 5, **args) for env, args in vmas_forms(envs, max_steps=3)]
    assert [plain(rows) for rows in found[1:]] == [plain(found[0])] * 3
    assert sorted(found[0]) == ["judge_0", "walker_0", "walker_1"]
    walker = found[0]["walker_0"]
    assert [ending(row) for row in walker] == [None, None, "truncated"]
    for row in walker:
        push, pay = np.clip(row.action, -1, 1)
        assert row.next_obs["place"] == pytest.approx(row.obs["place"] + push, abs=1e-6)
        assert (row.reward, row.next_info["twice"]) == (pay, 2 * row.next_obs["place"][0])
    assert torch.equal(states[0], torch.get_rng_state()) and states[2] == random.getstate()
    assert (states[1] == np.random.get_state()[1]).all()


def test_a_vmas_factory_makes_one_batch_of_all_worlds(envs):
    env = EnvSource(vmas_forms(envs)[2][0]).make()
    env.allocate(5)
    assert [batch.num_envs for batch in env._batches] == [5]


@pytest.mark.parametrize("own_reset", [False, True])
def test_a_vmas_reset_clears_its_own_worlds_only(envs, own_reset):
    env, everyone = EnvSource(envs.Drift, {"own_reset": own_reset}).make(), indices([0, 1, 2])
    env.allocate(3)
    env.reset(everyone, everyone)
    env.step(everyone, [])
    env.reset(indices([0, 2]), indices([3, 4]))
    assert env.observe(everyone).groups[1].obs[:, 1].tolist() == [0, 1, 0]
    assert env._batches[0].agents[0].state.vel[:, 0].tolist() == [0, 1, 0]
    assert env._batches[0].steps.tolist() == [0, 1, 0]


def test_a_vmas_world_is_made_the_same_each_time_and_other_envs_keep_their_seeds(envs):
    make_env = sys.modules["vmas"].make_env
    shared = make_env(envs.Drift(), 1, seed=5).vmas_random_state
    before = shared[0].clone()
    forms = [envs.Drift] + [lambda: make_env(envs.Drift(), 1)] * 2
    drawn = []
    for form in forms:
        env = EnvSource(form).make()
        env.allocate(2)
        drawn.append(env._batches[0].scenario.drawn.item())
        assert form is not envs.Drift or torch.equal(shared[0], before)
    assert len(set(drawn)) == 1


def test_a_vmas_goal_at_the_time_limit_is_a_termination(envs):
    assert ending(first_episode(envs.Walk, goal=-5, max_steps=1)["judge_0"][0]) == "terminated"


def test_a_vmas_world_that_was_passed_over_cannot_go_on(envs):
    worlds = open_worlds(EnvSource(envs.Walk), 2)
    worlds.advance(indices(), [], indices([0, 1]), indices([0, 1]))
    orders = [Orders(kind=0, world=indices([0]), slot=indices([0]), action=np.ones((1, 2)))]
    worlds.advance(indices([0]), orders, indices(), indices())
    with pytest.raises(EnvError, match="cannot wait"):
        worlds.advance(indices([1]), [], indices(), indices())


def test_ids_and_their_arguments(envs, monkeypatch):
    jaxmarl, vmas = sys.modules["jaxmarl"], sys.modules["vmas"]
    monkeypatch.setattr(jaxmarl, "make", mock.Mock(return_value=envs.Squad()))
    monkeypatch.setattr(vmas, "scenarios", ["walk"])
    monkeypatch.setattr(vmas, "make_env", mock.Mock(return_value=vmas.make_env(envs.Walk(), 1)))
    assert {"jaxmarl/SMAX", "pgx/hex", "vmas/walk"} <= list_envs().keys()
    EnvSource("jaxmarl/SMAX", {"scenario": "3m"}).make()
    maps = jaxmarl.environments.smax.smax_env.MAP_NAME_TO_SCENARIO
    assert jaxmarl.make.call_args.kwargs["scenario"] is maps["3m"]
    for args, limit in [({}, 100), ({"max_steps": None}, None)]:
        EnvSource("vmas/walk", args).make()
        assert vmas.make_env.call_args.kwargs["max_steps"] == limit


def test_bad_input_is_named(envs):
    for env, args, words in [
        ("pgx/hexx", {}, "no env 'pgx/hexx'; did you mean 'hex'"),
        ("jaxmarl/SMAX", {"scenario": "3mm"}, "no scenario '3mm'; did you mean '3m'"),
        (envs.Squad, {"max_step": 3}, "no setting 'max_step'"),
        (envs.Nim(), {"stones": 3}, "made already"),
        (envs.Walk, {"gaol": 3}, "'gaol': 3} passed but not used"),
        (envs.Walk, {"num_envs": 3}, "leave num_envs out"),
    ]:
        with pytest.raises(SettingsError, match=words):
            EnvSource(env, args).make()


def test_a_librarys_import_prints_nothing_and_leaves_our_streams(tmp_path, monkeypatch, capfd):
    noisy = "import sys\nsys.stdout = sys.__stdout__\nprint('Importing', flush=True)\n1 / 0"
    (tmp_path / "jaxmarl.py").write_text(noisy)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "jaxmarl", raising=False)
    streams = sys.stdout, sys.__stdout__
    with pytest.raises(EnvError, match="division by zero"):
        EnvSource("jaxmarl/SMAX").make()
    assert (sys.stdout, sys.__stdout__) == streams and capfd.readouterr().out == ""


@pytest.mark.parametrize("library", ["jaxmarl", "pgx", "vmas"])
def test_a_missing_library_is_named(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SettingsError, match=f"pip install {library}$"):
        EnvSource(f"{library}/anything")
