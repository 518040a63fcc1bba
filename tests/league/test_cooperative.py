"""Leagues with partners, and the table of pairings."""

from collections import Counter
from statistics import fmean, stdev

import numpy as np
import pytest
from scipy import stats

import marl
from benchmarks.conventions.games import Levers, Signals
from marl.policies.serialization import weights_of
from tests.league.bids import Bids, LowestWins
from tests.league.players import NET, bidder, bot, league, stocked
from tests.named import ppo

COOKS = ("cook_0", "cook_1")


class Digits(Bids):
    """Everyone is paid the number whose digits are the bids, in the order of the seats."""

    def __init__(self, agents=COOKS, **options):
        super().__init__(agents, **options)

    def pay(self, bids):
        return int("".join(map(str, bids)))

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, dict.fromkeys(rewards, self.pay([actions[a] for a in self.first])), *rest


def test_cross_play_gives_the_shared_return_of_each_pairing_and_seat(tmp_path):
    table = marl.cross_play(Digits, {"a": bot(1), "b": stocked(tmp_path, {"x": 3})}, games=6)
    assert table.returns == {"a": {"a": 11, "b/x": 22}, "b/x": {"a": 22, "b/x": 33}}
    assert table.by_seat["cook_0"]["a"]["b/x"] == table.by_seat["cook_1"]["b/x"]["a"] == 13
    assert table.games["a"] == {"a": 6, "b/x": 6}
    interval = stats.t.interval(0.95, 5, 22, stdev([13, 31] * 3) / 6**0.5)
    assert table.intervals["a"]["b/x"] == pytest.approx(interval)
    assert str(table).splitlines()[2].split() == ["a", "11", "+-", "0", "22", "+-", "10"]


def test_among_three_seats_the_row_holds_one():
    env_args = {"agents": (*COOKS, "cook_2")}
    table = marl.cross_play(Digits, {"a": bot(1), "b": bot(4)}, games=3, env_args=env_args)
    assert table.returns["a"]["b"] == fmean([144, 414, 441])
    assert table.returns["b"]["a"] == fmean([411, 141, 114])


def test_a_player_takes_only_the_seats_that_it_fits_or_is_named_after():
    env_args = {"agents": ("chef_0", "waiter_0"), "wide": ("waiter_0",)}
    players = {"narrow": bidder(2), "script": {"waiter": bot(5)}}
    table = marl.cross_play(Digits, players, games=2, env_args=env_args)
    assert table.returns == {"narrow": {"script": 25}, "script": {"narrow": 25}}
    with pytest.raises(marl.SettingsError, match="'narrow' can play no game"):
        marl.cross_play(Digits, {"narrow": bidder(2)}, env_args=env_args)


def with_partners(env=Digits, bids=(1, 2), log=None, agents=COOKS, **options):
    """The main bids 0, and each member its own bid."""
    members = {f"partner{place + 1}": bidder(bid) for place, bid in enumerate(bids)}
    options = {"partners": len(bids), "matchmaking": None, "steps": 1200} | options
    games = log and (lambda game: log(tuple(game[agent][0] for agent in agents)))
    env_args = {"agents": agents, "log": games}
    return league(env, policies={"main": bidder(0), **members}, env_args=env_args, **options)


def second_stage(run, games, steps):
    """The games that are played in this many decisions after the population has stopped."""
    run.train(700)
    seen = []
    games.clear()
    run.train(10**6, lambda run, _: seen.append(list(games)) or run.steps < 700 + steps)
    return Counter(seen[-1])


def test_members_play_only_themselves_and_the_main_meets_their_snapshots(tmp_path, blank_charts):
    games, rows, in_play = [], Counter(), set()

    def watch(run, metrics):
        for name in run.policies:
            rows[name, run.steps > 750] += metrics[f"policy/{name}/rows"]
        in_play.add(metrics["league/in_play"])
        assert not any("win_rate" in key for key in metrics)

    agents = (*COOKS, "cook_2")
    with with_partners(log=games.append, agents=agents, capacity=2, out=tmp_path) as run:
        games.clear()
        run.train(callback=lambda run, metrics: run.steps < 1200 and watch(run, metrics))
        assert sum(rows.values()) > 1100 and run.steps < 1300
        assert rows["partner1", False] > 200 < rows["partner2", False]
        assert rows["partner1", True] == rows["partner2", True] == 0 < rows["main", True]
        assert {*run.store} == {"main@0", *(f"partner{n}@{k}" for n in (1, 2) for k in range(4))}
        assert max(in_play) <= 2 and run.ratings() == run.equilibrium() == {}
        assert run.pairings.returns["partner2"]["main"] == fmean([200, 20, 2])
    # The first 600 are all training's, since the table's games come after its last.
    lineups = {tuple(sorted(game)) for game in games[:600]}
    assert lineups == {(0, 0, 0), (1, 1, 1), (2, 2, 2), (0, 1, 1), (0, 2, 2)}
    assert list(marl.Run(tmp_path).policies) == ["main"]
    page = marl.Run(tmp_path).report().read_text()
    assert "partner2 with main: " in page and ">222<" in page and "Elo" not in page


