"""marl play."""

import io
import random

import pytest
from gymnasium.spaces import Discrete
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import wrappers

import marl
from marl.cli.move_names import ask_for_move

HERE = __file__


class Round(AECEnv):
    """Everyone moves once, and is then paid a fixed amount."""

    def __init__(self, pay, public=False, render_mode=None):
        self.possible_agents, self.pay, self.moves = list(pay), pay, []
        self.metadata = {"render_modes": ["ansi"]} | (
            {"perfect_information": True} if public else {}
        )

    def observation_space(self, agent):
        return Discrete(3**5)

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return sum((move + 1) * 3**place for place, move in enumerate(self.moves))

    def render(self):
        return "the whole table"

    def reset(self, seed=None, options=None):
        self.agents, self.moves = list(self.possible_agents), []
        self.agent_selection, self.infos = self.agents[0], {agent: {} for agent in self.agents}
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves.append(int(action))
        self.agent_selection = self.agents[len(self.moves) % len(self.agents)]
        if len(self.moves) == len(self.agents):
            self.rewards, self.terminations = dict(self.pay), dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


class RedWins(Round):
    def outcome(self):
        return {"red": 1, "blue": 0}


class Named(Round):
    def __init__(self, pay, names, render_mode=None):
        super().__init__(pay)
        self.names = names

    def action_name(self, agent, action):
        return self.names[action]

    def observation_text(self, agent):
        return f"{agent} has seen {self.moves}"


class KeepsTheTurn(Round):
    def step(self, action):
        if action is not None:
            super().step(action)


class KeepsItsDead(ParallelEnv):
    """Red ends after one move and blue after two, and both stay listed."""

    metadata = {}  # noqa: RUF012
    possible_agents = agents = ("red_0", "blue_0")

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(2)

    def observation_text(self, agent):
        return f"The roll is {self.roll}"

    def reset(self, seed=None, options=None):
        self.ticks, self.roll = 0, random.random()
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        assert tuple(actions) == self.agents
        self.ticks += 1
        ended = {"red_0": True, "blue_0": self.ticks > 1}
        return dict.fromkeys(self.agents, 0), DUEL | {"__all__": 0}, ended, {}, {}


class Blindfold(wrappers.BaseWrapper):
    def observe(self, agent):
        return 0


class OneButton(wrappers.BaseWrapper):
    def action_space(self, agent):
        return Discrete(1)


def wrapped(wrapper):
    game = Named(DUEL, ["fold", "call"])
    game.metadata["public_moves"] = True
    return wrappers.OrderEnforcingWrapper((globals().get(wrapper) or wrappers.BaseWrapper)(game))


def first(obs, info):
    return 0


def blue_wins(episode):
    return {"red": 0, "blue": 1}


def second(obs, info):
    return 1


DUEL = {"red_0": 1, "blue_0": -1}


@pytest.fixture
def play(cli, monkeypatch):
    def typing(typed, line):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        result = cli(f"play {line}")
        assert result.status == 0, result.err
        return result.out

    return typing


@pytest.mark.parametrize(
    ("env", "pay", "outcome", "verdict"),
    [
        (Round, {"red_0": 1, "blue_0": -1, "red_1": 1, "blue_1": -1}, None, "You win"),
        (Round, {"red_0": -1, "blue_0": -1, "red_1": 3, "blue_1": -1}, None, "You win"),
        (RedWins, {"red_0": 1, "blue_0": 2}, None, "You win"),
        (RedWins, DUEL, blue_wins, "You lose"),
        (Round, {"red_0": 0, "blue_0": 0}, None, "A draw"),
    ],
)
def test_the_winner_is_named_by_team_and_by_outcome(play, env, pay, outcome, verdict):
    marl.League(
        env, marl.PPO(), env_args={"pay": pay}, outcome=outcome, num_envs=1, out="run"
    ).close()
    assert play("0\n", "run").splitlines()[-1].startswith(f"{verdict}. Scores: red_0 ")


@pytest.mark.parametrize("public", [False, True])
def test_the_table_and_the_others_moves_are_shown_only_if_declared_public(play, public):
    env = f"--env {HERE}:Round --env-arg 'pay={{red_0=1,blue_0=-1}}' --as blue_0"
    shown = play("0\n", f"{HERE}:second {env} --env-arg public={str(public).lower()}")
    before_the_move = shown.partition("Your move")[0]
    assert ("the whole table" in shown) == ("red_0 plays 1" in before_the_move) == public
    assert "red_0 plays 1" in shown and "You lose" in shown


