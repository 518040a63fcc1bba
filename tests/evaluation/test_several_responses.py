"""The best of several responses: who takes part, what they play for, and what is reported."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import marl
from marl.evaluation.best_response import several
from marl.evaluation.best_response.known import run_candidates
from marl.evaluation.best_response.learned import Trained
from marl.evaluation.best_response.trials import Trials
from marl.evaluation.players import as_roster
from tests.policies.aiming import Aiming

FROZEN = {"algo": marl.PPO(lr=0.0, batch_size=8), "steps": 16, "num_envs": 8, "exact": False}


class Bait(ParallelEnv):
    """The higher number wins, but a lower one is paid more. The game ends by truncation."""

    metadata = {"chance_from_seed": True}  # noqa: RUF012
    possible_agents = ("red_0", "blue_0")

    def __init__(self, numbers=3):
        self.numbers, self.view = numbers, Box(0, 1, (1,))

    def observation_space(self, agent):
        return self.view

    def action_space(self, agent):
        return Discrete(self.numbers)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {a: {} for a in self.agents}

    def step(self, actions):
        (obs, infos), self.chosen, self.agents = self.reset(), actions, []
        rewards = {agent: -10.0 * action for agent, action in actions.items()}
        return obs, rewards, dict.fromkeys(obs, False), dict.fromkeys(obs, True), infos

    def outcome(self):
        return {agent.partition("_")[0]: float(number) for agent, number in self.chosen.items()}


def middle(obs, info):
    return 1


def highest(obs, info):
    return 49


@pytest.mark.parametrize("exact", [True, False])
def test_it_plays_to_win_and_not_for_shaped_rewards(exact, monkeypatch):
    monkeypatch.setattr("marl.evaluation.best_response.exact._FEWEST_CALLS", 1)
    options = {"exact": exact, "steps": 2000, "episodes": 30, "algo": marl.PPO(batch_size=128)}
    found = marl.exploit(Bait, middle, **options)
    assert found.goal == "wins" and found.win_rate == {"red": 1, "blue": 1}
    assert found.mean_return == {"red": -20, "blue": -20}
    if exact:
        assert marl.exploit(Bait, middle, goal="return").mean_return == {"red": 0, "blue": 0}
    else:
        trials = found.trials["red"]
        assert trials["a new policy without shaped rewards (greedy)"] == 1
        assert trials["a table of sampled games"] == 1 and trials["the player itself"] == 0.5


def test_a_copy_trains_on_and_leaves_the_player_as_it_was():
    env = Bait()
    player = marl.Policy(env.observation_space("red_0"), env.action_space("red_0"))
    before = player.probabilities(np.ones(1, np.float32))
    algo = marl.PPO(batch_size=128, lr=0.003, entropy_coef=0.0, barrier_coef=0.0)
    found = marl.exploit(Bait, player, exact=False, steps=2000, episodes=200, algo=algo)
    # The highest number wins two games in three against an even mixture, and draws the third.
    assert found.trials["red"]["a trained copy (greedy)"] == pytest.approx(5 / 6, abs=0.1)
    assert (player.probabilities(np.ones(1, np.float32)) == before).all()


@pytest.mark.parametrize("halfway", [middle, highest])
def test_it_is_rising_if_it_beats_what_it_was_at_half_time(halfway, monkeypatch):
    trained = Trained(as_roster(highest), as_roster(halfway))
    monkeypatch.setattr(several, "train_responses", lambda *_: ({"learner": trained}, 0))
    found = marl.exploit(Bait, marl.Random(), env_args={"numbers": 50}, episodes=20, **FROZEN)
    assert found.response == {"red": "learner", "blue": "learner"}
    assert found.rising == dict.fromkeys(found.response, halfway is middle)


def test_a_poor_choice_is_never_reported_below_the_player_itself(monkeypatch):
    race = Trials.race

    def worst_first(*args):
        return sorted(race(*args), key=lambda pair: pair[0].name != "lowest")

    monkeypatch.setattr(Trials, "race", worst_first)
    lowest = {"lowest": lambda obs, info: 0}
    found = marl.exploit(Bait, marl.Random(), candidates=lowest, episodes=40, **FROZEN)
    assert set(found.response.values()) == {several.ITSELF}
    assert sum(found.win_rate.values()) + found.draw_rate["red"] == pytest.approx(1)


def test_a_few_test_games_do_not_leave_the_choice_to_luck():
    # Against an even mixture these win half their games, and the highest number nearly all.
    decoys = {f"decoy {number}": lambda obs, info: 25 for number in range(20)}
    options = {"env_args": {"numbers": 50}, "candidates": decoys | {"top": highest}}
    found = marl.exploit(Bait, marl.Random(), episodes=10, **options, **FROZEN)
    for ranked in found.trials.values():
        assert next(name for name in ranked if name in options["candidates"]) == "top"


def test_a_neutral_team_has_no_win_rate():
    class Watched(Bait):
        possible_agents = ("red_0", "blue_0", "crowd_0")

        def outcome(self):
            return {team: super(Watched, self).outcome()[team] for team in ("red", "blue")}

    found = marl.exploit(Watched, marl.Random(), teams={"red*": "red", "b*": "blue", "c*": "crowd"})
    assert found.win_rate == pytest.approx({"red": 2 / 3, "blue": 2 / 3})


def test_a_runs_bots_and_a_few_of_its_snapshots_take_part(tmp_path):
    settings = {"env_args": {"numbers": 50}, "snapshot_every": 8, "num_envs": 4, "out": tmp_path}
    bots = {"top": f"{__name__}:highest"}
    with marl.League(Bait, marl.PPO(lr=0.0, batch_size=8), opponents=bots, **settings) as league:
        league.train(160)
        assert len(league.store) > 12
    run = marl.Run(tmp_path)
    names = list(run_candidates(run.roster, run.source))
    assert 4 <= sum(name.startswith("the snapshot") for name in names) <= 8
    found = run.exploit(episodes=100, **FROZEN)
    assert found.trials["red"]["the bot top"] > 0.9 and min(found.win_rate.values()) > 0.9
    assert {*names} <= found.trials["blue"].keys()


def test_a_new_policy_aims_as_the_player_does(monkeypatch):
    env, targets = partial(Aiming, agents=2, verbs=True), []
    player = marl.Policy(env().seen, env().orders, marl.Net(targets={1: "items"}))
    make = marl.Policy.__init__

    def noted(policy, *args, **options):
        make(policy, *args, **options)
        targets.append(policy.net.targets)

    monkeypatch.setattr(marl.Policy, "__init__", noted)
    found = marl.exploit(env, player, teams=str, episodes=8, **FROZEN)
    assert "a new policy" in found.trials["agent_0"] and len(targets) >= 2
    assert all(each == {"1": "items"} for each in targets)