def test_the_main_practises_where_more_is_possible_and_not_where_it_earns_least():
    class Matches(Digits):
        def pay(self, bids):
            return {(1, 1): 0, (2, 2): 9}.get(tuple(bids), 3 * (2 in bids))

    games = []
    with with_partners(Matches, log=games.append, capacity=16) as run:
        met = Counter(max(game) for game in second_stage(run, games, 600).elements())
    # Each has half of the uniform share, 0.45. The other 0.45 is for the shortfall of 9 - 3.
    assert met[1] / met.total() == pytest.approx(0.225, abs=0.06)
    assert met[2] / met.total() == pytest.approx(0.675, abs=0.06)


def test_a_scripted_partner_gets_a_quarter_of_the_games_in_its_own_seat():
    games, options = [], {"symmetric": False, "opponents": {"cook_1": {"script": bot(7)}}}
    learners = {f"{seat}{line}": bidder(1) for seat in COOKS for line in ("", ".partner1")}
    env_args = {"log": lambda game: games.append((game["cook_0"][0], game["cook_1"][0]))}
    options |= {"partners": 1, "matchmaking": None, "steps": 1200, "policies": learners}
    with league(Digits, env_args=env_args, **options) as run:
        played = second_stage(run, games, 600)
        assert run.pairings.returns["script"] == {"main": 17, "partner1": 17}
    # Only one of the two mains can sit beside it.
    assert played.keys() == {(1, 1), (1, 7)}
    assert played[1, 7] / played.total() == pytest.approx(0.125, abs=0.04)


def test_a_script_for_the_last_of_three_seats_is_not_displaced_by_a_member():
    agents, games = (*COOKS, "cook_2"), []
    learners = {f"{seat}{line}": bidder(1) for seat in agents for line in ("", ".partner1")}
    options = {"symmetric": False, "opponents": {"cook_2": {"script": bot(7)}}, "partners": 1}
    options |= {"matchmaking": None, "steps": 1200, "policies": learners}
    env_args = {"agents": agents, "log": lambda game: games.append(game["cook_2"][0])}
    with league(Digits, env_args=env_args, **options) as run:
        played = second_stage(run, games, 400)
    # Two of the three mains can sit beside it.
    assert played[7] / played.total() == pytest.approx(2 / 3 / 4, abs=0.06)


def test_the_table_plays_games_as_long_as_those_of_training(monkeypatch):
    monkeypatch.setattr("marl.evaluation.arena.DEFAULT_MAX_TICKS", 3)
    policies = {"main": bidder(1), "partner1": bidder(2)}
    options = {"partners": 1, "matchmaking": None, "steps": 64, "policies": policies}
    with league(Digits, env_args={"lengths": (5,)}, **options) as run:
        run.train()
    assert run.pairings.returns["main"] == {"main": 5 * 11, "partner1": 5 * fmean([12, 21])}


def test_a_short_train_under_the_default_budget_says_that_the_main_has_hardly_trained():
    with league(Digits, partners=1) as run, pytest.warns(UserWarning, match="give the League step"):
        run.train(64)


SMALL = {"algo": ppo(batch_size=256, epochs=1), "net": NET, "num_envs": 8}


