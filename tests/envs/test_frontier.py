"""Frontier's rules against cases worked by hand, its bookkeeping, its fairness, and its bots."""

from functools import partial

import numpy as np
import pettingzoo
import pytest

import marl
from marl_envs import ACTS, OBSERVED, Orders
from marl_envs.frontier import BOTS, arrays, rules
from marl_envs.frontier.env import MIRROR_BIT
from marl_envs.frontier.rules import (
    ARCHER,
    ATTACK,
    BUILD,
    GATHER,
    GO,
    KNIGHT,
    TOWER,
    TRAIN_ARCHER,
    TRAIN_KNIGHT,
    TRAIN_WORKER,
    WAIT,
    WORKER,
)
from tests.envs.driving import FRONTIER, as_chooser, entries, run, scramble, started

RED_HALL, BLUE_HALL, MINE = (-10, 0), (10, 0), (0, 6)


class Scene:
    """Halls, one mine, and units put in place as (x, y, kind) or (x, y, kind, health)."""

    def __init__(self, red, blue, gold=0, ore=480, units=6, **settings):
        self.env = pettingzoo.make("parallel", FRONTIER, units=units, **settings)
        self.env.reset(seed=0)
        saved = self.env.native.save()
        things, place = saved["things"][0], saved["place"][0]
        things[:, [arrays.FLAGS, arrays.HEALTH]] = 0
        things[-1, arrays.HEALTH], place[-1] = ore, MINE
        for team, army in enumerate([[(*RED_HALL, 0), *red], [(*BLUE_HALL, 0), *blue]]):
            saved["totals"][0, team] = gold, len(army)
            for number, (x, y, kind, *health) in enumerate(army):
                slot, health = team * units + number, health or [rules.FULL_HEALTH[kind]]
                columns = [arrays.FLAGS, arrays.KIND, arrays.NUMBER, arrays.HEALTH]
                things[slot, columns], place[slot] = (
                    (OBSERVED | ACTS, kind, number, *health),
                    (x, y),
                )
        self.env.native.restore(saved)
        self.env._take(report := self.env._world._report())
        self.obs, self.infos = report.observations, report.infos

    def step(self, **orders):
        """Each order is a verb, and the place of its target."""
        actions = {agent: (verb, self.row(agent, at)) for agent, (verb, at) in orders.items()}
        result = self.env.step(dict.fromkeys(self.env.agents, (WAIT, 0)) | actions)
        self.obs, self.rewards, self.terminated, _, self.infos = result

    def place(self, agent):
        x, y = self.obs[agent]["own"][[rules.OWN_X, rules.OWN_Y]] * (12, 7)
        return (x, y) if agent.startswith("red") else (-x, -y)

    def seen(self, agent):
        rows = self.obs[agent]["entities"]
        offsets = rows[rows.any(axis=1)][:, [rules.DX, rules.DY]] * 24
        places = self.place(agent) + (offsets if agent.startswith("red") else -offsets)
        return [tuple(place) for place in places.round(3).tolist()]

    def row(self, agent, place):
        return self.seen(agent).index(place)

    def health(self, agent):
        own = self.obs[agent]["own"]
        return round(own[rules.OWN_HEALTH] * rules.FULL_HEALTH[own[:5].argmax()])

    def gold(self, agent):
        return round(self.obs[agent]["own"][rules.OWN_GOLD] * 400)

    def legal(self, agent):
        seen, mask = self.seen(agent), self.infos[agent]["action_mask"]
        return {
            v: {seen[row] for row in rows.nonzero()[0]} for v, rows in enumerate(mask) if rows.any()
        }


def test_a_unit_walks_up_to_its_reach_and_strikes_if_it_gets_there():
    scene = Scene([(0, 0, KNIGHT)], [(6, 0, ARCHER)])
    scene.step(red_1=(ATTACK, (6, 0)), blue_1=(ATTACK, (0, 0)))
    assert (scene.seen("red_1")[0], scene.seen("blue_1")[0]) == ((2.5, 0), (4.5, 0))
    assert (scene.health("red_1"), scene.health("blue_1")) == (21, 12)
    scene.step(red_1=(ATTACK, (4.5, 0)))
    assert scene.seen("red_1")[0] == (3.3, 0) and scene.health("blue_1") == 8
    # A third of an archer, which costs 80.
    assert scene.rewards["red_1"] == -scene.rewards["blue_1"] == pytest.approx(0.002 * 80 / 3)


