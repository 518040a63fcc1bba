from dataclasses import dataclass, replace

import numpy as np
import pytest

from marl.errors import SettingsError
from marl.league import matchmaking
from marl.league.matchmaking import (
    PFSP,
    CurrentMains,
    Equilibrium,
    Field,
    Forgotten,
    Latest,
    Matchmaker,
    Mix,
    Recent,
    Uniform,
    format_matchmaker,
    parse_matchmaker,
    probabilities,
)
from tests.league.test_payoff import table_of


def flags(text):
    return np.array([character == "1" for character in text])


@pytest.fixture
def field():
    return Field(
        learner="main",
        names=["main", "exploiter", "bot", "m1", "e1", "m2"],
        live=flags("110000"),
        snapshot=flags("000111"),
        main=flags("100101"),
        own=flags("100101"),
        win_rate=np.array([0.5, 0.1, 0.4, 0.9, 0.2, 0.5]),
        games=np.full(6, 10.0),
        payoff=table_of([("e1", "m1", 1), ("m1", "m2", 2), ("m2", "e1", 3)]),
        allies=["m1", "e1", "m2"],
        symmetric=True,
    )


@dataclass
class Given(Matchmaker):
    value: object

    def weights(self, field):
        return self.value


@pytest.mark.parametrize(
    ("matchmaker", "weights"),
    [
        (Latest(), [1, 0, 0, 0, 0, 0]),
        (Uniform(), [0, 0, 1, 1, 1, 1]),
        (Recent(2), [0, 0, 0, 0, 1, 1]),
        (Recent(), [0, 0, 0, 1, 1, 1]),
        (PFSP(), [0, 0, 36, 1, 64, 25]),
        (PFSP(power=1), [0, 0, 6, 1, 8, 5]),
        (PFSP("variance"), [0, 0, 24, 9, 16, 25]),
        (Equilibrium(), [0, 0, 0, 3, 2, 1]),
        (Equilibrium("wins"), [0, 0, 0, 1, 1, 1]),
        (Forgotten(), [0, 0, 0, 0, 1, 0]),
        (Forgotten(0.7), [0, 0, 0, 0, 64, 25]),
        (CurrentMains(), [1, 0, 0, 0, 0, 0]),
        (CurrentMains(0.6), [0, 0, 0, 9, 0, 25]),
        (Mix({Latest(): 0.2, Uniform(): 0.8}), [1, 0, 1, 1, 1, 1]),
        (Mix({Latest(): 1, Recent(1): 3, Forgotten(0.1): 9}), [10, 0, 0, 0, 0, 3]),
        (Mix([(Latest(), 1), (Recent(1), 3), (Given([0] * 6), 9)]), [1, 0, 0, 0, 0, 3]),
        (Mix([(Given([0, 50, 0, 0, 0, 0]), 1), (Latest(), 1)]), [1, 1, 0, 0, 0, 0]),
        (Given([1e308] * 6), [1] * 6),
    ],
    ids=repr,
)
def test_chances_worked_by_hand(field, matchmaker, weights):
    assert probabilities(matchmaker, field) == pytest.approx(np.divide(weights, sum(weights)))


def test_when_nobody_suits(field):
    nobody, none = Given([0] * 6), flags("000000")
    assert probabilities(nobody, field).tolist() == [1, 0, 0, 0, 0, 0]
    assert probabilities(nobody, replace(field, own=none)).tolist() == [0.5, 0.5, 0, 0, 0, 0]
    assert probabilities(nobody, replace(field, live=none)) == pytest.approx([1 / 6] * 6)


def test_a_strong_main_with_no_past_is_still_played(field):
    weights = CurrentMains(0.6).weights(replace(field, main=flags("100000")))
    assert weights.tolist() == [1, 0, 0, 0, 0, 0]