def test_members_begin_with_different_habits_which_half_of_the_games_keep_to():
    pulls = []

    class Watched(Levers):
        def play(self, worlds, actions):
            super().play(worlds, actions)
            pulls.extend(zip(worlds, actions[worlds].tolist(), strict=True))

    options = SMALL | {"algo": ppo(batch_size=256, epochs=1, lr=0.0), "num_envs": 1}
    with marl.League(Watched, partners=5, steps=0, matchmaking="uniform", **options) as run:
        blank = {"player_0": np.zeros(10, np.float32)}
        members = [marl.Player(run.store[f"partner{n}@0"], greedy=True) for n in range(1, 6)]
        assert {member.act(blank)["player_0"] for member in members} == {0, 1, 2, 3, 4}
        pulls.clear()
        run.train(10**6, lambda run, _: run.steps < 700)
    games = np.array([both for _, both in pulls[:700]]).reshape(70, 10, 2)
    assert (games == games[:, :1]).all(axis=1).any(axis=1).mean() == pytest.approx(0.5, abs=0.2)


def test_a_resume_in_either_stage_changes_nothing_and_the_main_starts_another_run(tmp_path):
    options = SMALL | {"partners": 2, "steps": 2000, "capacity": 3}
    with marl.League(Signals, **options) as whole:
        whole.train()
    with marl.League(Signals, out=tmp_path, **options) as first:
        first.train(callback=lambda run, _: run.steps < 500)
    with marl.League.resume(tmp_path) as second:
        second.train(callback=lambda run, _: run.steps < 1500)
    with pytest.raises(marl.SettingsError, match="cannot change partners"):
        marl.League.resume(tmp_path, partners=3)
    with marl.League.resume(tmp_path) as last:
        last.train()
    assert last.pairings == whole.pairings
    for name, policy in whole.policies.items():
        np.testing.assert_equal(weights_of(last.policies[name]), weights_of(policy))
    remember = {name for name, policy in last.policies.items() if policy.net.recurrent}
    assert remember == {"speaker", "listener"} == {*marl.Run(tmp_path).policies}

    del options["net"]
    with marl.League(Signals, start_from=tmp_path, **options) as again:
        trained = weights_of(last.policies["speaker"])
        np.testing.assert_equal(weights_of(again.policies["speaker"]), trained)
        member = weights_of(again.policies["speaker.partner1"])
        assert not np.array_equal(*(w["network.memory.embed.weight"] for w in (member, trained)))

    player, obs = marl.Player(last.policies["speaker"]), {"speaker_0": np.zeros(12, np.float32)}
    player.act(obs)
    with pytest.warns(UserWarning, match="reads its last reward"):
        player.act(obs)


class Paid(Bids):
    def __init__(self, pay):
        super().__init__(COOKS)
        self.pay = pay

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, dict(zip(COOKS, self.pay(*map(actions.get, COOKS)), strict=True)), *rest


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (LowestWins, {}, r"outcome\(\) put"),
        (Paid, {"env_args": {"pay": lambda a, b: (a - b, b - a)}}, "the others lost"),
        (Paid, {"env_args": {"pay": lambda a, b: (a, -b)}}, "only ever gained"),
        (Digits, {"main_exploiters": 1}, "main_exploiters is for games between rivals"),
        (Digits, {"outcome": lambda episode: episode.returns}, "leave outcome= out"),
        (Digits, {"matchmaking": "pfsp,(latest,lookahead)"}, "Lookahead is for games between"),
        (Digits, {"matchmaking": "equilibrium"}, "Equilibrium is for games between rivals"),
    ],
)
def test_rivals_are_refused_before_anything_is_written(env, options, words, tmp_path):
    with pytest.raises(marl.SettingsError, match=words):
        league(env, partners=2, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_seats_that_are_paid_for_their_own_work_may_be_partners():
    env_args = {"pay": lambda a, b: (3 * (a < 2), 3 * (a > 5))}  # Only one can do each job.
    with league(Paid, partners=1, env_args=env_args) as run:
        assert "partner1@0" in run.store


class WonTogether(Digits):
    def outcome(self):
        return dict.fromkeys(self.first, float(sum(map(sum, self.bids.values()))))


class Unpaid(Digits):
    def pay(self, bids):
        return 0


@pytest.mark.parametrize("env", [Digits, WonTogether, Unpaid])
def test_a_cooperative_league_without_partners_has_no_ratings_and_points_to_them(env):
    with (
        pytest.warns(UserWarning, match="partners="),
        league(env, policies=None, matchmaking="uniform") as run,
    ):
        metrics = run.train(300)
    assert run.ratings() == run.equilibrium() == {} and "partners=" in run.no_winner
    assert not any("win_rate" in key for key in metrics) and run.pairings is None
