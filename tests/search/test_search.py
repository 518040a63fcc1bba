"""marl.Search against exact solutions, on the board kit and on plain PettingZoo envs."""

import threading

import numpy as np
import pettingzoo
import pytest
import torch
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import BaseWrapper, OrderEnforcingWrapper

import marl
from marl.search.evaluators import CompiledEvaluator, Evaluator
from marl.search.simulators import hides_nothing, simulator_for_env
from marl.worlds.declarations import read_declaration
from marl_envs import as_pettingzoo, make_native
from marl_envs.boards import minimax
from tests.envs.test_boards import dots, random_states, sticks
from tests.search.games import Bluff, Coins, Tree, lead_after


def untrained(env, net=None, **options):
    agent = env.possible_agents[0]
    return marl.Policy(env.observation_space(agent), env.action_space(agent), net, **options)


def started(env, moves=(), seed=0):
    env.reset(seed=seed)
    for move in moves:
        env.step(move)
    return env


def searched(game, states, simulations, policy=None):
    env = started(as_pettingzoo(game))
    search = marl.Search(policy or untrained(env), simulations)
    return search._run(simulator_for_env(env), states, np.zeros((len(states), game.moves)))


@pytest.mark.parametrize(
    ("make", "moves"), [(lambda: make_native("fast/tictactoe-v3"), 4), (dots, 7)]
)
def test_a_search_that_reaches_every_end_plays_perfectly(make, moves):
    game = make()
    states = random_states(game, 100, moves, np.random.default_rng(0))
    found, exact = searched(game, states, 330), minimax(game, states, 12)
    assert (exact.max(axis=1) > np.where(game.legal(states), exact, 9).min(axis=1)).sum() > 20
    np.testing.assert_array_equal(exact[np.arange(len(states)), found.move], exact.max(axis=1))
    np.testing.assert_allclose((found.policy * found.q).sum(axis=1), exact.max(axis=1), atol=1e-5)


def test_each_of_three_players_plays_for_itself():
    game = sticks()
    # With 2 sticks left, player 0 takes both. So with 3 left, player 2 cannot win.
    two, three = game.initial(), game.initial()
    two[0], three[0] = (2, 0), (3, 2)
    found = searched(game, np.concatenate([two, three]), 20)
    assert found.move[0] == 1 and found.q[0, 1] == 1 and not found.q[1].any()


class Oracle(marl.Network):
    """Knows who leads in boxes, and nothing about moves."""

    def __init__(self, spec):
        super().__init__()
        self.gives_q = spec.head == "q"

    def forward(self, inputs, state):
        obs = inputs["obs.observation"]
        lead = (obs[:, 12:16].sum(1) - obs[:, 16:].sum(1)) / 4
        return marl.Outputs(obs, torch.zeros(len(obs), 12) + lead[:, None] * self.gives_q, lead)


@pytest.mark.parametrize("head", ["actor_critic", "q"])
def test_a_value_follows_its_mover(head):
    game = dots()
    state = game.after(game.after(game.after(game.initial(), 0), 2), 6)
    state[0, 12 + 3] = 2  # The mover, player 1, has a box already.
    found = searched(game, state, 36, untrained(as_pettingzoo(game), Oracle, head=head))
    # Line 7 closes a box and keeps the turn. Other lines pass the turn to a player who is behind.
    assert found.move[0] == 7 and found.q[0, 7] > 0.4 and found.link[0, 7] == pytest.approx(1)
    assert found.q[0, 11] > 0.1 and found.link[0, 11] == pytest.approx(-1)
    assert found.onward[0, 11] == pytest.approx(-found.q[0, 11])


@pytest.mark.parametrize(
    "net", [marl.Net(patterns=16, hidden=(8,)), marl.Net(activation="tanh", normalise="always")]
)
def test_the_compiled_evaluator_equals_torch(net):
    game = make_native("fast/connect_four-v3")
    env = started(as_pettingzoo(game))
    states, policy = random_states(game, 30, 12, np.random.default_rng(0)), untrained(env, net)
    positions = simulator_for_env(env).begin(states, 1)
    policy.observe_inputs({"obs": positions.obs, "t": positions.mover}, lambda total: total)
    torch.manual_seed(0)
    for weight in policy.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    assert CompiledEvaluator.takes(policy)
    fast, plain = (kind(policy, 2.0, 0.7)(positions) for kind in (CompiledEvaluator, Evaluator))
    for ours, reference in zip(fast, plain, strict=True):
        np.testing.assert_allclose(ours, reference, atol=1e-4)


@pytest.mark.parametrize("home", ["classic", "fast"])
def test_act_blocks_a_line_and_leaves_the_env_as_it_was(home):
    env, twin = (
        started(pettingzoo.make("aec", f"{home}/connect_four-v3"), [5, 0, 5, 0, 5])
        for _ in range(2)
    )
    search = marl.Search(untrained(env), simulations=100)
    assert search.act(env) == 5
    for move in (0, 5):
        assert env.agent_selection == twin.agent_selection
        np.testing.assert_equal(env.last(), twin.last())
        env.step(move)
        twin.step(move)
    assert search.act(env) is None