def test_blows_land_together_and_overkill_earns_nothing():
    scene = Scene([(0, 0, KNIGHT), (0, 3, TOWER)], [(1.2, 0, KNIGHT, 6)])
    scene.step(red_1=(ATTACK, (1.2, 0)), red_2=(ATTACK, (1.2, 0)), blue_1=(ATTACK, (0, 0)))
    assert scene.terminated["blue_1"] and scene.health("red_1") == 20
    point = 0.002 * 80 / 24
    paid = [scene.rewards[agent] for agent in ("red_1", "red_2", "blue_1")]
    assert paid == pytest.approx([(1.5 - 4) * point, 4.5 * point, (4 - 6) * point])


def test_diggers_share_a_mine_until_it_is_empty():
    scene = Scene([(-2, 6, WORKER), (0, 4, WORKER), (0, 0, WORKER)], [(2, 6, WORKER)], ore=20)
    scene.step(**dict.fromkeys(["red_1", "red_2", "red_3", "blue_1"], (GATHER, MINE)))
    assert (scene.gold("red_0"), scene.gold("blue_0")) == (8, 4)
    paid = [scene.rewards[agent] for agent in ("red_0", "red_1", "red_3", "blue_0")]
    assert paid == pytest.approx([-0.008, 0.008, 0, -0.016])
    claims = [scene.obs[f"red_{n}"]["entities"][3, rules.CLAIMS] for n in (1, 2, 3)]
    assert claims == [0, 0.25, 0.5]
    scene.step(red_1=(GATHER, MINE))
    assert scene.gold("red_0") == 14 and MINE in scene.seen("red_0")
    scene.step(red_1=(GATHER, MINE))
    assert MINE not in scene.seen("red_0")


def test_training_costs_gold_and_keeps_the_hall_busy():
    scene = Scene([], [], gold=140)
    scene.step(red_0=(TRAIN_ARCHER, RED_HALL))
    assert scene.infos["red_1"]["parent"] == "red_0" and scene.obs["red_1"]["own"][ARCHER] == 1
    assert np.hypot(*np.subtract(scene.place("red_1"), RED_HALL)) == pytest.approx(1.2)
    for _ in range(3):
        assert scene.legal("red_0").keys() == {WAIT} and scene.gold("red_0") == 60
        scene.step(red_0=(TRAIN_WORKER, RED_HALL))
    assert scene.legal("red_0").keys() == {WAIT, TRAIN_WORKER}


@pytest.mark.parametrize(("gold", "units", "born"), [(160, 4, 2), (159, 4, 1), (160, 3, 1)])
def test_the_hall_is_served_first_when_gold_or_room_is_short(gold, units, born):
    scene = Scene([(0, 4, WORKER)], [], gold=gold, units=units)
    scene.step(red_0=(TRAIN_KNIGHT, RED_HALL), red_1=(BUILD, MINE))
    kinds = [scene.obs[agent]["own"][:5].argmax() for agent in scene.env.agents[2:-1]]
    assert kinds == [KNIGHT, TOWER][:born] and scene.gold("red_0") == gold - 80 * born


def test_each_kind_has_its_own_orders_and_sees_only_so_far():
    near, far, hidden = (3, 0), (4, 2), (9, -6)
    scene = Scene(
        [(0, 0, TOWER), (0, 2, WORKER)], [(*at, ARCHER) for at in (far, hidden, near)], 80
    )
    assert scene.seen("red_1") == [(0, 0), RED_HALL, BLUE_HALL, MINE, (0, 2), near, far]
    assert scene.legal("red_1") == {WAIT: {(0, 0)}, ATTACK: {near}}
    assert scene.legal("red_2") == {
        WAIT: {(0, 2)},
        GO: {RED_HALL, BLUE_HALL, MINE, (0, 0), near, far},
        ATTACK: {BLUE_HALL, near, far},
        GATHER: {MINE},
        BUILD: {RED_HALL, BLUE_HALL, MINE},
    }
    assert scene.legal("red_0").keys() == {WAIT, TRAIN_WORKER, TRAIN_KNIGHT, TRAIN_ARCHER}
    assert scene.obs["red_0"]["own"][rules.OWN_ALLIES :].tolist() == [
        *(1, 1 / 8, 0, 0, 1 / 8),
        *(1, 0, 0, 3 / 8, 0),
    ]


