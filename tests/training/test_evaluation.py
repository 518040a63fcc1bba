import math
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import marl
from tests.training.envs import Arena
from tests.training.runs import weights


def always(action):
    return marl.Scripted(lambda obs, info: action)


def cycling(*actions):
    """Each life keeps to the next of these actions."""
    remaining = iter(actions)
    return marl.Scripted.per_life(lambda agent, rng: always(next(remaining)).act)


def test_means_and_lives_match_hand_worked_numbers():
    # Red's lives earn 3 and 5, and blue's one life 4 * 1.
    result = marl.evaluate(Arena, {"red": always(1), "blue": always(1)}, episodes=5, num_envs=2)
    assert result.episodes == 5
    assert result.mean_return == {"red": 4, "blue": 4}
    assert result.episode_return == {"red": 8, "blue": 4}
    assert result.population == {"red": 8 / 5, "blue": 4 / 5}
    assert len(result.lives) == 15
    shared = {"world": 0, "episode": 0, "ended": "terminated", "parent": None, "born": 0}
    lives = [(0, "red_0", "red", 3), (2, "blue_0", "blue", 4), (1, "red_1", "red", 5)]
    assert result.lives[:3] == [
        shared
        | {"life": life, "agent": agent, "policy": team, "team": team}
        | dict.fromkeys(("return", "length", "died"), n)
        for life, agent, team, n in lives
    ]


def test_wins_draws_and_their_interval():
    # Blue earns 0, 8, 4, 8 and 0 against red's 4.
    policies = {"red": always(1), "blue": cycling(0, 2, 1, 2, 0)}
    lives = {"lives": {"red_0": 4, "blue_0": 4}}
    result = marl.evaluate(Arena, policies, env_args=lives, episodes=5, num_envs=1)
    assert result.win_rate == {"red": 0.4, "blue": 0.4}
    assert result.draw_rate == {"red": 0.2, "blue": 0.2}
    wilson = stats.binomtest(2, 5).proportion_ci(method="wilson")
    assert result.win_interval["blue"] == pytest.approx(tuple(wilson), abs=1e-4)
    student = stats.ttest_1samp([0, 8, 4, 8, 0], 0).confidence_interval()
    assert result.return_interval["blue"] == pytest.approx(tuple(student))
    assert result.return_interval["red"] == (4, 4)


def test_lives_of_one_episode_are_not_taken_for_independent():
    policy = cycling(*np.repeat([0, 2, 1, 2], 10).tolist())
    lives = {"lives": {f"ant_{n}": 1 for n in range(10)}}
    result = marl.evaluate(Arena, {"ant": policy}, env_args=lives, episodes=4, num_envs=1)
    student = stats.ttest_1samp([0, 2, 1, 2], 0).confidence_interval()
    assert result.return_interval["ant"] == pytest.approx(tuple(student))
    assert result.win_rate == {}


def test_one_episode_gives_no_false_confidence():
    result = marl.evaluate(Arena, {"all": always(1)}, episodes=1)
    assert result.return_interval == {"all": (-math.inf, math.inf)}


def test_short_episodes_are_not_favoured():
    lengths = iter([1, 1, 30, 30])

    def env():
        return Arena({"solo_0": next(lengths)})

    result = marl.evaluate(env, {"solo": always(1)}, episodes=8, num_envs=4)
    assert Counter(life["world"] for life in result.lives) == dict.fromkeys(range(4), 2)
    assert result.mean_return == {"solo": 15.5}


def test_seats_with_one_prefix_compete_when_policies_differ():
    lives = {"lives": {"player_0": 2, "player_1": 2}}
    policies, assign = {"a": always(2), "b": always(1)}, {"player_0": "a", "player_1": "b"}
    assert marl.evaluate(Arena, policies, assign, env_args=lives).win_rate == {"a": 1, "b": 0}
    together = marl.evaluate(Arena, policies, assign, env_args=lives, teams={"*": "us"})
    assert together.win_rate == {}


def test_an_outcome_function_decides_the_winner():
    def least(episode):
        return {team: -total for team, total in episode.returns.items()}

    policies = {"red": always(1), "blue": always(1)}
    assert marl.evaluate(Arena, policies, episodes=2, outcome=least).win_rate["blue"] == 1


def test_win_rates_on_a_native_env():
    policies = {"paper": always(1), "rock": always(0)}
    assign = {"player_0": "rock", "player_1": "paper"}
    result = marl.evaluate("churn/rps-v0", policies, assign, episodes=20)
    assert result.mean_return == {"paper": 1, "rock": -1}
    assert result.win_rate == {"paper": 1, "rock": 0}


def test_an_endless_env_is_capped():
    endless = {"env_args": {"lives": {"solo_0": math.inf}}, "episodes": 1}
    (life,) = marl.evaluate(Arena, {"solo": always(1)}, max_ticks=7, **endless).lives
    assert (life["return"], life["length"], life["ended"]) == (7, 7, "truncated")
    with pytest.warns(UserWarning, match="cut at 1000 ticks"):
        assert marl.evaluate(Arena, {"solo": always(1)}, **endless).mean_return == {"solo": 1000}


def test_the_seed_decides_the_result_and_the_policy_is_unchanged():
    policies = {"main": marl.Policy(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))}
    before = weights(policies)
    first, again, other = (marl.evaluate(Arena, policies, episodes=4, seed=s) for s in (0, 0, 1))
    assert first.lives == again.lives != other.lives
    assert weights(policies) == before


def test_greedy_takes_the_likeliest_action():
    class Blind(Arena):
        def look(self, agents):
            return dict.fromkeys(agents, np.ones(2, np.float32))

    policy = marl.Policy(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))
    actions = {True: [], False: []}
    for greedy, taken in actions.items():
        marl.evaluate(
            Blind, {"main": policy}, env_args={"actions": taken}, episodes=4, greedy=greedy
        )
    assert {action for _, action in actions[True]} == {policy.probabilities(np.ones(2)).argmax()}
    assert {action for _, action in actions[False]} == {0, 1, 2}


def test_an_agent_with_no_policy_plays_randomly_and_is_not_scored():
    with pytest.warns(UserWarning, match="'blue_0' plays randomly"):
        result = marl.evaluate(Arena, {"red": always(2), "green": always(0)}, episodes=2)
    assert result.mean_return == {"red": 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes must be"),
        ({"greedy": "no"}, "greedy must be true or false"),
        ({"outcome": {"red": 1}}, "outcome must be a function"),
        ({"outcome": lambda episode: {"red": 1}}, "a finite score for each"),
        ({"assign": {"*": "mian"}}, "did you mean 'main'"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(marl.SettingsError, match=message):
        marl.evaluate(Arena, {"main": always(0)}, **options)


def test_a_tie_among_one_policys_own_agents_is_its_win():
    game = {"env_args": {"lives": dict.fromkeys(range(4), 2)}, "assign": lambda n: "ab"[n % 2]}
    result = marl.evaluate(Arena, {"a": always(2), "b": always(1)}, episodes=2, **game)
    assert (result.win_rate, result.draw_rate) == ({"a": 1, "b": 0}, {"a": 0, "b": 0})
    result = marl.evaluate(Arena, {"a": always(1), "b": always(1)}, episodes=2, **game)
    assert (result.win_rate, result.draw_rate) == ({"a": 0, "b": 0}, {"a": 1, "b": 1})