@pytest.mark.parametrize("seed", range(4))
def test_act_counts_rewards_on_the_way_and_second_moves(seed):
    env = started(Coins(shuffled=True), seed=seed)
    search = marl.Search(untrained(env), simulations=130)
    while env.row:
        move = search.act(env)
        assert lead_after(env.row, move - 5) == max(lead_after(env.row, end) for end in (0, 1))
        env.step(move)


class LeftCoinsOnly(Coins):
    def reset(self, seed=None, options=None):
        super().reset(seed, options)
        self.infos = {agent: {self.key: np.array([1, 0], np.int8)} for agent in self.agents}


@pytest.mark.parametrize(
    ("key", "mask"), [("action_mask", None), ("may", "may"), ("may", lambda obs, info: info["may"])]
)
def test_act_obeys_a_mask_in_the_info(monkeypatch, key, mask):
    monkeypatch.setattr(LeftCoinsOnly, "key", key, raising=False)
    env = started(LeftCoinsOnly(row=(2, 3, 9)))
    assert lead_after(env.row, 1) > lead_after(env.row, 0)
    assert marl.Search(untrained(env), simulations=16).act(env, mask=mask) == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_a_search_plays_any_env_in_evaluate(workers):
    search = marl.Search(untrained(Coins()), simulations=130)
    result = marl.evaluate(
        Coins, {"s": search}, {"*": "s"}, episodes=2, num_envs=2, workers=workers, greedy=True
    )
    best = max(lead_after(list(Coins().start), end) for end in (0, 1))
    assert [life["return"] for life in result.lives if life["agent"] == "ann"] == [best, best]


def test_a_search_wins_a_tournament_against_its_own_policy():
    policy = untrained(pettingzoo.make("aec", "fast/tictactoe-v3"))
    players = {"alone": policy, "search": marl.Search(policy, 300)}
    ratings = marl.league.tournament("fast/tictactoe-v3", players, games=32).ratings
    assert ratings["search"] > ratings["alone"] + 250


def declared(env, **metadata):
    env.metadata = env.metadata | {"perfect_information": True} | metadata
    return env


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Coins(dice=True), "dice or hidden cards"),
        (Bluff, "dice or hidden cards"),
        (lambda: declared(pettingzoo.make("aec", "classic/rps-v2")), "does not see the move"),
        (lambda: pettingzoo.make("aec", "churn/kuhn-v0"), '{"perfect_information": True}'),
        (lambda: Tree([(1, [])], perfect_information=False), "does not declare"),
        (lambda: pettingzoo.make("parallel", "churn/rps-v0"), "turn-based"),
    ],
)
def test_a_game_that_a_copy_could_cheat_at_is_refused(make, reason):
    env = started(make())
    assert not hides_nothing(env)
    with pytest.raises(marl.SettingsError, match=reason):
        marl.Search(untrained(env)).act(env)
    with pytest.raises(marl.SettingsError, match=reason):
        marl.evaluate(make, {"s": marl.Search(untrained(env))}, {"*": "s"}, episodes=1)


def test_a_known_game_is_declared_through_wrappers_but_its_bounds_only_through_plain_ones():
    class Variant(tictactoe.raw_env):
        pass

    class Shaped(BaseWrapper):
        pass

    for name in ("classic/tictactoe-v3", "classic/connect_four-v3", "fast/connect_four-v3"):
        env = pettingzoo.make("aec", name)
        assert read_declaration(OrderEnforcingWrapper(env)) == (True, (-1, 1), True)
        assert read_declaration(OrderEnforcingWrapper(Shaped(env))) == (True, None, False)
        assert read_declaration(declared(Shaped(env), return_bounds=[0, 5]))[:2] == (True, (0, 5))
        assert not read_declaration(declared(Shaped(env), perfect_information=False))[0]
    for name in ("classic/chess-v6", "classic/go-v6"):
        assert read_declaration(pettingzoo.make("aec", name)).perfect_information
    assert read_declaration(Variant()) == (False, None, False)
    for wrong in ({"perfect_information": "no"}, {"return_bounds": 1}, {"return_bounds": (1, 0)}):
        with pytest.raises(marl.SettingsError, match="must be"):
            read_declaration(Tree([], **wrong))


