"""Who won: the same answer in evaluation, tournaments, training and payoff games."""

import warnings
from contextlib import contextmanager

import pytest
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, aec_to_parallel, parallel_to_aec

import marl
import marl_envs
from marl.league import tournament
from tests.league.bids import Bids, LowestWins
from tests.league.players import NET, Named, bot, league, still
from tests.worlds.envs import Counter

pytestmark = pytest.mark.filterwarnings("ignore:.*1 distinct game")
LOW_AND_HIGH = {"red": bot(1), "blue": bot(5)}


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def answering(answer, **options):
    """An env whose outcome() is `answer(low, high)`, for the teams that bid lowest and highest."""

    class Answering(Bids):
        def outcome(self):
            return answer(*sorted(("red", "blue"), key=lambda team: self.bids[f"{team}_0"]))

    return lambda: Answering(**options)


def low_against_high(env, **options):
    """Whether the low bidder never loses, by each way of playing. Rewards favour the high one."""
    policies = LOW_AND_HIGH | {"npc": bot(7)}
    won = marl.evaluate(env, policies, episodes=2, **options).win_rate
    played = tournament(env, {"low": bot(1), "high": bot(5)}, games=2, num_envs=2, **options)
    against = {"opponents": {"main": {"high": bot(5)}}, "matchmaking": Named(high=1)}
    with league(env, 1, algo=still(24), payoff_games=4, **against, **options) as run:
        run.train(24)
    results = [played.payoff.result("low", "high")]
    results += [run.payoff.result(name, "high") for name in ("main", "main@0")]
    return [won["red"] == 1 > won["blue"], *(r.wins == r.games > 0 for r in results)]


ANSWERS = {
    "the winner alone": (lambda low, high: {low: 1}, {}),
    "the winner's name": (lambda low, high: low, {}),
    "a list of winners": (lambda low, high: [f"{low}_0"], {}),
    "by agent": (lambda low, high: {f"{low}_0": -1, f"{high}_0": -5}, {}),
    "by agent, in teams of two sizes": (
        lambda low, high: {f"{low}_0": 1, f"{high}_0": -1, "red_1": 1 if low == "red" else -1},
        {"late": ("red_1",)},
    ),
    "a late neutral team": (lambda low, high: {low: -1, high: -5}, {"late": ("npc_0",)}),
    "a team that is absent": (lambda low, high: {low: 2, high: 1, "green": 9}, {}),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_partial_outcomes_are_understood(case):
    answer, options = ANSWERS[case]
    assert low_against_high(answering(answer, lengths=(2,), **options)) == [True] * 4


def test_a_neutral_team_of_the_first_reset_has_no_results():
    env = answering(lambda low, high: {low: -1, high: -5}, agents=("red_0", "blue_0", "npc_0"))
    with pytest.warns(UserWarning, match=r"2 games went unrated, because outcome\(\) gave no"):
        standings = tournament(env, {"low": bot(1), "high": bot(5)}, games=6)
    assert standings.payoff.result("low", "high")[:3] == (4, 0, 0) and standings.unrated == 2


def test_an_outcome_follows_teams_that_the_user_renamed():
    def teams(agent):
        return "us" if agent == "red_0" else "them"

    assert low_against_high(LowestWins, teams=teams) == [True] * 4


@pytest.mark.parametrize("answer", [{}, [], "draw"])
def test_an_outcome_with_no_winner_is_a_draw(answer):
    result = marl.evaluate(answering(lambda *_: answer), LOW_AND_HIGH, episodes=2)
    assert result.draw_rate == {"red": 1, "blue": 1} and result.decided_by == {"env": 2}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"red": 1, "bleu": 2}, "'bleu' is no agent and none of the teams"),
        ("left", "'left' is no agent"),
        (1, "gave 1, which is neither"),
        ([3.0, 1.0], r"gave \[3.0, 1.0\], which is neither"),
        ({"red_0": 2, "red_1": 2, "blue_0": 3}, "summed or averaged"),
    ],
)
def test_an_outcome_that_cannot_be_read_is_refused_only_where_it_is_needed(answer, cause):
    env = answering(lambda *_: answer, agents=("red_0", "red_1", "blue_0"))
    with pytest.raises(marl.EnvError, match=cause):
        marl.evaluate(env, LOW_AND_HIGH, episodes=1)
    own = marl.evaluate(env, LOW_AND_HIGH, episodes=1, outcome=lambda episode: episode.returns)
    assert own.win_rate["blue"] == 1 and own.decided_by == {"function": 1}
    with marl.Trainer(env, still(6), net=NET, num_envs=1) as trainer:
        assert trainer.train(6)["episodes"] == 2


