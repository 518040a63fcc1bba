"""A league measures itself against fixed opponents, and says only what those games bear out."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import marl
from marl.cli import main
from marl.league import periodic_strength
from marl.league.ratings import Rating
from marl.league.strength import Strength, Tally
from marl.policies.serialization import weights_of
from marl.report import write_report
from tests import named
from tests.league import players


class Highest(ParallelEnv):
    """Everyone names a number, and the highest wins. A team's reward is its own number."""

    metadata = {}  # noqa: RUF012
    resets = 0

    def __init__(self, sizes=(3, 3), port=None, fault=None, judged=True, ends=True):
        self.sizes = {f"{'abc'[seat]}_0": size for seat, size in enumerate(sizes)}
        self.possible_agents, self.judged, self.ends = list(self.sizes), judged, ends
        if fault and fault[1] != os.getpid():
            os._exit(1) if fault[0] == "crash" else 1 / 0

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(self.sizes[agent])

    def reset(self, seed=None, options=None):
        Highest.resets += 1
        self.agents = list(self.sizes)
        return self.each(np.ones(1, np.float32)), self.each({})

    def each(self, value):
        return dict.fromkeys(self.sizes, value)

    def step(self, actions):
        self.named = {agent: float(action) for agent, action in actions.items()}
        self.agents = [] if self.ends else self.agents
        obs = self.each(np.ones(1, np.float32))
        return obs, self.named, self.each(self.ends), self.each(False), self.each({})

    def outcome(self):
        return self.named if self.judged else None


def two(obs, info):
    return 2


def league(**settings):
    usual = {"num_envs": 8, "net": named.PLAIN, "steps": 1024, "strength_share": 0.25}
    algo = named.ppo(batch_size=256, lr=settings.pop("lr", 0.2), epochs=2)
    return marl.League(Highest, algo, matchmaking="latest", **usual | settings)


def trained(**settings):
    with league(**settings) as made:
        made.train()
    return made


@pytest.fixture(autouse=True)
def short_gaps(monkeypatch):
    monkeypatch.setattr(periodic_strength, "_SHORTEST_RUN", 500)
    monkeypatch.setattr(periodic_strength, "_GAP", 2000)


def tally(*margins):
    total = Tally()
    for margin in margins:
        total = total.plus(Tally.of_game("a", margin, {"a": margin, "b": 0}))
    return total


def record(start, *later, opponent="bot"):
    history = {steps: {("main", opponent): tally(*own)} for steps, own in enumerate(later, 1)}
    return Strength(2, {("main", opponent): tally(*start)}, history)


def games(wins, losses):
    return [1] * wins + [-1] * losses


def test_a_change_in_score_has_newcombes_interval():
    """His worked example (Statistics in Medicine, 1998) gives 0.0524 to 0.3339."""
    said = record(games(48, 32), games(56, 14)).findings()
    assert said == ["Strength rose: since the start, its score changed by +20% (+5% to +33%)."]


@pytest.mark.parametrize(
    ("strength", "said", "unsaid"),
    [
        (record(games(50, 50), games(53, 47)), "did not rise", "loses"),
        (record(games(1, 1), games(1, 2)), "too few games", "did not rise"),
        (record(games(0, 2), games(2, 0)), "too few games", "rose"),
        (record(games(50, 50), games(10, 90)), "Strength fell", "rose:"),
        (record(games(0, 30), games(0, 30)), "Elo rose by 395 over its own past, but", "random"),
        (record(games(5, 45), games(45, 55)), "Strength rose", "loses"),
        (record(games(5, 45), games(95, 5), games(60, 40)), "did better against bot at 1", "fell"),
        # As in poker: it loses most hands, and wins the large pots.
        (record(games(200, 200), [5] * 140 + [-1] * 260), "its margin changed by +1.1", "loses"),
        (record(games(5, 5), games(99, 1), opponent="random"), "proves little", "loses"),
        (Strength(2), "strength has not been measured", "rise"),
    ],
)
def test_findings_follow_from_the_intervals(strength, said, unsaid):
    ratings = {"main": Rating(395, 350, 440, 900), "main@0": Rating(0, 0, 0, 100)}
    text = " ".join(Strength.restore(strength.save()).findings(ratings))
    assert said in text and unsaid not in text


def test_an_unchanged_player_is_seldom_said_to_change_however_many_bots_it_meets():
    rng, claims = np.random.default_rng(0), 0
    for _ in range(200):
        start, now = (
            {("main", bot): tally(*rng.choice([1, -1], count).tolist()) for bot in "abcd"}
            for count in (8, 16)
        )
        claims += "did not rise" not in Strength(2, start, {1: now}).findings()[0]
    assert claims <= 15


def test_training_goes_as_without_it_and_the_games_stay_within_their_share(tmp_path):
    def run(**settings):
        rng, Highest.resets = np.random.default_rng(0), 0
        with league(opponents={"dice": lambda obs, info: rng.integers(3)}, **settings) as made:
            last = made.train()
        kept = {key: last[key] for key in last if not key.startswith(("time/", "strength/"))}
        del kept["seconds"], kept["decisions_per_second"]
        weights = [own.tolist() for own in weights_of(made.policies["main"]).values()]
        return made.strength, (kept, weights, Highest.resets, rng.random())

    (on, with_it), (off, without) = run(out=tmp_path), run(strength_share=0)
    assert with_it == without and not off.history and not (tmp_path / "best").exists()
    played = on.latest["main", "dice"].games + on.start["main", "dice"].games
    assert 0.2 < played / with_it[0]["league/games"] <= 0.25
    assert "Strength rose" in str(on)


