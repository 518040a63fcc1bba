import numpy as np
import pytest
from gymnasium import spaces

import marl
from marl.algorithms.evolution.population import Population
from tests.learners.cue import Cue
from tests.sampling.dynasty import Dynasty

WIDTHS = (2, 3, 2)


def ints(*values):
    return np.array(values, np.int64)


class World:
    """Drives a Population by hand, in world 0 unless told otherwise."""

    def __init__(self, mutation=0.0, migration=0.0):
        self.population = Population(WIDTHS, False, mutation, migration)
        self.rng = np.random.default_rng(0)

    def bear(self, seats, parents=None, tick=0, world=0):
        seats = ints(*seats)
        parents = np.full(len(seats), -1) if parents is None else ints(*parents)
        self.population.begin(seats, seats * 0 + world, parents, seats * 0 + tick, self.rng)
        return self.genomes(seats)

    def end(self, seats, last=False, terminated=True, world=0):
        seats, flags = ints(*seats), np.ones(len(seats), bool)
        self.population.end(seats, seats * 0 + world, flags & last, flags & terminated)

    def genomes(self, seats):
        known, _, genomes, _ = self.population.state_dict()["living"]
        return genomes[known.searchsorted(seats)]


def kinds(genomes):
    return {genome.tobytes() for genome in genomes}


def test_a_child_is_its_parent_plus_noise_of_the_size_asked_for():
    world = World(mutation=0.02)
    founders = world.bear([0, 1])
    children = world.bear(range(2, 1002), [0, 1] * 500, tick=1)
    noise = children - np.tile(founders, (500, 1))
    assert noise.std() == pytest.approx(0.02, rel=0.03) and abs(noise.mean()) < 1e-3
    assert np.array_equal(world.genomes([0, 1]), founders)


def test_founders_come_from_the_survivors_of_their_own_world():
    world = World()
    first, other = world.bear(range(6)), world.bear(range(6, 9), world=1)
    world.end([0, 1])
    world.end([6, 7, 8], last=True, terminated=False, world=1)
    world.end([2, 3, 4, 5], last=True, terminated=np.array([True, True, False, False]))
    assert kinds(world.bear(range(200))) == kinds(first[4:])
    world.population._migration = 0.5
    assert kinds(world.bear(range(200, 400))) == kinds(first[4:]) | kinds(other)


@pytest.mark.parametrize("episode_ends_with_it", [True, False])
def test_after_an_extinction_founders_come_from_the_16_latest_lives(episode_ends_with_it):
    world = World()
    first = world.bear(range(40))
    world.end(range(30))
    world.end(range(30, 39))
    world.end([39], last=episode_ends_with_it)
    assert kinds(world.bear(range(500))) == kinds(first[24:])


def test_a_stranger_copies_one_of_the_living_and_memory_follows_them():
    world = World()
    living = kinds(world.bear(range(10)))
    assert not kinds(world.bear([10], tick=1)) & living
    world.end([10])
    for tick in range(1, 300):
        new, old = (range(10 * (n % 2), 10 * (n % 2) + 10) for n in (tick, tick + 1))
        assert kinds(world.bear(new, tick=tick)) <= living
        world.end(old)
    assert len(world.population._genomes) < 30


SPACES = {
    "discrete": (spaces.Box(-9, 9, (5,)), spaces.Discrete(20), marl.Evolution.default_net),
    "linear": (spaces.Discrete(9), spaces.Discrete(5), marl.Net(hidden=())),
    "mixed": (
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 50, (2,))),
        spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(10, 30, (2,))]),
        marl.Net(hidden=(33, 5), frames=2, previous_action=True),
    ),
}


@pytest.mark.parametrize("case", SPACES)
def test_the_population_acts_as_torch_does_with_the_same_weights(case):
    seen, moves, net = SPACES[case]

    class Echo(Dynasty):
        """The same observations in every run, and a note of the actions."""

        def __init__(self):
            super().__init__(size=4, ticks=9, strangers=0)
            self.view, self.moves = seen, moves

        def observe(self):
            seen.seed(self.tick)
            return {agent: seen.sample() for agent in self.living}

        def step(self, actions):
            taken.append([spaces.flatten(moves, action) for action in actions.values()])
            return super().step(dict.fromkeys(actions, 0))

    algo, taken = marl.Evolution(mutation=0, batch_size=30), []
    with marl.Trainer(Echo, algo, net=net, num_envs=1) as trainer:
        trainer.train(60)
    policy, taken = trainer.policies["cell"], []
    with marl.Sampler(Echo, {"cell": policy.frozen()}, num_envs=1) as sampler:
        sampler.collect(30)
    by_torch, taken = np.concatenate(taken), []
    with marl.Trainer(Echo, algo, policies={"cell": policy}, num_envs=1) as trainer:
        trainer.train(30)
    np.testing.assert_allclose(np.concatenate(taken), by_torch, atol=1e-4)
    assert len(np.unique(by_torch, axis=0)) > 1


