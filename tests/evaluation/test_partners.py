"""Seats that always share a reward are one team, and rivals never are."""

import numpy as np
import pytest

import marl
from marl.evaluation.best_response.exploit import ResponseFinder
from marl.evaluation.best_response.learned import TrainingInterrupted
from marl.evaluation.partners import SharedRewards
from marl.league import tournament
from marl.runs.checkpoint_files import read_checkpoint
from marl.sampling.episodes import Episode
from tests.evaluation.games import Defectors, Pairs, Together
from tests.imitation.envs import stored_lives
from tests.league.players import NET, Named, bot, league, still

pytestmark = pytest.mark.filterwarnings("ignore:.*1 distinct game", "ignore:the running episodes")
ONE = {"num_envs": 1}
TEAMS = ["player_0+player_2", "player_1+player_3"]


def partners_after(games):
    """Each game is (the seats' returns, its ticks, the env's scores)."""
    seats = "abcd"[: len(games[0][0])]
    shared = SharedRewards(seats)
    for returns, ticks, scores in games:
        lives = [
            {"team": s, "return": r, "died": ticks} for s, r in zip(seats, returns, strict=True)
        ]
        shared.add(
            Episode(0, 0, ticks, {}, None, lives, False), dict(zip(seats, scores, strict=False))
        )
    return shared.partners()


def games_of(*results, times=20):
    return [(returns, 1, ()) for returns in results] * times


@pytest.mark.parametrize(
    ("games", "partners"),
    [
        (games_of([1, -1, 1, -1], [-1, 1, -1, 1], [0, 0, 0, 0]), [["a", "c"], ["b", "d"]]),
        (games_of([1, 1, -2], [-1, -1, 2]), [["a", "b"]]),
        (games_of([1, 1], [3, 3]), [["a", "b"]]),
        (games_of([0, 0, 0, 0]), []),
        (games_of([0.5, 0.5]), []),
        (games_of([1, -1, 1, -1], [-1, 1, -1, 1], times=2) + games_of([0, 0, 0, 0]), []),
        (games_of([2, -1, -1], [0, 0, 0]), []),
        (games_of(*([n, n, -9] for n in range(5))), [["a", "b"]]),
        ([([1 - t / 99, 1 - t / 99, -1], t, ()) for t in range(1, 40)], []),
        (games_of(*([n, n, n] for n in range(9))) + games_of([1, 1, 2], times=5), []),
        (games_of([1, 0, 0], [-1, 0, 0]), []),
        (games_of([1, 1], [3, 3]) + games_of([1, 0], times=1), []),
        ([([-ticks, -ticks], ticks, ()) for ticks in range(1, 40)], []),
        ([([n, n], 1, (1, 0)) for n in range(40)], []),
    ],
    ids=[
        "two pairs",
        "two against one",
        "everyone",
        "no reward",
        "only draws",
        "too few decided",
        "losers who never won",
        "a pair that is always ahead",
        "survivors who pay for each tick",
        "a common reward, and a rare winner",
        "onlookers",
        "one exception",
        "a cost for each tick",
        "the env names a winner",
    ],
)
def test_what_counts_as_sharing(games, partners):
    assert partners_after(games) == partners


def test_partners_play_together_in_a_tournament_and_against_an_opponent():
    standings = tournament(Pairs, {"high": bot(2), "low": bot(1)}, games=4, **ONE)
    assert standings.payoff.result("high", "low")[:3] == (4, 0, 0)
    result = marl.evaluate(Pairs, bot(2), against=bot(1), episodes=1, **ONE)
    assert [*result.by_team] == TEAMS and result.win_rate == {"player": 1}


def test_a_policy_wins_with_its_partner_in_an_evaluation():
    players = {"one": "random", "other": "random"}
    assign = {"player_[01]": "one", "player_[23]": "other"}
    result = marl.evaluate(Pairs, players, assign, episodes=60, **ONE)
    decided = np.mean([life["return"] != 0 for life in result.lives])
    assert {life["team"] for life in result.lives} == {*TEAMS}
    assert result.win_rate == pytest.approx({"one": decided, "other": decided})


def test_a_tournament_parts_seats_that_turn_out_to_be_rivals():
    meek = tournament(Defectors, {"two": bot(2), "one": bot(1)}, games=2, **ONE)
    bold = tournament(Defectors, {"seven": bot(7), "one": bot(1)}, games=2, **ONE)
    assert [*meek.returns["one"]] == TEAMS and len(bold.returns["one"]) == 4


def test_a_league_keeps_the_teams_that_it_began_with(tmp_path):
    options = {"opponents": {"one": bot(1)}, "matchmaking": Named(one=1)}
    with league(Pairs, 2, algo=still(8), out=tmp_path / "joined", **options, **ONE) as run:
        assert run.train(8)["policy/main/win_rate"] == 1
    with marl.League.resume(tmp_path / "joined", **options) as run:
        assert run.train(8)["policy/main/win_rate"] == 1
    with pytest.MonkeyPatch.context() as patch:  # As a release that looked for no partners did.
        patch.setattr("marl.training.scheme.find_partners", lambda *_, **__: None)
        league(Pairs, algo=still(8), out=tmp_path / "apart", **ONE).close()
    with marl.League.resume(tmp_path / "apart") as run:
        run.train(8)
    layout = read_checkpoint(tmp_path / "apart", with_state=["pool"]).state["pool"]["layout"]
    assert len(layout["teams"]) == 4


def test_a_leagues_best_responses_have_the_teams_that_its_outcome_knows(monkeypatch):
    teams = []

    def note_teams(finder, contest):
        teams.extend(contest.layout.teams)
        raise TrainingInterrupted  # Training four responses would take seconds.

    monkeypatch.setattr(ResponseFinder, "run", note_teams)
    options = {"exploit_every": 1, "outcome": lambda game: game.returns}
    with league(Pairs, algo=still(8), **options, **ONE) as run:
        run.train(8)
    assert teams == [f"player_{seat}" for seat in range(4)]


def test_a_league_that_names_a_seat_keeps_it_apart_and_says_so():
    with pytest.warns(UserWarning, match="to join them, pass teams="):
        league(Pairs, opponents={"player_1": {"bot": bot(1)}}, **ONE).close()


@pytest.mark.parametrize("env", [Together, "fast/simple_speaker_listener-v4"])
def test_qmix_does_not_split_a_speaker_from_its_listener(env):
    with marl.Trainer(env, marl.QMIX(), net=NET, **ONE) as trainer:
        loop = trainer._loop
        assert loop.teams.names == ["", "speaker+listener"]
        assert loop.lives.team[loop.lives.controller >= 0].tolist() == [1, 1]


def test_each_teams_turn_has_lives_and_episodes_of_its_own():
    lives = marl.evaluate(Pairs, bot(2), against=bot(1), episodes=2, **ONE).lives
    assert len({life["life"] for life in lives}) == len(lives) == 16
    assert [life["episode"] for life in lives] == [0] * 4 + [1] * 4 + [2] * 4 + [3] * 4


def test_games_that_are_played_again_with_the_seats_apart_are_recorded_once(tmp_path):
    result = marl.record(Defectors, bot(7), against=bot(1), episodes=1, out=tmp_path, **ONE)
    assert len({life["game"] for life in stored_lives(tmp_path)}) == result.episodes == 4
