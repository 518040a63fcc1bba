"""Skirmish's rules against cases worked by hand, its fairness, and its bots."""

import numpy as np
import pettingzoo
import pytest

from marl_envs import ACTS, Orders
from marl_envs.grids import MAX_SIGHT
from marl_envs.skirmish import BOTS, arrays, rules
from marl_envs.skirmish.env import MIRROR_BIT
from marl_envs.skirmish.rules import ATTACK, AXE, FORWARD, PICK, SPEAR, STAND, SWORD
from tests.envs.driving import SKIRMISH, as_chooser, entries, random_chooser, run, started

SIDE = 13
"""Of the field in a Scene. Its objectives are around (6, 1), (6, 6) and (6, 11)."""


class Scene:
    """Units put in place, each as (x, y, class) or (x, y, class, health). None is gifted."""

    def __init__(self, red, blue, seed=0, **settings):
        self.env = pettingzoo.make("parallel", SKIRMISH, units=len(red), **settings)
        self.env.reset(seed=seed)
        saved = self.env.native.save()
        grid = saved["grid"][0]
        grid[grid >= 0] = arrays.EMPTY
        for slot, (x, y, kind, *health) in enumerate([*red, *blue]):
            cell = (y + MAX_SIGHT) * (SIDE + 2 * MAX_SIGHT) + x + MAX_SIGHT
            columns = [arrays.CELL, arrays.CLASS, arrays.GIFT, arrays.HEALTH]
            saved["units"][0, slot, columns] = cell, kind, (kind + 1) % 3, *(health or [16])
            grid[cell] = slot
        self.env.native.restore(saved)

    def step(self, **actions):
        result = self.env.step(dict.fromkeys(self.env.agents, STAND) | actions)
        self.obs, self.rewards, self.terminated, self.truncated, self.infos = result

    def health(self, agent):
        return self.obs[agent][rules.OBS_HEALTH] * 16

    def legal(self, agent):
        return np.flatnonzero(self.infos[agent]["action_mask"]).tolist()


@pytest.mark.parametrize(
    ("red", "blue", "dealt", "taken"),
    [(SWORD, AXE, 4, 1), (AXE, SPEAR, 4, 1), (SPEAR, SWORD, 4, 1), (AXE, AXE, 2, 2)],
)
def test_classes_counter_in_a_cycle(red, blue, dealt, taken):
    scene = Scene([(3, 3, red)], [(4, 4, blue)])
    scene.step(red_0=ATTACK, blue_0=ATTACK)
    assert (scene.health("red_0"), scene.health("blue_0")) == (16 - taken, 16 - dealt)
    assert scene.rewards == pytest.approx({"red_0": 0.02 * dealt, "blue_0": 0.02 * taken})


def test_a_gifted_unit_hits_harder():
    scene = Scene([(3, 3, AXE)], [(4, 4, AXE)])
    saved = scene.env.native.save()
    saved["units"][0, 0, arrays.GIFT] = AXE
    scene.env.native.restore(saved)
    scene.step(red_0=ATTACK, blue_0=ATTACK)
    assert (scene.health("red_0"), scene.health("blue_0")) == (14, 13)


def test_attacks_follow_the_order_of_the_observation_and_have_a_reach():
    far = [(0, 12, AXE), (1, 12, AXE)]
    scene = Scene([(3, 3, SWORD), *far], [(6, 3, SWORD), (3, 5, SPEAR, 8), (4, 3, AXE)])
    scene.step(red_0=ATTACK + 2)
    seen = scene.obs["red_0"][rules.OBS_ENEMIES : rules.OBS_ALLIES].reshape(3, 5)
    assert seen.tolist() == [[0.25, 0, 1, 1, 1], [0, 0.5, 1, 0.5, -1], [0.75, 0, 1, 1, 0]]
    assert scene.legal("red_0") == [STAND, rules.BACK, rules.UP, rules.DOWN, ATTACK, ATTACK + 1]
    scene.step(red_0=ATTACK + 1)
    assert scene.health("blue_1") == 7


def test_a_kill_is_shared_and_brings_a_reinforcement_with_a_fresh_id():
    scene = Scene([(3, 3, SWORD), (5, 3, AXE)], [(4, 3, AXE, 3), (12, 0, AXE)], respawn_delay=2)
    scene.step(red_0=ATTACK, red_1=ATTACK, blue_0=ATTACK)
    assert scene.terminated["blue_0"] and scene.health("red_1") + scene.health("red_0") == 31
    assert (scene.rewards["red_0"], scene.rewards["red_1"]) == pytest.approx((0.04, 0.02))
    scene.step()
    assert scene.env.agents == ["red_0", "red_1", "blue_1"]
    scene.step()
    assert scene.legal("blue_2") == [PICK, PICK + 1, PICK + 2]
    # Against a sword and an axe: swords beat one, axes lose to one, spears do both.
    gift = scene.obs["blue_2"][rules.OBS_GIFT : rules.OBS_PROSPECTS].argmax()
    assert np.roll(scene.obs["blue_2"][rules.OBS_PROSPECTS :], gift).tolist() == [0.5, -0.5, 0]
    scene.step(blue_2=PICK + (SPEAR - gift) % 3)
    assert scene.obs["blue_2"][:3].tolist() == [0, 0, 1] and max(scene.legal("blue_2")) < PICK