def test_the_equilibrium_of_two_sides(field):
    table = table_of([("a", "bot", 3), ("a", "m2", -1), ("b", "bot", -2), ("b", "m2", 1)])
    field = replace(field, payoff=table, allies=["a", "b"], symmetric=False)
    assert Equilibrium().weights(field) == pytest.approx([0, 0, 2 / 7, 0, 0, 5 / 7])


def test_the_equilibrium_is_solved_once_per_pool(field, monkeypatch):
    calls, solve = [], matchmaking.equilibrium
    monkeypatch.setattr(matchmaking, "equilibrium", lambda *a: calls.append(a) or solve(*a))
    Equilibrium().weights(field)[:] = 0
    assert Equilibrium().weights(replace(field)).sum() == pytest.approx(1)
    assert len(calls) == 1
    field.payoff.record("m3", "m1", 1)
    field.payoff.record("m3", "e1", 1)
    field.names[-1] = "m3"
    assert Equilibrium().weights(field) == pytest.approx([0, 0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2], r"each of the 6 field.names, not shape \(2,\)"),
        (None, "not None"),
        ({"bot": 1}, "not {'bot': 1}"),
        ([1, 1, -1, 1, 1, 1], "-1.0 for 'bot'"),
        ([1, 1, 1, np.nan, 1, 1], "nan for 'm1'"),
    ],
)
def test_bad_weights_name_their_source(field, value, message):
    for matchmaker in (Given(value), Mix([(Given(value), 1), (Uniform(), 9)])):
        with pytest.raises(SettingsError, match=f"Given.weights.*{message}"):
            probabilities(matchmaker, field)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PFSP("soft"), "weighting"),
        (lambda: Mix({}), "at least one"),
        (lambda: Mix({Latest: 1}), "instance of Matchmaker"),
        (lambda: Mix([Latest()]), "pairs"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(SettingsError, match=message):
        build()


@pytest.mark.parametrize(
    ("text", "matchmaker"),
    [
        ("latest", Latest()),
        ("recent(20)", Recent(20)),
        ("pfsp(0.5)", PFSP(power=0.5)),
        ("pfsp-variance", PFSP("variance")),
        ("equilibrium(wins,32)", Equilibrium("wins", 32)),
        ("mains(0.1)", CurrentMains(0.1)),
        ("uniform:1", Mix({Uniform(): 1})),
        ("latest:0.5,pfsp:0.5", Mix({Latest(): 0.5, PFSP(): 0.5})),
        (
            "(forgotten:1,recent(3):2):0.1,equilibrium:1e-05",
            Mix({Mix({Forgotten(): 1, Recent(3): 2}): 0.1, Equilibrium(): 1e-5}),
        ),
    ],
)
def test_text_round_trips(text, matchmaker):
    assert parse_matchmaker(text) == matchmaker
    assert format_matchmaker(matchmaker) == text


def test_text_may_be_loose():
    assert parse_matchmaker(" Latest, PFSP : 3") == Mix({Latest(): 1, PFSP(): 3})


def test_a_users_class_has_no_text():
    class Mine(PFSP):
        pass

    assert format_matchmaker(Mine()) is None
    assert format_matchmaker(Mix({Latest(): 1, Mine(): 1})) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("psfp", "did you mean 'pfsp'"),
        ("", "cannot read"),
        ("latest,", "cannot read"),
        ("recent(3", "cannot read"),
        ("recent(0)", "window"),
        ("recent(2.5)", "window"),
        ("latest(1)", "takes nothing"),
        ("latest:half", "share of Latest"),
        ("latest:-1,pfsp:2", "share of Latest"),
        ("pfsp(inf)", "power"),
        ("pfsp-variance(3)", "only to the weighting 'hard'"),
        ("forgotten(2)", "from 0 to 1"),
        ("equilibrium(elo)", "'margin' or by 'wins'"),
        ("equilibrium(wins,1)", "limit"),
    ],
)
def test_bad_text_is_explained(text, message):
    with pytest.raises(SettingsError, match=message):
        parse_matchmaker(text)
