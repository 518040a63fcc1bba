"""`marl.Run`, on an env whose results can be worked out by hand."""

import base64
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box, Discrete

import marl
from tests.cli.envs import Bids


def bidder(bid):
    """A network that always makes this bid."""
    policy = marl.Policy(Box(0, 1, (1,)), Discrete(2))
    with torch.no_grad():
        policy.network.actor.linears[-1].bias[bid] = 100
    return policy


def low(obs, info):
    return 0


def lowest_wins(episode):
    return {team: -earned for team, earned in episode.returns.items()}


def highest_wins(episode):
    return episode.returns


def by_seat(agent):
    return "high" if agent == "red_0" else "low"


def stored(folder, kind=marl.Trainer, env=Bids, **arguments):
    kind(env, num_envs=1, out=folder, **arguments).close()
    return folder


def test_it_knows_its_env_arguments_and_who_plays_whom(tmp_path):
    policies = {"low": bidder(0), "high": bidder(1)}
    run = marl.Run(stored(tmp_path, env_args={"prize": 3}, policies=policies, assign=by_seat))
    result = run.evaluate(episodes=2)
    assert {life["agent"]: life["return"] for life in result.lives} == {"red_0": 3, "blue_0": 0}
    assert run.policies.keys() == policies.keys()
    assert marl.Run(tmp_path, env_args={"prize": 5}).evaluate(2).mean_return["high"] == 5
    assert marl.evaluate(Bids, tmp_path, episodes=2).mean_return == {"high": 1, "low": 0}


def test_a_best_response_meets_the_policies_in_their_own_seats(tmp_path):
    policies = {"low": bidder(0), "high": bidder(1)}
    run = marl.Run(stored(tmp_path, policies=policies, assign=by_seat))
    found = run.exploit(steps=1, episodes=20, algo=marl.PPO(batch_size=8, minibatch_size=8))
    # As red it wins with each high bid, and as blue such a bid only draws.
    assert found.win_rate == {"red": pytest.approx(found.mean_return["red"]), "blue": 0}
    assert found.draw_rate["blue"] == pytest.approx(found.mean_return["blue"])
    assert min(found.mean_return.values()) > 0


def test_it_keeps_its_tick_cap(tmp_path):
    run = marl.Run(stored(tmp_path, env="CartPole-v1", max_ticks=3))
    assert {life["length"] for life in run.evaluate(4).lives} == {3}
    assert {life["length"] for life in run.evaluate(4, max_ticks=2).lives} == {2}


def test_its_settings_repeat_it_and_its_metrics_are_those_of_training(tmp_path):
    algo, seen = marl.PPO(batch_size=8, minibatch_size=8, lr=0.01), []
    with marl.Trainer(Bids, algo, num_envs=2, seed=5, out=tmp_path) as trainer:
        trainer.train(16, lambda _, metrics: seen.append(metrics))
    run = marl.Run(tmp_path)
    for key in ("steps", "policy/red/entropy"):
        assert [line[key] for line in run.metrics] == [line[key] for line in seen]
    with marl.Trainer(**run.settings) as again:
        assert again.train(16)["policy/red/entropy"] == seen[-1]["policy/red/entropy"]


def test_its_outcome_names_the_winner_or_is_asked_for(tmp_path):
    run = marl.Run(stored(tmp_path / "named", marl.League, outcome=lowest_wins))
    result = run.evaluate(20, against=low)
    assert result.decided_by == {"function": 40} and result.win_rate["main"] == 0
    assert result.draw_rate["main"] == pytest.approx(1 - result.mean_return["main"])

    lost = stored(tmp_path / "lost", marl.League, outcome=lambda episode: episode.returns)
    for measure in (marl.Run.evaluate, marl.Run.exploit, marl.Run.tournament):
        with pytest.raises(marl.SettingsError, match=r"outcome.*--outcome"):
            measure(marl.Run(lost))
    result = marl.Run(lost, outcome=highest_wins).evaluate(20, against=low)
    assert result.win_rate["main"] == pytest.approx(result.mean_return["main"])
    assert marl.Run(lost).render().is_file()


def test_a_bot_that_it_trained_beside_is_never_replaced_unasked(tmp_path):
    stored(tmp_path, policies={"red": bidder(1), "blue": marl.Scripted(low)})
    with pytest.raises(marl.SettingsError, match="beside the bot 'blue'"):
        marl.Run(tmp_path).evaluate(2)
    assert marl.Run(tmp_path, policies={"blue": low}).evaluate(2).mean_return["blue"] == 0
    assert list(marl.Run(tmp_path).evaluate(2, against="random").by_team) == ["red"]
    with pytest.raises(marl.SettingsError, match="only replaces"):
        marl.Run(tmp_path, policies={"red": low}).evaluate(2)


def test_a_lost_assign_is_asked_for_where_it_matters(tmp_path):
    policies = {"low": bidder(0), "high": bidder(1)}
    stored(tmp_path, policies=policies, assign=lambda agent: by_seat(agent))
    run = marl.Run(tmp_path)
    assert run.policies.keys() == policies.keys()
    for play in (run.evaluate, lambda: marl.evaluate(Bids, tmp_path)):
        with pytest.raises(marl.SettingsError, match="assign="):
            play()
    assert marl.Run(tmp_path, assign=by_seat).evaluate(2).mean_return == {"high": 1, "low": 0}


def test_a_snapshot_plays_on_its_runs_env(tmp_path):
    stored(tmp_path, marl.League, env_args={"prize": 7})
    marl.PolicyStore(tmp_path / "pool").add("guest", bidder(1))
    snapshot = marl.Run(tmp_path / "pool" / "guest")
    assert snapshot.evaluate(2).mean_return == {"guest": 7}
    with pytest.raises(marl.SettingsError, match="give --out"):
        snapshot.render()


@pytest.mark.usefixtures("blank_charts")
def test_a_gif_and_a_report_are_paths_that_a_notebook_can_show(tmp_path):
    run = marl.Run(stored(tmp_path / "run"))
    gif, page = run.render(tmp_path / "a.gif", against=low), run.report()
    assert isinstance(gif, Path) and (gif, page) == (tmp_path / "a.gif", run.path / "report.html")
    assert base64.b64decode(gif._repr_mimebundle_()["image/gif"]) == gif.read_bytes()
    assert page._repr_mimebundle_()["text/html"].count("<") == 2
    assert not gif.parent._repr_mimebundle_()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: marl.Run(3), "path must be"),
        (lambda run: marl.Run(run / "absent"), "no run folder"),
        (lambda run: marl.Run(run, "bets"), "checkpoint must be"),
        (lambda run: marl.Run(run, "best"), "no best checkpoint"),
        (lambda run: marl.Run(run, trust="no"), "trust must be"),
        (lambda run: marl.Run(run).render("a.png"), "like play.gif"),
        (lambda run: marl.Run(run).render(episodes=0), "episodes must be"),
        (lambda run: marl.Run(run).export(), "name one"),
    ],
)
def test_bad_arguments_are_named(tmp_path, call, cause):
    with pytest.raises(marl.MarlError, match=cause):
        call(stored(tmp_path))
