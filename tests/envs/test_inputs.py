"""Our native envs refuse an index that would lead a kernel outside its arrays."""

import dataclasses

import numpy as np
import pytest

from marl_envs import ACTS, Orders, make_native
from marl_envs.boards import minimax

ENVS = {
    "churn/skirmish-v0": {"units": 2, "max_cycles": 30},
    "churn/ecosystem-v0": {"size": 8, "max_cycles": 30},
    "churn/frontier-v0": {"units": 4, "max_cycles": 30},
    "churn/kuhn-v0": {},
    "churn/rps-v0": {},
    "fast/tictactoe-v3": {},
    "fast/simple_speaker_listener-v4": {},
    "fast/Foraging-8x8-2p-2f-coop-v3": {},
}
WORLDS = np.arange(2)


def started(name):
    env = make_native(name, **ENVS[name])
    env.allocate(2)
    env.restore(env.save())  # A checkpoint may come before the first reset.
    env.reset(WORLDS, WORLDS)
    return env


def random_orders(env, rng):
    orders = []
    for group in env.observe(WORLDS).groups:
        acts = group.flags & ACTS > 0
        space = env.kinds[group.kind].action_space
        sizes = space.nvec if space.shape else space.n
        action = rng.integers(sizes, size=(acts.sum(), *space.shape))
        world, slot = group.world[acts], group.slot[acts]
        orders.append(Orders(kind=group.kind, world=world, slot=slot, action=action))
    return orders


@pytest.mark.parametrize("name", ENVS)
def test_a_wrong_world_slot_or_action_is_refused_and_changes_nothing(name):
    env = started(name)
    before, (order, *others) = env.save(), random_orders(env, np.random.default_rng(0))
    for wrong in (np.array([0, 2]), np.array([-1, 0]), WORLDS + 0.5):
        with pytest.raises(ValueError, match="A world must be"):
            env.reset(wrong, WORLDS)
        with pytest.raises(ValueError, match="A world must be"):
            env.step(wrong, [])
        with pytest.raises(ValueError, match="A world must be"):
            env.observe(wrong)
    for column in ("world", "slot", "action"):
        values = getattr(order, column)
        for wrong in (values * 0 - 1, values + 10**6, values[1:]):
            with pytest.raises(ValueError, match=column):
                env.step(WORLDS, [*others, dataclasses.replace(order, **{column: wrong})])
    np.testing.assert_equal(env.save(), before)


@pytest.mark.parametrize("name", ENVS)
def test_every_state_that_play_reaches_can_be_restored(name):
    env, twin, rng = started(name), started(name), np.random.default_rng(0)
    for tick in range(70):
        env.step(WORLDS, random_orders(env, rng))
        twin.restore(env.save())
        np.testing.assert_equal(twin.save(), env.save())
        done = env.observe(WORLDS).done
        env.reset(done, done + tick)


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("churn/skirmish-v0", "tick grid units"),
        ("churn/ecosystem-v0", "tick grid occupant animals roster totals grazed"),
        ("churn/frontier-v0", "tick things"),
        ("churn/kuhn-v0", "position"),
        ("fast/tictactoe-v3", "states"),
        ("fast/simple_speaker_listener-v4", "goal"),
    ],
)
def test_a_state_with_a_wrong_index_is_not_restored(name, arrays):
    env = started(name)
    saved = env.save()
    for array in arrays.split():
        with pytest.raises(ValueError, match="Cannot restore"):
            env.restore(saved | {array: np.full_like(saved[array], -5, np.int64)})
        np.testing.assert_equal(env.save(), saved)


@pytest.mark.parametrize("name", ["churn/skirmish-v0", "churn/ecosystem-v0", "churn/frontier-v0"])
def test_a_world_is_not_stepped_past_its_end(name):
    env = started(name)
    with pytest.raises(ValueError, match="reset it first"):
        for _ in range(31):
            env.step(WORLDS, [])


def test_a_state_of_a_player_who_does_not_exist_is_refused():
    game = make_native("fast/tictactoe-v3")
    states = game.initial()
    states[0, -1] = 2
    for use in (game.legal, game.scores, lambda states: minimax(game, states, 2)):
        with pytest.raises(ValueError, match="from -2 to 1, not 2"):
            use(states)
