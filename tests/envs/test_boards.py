"""The board-game kit, and its games against PettingZoo's, OpenSpiel's and plain recursion."""

import copy
import random
import runpy
import types
from functools import cache
from pathlib import Path

import numba
import numpy as np
import pettingzoo
import pytest
from pettingzoo.test import api_test

from marl_envs import Orders, as_pettingzoo, make_native
from marl_envs.boards import BoardGame, minimax
from marl_envs.compiled import helper

EXAMPLE = Path(__file__).parents[2] / "examples" / "dots_and_boxes.py"


@cache
def dots():
    return runpy.run_path(str(EXAMPLE))["env"]()


def start(board):
    board[0] = 7


def legal(board, player, mask):
    mask[0], mask[1] = True, board[0] > 1


def play(board, player, move):
    board[0] -= move + 1
    return (player + 1) % 3


def result(board, player, scores):
    scores[(player + 2) % 3] = 1
    return board[0] == 0


def observe(board, player, obs):
    obs[board[0]] = 1


def sticks(**changes):
    """Three players take one or two of seven sticks. The last stick wins."""
    rules = {"start": start, "legal": legal, "play": play, "result": result, "observe": observe}
    sizes = {"board": 1, "moves": 2, "observation": 8, "players": 3}
    return BoardGame("sticks", **(rules | sizes | changes))


def random_states(game, count, moves, rng):
    states = game.initial(count)
    for _ in range(moves):
        states = game.after(
            states, (rng.random((len(states), game.moves)) * game.legal(states)).argmax(1)
        )
        states = states[game.mover(states) >= 0]
    return states


@pytest.mark.parametrize("name", ["tictactoe-v3", "connect_four-v3"])
def test_a_twin_plays_its_originals_games(name):
    ours, theirs = (pettingzoo.make("aec", f"{home}/{name}") for home in ("fast", "classic"))
    assert ours.possible_agents == theirs.possible_agents
    rng, endings = np.random.default_rng(0), set()
    for seed in range(40):
        ours.reset(seed=seed)
        theirs.reset(seed=seed)
        for agent in theirs.agent_iter():
            assert (ours.agent_selection, ours.agents) == (agent, theirs.agents)
            assert ours.observation_space(agent) == theirs.observation_space(agent)
            assert ours.action_space(agent) == theirs.action_space(agent)
            np.testing.assert_equal(ours.last(), theirs.last())
            for other in theirs.agents:
                np.testing.assert_equal(ours.observe(other), theirs.observe(other))
            obs, reward, over, _, _ = theirs.last()
            move = None if over else int(rng.choice(np.flatnonzero(obs["action_mask"])))
            endings |= {(agent, reward)} if over else set()
            ours.step(move)
            theirs.step(move)
        assert not ours.agents
    assert len(endings) >= 4


def test_an_illegal_move_loses_as_in_the_original():
    for home in ("fast", "classic"):
        env = pettingzoo.make("aec", f"{home}/tictactoe-v3")
        env.reset()
        env.step(4)
        env.step(4)
        assert env.rewards == {"player_1": 0, "player_2": -1} and all(env.terminations.values())


def test_an_argument_that_a_twin_lacks_is_refused_by_name():
    with pytest.raises(TypeError, match="screen_scaling"):
        pettingzoo.make("aec", "fast/connect_four-v3", screen_scaling=3)
    with pytest.raises(ValueError, match="rgb_array"):
        pettingzoo.make("aec", "fast/connect_four-v3", render_mode="rgb_array")


def test_othello_follows_openspiels_rules():
    theirs = pytest.importorskip("pyspiel").load_game("othello")
    game, rng, passes = make_native("churn/othello-v0", size=8), np.random.default_rng(0), 0
    for _ in range(20):
        state, reference = game.initial(), theirs.new_initial_state()
        while not reference.is_terminal():
            assert game.mover(state)[0] == reference.current_player()
            assert np.flatnonzero(game.legal(state)).tolist() == reference.legal_actions()
            move = int(rng.choice(reference.legal_actions()))
            passes += move == 64
            state = game.after(state, move)
            reference.apply_action(move)
        assert game.mover(state)[0] == -1
        assert game.scores(state)[0].tolist() == reference.returns()
    assert passes


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [sticks, dots, lambda: make_native("churn/othello-v0")])
def test_the_face_passes_pettingzoos_test(make):
    api_test(as_pettingzoo(make(), "ansi"), num_cycles=50)