def test_units_heal_only_in_their_own_camp():
    scene = Scene([(1, 0, AXE, 5), (2, 0, AXE, 5)], [(0, 9, AXE, 5), (11, 9, AXE, 15)])
    scene.step()
    assert [scene.health(agent) for agent in scene.env.agents] == [9, 5, 5, 16]


def test_the_majority_on_an_objective_scores_and_wins():
    red = [(6, 6, AXE), (5, 6, AXE), (6, 1, AXE)]
    scene = Scene(red, [(7, 6, AXE), (6, 2, AXE), (7, 7, AXE)], max_cycles=2)
    scene.step()
    assert list(scene.rewards.values()) == pytest.approx([0.05, 0.05, 0, 0, 0, 0])
    scene.step()
    assert list(scene.rewards.values()) == pytest.approx([0.55, 0.55, 0.5, 0, 0, 0])
    assert all(scene.terminated.values()) and scene.env.outcome() == {"red": 2, "blue": 0}


def test_damage_breaks_a_tie():
    scene = Scene([(3, 3, SWORD)], [(4, 3, SPEAR)], max_cycles=1)
    scene.step(red_0=ATTACK, blue_0=ATTACK)
    assert scene.env.outcome() == pytest.approx({"red": 1 / 6, "blue": 4 / 6})
    assert scene.rewards == pytest.approx({"red_0": 0.02, "blue_0": 0.58})


def test_the_game_ends_if_nobody_is_left():
    scene = Scene([(3, 3, AXE, 1)], [(4, 3, AXE, 1)])
    scene.step(red_0=ATTACK, blue_0=ATTACK)
    assert scene.env.agents == []
    assert scene.env.outcome() == pytest.approx({"red": 10 + 1 / 3, "blue": 10 + 1 / 3})


def test_one_of_two_rivals_gets_a_cell():
    winners = set()
    for seed in range(12):
        scene = Scene([(5, 3, AXE)], [(7, 3, AXE)], seed)
        scene.step(red_0=FORWARD, blue_0=FORWARD)
        (winner,) = (agent for agent, obs in scene.obs.items() if obs[rules.OBS_POSITION] == 0)
        winners.add(winner)
    assert winners == {"red_0", "blue_0"}


@pytest.mark.parametrize("units", [4, 6, 40])
def test_swapping_the_sides_mirrors_the_game_exactly(units):
    env = started(SKIRMISH, [11, 11 ^ MIRROR_BIT], units=units)
    for tick in run(env, [0, 1], as_chooser(BOTS["hunter"])):
        swapped = {(1 - team, number): seen for (team, number), seen in entries(tick, 1).items()}
        assert entries(tick, 0) == swapped
    scores = env.outcome(np.arange(2))
    assert scores[0].tolist() == scores[1, ::-1].tolist() and scores[0, 0] != scores[0, 1]


def red_win_rate(red, blue, games=12):
    env, worlds = started(SKIRMISH, range(games)), np.arange(games)
    while len(worlds):
        tick = env.observe(worlds)
        (group,), worlds, orders = tick.groups, np.setdiff1d(worlds, tick.done), []
        for team, choose in enumerate((red, blue)):
            own = (group.team == team) & (group.flags & ACTS != 0)
            action = choose(group.obs[own], group.mask[own])
            orders.append(
                Orders(kind=0, world=group.world[own], slot=group.slot[own], action=action)
            )
        env.step(worlds, orders)
    scores = env.outcome(np.arange(games))
    return np.mean(scores[:, 0] > scores[:, 1])


@pytest.mark.parametrize("name", BOTS)
def test_every_bot_beats_random_play(name):
    assert red_win_rate(as_chooser(BOTS[name]), random_chooser(0)) > 0.9


@pytest.mark.parametrize(
    ("winner", "loser"), [("hunter", "raider"), ("raider", "keeper"), ("keeper", "hunter")]
)
def test_the_bots_form_a_cycle(winner, loser):
    assert red_win_rate(as_chooser(BOTS[winner]), as_chooser(BOTS[loser])) > 0.7