def test_a_crowd_is_cut_to_the_nearest():
    crowd = [(x, y, ARCHER) for x in range(1, 6) for y in range(-2, 3)]
    scene = Scene([(0, 0, KNIGHT)], crowd, units=30)
    distances = sorted(np.hypot(x, y) for x, y, _ in crowd)[:16]
    assert [np.hypot(*place) for place in scene.seen("red_1")[4:]] == pytest.approx(distances)


def test_units_make_room_for_each_other_and_buildings_do_not():
    scene = Scene([(0, 0, KNIGHT), (0.6, 0, TOWER)], [(0, -3, KNIGHT), (0, -3.5, KNIGHT)])
    scene.step()
    assert scene.seen("red_1")[0] == (-0.2, 0)
    assert scene.seen("red_1")[4:] == [(0.6, 0), (0, -2.75), (0, -3.75)]


def test_the_richer_team_wins_on_time_and_a_fallen_hall_loses_at_once():
    scene = Scene([(0, 0, KNIGHT, 6)], [(5, 5, WORKER)], gold=7, max_cycles=1)
    scene.step()
    assert scene.env.outcome() == {"red": 327, "blue": 357}
    assert scene.rewards == {"red_0": -1, "red_1": 0, "blue_0": 1, "blue_1": 0}
    scene = Scene([(8.8, 0, KNIGHT)], [(0, y, TOWER) for y in range(5)])
    for _ in range(25):
        scene.step(red_1=(ATTACK, BLUE_HALL))
    assert not scene.env.agents and scene.env.outcome() == {"red": 380, "blue": 0}


def play(env, games, red, blue):
    """Yields each tick of games between two choosers."""
    worlds = np.arange(games)
    while len(worlds):
        tick = env.observe(worlds)
        yield tick
        (group,), worlds, orders = tick.groups, np.setdiff1d(worlds, tick.done), []
        for team, choose in enumerate((red, blue)):
            own = (group.team == team) & (group.flags & ACTS != 0)
            action = choose(group.obs[own], group.mask[own])
            orders.append(
                Orders(kind=0, world=group.world[own], slot=group.slot[own], action=action)
            )
        env.step(worlds, orders)


def test_a_teams_rewards_add_up_to_its_lead_and_its_result():
    earned, env = np.zeros((3, 2)), started(FRONTIER, range(3))
    for tick in play(env, 3, as_chooser(BOTS["besieger"]), as_chooser(BOTS["builder"])):
        np.add.at(earned, (tick.groups[0].world, tick.groups[0].team), tick.groups[0].reward)
    scores = env.outcome(np.arange(3))
    lead, standing = scores - scores[:, ::-1], scores.all(axis=1)
    assert standing.any() and earned.sum(axis=1) == pytest.approx(0)
    assert earned[standing] == pytest.approx((0.002 * lead + np.sign(lead))[standing])


@pytest.mark.parametrize("bot", BOTS)
def test_swapping_the_sides_mirrors_the_game_exactly(bot):
    env = started(FRONTIER, [11, 11 ^ MIRROR_BIT])
    for tick in run(env, [0, 1], as_chooser(BOTS[bot])):
        swapped = {(1 - team, number): seen for (team, number), seen in entries(tick, 1).items()}
        assert entries(tick, 0) == swapped
    scores = env.outcome(np.arange(2))
    assert scores[0].tolist() == scores[1, ::-1].tolist() and scores[0, 0] != scores[0, 1]


@pytest.mark.parametrize("bot", BOTS)
def test_every_bot_beats_aimless_play(bot):
    env = started(FRONTIER, range(4))
    list(play(env, 4, as_chooser(BOTS[bot]), scramble))
    scores = env.outcome(np.arange(4))
    assert (scores[:, 0] > scores[:, 1]).all()


def test_the_sampler_shows_a_bot_what_the_face_does():
    def spy(seen):
        def act(life, obs, info):
            life.append((obs["own"], obs["entities"], info["action_mask"]))
            return BOTS["builder"](obs, info)

        return marl.Scripted.per_life(lambda agent, rng: partial(act, seen.setdefault(agent, [])))

    native, through_face, settings = {}, {}, {"episodes": 1, "num_envs": 1, "seed": 0}
    marl.evaluate(FRONTIER, spy(native), **settings)
    marl.evaluate(lambda: pettingzoo.make("parallel", FRONTIER), spy(through_face), **settings)
    assert sum(map(len, native.values())) > 500
    np.testing.assert_equal(native, through_face)