@pytest.mark.parametrize(
    ("names", "typed", "listed"),
    [
        (["fold", "Raise 2"], "call\nraise 2\n", "fold, Raise 2"),
        (["fold", "q"], "2\nq\n", "fold, q"),
        (["fold", "call"], "x\n1\n", "fold, call"),
        (["1", "2"], "0\n2\n", "1, 2"),
        (["pass", "pass"], "pass\npass#1\n", "pass#0, pass#1"),
        (["1 x 2", "Liar!"], "liars\n LIAR\n", "1 x 2, Liar!"),
        (["1 11", "bid 2 x 3"], "11 1\nBid 2x3\n", "1 11, bid 2 x 3"),
        (["5", "7"], "1\n#1\n", "5, 7"),
        (["take 1", "take 2"], "0\n2\n", "take 1, take 2"),
        (["1-2", "1-3"], "3\n1\n", "1-2, 1-3"),
        (["a, b", "c"], "?\n\na\nc\n", "a, b | c"),
    ],
)
def test_moves_go_by_the_envs_names_and_the_person_gets_their_own_view(play, names, typed, listed):
    marl.Trainer(Named, env_args={"pay": DUEL, "names": names}, num_envs=1, out="run").close()
    shown = play(typed, "run")
    assert f"Legal moves: {listed}\n" in shown and shown.count("is not a legal move") == 1
    assert "red_0 has seen []" in shown and "red_0 has seen [1, " in shown
    assert "blue_0 has seen" not in shown


@pytest.mark.parametrize(
    ("wrapper", "text", "told", "listed"),
    [
        ("plain", True, "red_0 plays fold.", "fold, call"),
        ("Blindfold", False, "red_0 moves.", "fold, call"),
        ("OneButton", True, "red_0 plays 0.", "0"),
    ],
)
def test_a_wrapper_passes_on_only_the_words_that_still_hold(play, wrapper, text, told, listed):
    shown = play(
        "q\n", f"{HERE}:first --env {HERE}:wrapped --env-arg wrapper={wrapper} --as blue_0"
    )
    assert ("has seen" in shown) == text and f"{told}\n" in shown
    assert f"Legal moves: {listed}\n" in shown


def test_who_has_moved_is_kept_secret_too(play):
    pay = "--env-arg 'pay={wolf_0=1,wolf_1=1,sheep_0=-2}'"
    assert "wolf" not in play("q\n", f"random --env {HERE}:Round {pay} --as sheep_0")


@pytest.mark.parametrize(("typed", "verdict"), [("Scissors", "You win"), ("rock", "You lose")])
def test_a_simultaneous_move_is_told_only_after_the_persons(play, typed, verdict):
    shown = play(f"{typed}\n", f"{HERE}:second --env churn/rps-v0 --as player_1 --record games")
    before, _, after = shown.partition("Your move")
    assert "plays" not in before and "player_0 plays paper." in after and verdict in after


@pytest.mark.parametrize(
    ("env", "moves", "result"),
    [
        ("KeepsItsDead", 1, "You win. Scores: red_0 2, blue_0 -2."),
        ("KeepsItsDead --as blue_0 --record games", 2, "You lose. Scores: red_0 2, blue_0 -2."),
        ("KeepsTheTurn --env-arg 'pay={red_0=1,blue_0=-1}'", 1, "You win. Scores: red_0 1,"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stays in `agents`")
def test_the_game_ends_though_the_env_keeps_its_ended_agents(play, env, moves, result):
    shown = play("0\n" * 5, f"random --env {HERE}:{env}")
    assert shown.count("Your move") == moves and result in shown and "stopped" not in shown


def test_the_seed_also_chooses_a_deal_from_a_global_generator(play):
    line = f"random --env {HERE}:KeepsItsDead --seed"
    rolls = [play("q\n", f"{line} {seed}").partition("The roll is")[2] for seed in (1, 1, 2)]
    assert rolls[0] == rolls[1] != rolls[2]


def test_poker_tells_each_bet_and_shows_the_other_card_only_at_a_showdown(play):
    line = f"{HERE}:second --env churn/kuhn-v0 --as player_1"
    before, _, after = play("call\n", line).partition("Your move")
    assert "player_0 plays bet." in before and "[?]" in before and "[?]" not in after
    assert "[?]" in play("fold\n", line).partition("Your move")[2]


def test_a_long_list_of_moves_is_cut_until_it_is_asked_for(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("?\nm150\n"))
    assert ask_for_move({move: f"m{move}" for move in range(200)}) == 150
    short, whole = capsys.readouterr().out.splitlines()[:2]
    assert short.endswith("m99 and 100 more, which ? lists") and whole.endswith("m199")


@pytest.mark.parametrize(
    ("game", "told"), [("pig", True), ("liars_dice", True), ("dark_hex", False)]
)
def test_openspiels_moves_are_told_where_the_game_hides_none(play, game, told):
    pytest.importorskip("pyspiel")
    shown = play("q\n", f"random --env openspiel/{game} --as player_1")
    assert ("player_0 plays" in shown) == told != ("player_0 moves." in shown)


def test_moves_may_be_piped_in_from_a_file_saved_on_windows(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff1\r\n0\r\n"))
    assert ask_for_move({0: "0", 1: "1"}) == 1