@pytest.mark.parametrize(("shuffled", "low", "high"), [(False, 0.9, 1), (True, 0.35, 0.65)])
def test_a_cue_that_only_raises_the_chance_of_offspring_is_learned(shuffled, low, high, tmp_path):
    env = Cue(cues=2, size=100, ticks=50, shuffled=shuffled)
    with marl.Trainer(lambda: env, marl.Evolution(), num_envs=8, out=tmp_path) as trainer:
        trainer.train(250_000)
    assert 0.4 < np.mean(env.followed[:3]) < 0.6
    assert low < np.mean(env.followed[-30:]) <= high
    if not shuffled:
        marl.evaluate(lambda: env, marl.load(tmp_path), episodes=1)
        assert np.mean(env.followed) > 0.9


def test_a_resume_carries_on_exactly_and_ancestors_can_be_played(tmp_path):
    def run(out, stops):
        algo = marl.Evolution(batch_size=500, ancestors_every=2000, ancestors=2)
        marl.Trainer(Cue, algo, env_args={"ticks": 20}, num_envs=2, out=out).close()
        for steps in stops:
            with marl.Trainer.resume(out, steps=steps) as trainer:
                metrics = trainer.train()
        return metrics["policy/cell/generation"], trainer.policies["cell"].genome.tolist()

    assert run(tmp_path / "a", [5000]) == run(tmp_path / "b", [1000, 2500, 5000])
    store = marl.PolicyStore(tmp_path / "b" / "ancestors")
    assert list(store) == list(marl.PolicyStore(tmp_path / "a" / "ancestors"))
    assert list(store)[:2] == ["cell@0", "cell@0.2"] and len(store) == 6
    assert len({store[name].genome.tobytes() for name in store}) == 6
    policies = {"old": store["cell@0"], **marl.load(tmp_path / "b")}
    result = marl.evaluate(Cue, policies, {"cell_?": "old"}, episodes=1, inherit=True)
    assert set(result.mean_return) == {"old", "cell"}


@pytest.mark.filterwarnings("ignore:the running episodes")
def test_where_episodes_restart_the_living_found_the_new_ones(tmp_path):
    def living(trainer):
        return kinds(trainer._learner_group.controllers["cell"].actor.population.sample(999, rng))

    rng, algo = np.random.default_rng(0), marl.Evolution(mutation=0, batch_size=100)
    with marl.Trainer(Dynasty, algo, num_envs=2, out=tmp_path) as trainer:
        trainer.train(100)
        before = living(trainer)
    with marl.Trainer.resume(tmp_path, num_envs=3) as trainer:
        assert living(trainer) <= before and len(living(trainer)) > 5


def test_it_trains_beside_ppo_each_with_its_own_default_net():
    algo = {"prey": marl.Evolution(batch_size=200), "predator": marl.PPO(batch_size=200)}
    with marl.Trainer("churn/ecosystem-v0", algo, env_args={"size": 10}, num_envs=2) as trainer:
        metrics = trainer.train(400)
    with marl.Trainer("churn/ecosystem-v0", algo["predator"], env_args={"size": 10}) as alone:
        assert trainer.policies["predator"].net == alone.policies["predator"].net
    assert trainer.policies["prey"].net == marl.Evolution.default_net
    assert 0 < metrics["policy/prey/diversity"] < 1


@pytest.mark.parametrize(
    ("algo", "settings", "words"),
    [
        ({"lr": 0.1}, {}, "no gradient, so lr"),
        ({"ancestors_every": 10}, {}, "needs a folder"),
        ({}, {"net": marl.Net(recurrent="gru")}, "feed-forward"),
        (
            {},
            {"policies": {"cell": marl.Policy(spaces.Discrete(2), spaces.Discrete(2))}},
            "did not",
        ),
    ],
)
def test_what_it_cannot_do_is_refused(algo, settings, words):
    with pytest.raises(marl.SettingsError, match=words):
        marl.Trainer(Cue, marl.Evolution(**algo), **settings)


def test_no_network_runs_for_a_life_that_was_not_begun_or_on_inputs_of_another_shape():
    world = World()
    world.bear([1])
    for seats, width in ((ints(0), 2), (ints(99), 2), (ints(1), 1), (ints(1, 1), 2)):
        with pytest.raises(marl.SettingsError, match=r"begun|shape"):
            world.population.outputs(np.zeros((1, width), np.float32), seats)
