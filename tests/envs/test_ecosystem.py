"""The ecosystem's rules against cases worked by hand, and its balance."""

import itertools

import numpy as np
import pettingzoo
import pytest

from marl_envs import BORN, TERMINATED
from marl_envs.ecosystem import BOTS, arrays, rules
from marl_envs.ecosystem.rules import BREED, DOWN, EAT, LEAP, REST, RIGHT
from marl_envs.grids import MAX_SIGHT
from tests.envs.driving import ECOSYSTEM, as_chooser, random_chooser, run, started

SIZE = 12


class Scene:
    """A map of plants with animals put in place, which are rested, full grown and well fed."""

    def __init__(self, prey, predators=((11, 11),), cover=(), **settings):
        settings = {"cover": 0, "immigration": 0, "catch_chance": 1, **settings}
        self.env = pettingzoo.make(
            "parallel", ECOSYSTEM, size=SIZE, prey=len(prey), predators=len(predators), **settings
        )
        self.env.reset(seed=0)
        saved = self.env.native.save()
        grid = saved["grid"][0]
        grid[grid != arrays.WALL] = arrays.PLANT
        for place in cover:
            grid[self.cell(*place)] = arrays.COVER
        for slot, place in enumerate([*prey, *predators]):
            animal, cell = saved["animals"][0, slot], self.cell(*place)
            animal[[arrays.CELL, arrays.AGE, arrays.BREED_WAIT]] = cell, 0, 0
            grid[cell] |= 1 << animal[arrays.KIND]
            saved["occupant"][0, cell] = slot
        self.env.native.restore(saved)

    @staticmethod
    def cell(x, y):
        return (y + MAX_SIGHT) * arrays.stride(SIZE) + x + MAX_SIGHT

    def step(self, **actions):
        result = self.env.step(dict.fromkeys(self.env.agents, REST) | actions)
        self.obs, self.rewards, self.terminated, self.truncated, self.infos = result

    def energy(self, agent):
        return round(self.obs[agent][rules.OBS_ENERGY] * (40 if "prey" in agent else 80))

    def may(self, agent, action):
        return self.infos[agent]["action_mask"][action]

    def places(self, layer):
        return [(x, y) for y, x in np.argwhere(self.env.state()[..., layer]).tolist()]


def test_a_grazed_plant_feeds_once_and_grows_back():
    scene = Scene([(2, 2)], regrowth=4, year=1_000_000)
    scene.step(prey_0=EAT)
    assert scene.rewards["prey_0"] == pytest.approx(0.2) and scene.energy("prey_0") == 12 + 22 - 1
    for _ in range(3):
        assert not scene.may("prey_0", EAT)
        scene.step(prey_0=EAT)
        assert scene.rewards["prey_0"] == 0
    assert scene.may("prey_0", EAT)


def test_breeding_hands_energy_to_a_child_that_names_its_parent():
    scene = Scene([(9, 0), (2, 2)])
    scene.step(prey_1=BREED)
    assert scene.infos["prey_2"]["parent"] == "prey_1"
    assert (scene.energy("prey_1"), scene.energy("prey_2")) == (12 - 6 - 1, 6)
    assert (scene.rewards["prey_1"], scene.rewards["prey_2"]) == (pytest.approx(0.2), 0)
    assert len({(1, 2), (3, 2), (2, 1), (2, 3)} & set(scene.places(0))) == 1
    scene.step(prey_1=BREED, prey_2=BREED)
    assert "parent" not in scene.infos["prey_2"] and "prey_3" not in scene.env.agents


@pytest.mark.parametrize(("neighbour", "born"), [((5, 2), False), ((6, 2), True)])
def test_a_crowd_in_sight_stops_breeding(neighbour, born):
    scene = Scene([(2, 2), neighbour], prey_crowd=1)
    scene.step(prey_0=BREED)
    assert ("prey_2" in scene.env.agents) == born


def test_a_pounce_lands_before_the_prey_moves_and_needs_digesting():
    scene = Scene([(3, 2), (2, 4), (9, 9)], predators=[(2, 2)])
    scene.step(predator_0=EAT, prey_0=RIGHT)
    assert scene.terminated["prey_0"] and scene.infos["prey_0"]["death"] == "eaten"
    assert scene.rewards["predator_0"] == 1 and scene.energy("predator_0") == 80 - 1
    for _ in range(8):
        assert not scene.may("predator_0", EAT)
        scene.step(predator_0=EAT)
    assert scene.may("predator_0", EAT) and "prey_1" in scene.env.agents