def test_three_players_take_turns_and_are_paid_once():
    env = as_pettingzoo(sticks())
    env.reset()
    turns = []
    for move in (1, 1, 0, 0, 0):
        turns.append(env.agent_selection)
        assert not any(env.rewards.values())
        env.step(move)
    assert turns == ["player_0", "player_1", "player_2", "player_0", "player_1"]
    assert env.outcome() == env.rewards == {"player_0": 0, "player_1": 1, "player_2": 0}


def test_who_closes_a_box_moves_again_and_the_text_shows_it():
    env = as_pettingzoo(dots(), "ansi")
    env.reset()
    for move in (0, 2, 6, 7):
        env.step(move)
    assert env.agent_selection == "player_1"
    assert env.render().splitlines()[:2] == ["+ - + 1 +", "| B |   8 "]
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_a_copy_of_the_face_goes_on_alone():
    env = pettingzoo.make("aec", "fast/tictactoe-v3", render_mode="ansi")
    env.reset()
    env.step(4)
    other = copy.deepcopy(env)
    other.step(1)
    assert (env.render(), other.render()) == ("0 3 6\n1 X 7\n2 5 8", "0 3 6\nO X 7\n2 5 8")


def test_a_restored_game_goes_on_as_the_first_does():
    first, second = (make_native("fast/tictactoe-v3") for _ in range(2))
    worlds = np.arange(3)
    for game in (first, second):
        game.allocate(3)
    first.reset(worlds, worlds)
    for turn, moves in enumerate([[0, 4, 8], [3, 3, 3], [1, 3, 7], [4, 0, 4], [2, 0, 5]]):
        second.restore(first.save())
        for game in (first, second):
            game.step(
                worlds, [Orders(kind=0, world=worlds, slot=worlds * 0 + turn % 2, action=moves)]
            )
        ours, theirs = (game.observe(worlds).groups[0] for game in (first, second))
        for column in ("flags", "reward", "obs", "mask"):
            np.testing.assert_array_equal(getattr(ours, column), getattr(theirs, column))
    assert first.outcome(worlds).tolist() == [[1, -1], [-1, 0], [0, 0]]
    second.allocate(2)
    with pytest.raises(ValueError, match="shape"):
        second.restore(first.save())


def test_stepping_a_clone_leaves_its_world_alone():
    game = make_native("fast/connect_four-v3")
    game.allocate(2)
    later = game.after(game.states[[1]], 3)
    assert game.board(later[0])[5, 3] == 1 and not game.states.any()
    for move in (7, -1, 0.5):
        with pytest.raises(ValueError, match=f"move {move} is not legal"):
            game.after(later, move)


def plain_minimax(game, state, depth, me, weights):
    mover = game.mover(state)[0]
    if mover < 0:
        return game.scores(state)[0, me]
    if depth == 0:
        return (game.observations(state, me)["observation"] * weights).sum()
    children = [game.after(state, move) for move in np.flatnonzero(game.legal(state))]
    values = [plain_minimax(game, child, depth - 1, me, weights) for child in children]
    return max(values) if mover == me else min(values)


@pytest.mark.parametrize(
    ("make", "moves"), [(dots, 7), (sticks, 1), (lambda: make_native("churn/othello-v0"), 27)]
)
def test_minimax_equals_plain_recursion(make, moves):
    game, rng = make(), np.random.default_rng(0)
    states = random_states(game, 5, moves, rng)
    weights = rng.normal(0, 0.05, game.kinds[0].observation_space["observation"].shape)
    values = minimax(game, states, 4, weights)
    np.testing.assert_array_equal(values > -np.inf, game.legal(states))
    for row, move in np.argwhere(game.legal(states)):
        child = game.after(states[[row]], move)
        expected = plain_minimax(game, child, 3, game.mover(states)[row], weights)
        assert values[row, move] == pytest.approx(expected)