def test_the_outcome_of_a_wrapper_is_found_inside_one_that_passes_nothing_on():
    class RedWins(BaseWrapper):
        def outcome(self):
            return "red"

    def env():
        return aec_to_parallel(RedWins(parallel_to_aec(Bids())))

    result = marl.evaluate(env, LOW_AND_HIGH, episodes=2)
    assert result.win_rate == {"red": 1, "blue": 0} and result.decided_by == {"env": 2}


def test_an_episode_that_is_cut_asks_the_env():
    assert low_against_high(lambda: LowestWins(lengths=(9,)), max_ticks=3) == [True] * 4


def test_workers_ask_the_worlds_that_are_cut():
    options = {"env_args": {"lengths": (2, 9)}, "max_ticks": 3, "workers": 2, "num_envs": 4}
    result = marl.evaluate(LowestWins, LOW_AND_HIGH, episodes=12, **options)
    assert {life["ended"] for life in result.lives} == {"terminated", "truncated"}
    assert result.win_rate["red"] == 1 and result.decided_by == {"env": 12}


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_native_env_that_is_cut_is_asked(wrapped):
    class Asked(Counter):
        def outcome(self, worlds):
            return self.data["total"][worlds].sum(1, keepdims=True) * 0 + 42

    def env():
        return BaseParallelWrapper(marl_envs.as_pettingzoo(Asked())) if wrapped else Asked()

    seen = []

    def note(episode):
        seen.append((episode.cut, list(episode.scores.values())))
        return episode.returns

    policies = {"a": marl.Random(), "b": marl.Random()}
    assign = {"adder_0": "a", "adder_1": "b"}
    marl.evaluate(env, policies, assign, episodes=3, max_ticks=2, outcome=note)
    assert seen == [(True, [42])] * 3


def test_an_outcome_that_fails_before_the_end_is_reported():
    class OnlyAtTheEnd(LowestWins):
        def outcome(self):
            assert not self.agents, "still playing"
            return super().outcome()

    options = {"env_args": {"lengths": (9,)}, "episodes": 2, "max_ticks": 3}
    with pytest.warns(UserWarning, match="summed rewards decided 2 of 2 .*still playing"):
        assert marl.evaluate(OnlyAtTheEnd, LOW_AND_HIGH, **options).decided_by == {"rewards": 2}


def test_a_default_cap_is_reported_and_payoff_games_outlast_it(monkeypatch):
    monkeypatch.setattr("marl.evaluation.arena.DEFAULT_MAX_TICKS", 3)
    players, long = {"low": bot(1), "high": bot(5)}, {"env_args": {"lengths": (4,)}}
    with pytest.warns(UserWarning, match="2 episodes were cut at 3 ticks; set max_ticks"):
        tournament(LowestWins, players, games=2, **long)
    with quiet():
        tournament(LowestWins, players, games=2, max_ticks=3, **long)
    options = {"opponents": {"main": {"high": bot(5)}}, "payoff_games": 2, "num_envs": 2}
    with quiet(), league(LowestWins, 1, env_args={"lengths": (1001,)}, **options) as run:
        assert run.payoff.result("main@0", "high").mean_margin == 4 * 1001
    monkeypatch.setattr("marl.league.payoff_games._MAX_TICKS", 3)
    with pytest.warns(UserWarning, match="cut at 3 ticks"):
        league(LowestWins, 1, **long, **options).close()


@pytest.mark.parametrize("agents", [("red_0", "blue_0"), ("red_0", "red_1", "blue_0")])
def test_teams_that_share_one_reward_are_told_so(agents):
    class Shared(Bids):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, dict.fromkeys(rewards, sum(rewards.values())), *rest

    with pytest.warns(UserWarning, match="if they share one reward, they do not compete"):
        tournament(Shared, {"a": bot(1), "b": marl.Random()}, env_args={"agents": agents})


