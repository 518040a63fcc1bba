"""OpenSpiel's games as envs, held to the same games played in OpenSpiel itself."""

import copy

import numpy as np
import pettingzoo
import pyspiel
import pytest
from pettingzoo.test import api_test, parallel_api_test

from marl_envs.openspiel import make
from marl_envs.openspiel.tree import GameTree, NoGameTree


def random_game(env, seed):
    """What `last` paid each player, and each decision's history and observation."""
    env.reset(seed=seed)
    rng, paid, decisions = np.random.default_rng(0), dict.fromkeys(env.agents, 0.0), []
    for agent in env.agent_iter():
        seen, reward, over, *_ = env.last()
        paid[agent] += reward
        if not over:
            decisions.append((env.position.history(), seen))
        env.step(None if over else rng.choice(np.flatnonzero(seen["action_mask"])))
    return list(paid.values()), decisions


def replayed(game, history):
    position = game.new_initial_state()
    for move in history:
        position.apply_action(move)
    return position


@pytest.mark.parametrize(
    ("name", "parameters", "tensor"),
    [
        ("leduc_poker", {"players": 3}, "information_state_tensor"),
        ("pig", {"winscore": 12}, "observation_tensor"),
        ("dots_and_boxes", {}, "observation_tensor"),
        ("cliff_walking", {}, "observation_tensor"),
    ],
)
def test_a_game_of_turns_shows_and_pays_what_openspiel_does(name, parameters, tensor):
    game = pyspiel.load_game(name, parameters)
    env = pettingzoo.make("aec", f"openspiel/{name}", **parameters)
    for seed in range(5):
        paid, decisions = random_game(env, seed)
        end = replayed(game, env.position.history())
        assert end.is_terminal() and paid == pytest.approx(end.returns())
        for history, seen in decisions:
            position = replayed(game, history)
            seat = np.eye(game.num_players())[position.current_player()]
            assert seen["observation"].tolist() == [*getattr(position, tensor)(), *seat]
            assert np.flatnonzero(seen["action_mask"]).tolist() == position.legal_actions()


def test_simultaneous_moves_are_one_step_of_a_parallel_env():
    env = pettingzoo.make("parallel", "openspiel/matrix_rps")
    env.reset(seed=0)
    names = [env.action_name("player_0", move) for move in range(3)]
    _, rewards, terminated, *_ = env.step({"player_0": 0, "player_1": 1})
    assert names == ["Rock", "Paper", "Scissors"]
    assert rewards == {"player_0": -1, "player_1": 1} and all(terminated.values())
    assert env.agents == []


@pytest.mark.filterwarnings("ignore")
def test_pettingzoos_own_checks_pass():
    api_test(make("kuhn_poker"), num_cycles=20)
    parallel_api_test(make("goofspiel", num_cards=4), num_cycles=20)


@pytest.mark.parametrize("name", ["leduc_poker", "negotiation"])
def test_the_seed_alone_decides_the_deal(name):
    def deal(env, seed):
        env.reset(seed=seed)
        return env.render()

    env = make(name)
    deals = [deal(env, seed) for seed in range(8)]
    assert len(set(deals)) > 3 and deals == [deal(make(name), seed) for seed in range(8)]


def test_the_dice_have_their_odds():
    env, jacks = make("kuhn_poker"), 0
    for seed in range(900):
        env.reset(seed=seed)
        jacks += env.position.history()[0] == 0
    assert abs(jacks - 300) < 3 * (900 * 2 / 9) ** 0.5


def test_only_games_of_turns_without_dice_or_secrets_declare_perfect_information():
    names = ["tic_tac_toe", "hex", "pig", "kuhn_poker", "phantom_ttt", "oshi_zumo"]
    assert [name for name in names if make(name).metadata["perfect_information"]] == names[:2]


def test_a_player_is_shown_its_own_card_only():
    env = make("kuhn_poker")
    env.reset(seed=3)
    assert [env.observation_text(agent) for agent in env.agents] == env.render().split()


def test_a_copy_plays_on_alone():
    env = make("tic_tac_toe")
    env.reset(seed=0)
    env.step(4)
    twin = copy.deepcopy(env)
    twin.step(0)
    assert (env.position.history(), twin.position.history()) == ([4], [4, 0])
    assert (env.agent_selection, twin.agent_selection) == ("player_1", "player_0")


def test_an_illegal_move_is_refused():
    env = make("tic_tac_toe")
    env.reset(seed=0)
    env.step(4)
    with pytest.raises(ValueError, match="4 is no legal move of player_1"):
        env.step(4)


def test_parameters_take_the_types_that_a_command_line_gives():
    assert make("go", board_size=5, komi=3).game.get_parameters()["komi"] == 3.0
    assert make("misere", game="hex(board_size=2)").action_space("player_0").n == 4


@pytest.mark.parametrize(
    ("name", "parameters", "cause"),
    [
        ("kuhn_pocker", {}, "did you mean 'kuhn_poker'"),
        ("kuhn_poker", {"player": 3}, "no parameter 'player'; did you mean 'players'"),
        ("kuhn_poker", {"players": "many"}, "Wrong type for parameter players"),
        ("mfg_garnet", {}, "mean-field"),
        ("tarok", {}, "no tensor"),
    ],
)
def test_what_cannot_be_played_is_refused_with_its_cause(name, parameters, cause):
    with pytest.raises(ValueError, match=cause):
        make(name, **parameters)


def test_a_tree_has_the_games_known_numbers_of_information_states():
    kuhn, rps = (GameTree(make(name), 100) for name in ("kuhn_poker", "matrix_rps"))
    assert (len(kuhn.decisions), kuhn.longest) == (12, 3)
    assert (len(rps.decisions), rps.longest) == (2, 1)


@pytest.mark.parametrize(
    ("name", "parameters", "cause"),
    [
        ("leduc_poker", {}, "more than 500 histories"),
        ("negotiation", {}, "outcomes of its dice"),
        ("pig", {}, "information states"),
        ("dark_hex_ir", {"board_size": 2}, "forget|show more"),
    ],
)
def test_a_game_that_cannot_be_walked_says_why(name, parameters, cause):
    with pytest.raises(NoGameTree, match=cause):
        GameTree(make(name, **parameters), 500)
