"""The commands that read runs, and marl check and marl envs."""

from pathlib import Path

import pytest
from PIL import Image, ImageSequence

import marl
from tests.cli.conftest import BIDS, SMALL


def test_eval_uses_the_runs_env_args_and_assign(cli, trained):
    found = cli(f"eval {trained['plain']} --greedy --episodes 4 --json").json
    assert found["mean_return"] == {"[bold]r": 3, "blue": 3} and found["episodes"] == 4
    assert "[bold]r" in cli(f"eval {trained['plain']} --episodes 4").out


def test_json_is_alone_on_stdout_and_has_no_infinity(cli, trained):
    result = cli(f"eval {trained['plain']} --episodes 1 --env-arg mischief=chatter --json")
    assert result.json["return_interval"]["blue"] == [None, None]
    assert "from Python" in result.err and "from C" in result.err


@pytest.mark.parametrize(("run", "count"), [("league", 1), ("mixed", 3)])
def test_eval_of_a_league_plays_its_mains_for_everyone(cli, trained, run, count):
    result = cli(f"eval {trained[run]} --greedy --episodes 2 --json")
    assert list(result.json["mean_return"].values()) == [1] * count and not result.err


def test_against_random_each_team_wins_half_and_draws_the_rest(cli, trained):
    found = cli(f"eval {trained['league']} --against random --greedy --episodes 200 --json").json
    assert found["mean_return"] == {"main": 1} and list(found["teams"]) == ["red", "blue"]
    for turn in found["teams"].values():
        assert turn["win_rate"]["main"] == pytest.approx(1 - turn["mean_return"]["(random)"])
        assert turn["win_rate"]["main"] == pytest.approx(0.5, abs=0.15)
        assert turn["win_rate"]["(random)"] == 0


def test_against_random_with_a_team_of_mixed_spaces(cli, trained):
    found = cli(f"eval {trained['mixed']} --against random --greedy --episodes 8 --json").json
    assert list(found["mean_return"].values()) == [1] * 3
    # Two agents outbid one whatever they do, so the sums say nothing of who played better.
    assert found["no_winner"] and not found["win_rate"]


def test_a_run_that_used_functions_says_so(cli):
    marl.Trainer(BIDS, assign=lambda agent: "one", num_envs=1, out="run").close()
    for command in ("eval", "render", "tournament", "resume"):
        result = cli(f"{command} run")
        assert result.status == 2 and "cannot be stored" in result.err and "assign" in result.err


@pytest.mark.parametrize("command", ["eval", "resume", "render", "tournament", "report"])
def test_a_missing_run_is_named(cli, command):
    result = cli(f"{command} absent")
    assert result.status == 1 and "absent" in result.err and not Path("absent").exists()


def test_a_tournament_of_runs_and_snapshots(cli, trained):
    line = f"tournament {trained['league']} {trained['plain']} --snapshots 2 --games 40"
    found = cli(f"{line} --json").json
    first, last = "league/pool/main@0", "league/pool/main@3"
    assert found["ratings"].keys() == {"random", "league", "plain", first, last}
    assert found["ratings"]["random"]["elo"] == 0 < found["ratings"]["league"]["interval"][0]
    games = found["payoff"]["plain"]["random"]
    assert games["wins"] + games["draws"] + games["losses"] == 40
    assert games["losses"] < games["wins"] == found["payoff"]["random"]["plain"]["losses"]
    assert sum(found["equilibrium"].values()) == pytest.approx(1)
    assert "Equilibrium" in cli(f"tournament {trained['league']} --games 2").out
    unlike = cli(f"tournament {trained['mixed']} --games 2").out
    assert "No winner is named" in unlike and "Elo" not in unlike


@pytest.mark.parametrize(
    ("env", "bot"), [("churn/skirmish-v0", "bot/hunter"), ("churn/ecosystem-v0", "bots")]
)
def test_a_tournament_enters_the_envs_bots(cli, env, bot):
    assert cli(f"league {env} --steps 0 --num-envs 1 --max-ticks 3 --out run").status == 0
    assert cli("tournament run --games 2 --num-envs 2 --json").json["ratings"][bot]["games"] > 0


