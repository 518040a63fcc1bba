import hashlib
from collections import Counter

import numpy as np
import pettingzoo
import pytest
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

from marl_envs import ACTS, BORN, Orders, as_pettingzoo, make_native
from marl_envs.games import KuhnPoker, LeducPoker, RockPaperScissors

DIGESTS = {
    "churn/rps-v0": "41a228c59be63b70",
    "churn/kuhn-v0": "b6a12c7507e0979d",
    "churn/leduc-v0": "8a289241acfa19f9",
}
IDS = list(DIGESTS)


def started(env, count):
    worlds = np.arange(count)
    env.allocate(count)
    env.reset(worlds, worlds)
    return env


def play(env, count, rng):
    """Yield (worlds, tick, orders) of random play. Worlds drop out as they finish."""
    worlds = np.arange(count)
    while len(worlds):
        tick = env.observe(worlds)
        (group,) = tick.groups
        acts = group.flags & ACTS > 0
        noise = rng.random((acts.sum(), env.kinds[0].action_space.n))
        action = (noise if group.mask is None else noise * group.mask[acts]).argmax(axis=1)
        orders = Orders(kind=0, world=group.world[acts], slot=group.slot[acts], action=action)
        yield worlds, tick, orders
        worlds = np.setdiff1d(worlds, tick.done)
        env.step(worlds, [orders])


def digest(env, count):
    record = hashlib.sha256()
    for _, tick, orders in play(env, count, np.random.default_rng(0)):
        (group,) = tick.groups
        for column in (group.world, group.flags, group.reward, group.obs, orders.action, tick.done):
            record.update(np.asarray(column, "<f4").tobytes())
    return record.hexdigest()[:16]


@pytest.mark.parametrize(("env_id", "expected"), DIGESTS.items())
def test_recorded_episodes_pin_the_version(env_id, expected):
    assert digest(started(make_native(env_id), 500), 500) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env_id", IDS)
def test_pettingzoo_accepts_the_aec_face(env_id):
    api_test(pettingzoo.make("aec", env_id), num_cycles=50)
    seed_test(lambda: pettingzoo.make("aec", env_id))


@pytest.mark.parametrize("settings", [{}, {"payoff": [[1, 2, 3], [6, 5, 4]]}])
def test_pettingzoo_accepts_the_parallel_face(settings):
    parallel_api_test(pettingzoo.make("parallel", IDS[0], **settings))
    parallel_seed_test(lambda: pettingzoo.make("parallel", IDS[0], **settings))


@pytest.mark.parametrize("env_id", IDS)
def test_both_faces_agree_tick_for_tick(env_id):
    count = 40
    native = started(make_native(env_id), count)
    faces = [pettingzoo.make("aec", env_id, render_mode="ansi") for _ in range(count)]
    for seed, face in enumerate(faces):
        face.reset(seed=seed)
    for number, (_, tick, orders) in enumerate(play(native, count, np.random.default_rng(1))):
        (group,) = tick.groups
        assert ((group.flags & BORN > 0) == (number == 0)).all()
        for entry, world in enumerate(group.world):
            face, agent = faces[world], f"player_{group.slot[entry]}"
            assert np.array_equal(face.observe(agent), group.obs[entry])
            assert face.observation_space(agent).contains(group.obs[entry])
            assert face.rewards[agent] == group.reward[entry]
            assert face.terminations[agent] == (world in tick.done)
            assert np.array_equal(face.state(), native.state(world))
            assert native.state_space.contains(face.state())
            assert face.render() == native.render(world)
        rewards = group.reward[np.isin(group.world, tick.done)]
        assert np.array_equal(native.outcome(tick.done).ravel(), rewards)
        for world, slot, action in zip(orders.world, orders.slot, orders.action, strict=True):
            assert faces[world].agent_selection == f"player_{slot}"
            faces[world].step(action)


@pytest.mark.parametrize("env_id", IDS)
def test_a_restored_env_plays_on_alike(env_id):
    env, other = started(make_native(env_id), 50), started(make_native(env_id), 50)
    ticks = play(env, 50, np.random.default_rng(2))
    next(ticks), next(ticks)
    saved = env.save()
    expected = digest(env, 50)
    other.restore(saved)
    assert digest(other, 50) == expected
    with pytest.raises(ValueError, match="50 worlds, but 3"):
        started(other, 3).restore(saved)


def test_consecutive_seeds_deal_fairly():
    env = started(KuhnPoker(), 6000)
    cards = env.observe(np.arange(6000)).groups[0].obs[:, 2:5].argmax(axis=1).reshape(-1, 2)
    counts = Counter(map(tuple, cards.tolist()))
    assert set(counts) == {(a, b) for a in range(3) for b in range(3) if a != b}
    assert all(abs(count - 1000) < 120 for count in counts.values())


def leduc_after(actions):
    env = as_pettingzoo(LeducPoker(), "ansi")
    env.reset(seed=3)
    for action in actions:
        env.step(action)
    return env


def test_a_masked_poker_action_checks_or_calls():
    assert leduc_after([0, 2, 2, 2]).render() == leduc_after([1, 2, 2, 1]).render()


def test_the_text_picture():
    assert leduc_after([2, 1, 1, 2]).render().splitlines() == [
        "player_0  [J]  in 3   to move",
        "player_1  [Q]  in 7",
        "round 1        bet, call",
        "round 2   [K]  check, bet",
    ]


def test_any_matrix_pays_the_first_player_from_the_second():
    env = as_pettingzoo(RockPaperScissors([[1, 2, 3], [4, 5, 6]]), "ansi")
    for first, second, won in [(1, 0, 4), (2, 1, 2), (0, 2, 3)]:
        obs, infos = env.reset()
        assert [infos[a]["action_mask"].tolist() for a in obs] == [[1, 1, 0], [1, 1, 1]]
        rewards = env.step({"player_0": first, "player_1": second})[1]
        assert rewards == env.outcome() == {"player_0": won, "player_1": -won}
    assert env.render() == "player_0  move 0    +3\nplayer_1  move 2    -3"
    assert env.state().tolist() == [1, 0, 0, 0, 0, 1]


def test_seats_look_alike_only_in_a_symmetric_game():
    for payoff, alike in [([[0, 2], [-2, 0]], True), ([[1, -1], [-1, 1]], False)]:
        obs, _ = as_pettingzoo(RockPaperScissors(payoff)).reset()
        assert np.array_equal(*obs.values()) == alike


@pytest.mark.parametrize(
    "payoff", ["rock", [1, 2], [[]], [[1], [1, 2]], [[np.nan]], [[1e300]], np.zeros((1, 1001))]
)
def test_bad_matrices_are_refused(payoff):
    with pytest.raises(ValueError, match="payoff must be a matrix"):
        RockPaperScissors(payoff)