def test_a_wrapper_that_observes_anew_must_declare_for_itself():
    class Foggy(BaseWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.metadata = env.metadata

        def observe(self, agent):
            return self.env.observe(agent)

    class Clear(Foggy):
        metadata = {"perfect_information": True}  # noqa: RUF012

    for game in (pettingzoo.make("aec", "classic/tictactoe-v3"), Tree([(1, []), (0, [])])):
        search, foggy = marl.Search(untrained(started(game))), OrderEnforcingWrapper(Foggy(game))
        with pytest.raises(marl.SettingsError, match=r'any wrapper.*\{"perfect_information'):
            search.act(started(foggy))
        assert read_declaration(OrderEnforcingWrapper(Clear(game))).perfect_information


def test_the_line_to_add_works_though_the_constructor_sets_metadata():
    class Own(tictactoe.raw_env):
        metadata = tictactoe.raw_env.metadata | {"perfect_information": True}

        def __init__(self):
            super().__init__()
            self.metadata = {"name": "own"}

    assert read_declaration(OrderEnforcingWrapper(Own())).perfect_information


def rare_prize(depth):
    """The first player may win 1 at once, or win 3 by choosing its last move every time."""
    onward = (0, [(0, rare_prize(depth - 1))]) if depth else (3, [])
    return [(1, []), (-1, []), (-1, []), onward]


@pytest.mark.parametrize("metadata", [{}, {"return_bounds": (-3, 3)}])
def test_the_best_result_of_random_games_is_no_bound(metadata):
    env = started(Tree(rare_prize(5), **metadata))
    assert simulator_for_env(env).payoffs.spread == 2  # They never won the prize.
    assert marl.Search(untrained(env), 40).act(env) == 3


def test_a_bound_counts_what_the_game_has_paid_already():
    # After a fee of 1, the highest return of 1 takes a reward of 2.
    tree = [(-1, [(0, [(1, []), (0, [(0, [(2, [])])])])])]
    env = started(Tree(tree, return_bounds=(-1, 1)), [0, 0])
    search = marl.Search(untrained(env), 8)
    assert search.act(env) == 1
    arguments = {"tree": tree, "return_bounds": (-1, 1)}
    result = marl.evaluate(Tree, {"s": search}, {"*": "s"}, env_args=arguments, episodes=1)
    assert [life["return"] for life in result.lives if life["agent"] == "ann"] == [1]


def test_a_declared_bound_ends_the_search_early_and_a_false_one_is_refused(monkeypatch):
    def positions_tried(tree, **metadata):
        env, moves = started(Tree(tree, **metadata)), []
        search = marl.Search(untrained(env), 200)
        search.act(env)
        with monkeypatch.context() as patch:
            patch.setattr(Tree, "observe", lambda *_: moves.append(1) or np.zeros(12, np.float32))
            assert search.act(env) == 0
        return len(moves)

    tree = [(1, []), (-1, []), (0, [(0, [(0, [(0, [])] * 4)] * 4)] * 4)]
    assert positions_tried(tree, return_bounds=(-1, 1)) < 5 < positions_tried(tree)
    with pytest.raises(marl.SettingsError, match="return_bounds"):
        positions_tried([(2, [])], return_bounds=(-1, 1))


def test_what_would_lead_the_search_outside_its_tree_is_refused():
    game = dots()
    full = game.initial()
    full[0, :-1] = 1
    with pytest.raises(marl.SettingsError, match="has a legal move"):
        searched(game, full, 4)
    env = started(Tree([(np.nan, [])]))
    with pytest.raises(marl.EnvError, match="finite"):
        marl.Search(untrained(env), 4).act(env)


def test_an_env_that_cannot_be_copied_is_still_played_in_a_run():
    def locked():
        env = Coins(row=(1, 5))
        env.lock = threading.Lock()
        return env

    search = marl.Search(untrained(locked()), simulations=8)
    with pytest.raises(marl.SettingsError, match="cannot copy coins"):
        search.act(started(locked()))
    result = marl.evaluate(locked, {"s": search}, {"*": "s"}, episodes=1)
    assert max(life["return"] for life in result.lives) == 6


def test_what_a_search_cannot_use_is_named():
    env = started(Coins())
    with pytest.raises(marl.SettingsError, match="pick one"):
        marl.Search({"main": untrained(env)})
    with pytest.raises(marl.SettingsError, match="simulations"):
        marl.Search(untrained(env), simulations=0)
    with pytest.raises(marl.SettingsError, match="but the env"):
        marl.Search(untrained(Coins(row=(1, 2)))).act(env)
    with pytest.raises(marl.SettingsError, match="reset"):
        marl.Search(untrained(env)).act(Coins())
    with pytest.warns(UserWarning, match="first of a life"):
        assert marl.Search(untrained(env, marl.Net(recurrent="gru")), 4).act(env) in (5, 6)


@pytest.mark.parametrize("has_agents", [True, False])
def test_a_game_that_is_over_at_its_start_is_refused(has_agents):
    class Over(Coins):
        possible_agents = Coins.possible_agents if has_agents else ()

        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.agents = []

    with pytest.raises(marl.SettingsError, match="over as soon as it is reset"):
        simulator_for_env(Over())


def test_a_game_that_is_only_sometimes_over_at_its_start_is_probed():
    class Forfeit(Coins):
        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.terminations = dict.fromkeys(self.agents, seed in (1, 2))

    assert simulator_for_env(Forfeit()).payoffs.has_margins