def test_games_between_ids_that_never_return_are_counted():
    class FreshIds(Bids):
        def reset(self, seed=None, options=None):
            self.first = f"player_{seed}a", f"player_{seed}b"
            return super().reset(seed)

    against = {"opponents": {"main": {"bot": bot(1)}}, "matchmaking": Named(bot=1, main=1)}
    with (
        pytest.warns(UserWarning, match="games went unrated.*pass teams="),
        league(FreshIds, 3, num_envs=1, **against) as run,
    ):
        metrics = run.train(200)
    # Two rows come from each game against itself, which is never rated.
    rated = run.payoff.result("main", "bot").games
    against_itself = (metrics["steps"] - rated) / 2
    assert metrics["league/unrated"] == metrics["league/games"] - against_itself - rated > 50


def test_one_game_played_over_and_over_counts_once():
    with pytest.warns(UserWarning, match="40 episodes were only 1 distinct game"):
        result = marl.evaluate(LowestWins, LOW_AND_HIGH, episodes=40)
    once = marl.evaluate(LowestWins, LOW_AND_HIGH, episodes=1)
    assert result.distinct_games == 1 and result.win_interval == once.win_interval

    players = {"high": bot(5), "low": bot(1)}
    with pytest.warns(UserWarning, match="only 1 distinct game in each seating"):
        many = tournament(LowestWins, players, games=40)
    few = tournament(LowestWins, players, games=2)
    assert many.distinct_games == 2 and many.ratings["low"].games == 40
    assert many.ratings["low"].low == few.ratings["low"].low < 0


def test_distinct_games_match_a_plain_count():
    games = []

    class Dealt(LowestWins):
        """The first observation differs, and is all that tells some games apart."""

        def reset(self, seed=None, options=None):
            obs, infos = super().reset(seed)
            obs["red_0"][0] = self.card = seed % 2
            self.log = lambda bids: games.append((self.card, repr(bids)))
            return obs, infos

    coin = marl.Scripted.per_life(lambda agent, rng: lambda obs, info: int(rng.integers(2)))
    with quiet():
        result = marl.evaluate(Dealt, {"all": coin}, env_args={"lengths": (3,)}, episodes=150)
    assert 64 < result.distinct_games == len(set(games)) < 128


def test_games_that_differ_only_in_their_rewards_are_distinct():
    class Fined(Bids):
        def reset(self, seed=None, options=None):
            self.fine = 1.0 + seed % 2
            return super().reset(seed)

        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, dict.fromkeys(rewards, -self.fine), *rest

    result = marl.evaluate(Fined, {"all": bot(1)}, env_args={"agents": ("solo_0",)}, episodes=20)
    assert result.distinct_games == 2 and -2 < result.return_interval["all"][0] < -1


def test_one_score_for_agents_that_each_are_a_team_is_reported():
    class Together(Bids):
        def outcome(self):
            return {"player": 3}

    env_args = {"agents": ("player_0", "player_1")}
    with pytest.warns(UserWarning, match="all teams share one score"):
        payoff = tournament(Together, {"a": bot(1), "b": bot(2)}, env_args=env_args).payoff
    assert payoff.result("a", "b").draws == 20


def test_a_league_logs_its_share_of_distinct_games():
    with league(LowestWins, 3, algo=still(64), matchmaking="latest") as run:
        assert run.train(64)["league/distinct_games"] == 1 / 32
    with league(LowestWins, policies=None, env_args={"lengths": (8,)}) as run:
        assert run.train(64)["league/distinct_games"] == 1


@pytest.mark.parametrize("max_ticks", [None, 2])
def test_the_population_of_a_team_that_is_always_three(max_ticks):
    env_args = {"agents": ("red_0", "red_1", "red_2"), "lengths": (1, 4)}
    with marl.Trainer(Bids, still(), net=NET, env_args=env_args, max_ticks=max_ticks) as trainer:
        assert trainer.train(200)["policy/red/population"] == 3