def test_minimax_solves_tic_tac_toe():
    game = make_native("fast/tictactoe-v3")
    assert not minimax(game, game.initial(), 9).any()
    # Only the centre answers a corner.
    replies = minimax(game, game.after(game.initial(), 0), 8)[0]
    assert replies[1:].tolist() == [-1, -1, -1, 0, -1, -1, -1, -1]


def stuck(board, player, mask):
    mask[0] = board[0] > 5


def fourth_player(board, player, move):
    return 3


def returns_moves(board, player, mask):
    return [0, 1]


def random_pile(board):
    board[0] = np.random.randint(5, 8)


@numba.njit
def slips(draw=0.5):
    return random.random() < draw


def random_slip(board, player, move):
    board[0] -= 1 + slips()
    return 0


halved = numba.vectorize(lambda pile: pile // 2)


def start_by_vectorized(board):
    board[0] = halved(14)


def nan_score(board, player, scores):
    scores[0] = np.nan
    return board[0] < 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"legal": stuck}, r"(?s)legal\(\) of sticks.*no legal move.*\[5\]"),
        ({"play": fourth_player}, r"play\(\) of sticks.*player that does not exist"),
        ({"result": nan_score}, r"result\(\) of sticks.*NaN"),
        ({"observation": 7}, r"observe\(\) of sticks.*out of bounds.*obs \(7,\)"),
        ({"moves": 1}, r"legal\(\) of sticks.*out of bounds.*mask \(1,\)"),
        ({"legal": returns_moves}, r"`legal` of sticks cannot be compiled.*returns nothing"),
        ({"board": (2, 0)}, "Each size of board"),
        ({"return_bounds": (1, -1)}, r"must be \(lowest, highest\)"),
        ({"start": random_pile}, "`start` of sticks draws random numbers"),
        ({"play": random_slip}, "`play` of sticks draws random numbers"),
        ({"start": start_by_vectorized}, "`start` of sticks calls.*@numba.njit"),
    ],
)
def test_a_faulty_game_is_told_what_is_wrong(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        game = sticks(**changes)
        game.after(game.after(game.initial(), 0), 0)


@helper
def put(board, cell):
    board[cell] = 9


@numba.njit("void(int32[::1], int64)", inline="always")
def put_with_a_signature(board, cell):
    put(board, cell)


@numba.njit(boundscheck=False)
def put_flat(board, cell):
    board.flat[cell] = 9


@numba.njit
def count_down(depth):
    return 0 if depth == 0 else 1 + count_down(depth - 1)


OTHER_FILE = types.ModuleType("other_file")
OTHER_FILE.put = put_with_a_signature


def play_with_mistakes(board, player, move):
    if move == 0:
        board[0] = count_down(3000) - 2999
    elif move == 1:
        OTHER_FILE.put(board, 2)
    elif move == 2:
        put_flat(board, 2)
    elif move == 3:
        board[np.array([0, 2])] = 9
    else:
        board[0] = count_down(-1)
    return 0


def any_move(board, player, mask):
    mask[:] = True


def test_a_helpers_mistake_is_an_error_and_leaves_other_worlds_alone():
    game, first = sticks(play=play_with_mistakes, legal=any_move, moves=5), np.zeros(1, np.int64)
    game.allocate(2)
    for move, message in enumerate([*["out of bounds"] * 3, "recursion in count_down"], start=1):
        game.reset(np.arange(2), np.arange(2))
        with pytest.raises(ValueError, match=rf"play\(\) of sticks failed.*{message}"):
            game.step(first, [Orders(kind=0, world=first, slot=first, action=first + move)])
        assert game.states[1].tolist() == [7, 0]
    assert game.after(game.initial(), 0).tolist() == [[1, 0]]