def test_cover_hides_prey_but_not_predators():
    scene = Scene([(3, 2)], predators=[(2, 2)], cover=[(3, 2), (2, 2)])
    scene.step(predator_0=EAT)
    others = slice(rules.OBS_OTHERS, rules.OBS_OTHERS + 3)
    assert not scene.terminated["prey_0"] and not scene.obs["predator_0"][others].any()
    assert scene.obs["prey_0"][others] == pytest.approx([-1 / 3, 0, 1])


def test_others_are_seen_nearest_first():
    scene = Scene([(9, 5), (5, 4), (4, 7), (0, 0)], predators=[(5, 5)])
    scene.step()
    seen = scene.obs["predator_0"][rules.OBS_OTHERS : rules.OBS_DIGESTING].reshape(3, 3)
    assert (seen * (4, 4, 1)).tolist() == [[0, -1, 1], [-1, 2, 1], [4, 0, 1]]


def test_a_leap_clears_an_animal_and_costs_more():
    scene = Scene([(3, 2), (0, 11)], predators=[(2, 2)])
    scene.step(predator_0=LEAP, prey_1=DOWN)
    assert scene.places(1) == [(4, 2)] and scene.energy("predator_0") == 40 - 2
    assert scene.places(0) == [(3, 2), (0, 11)]


def test_extinction_cuts_the_survivors_short_and_loses():
    scene = Scene([(2, 2)])
    for _ in range(12):
        scene.step()
    assert scene.infos["prey_0"]["death"] == "starved" and scene.terminated["prey_0"]
    assert scene.truncated["predator_0"] and not scene.terminated["predator_0"]
    assert scene.env.outcome() == {"prey": 0, "predator": 1}


def test_a_full_map_has_no_births_moves_or_strays():
    settings = {"size": 4, "prey": 15, "predators": 1, "prey_crowd": 24, "immigration": 1}
    env = pettingzoo.make("parallel", ECOSYSTEM, **settings)
    _, infos = env.reset(seed=0)
    assert all(info["parent"] is None for info in infos.values())
    for action in (EAT, RIGHT, DOWN, BREED, BREED):
        *_, infos = env.step(dict.fromkeys(env.agents, action) | {"predator_0": REST})
        assert len(env.agents) == 16 and env.state()[..., :2].sum() == 16
        assert not any(info["action_mask"][[RIGHT, DOWN, BREED]].any() for info in infos.values())


def test_a_world_holds_a_hundred_thousand():
    env = started(ECOSYSTEM, [0], size=680)
    *_, tick = itertools.islice(run(env, [0], random_chooser(0)), 2)
    living = sum(np.count_nonzero(group.flags & TERMINATED == 0) for group in tick.groups)
    assert env.state(0)[..., :2].sum() == living > 100_000


def season_of(prey, predators):
    """Return per life [species], and populations [tick, species], summed over worlds."""
    choosers = {rules.OBS_SIZE[0]: prey, rules.OBS_SIZE[1]: predators}
    env = started(ECOSYSTEM, range(2))
    totals = np.array(
        [
            [(g.reward.sum(), (g.flags & BORN).sum(), len(g.flags)) for g in tick.groups]
            for tick in run(env, range(2), lambda obs, mask: choosers[obs.shape[1]](obs, mask))
        ]
    )
    return totals[..., 0].sum(axis=0) / totals[..., 1].sum(axis=0), totals[..., 2]


def test_skill_pays_and_populations_swing():
    random, prey, predator = random_chooser(0), *(as_chooser(BOTS[name]) for name in rules.SPECIES)
    skilled, skilled_counts = season_of(prey, predator)
    assert skilled[0] > 2 * season_of(random, predator)[0][0] > 0
    assert skilled[1] > 2 * season_of(prey, random)[0][1] > 0
    for counts in (skilled_counts, season_of(random, random)[1]):
        assert len(counts) == 301
        assert counts[60:, 0].max() > 1.5 * counts[60:, 0].min()
