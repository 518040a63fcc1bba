"""The exact response in OpenSpiel's games, against published and hand-worked values."""

import pytest

import marl
from marl_envs import openspiel


def test_random_kuhn_poker_loses_what_is_published():
    found = marl.exploit("openspiel/kuhn_poker", marl.Random(), exact=True)
    assert found.mean_return == pytest.approx({"player_0": 1 / 2, "player_1": 5 / 12})


def test_paper_always_beats_a_script_that_plays_rock(monkeypatch):
    monkeypatch.setattr("marl.evaluation.best_response.exact._FEWEST_CALLS", 1)
    found = marl.exploit("openspiel/matrix_rps", marl.Scripted(lambda obs, info: 0), exact=True)
    assert found.mean_return == found.win_rate == {"player_0": 1, "player_1": 1}


@pytest.mark.parametrize("greedy", [False, True])
def test_a_network_is_answered_by_the_move_that_beats_its_chances(greedy):
    env = openspiel.make("matrix_brps")
    shown, _ = env.reset(seed=0)
    policy = marl.Policy(env.observation_space("player_1"), env.action_space("player_1"))
    rock, paper, scissors = chances = policy.probabilities(shown["player_1"])
    if greedy:
        rock, paper, scissors = map(float, chances == chances.max())
    best = max(50 * scissors - 25 * paper, 25 * rock - 5 * scissors, 5 * paper - 50 * rock)
    found = marl.exploit("openspiel/matrix_brps", policy, greedy=greedy, exact=True)
    assert found.mean_return["player_0"] == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize(
    ("game", "options", "cause"),
    [
        ("connect_four", {}, "more than 600,000 histories"),
        ("kuhn_poker", {"max_ticks": 2}, "max_ticks"),
        ("kuhn_poker", {"outcome": lambda episode: episode.returns}, "outcome"),
    ],
)
def test_nothing_else_is_called_exact(game, options, cause):
    with pytest.raises(marl.SettingsError, match=cause):
        marl.exploit(f"openspiel/{game}", marl.Random(), exact=True, **options)