def test_every_team_meets_each_opponent_that_can_play_all_the_others():
    opponents = {"b": {"two": two, "b_only": two}, "c": {"two": two}}
    strength = trained(env_args={"sizes": (2, 4, 3)}, opponents=opponents, steps=1536).strength
    assert [*strength.latest] == [("a", "two"), ("b", "random"), ("c", "random")]
    low = strength.latest["a", "two"]
    assert low.wins == low.draws == 0 and low.margins == low.returns - 2 * low.games
    assert "still loses to two (learner a)." in str(strength)


@pytest.mark.filterwarnings("ignore:.*no wins or ratings")
def test_a_game_without_winners_is_measured_by_each_sides_return():
    strength = trained(env_args={"sizes": (2, 4), "judged": False}).strength
    assert strength.table()[0] == ["opponent", "games", "return", "at the start"]
    assert (
        strength.start["b", "random"].mean_return.low
        < 1.5
        < 2.5
        < (strength.latest["b", "random"].mean_return.value)
    )
    assert "Strength of b rose: since the start, its return" in str(strength)


def test_plain_self_play_does_not_score_by_sums_that_cannot_be_compared():
    """It rates no game, so only the strength games show that one team is twice the other."""
    env_args = {"agents": ("red_0", "red_1", "blue_0")}
    options = {"matchmaking": "latest", "steps": 512, "strength_share": 0.25}
    with players.league(env_args=env_args, **options) as made:
        made.train()
    assert made.strength.table()[0] == ["opponent", "games", "return", "at the start"]


def test_games_that_never_end_are_cut(monkeypatch):
    monkeypatch.setattr(periodic_strength, "DEFAULT_MAX_TICKS", 10)
    (own,) = trained(env_args={"ends": False}).strength.latest.values()
    assert own.games == 8 and 10 < own.mean_return.value <= 20


@pytest.mark.parametrize(("fault", "cause"), [("crash", "crashed"), ("raise", "ZeroDivision")])
def test_an_env_that_fails_in_a_second_process_costs_only_the_measurement(fault, cause):
    with pytest.warns(UserWarning, match=f"no longer measured.*{cause}"):
        made = trained(env_args={"fault": (fault, os.getpid())})
    assert made.steps >= 1024 and cause in str(made.strength)


@pytest.mark.parametrize("settings", [{"env_args": {"port": marl.PerWorld(5)}}, {"num_envs": 1}])
def test_no_world_is_opened_unasked_where_there_may_be_no_room_for_it(settings):
    assert "eval_every allows" in str(trained(steps=512, **settings).strength)
    assert trained(steps=512, eval_every=512, **settings).strength.history


def test_a_call_of_train_ends_with_a_measurement_unless_it_added_little():
    with league(steps=1_000_000) as made:
        made.train(1280)
        made.train(512)
    assert [*made.strength.history] == [1280] and made.steps == 1792


def test_a_resumed_run_measures_what_an_unbroken_one_does(tmp_path):
    def start(**more):
        algo = named.ppo(batch_size=512, epochs=1)
        settings = {"net": named.PLAIN, "num_envs": 32, "steps": 4096, "matchmaking": "latest"}
        return marl.League("churn/kuhn-v0", algo, **settings | more)

    with start(out=tmp_path / "rival") as rival:
        rival.save()
    with start(opponents=tmp_path / "rival") as whole:
        whole.train()
    with start(opponents=tmp_path / "rival", out=tmp_path / "run") as half:
        half.train(callback=lambda league, metrics: league.steps < 2500)
    shutil.rmtree(tmp_path / "rival")
    with marl.League.resume(tmp_path / "run") as resumed:
        resumed.train()
    assert len(whole.strength.history) == 2 and resumed.strength == whole.strength
    assert [*whole.strength.latest] == [("main", "rival")]


def test_the_last_lines_and_the_report_lead_with_the_bot(tmp_path, capsys, blank_charts):
    here = Path(__file__)
    flags = "--steps 1024 --num-envs 8 --batch-size 256 --lr 0 --strength-share 0.3 --algo ppo"
    line = f"league {here}:Highest --opponents {here}:two {flags} --out {tmp_path}"
    assert main(line.split()) == 0
    progress, _, ending = capsys.readouterr().out.partition("\n\n")
    assert "| score against two " in progress and "still loses to two" in progress
    for text in (ending, write_report(tmp_path).read_text()):
        assert text.index("did not rise") < text.index("still loses to two") < text.index("Elo")


def test_where_every_game_is_a_draw_it_goes_by_returns():
    def drawn(total):
        return {("main", "random"): Tally(40, 40 * total, 40 * total**2, judged=40, draws=40)}

    said = Strength(2, drawn(1.0), {1000: drawn(3.0)}).findings()
    assert said[0].startswith("Strength rose: since the start, its return changed by +2 ")
    assert "Beating" not in said[1]