def test_render_writes_each_frame_of_each_episode(cli, trained):
    line = f"render {trained['plain']} --episodes 2 --size 64 --fps 5 --out new/play.gif"
    assert cli(line).status == 0
    with Image.open("new/play.gif") as gif:
        frames = [
            (frame.size, frame.convert("RGB").getpixel((0, 0)), frame.info["duration"])
            for frame in ImageSequence.Iterator(gif)
        ]
    assert frames == [((64, 32), (0, 0, 255), 200), ((64, 32), (255, 0, 0), 1200)] * 2
    film = cli(f"render {trained['plain']} --out play.mp4")
    assert film.status == 2 and "like play.gif" in film.err and not Path("play.mp4").exists()
    blind = cli(f"render {trained['plain']} --env-arg mischief=blind")
    assert blind.status == 2 and "renders only as ['human']" in blind.err


def test_render_draws_text(cli):
    assert cli("train churn/kuhn-v0 --steps 0 --out run").status == 0
    assert cli("render run --size 300").status == 0
    with Image.open("run/play.gif") as gif:
        darkest, brightest = gif.convert("L").getextrema()
        assert gif.n_frames >= 3 and max(gif.size) == 300 and brightest - darkest > 100


@pytest.mark.usefixtures("blank_charts")
def test_report_writes_a_page(cli, trained):
    assert cli(f"report {trained['plain']} {trained['league']} --out page.html").status == 0
    assert "main@1" in Path("page.html").read_text("utf-8")


def test_check_exits_by_what_it_finds(cli):
    assert cli("check BIDS --ticks 10").status == 0
    faulty = cli("check BIDS --ticks 10 --env-arg mischief=vanish --json")
    assert faulty.status == 1 and faulty.json["findings"][0]["kind"] == "silent-removal"
    assert cli("check no/such-v0").status == 2


def test_envs_lists_ours_first_and_filters(cli):
    assert cli("envs").out.startswith("churn/")
    assert cli("envs KUHN-V --json").json == {"churn/kuhn-v0": "native"}


def test_eval_of_an_asymmetric_league_gives_a_late_team_a_trained_policy(cli):
    game = {"wide": ["blue_0"], "late": ["green_0"], "lengths": [2]}
    marl.League("tests.league.bids:Bids", env_args=game, num_envs=1, out="run").close()
    result = cli("eval run --episodes 2 --json")
    assert "plays randomly" not in result.err
    assert list(result.json["mean_return"]) == ["red", "blue"]


def test_eval_and_tournament_say_what_their_results_rest_on(cli, trained):
    line = f"eval {trained['league']} --greedy --episodes 6"
    found, shown = cli(f"{line} --json").json, cli(line)
    assert (found["distinct_games"], found["decided_by"]) == (1, {"rewards": 6})
    assert any("only 1 distinct game" in note for note in found["notes"])
    assert "Distinct games: 1. Decided by summed rewards in 6." in shown.out
    assert "only 1 distinct game" in shown.err
    found = cli(f"tournament {trained['league']} --games 6 --json").json
    assert found["decided_by"] == {"rewards": 6} and not found["no_winner"]


def test_a_net_that_no_stored_network_takes_is_not_ignored_in_silence(cli, trained):
    net = "--net torch.nn:Flatten"
    assert cli(f"train BIDS {SMALL} {net} --steps 1 --out own").status == 0
    assert "--net is unused" not in cli(f"eval own --episodes 2 {net}").err
    assert "--net is unused" in cli(f"eval {trained['plain']} --episodes 2 {net}").err


def test_every_command_takes_a_bot(cli, trained):
    Path("bots.py").write_text("def low(obs, info):\n    return 0\n")
    found = cli(f"eval {trained['league']} --against bots.py:low --greedy --episodes 2 --json").json
    assert found["win_rate"] == {"main": 1}
    found = cli(f"tournament bots.py:low {trained['league']} --no-random --games 4 --json").json
    assert found["returns"]["low"] == {"red": 0, "blue": 0} and "league" in found["returns"]
    assert cli(f"render {trained['league']} --against bots.py:low --out a.gif").status == 0
    assert cli("eval bots.py:low --env BIDS --episodes 2 --json").json["mean_return"] == {"low": 0}
    found = cli("exploit bots.py:low --env BIDS --steps 1 --episodes 2 --json").json
    assert list(found["mean_return"]) == ["red", "blue"]
    assert "--env" in cli("eval bots.py:low").err
    assert "given twice" in cli(f"tournament {trained['league']} {trained['league']}").err
