from types import SimpleNamespace

import numpy as np
import pettingzoo
import pytest

from marl_envs.games import RockPaperScissors, expected_payoffs, exploitability
from tests.envs.test_games import play, started

KUHN, LEDUC = "churn/kuhn-v0", "churn/leduc-v0"


def uniform(obs, info):
    return info["action_mask"] / info["action_mask"].sum()


def always(*chances):
    return lambda obs, info: chances


def read(obs):
    """An observation as (seat, card, public card, moves), by the layout in the docs."""
    leduc = len(obs) > 13
    public = int(obs[5:8].argmax()) if leduc and obs[5:8].any() else None
    moves = "".join("cr"[i % 2] for i in np.flatnonzero(obs[9 if leduc else 5 : -2]))
    return int(obs[1]), int(obs[2:5].argmax()), public, moves


def read_spiel(state):
    """The same, from an OpenSpiel state."""
    seat, history = state.current_player(), state.full_history()
    cards = [item.action for item in history if item.player < 0]
    actions = [item.action for item in history if item.player >= 0]
    if state.num_distinct_actions() == 2:
        return seat, cards[seat], None, "".join("cr"[action] for action in actions)
    public = cards[2] // 2 if len(cards) > 2 else None
    return seat, cards[seat] // 2, public, "".join("fcr"[action] for action in actions)


def random_policy(spiel_game, rng):
    """One random policy, in our form and in OpenSpiel's."""
    from open_spiel.python.policy import TabularPolicy

    theirs, table = TabularPolicy(spiel_game), {}
    for state, row in zip(theirs.states, theirs.action_probability_array, strict=True):
        drawn = rng.dirichlet(np.full(len(row), 0.5)) * state.legal_actions_mask()
        row[:] = table.setdefault(read_spiel(state), drawn / drawn.sum())
    return lambda obs, info: table[read(obs)], theirs


def test_uniform_play():
    assert exploitability("churn/rps-v0", uniform) == pytest.approx(0)
    assert exploitability(KUHN, uniform) == pytest.approx(0.458333, abs=1e-6)
    assert exploitability(LEDUC, uniform) == pytest.approx(2.373611, abs=1e-6)
    assert exploitability(LEDUC, always(1, 1, 1)) == pytest.approx(2.373611, abs=1e-6)


def kuhn_family(alpha):
    by_moves = {  # The chance to bet or call with J, Q and K.
        "": (alpha, 0, 3 * alpha),
        "cr": (0, alpha + 1 / 3, 1),
        "c": (1 / 3, 0, 1),
        "r": (0, 1 / 3, 1),
    }

    def policy(obs, info):
        _, card, _, moves = read(obs)
        return 1 - by_moves[moves][card], by_moves[moves][card]

    return policy


@pytest.mark.parametrize("alpha", [0, 0.1, 1 / 3])
def test_kuhns_equilibria(alpha):
    policy = kuhn_family(alpha)
    assert exploitability(KUHN, policy) == pytest.approx(0)
    assert expected_payoffs(KUHN, policy, kuhn_family(0.2)) == pytest.approx((-1 / 18, 1 / 18))


@pytest.mark.parametrize(("env_id", "name"), [(KUHN, "kuhn_poker"), (LEDUC, "leduc_poker")])
def test_random_policies_and_their_mixture_agree_with_openspiel(env_id, name):
    pyspiel = pytest.importorskip("pyspiel")
    from open_spiel.python.algorithms.policy_aggregator import PolicyAggregator
    from open_spiel.python.policy import python_policy_to_pyspiel_policy as compiled

    game, rng, weights = pyspiel.load_game(name), np.random.default_rng(0), [0.3, 0.7]
    ours, theirs = zip(*(random_policy(game, rng) for _ in weights), strict=True)
    tables = [compiled(policy) for policy in theirs]
    for policy, table in zip(ours, tables, strict=True):
        assert exploitability(env_id, policy) == pytest.approx(pyspiel.exploitability(game, table))

    returns = [
        pyspiel.expected_returns(game.new_initial_state(), seated, -1, True)[seat]
        for seat, seated in enumerate([tables, tables[::-1]])
    ]
    assert expected_payoffs(env_id, *ours) == pytest.approx(returns)

    mixture = PolicyAggregator(game).aggregate([0, 1], [list(theirs)] * 2, [weights] * 2)
    expected = pyspiel.exploitability(game, compiled(mixture.to_tabular()))
    assert exploitability(env_id, ours, weights) == pytest.approx(expected)


@pytest.mark.parametrize("env_id", [KUHN, LEDUC])
def test_played_games_average_to_the_exact_payoff(env_id):
    env = started(pettingzoo.make("aec", env_id).native, 100_000)
    ticks = play(env, 100_000, np.random.default_rng(0))
    won = np.concatenate([env.outcome(tick.done)[:, 0] for _, tick, _ in ticks])
    exact = expected_payoffs(env, uniform, uniform)[0]
    assert won.mean() == pytest.approx(exact, abs=4 * won.std() / np.sqrt(len(won)))


def test_biased_rock_paper_scissors():
    game = pettingzoo.make("parallel", "churn/rps-v0", payoff=[[0, -1, 2], [1, 0, -3], [-2, 3, 0]])
    pure = [SimpleNamespace(probabilities=always(*row)) for row in np.eye(3)]
    assert [exploitability(game, policy) for policy in pure] == [1, 3, 2]
    assert exploitability(game, pure) == pytest.approx(1 / 3)
    assert exploitability(game, pure, [3, 2, 1]) == pytest.approx(0)
    assert expected_payoffs(game, pure[0], pure, opponent_weights=[0, 1, 3]) == (1.25, 1.25)


def test_a_policy_per_seat():
    game = RockPaperScissors([[3, -1, 9], [-2, 1, 9]])
    seats = {"player_0": always(3, 4, 0), "player_1": [always(1, 0, 0), always(0, 1, 0)]}
    assert exploitability(game, seats, {"player_0": None, "player_1": [2, 5]}) == pytest.approx(0)
    assert exploitability(game, seats) == pytest.approx((1 - 1 / 7) / 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("churn/skirmish-v0", uniform), "Exact values exist for"),
        ((KUHN, []), "at least one policy"),
        ((KUHN, [uniform], [1, 1]), "weights must be 1 finite"),
        ((KUHN, [uniform] * 2, [2, -1]), "none negative"),
        ((KUHN, {"main": uniform}), "must have the keys"),
        ((KUHN, lambda obs, info: 1), "must give 2 probabilities"),
        ((KUHN, always(np.nan, 1)), "must give 2 probabilities"),
        ((LEDUC, always(1, 0, 0)), r"legal actions \[1, 2\]"),
        ((KUHN, None), "A policy has probabilities"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        exploitability(*arguments)
