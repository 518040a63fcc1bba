import json
import random

import numpy as np
import pytest
import torch

import marl
from tests.named import a2c
from tests.training import levels
from tests.training.levels import small, two

DUEL = {"duel": True}


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    found = {m["steps"]: {k: v for k, v in m.items() if k.startswith("eval/")} for m in lines}
    return {steps: metrics for steps, metrics in found.items() if metrics}


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def always(action):
    policy = marl.Policy(levels.Levels().observation_space("a"), levels.Levels().action_space("a"))
    policy.network.actor.linears[-1].bias.data[action] = 100
    return policy


@pytest.mark.parametrize("kind", [marl.Trainer, marl.League])
def test_turning_it_on_changes_no_weight(kind):
    def trained(**options):
        random.seed(0)
        np.random.seed(0)
        with small(kind, **options) as trainer:
            return trainer.train(96), trainer.policies

    (_, plain), (metrics, watched) = trained(), trained(eval_every=24, eval_episodes=3)
    assert all(
        same(plain[name], watched[name]) and f"eval/{name}/return" in metrics for name in plain
    )


def test_each_team_plays_each_named_opponent(tmp_path):
    frozen = a2c(batch_size=24, lr=1e-12)
    with small(algo=frozen, policies={"red": always(0), "blue": always(1)}, out=tmp_path / "old"):
        pass
    in_file, old = f"{levels.__file__}:two", str(tmp_path / "old")
    options = {"policies": {"red": always(2), "blue": always(1)}, "env_args": DUEL}
    with small(algo=frozen, eval_every=24, eval_against=[in_file, old], **options) as trainer:
        metrics = trainer.train(24)

    def results(stem):
        return [metrics[f"eval/{stem}/{name}"] for name in ("return", "win_rate", "draw_rate")]

    assert results(f"red/against/{in_file}") == [0, 0, 1]
    assert results(f"blue/against/{in_file}") == [-3, 0, 0]
    assert results(f"red/against/{old}") == results(f"blue/against/{old}") == [3, 1, 0]
    assert results("red") == [1.5, 0.5, 0.5]


class Plays(marl.Hook):
    """Sets the action for the next evaluation, whatever has been learned."""

    def __init__(self, actions):
        self.actions = actions

    def after_update(self, trainer, metrics):
        bias = trainer.policies["main"].network.actor.linears[-1].bias.data
        bias[:] = 100 * torch.eye(3)[self.actions[metrics["update"] - 1]]


@pytest.mark.filterwarnings("ignore:the running episodes")
def test_the_best_checkpoint_is_kept_across_a_resume(tmp_path):
    against = {"two": lambda obs, info: 2}
    options = {"eval_every": 24, "eval_against": against, "eval_episodes": 2, "out": tmp_path}
    options |= {"env_args": DUEL, "matchmaking": "latest", "policies": {"main": always(0)}}
    with small(marl.League, hooks=[Plays([2, 0, 1, 1])], **options) as league:
        with pytest.raises(marl.StorageError, match="no best checkpoint"):
            marl.load(tmp_path, checkpoint="best")
        league.train(48)
    with pytest.raises(marl.SettingsError, match="pass eval_against to resume"):
        marl.League.resume(tmp_path)
    with marl.League.resume(tmp_path, eval_against=against) as league:
        league.train(48)
    assert [m["eval/main/return"] for m in logged(tmp_path).values()] == [-6, 0, -6, -3]
    chosen = [marl.load(tmp_path, checkpoint=which)["main"] for which in ("best", "newest")]
    assert [policy.probabilities([1, 1]).argmax() for policy in chosen] == [2, 1]


def test_it_is_due_at_each_multiple_and_at_the_end_of_the_run(tmp_path):
    with small(eval_every=60, eval_episodes=2, steps=140, out=tmp_path) as trainer:
        trainer.train(24)
        trainer.train(116)
    assert [*logged(tmp_path)] == [72, 120, 144]


def test_a_class_of_opponent_that_needs_arguments_is_named():
    with pytest.raises(marl.SettingsError, match="cannot make a Scripted"):
        small(eval_every=24, eval_against={"bot": marl.Scripted})


def test_an_opponent_that_cannot_play_is_refused_before_training(tmp_path):
    with small(env_args={"width": 3}, out=tmp_path / "wider"):
        pass
    with pytest.raises(marl.SettingsError, match="wider' cannot play the team 'blue'"):
        small(eval_every=10**6, eval_against=[str(tmp_path / "wider")], out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(marl.SettingsError, match=r"takes a function \(obs, info\)"):
        small(eval_every=10**6, eval_against={"blind": lambda obs: 0})


def test_bots_that_play_one_team_each_enter_together():
    options = {"num_envs": 1, "max_ticks": 2, "eval_every": 1, "eval_episodes": 1}
    env, algo = "churn/ecosystem-v0", marl.Evolution(batch_size=8)
    with pytest.raises(marl.SettingsError, match="has 'prey', but takes random, bots, "):
        marl.Trainer(env, algo, eval_against=["prey"], **options)
    with marl.Trainer(env, algo, eval_against=["bots"], **options) as trainer:
        assert "eval/prey/against/bots/return" in trainer.train(8)


def test_what_cannot_show_progress_is_named():
    with pytest.raises(marl.SettingsError, match="did you mean 'random'"):
        small(eval_every=24, eval_against="randm")
    with pytest.raises(marl.SettingsError, match="does nothing without eval_every"):
        small(eval_against="random")
    with pytest.raises(marl.SettingsError, match="only one agent"):
        small(eval_every=24, eval_against={"two": two}, env_args={"agents": ["a"]})
    with pytest.warns(UserWarning, match="add up to 0"), small(eval_every=24, env_args=DUEL) as run:
        run.train(24)
