"""The replay ring, against plain lists of each life's rows."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import marl
from marl.algorithms.common import ring
from marl.algorithms.common.priorities import Priorities
from marl.algorithms.common.replay import Replay, n_step_returns
from marl.algorithms.dqn.loss import td_loss
from marl.algorithms.sac.loss import actor_loss, critic_loss, temperature_loss
from marl.data import archive
from marl.data.archive import read_archive, write_archive
from marl.data.batch import with_columns
from marl.runs.checkpoint_files import read_checkpoint
from marl.testing import Timeline
from tests.data.test_returns import interleaved_lives
from tests.policies.helpers import Noise, collect, lives_of
from tests.training.runs import SMALL, weights

CHURN = Timeline(
    "a dies at 3, a returns at 5, b waits from 2 to 7, c is born at 2, c is truncated at 6, "
    "d dies at 1 unseen, masks are in infos, the episode is truncated at 11"
)


def keys(replay, places):
    columns = replay.table.columns
    return [(columns["life"][place], columns["t"][place]) for place in places if place >= 0]


@pytest.mark.parametrize("capacity", [1, 5, 23, 64, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_the_ring_holds_true_runs_of_each_life(capacity, seed, tmp_path):
    cuts = np.random.default_rng(seed).integers(1, 12, 20).tolist()
    batches = collect(CHURN, marl.Random(), *cuts, seed=seed)
    replay = Replay(capacity)
    for number, batch in enumerate(batches, start=1):
        replay.add(batch)
        if number == 9:
            write_archive(tmp_path / "ring", replay.save())
            like, replay = replay.table, Replay(capacity)
            replay.restore(read_archive(tmp_path / "ring"), like)
        lives, columns = lives_of(batches[:number]), replay.table.columns
        places = np.flatnonzero(replay.priorities.get(np.arange(capacity)))
        held = keys(replay, places)
        assert {len(column) for column in columns.values()} == {capacity}
        assert len(set(held)) == len(held) and replay.priorities.total == len(held)
        if capacity >= 64:
            assert set(zip(batch["life"], batch["t"], strict=True)) <= set(held)

        ahead, behind = replay.forward(places, 4), replay.backward(places, 3)
        for place, (life, t), after, before in zip(places, held, ahead, behind, strict=True):
            row = lives[life][t]
            for name in ("obs", "action", "reward", "terminated"):
                assert np.all(columns[name][place] == getattr(row, name))
            assert (columns["obs"][after[1]] == row.next_obs).all()
            after, before = keys(replay, after), keys(replay, before)
            assert after == [(life, t + step) for step in range(len(after))]
            assert before == [(life, t - step) for step in range(len(before), 0, -1)]
            if capacity == 1000:
                assert len(after) == min(4, len(lives[life]) + 1 - t) and len(before) == min(3, t)
    assert capacity < 1000 or len(held) == sum(map(len, batches))
    assert capacity not in (23, 64) or len(held) >= capacity // 3


@pytest.mark.parametrize("capacity", [5, 8])
def test_draws_follow_priorities(capacity):
    priorities = Priorities(capacity)
    priorities.set(np.arange(5), np.ones(5))
    priorities.set(np.array([1, 4, 2]), np.array([0, 5, 3]))
    drawn = priorities.draw(20_000, np.random.default_rng(0))
    assert set(drawn) == {0, 2, 3, 4}
    assert np.bincount(drawn) / len(drawn) == pytest.approx([0.1, 0, 0.3, 0.1, 0.5], abs=0.01)


@pytest.mark.parametrize("steps", [1, 3, 20])
def test_n_step_returns_stop_at_the_end_of_a_life(steps):
    for seed in range(10):
        lives, reward, _, following, terminated = interleaved_lives(np.random.default_rng(seed))
        columns = {"reward": reward, "next": following, "terminated": terminated}
        for records in lives:
            rows = records[:-1]
            total, last, discount = n_step_returns(rows, columns, 0.9, steps)
            for t in range(len(rows)):
                used = rows[t : t + steps]
                assert total[t] == pytest.approx(reward[used] @ 0.9 ** np.arange(len(used)))
                assert last[t] == records[t + len(used)]
                assert discount[t] == pytest.approx(0.9 ** len(used) * ~terminated[used[-1]])


def trained_weights(kind):
    """After a few steps, with nothing set that could choose another way to take them."""
    action = spaces.Box(-1, 1, (2,)) if issubclass(kind, marl.SAC) else spaces.Discrete(3)
    with marl.Trainer(
        lambda: Noise(action=action), kind(batch_size=128, warmup=0), num_envs=2
    ) as trainer:
        trainer.train(256)
        return weights(trainer.policies)


def other_loss(values, *_):
    return values.reshape(-1, values.shape[-1]).sum(dim=0)


@pytest.mark.parametrize(
    ("kind", "losses"),
    [
        (marl.DQN, [td_loss]),
        (marl.VDN, [td_loss]),
        (marl.QMIX, [td_loss]),
        (marl.SAC, [critic_loss, actor_loss, temperature_loss]),
    ],
)
def test_editing_a_loss_changes_a_default_run_and_subclassing_does_not(kind, losses, monkeypatch):
    expected = trained_weights(kind)
    assert trained_weights(type("Mine", (kind,), {})) == expected
    for loss in losses:
        with monkeypatch.context() as patch:
            patch.setattr(loss, "__code__", other_loss.__code__)
            assert trained_weights(kind) != expected


class Pictures(Noise):
    def __init__(self):
        super().__init__(spaces.Box(0, 255, (2**12,), np.uint8))


def traced_peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:the running episodes")
@pytest.mark.parametrize("kind", [marl.DQN, marl.QMIX])
def test_a_replay_is_saved_and_resumed_with_no_copy_of_it(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_BLOCK_BYTES", 2**16)
    monkeypatch.setattr("marl.runs.config_reading.MAX_CONFIG_BYTES", 2**16)  # A buffer's size too.
    algo = kind(replay_size=2000, batch_size=1500, warmup=10**9)
    with marl.Trainer(Pictures, algo, out=tmp_path, **SMALL) as trainer:
        trainer.train(1)
        assert traced_peak(trainer.save) < 2000 * 2**12 / 4
        learner = trainer._learner_group.learners["agent"]
    state = read_checkpoint(tmp_path, with_state=True).state["learners"]["agent"]
    assert traced_peak(lambda: learner.load_state_dict(state)) < 2000 * 2**12 / 4
    assert traced_peak(lambda: read_checkpoint(tmp_path, with_state=["metrics"])) < 2**20


@pytest.mark.parametrize(
    ("kind", "env", "args"),
    [
        (marl.DQN, "churn/rps-v0", {}),
        (marl.QMIX, "churn/rps-v0", {}),
        (marl.SAC, "fast/simple_spread-v4", {"continuous_actions": True}),
    ],
)
def test_a_replay_beyond_the_memory_is_refused_at_the_start(kind, env, args, monkeypatch):
    monkeypatch.setattr(ring, "memory_limit", lambda: 2**30)
    with pytest.raises(marl.SettingsError, match=r"this machine has 1\.0; lower replay_size"):
        marl.Trainer(env, kind(replay_size=10**8), env_args=args, **SMALL)


def test_replays_that_only_fit_one_by_one_are_refused_for_a_run_that_would_fill_them(monkeypatch):
    monkeypatch.setattr(ring, "memory_limit", lambda: 1.5 * 2000 * 2**12)
    with marl.Trainer(Pictures, marl.DQN(replay_size=2000), assign=str, **SMALL) as trainer:
        assert len(trainer.policies) > 1
        trainer._learner_group.check_replays_fit(2500)
        with pytest.raises(marl.SettingsError, match="lower replay_size"):
            trainer._learner_group.check_replays_fit(4000)


def test_a_column_that_only_the_rows_show_counts_too(monkeypatch):
    (batch,) = collect(CHURN, marl.Random(), 5)
    monkeypatch.setattr(ring, "memory_limit", lambda: 2**20)
    Replay(1000).add(batch)
    with pytest.raises(marl.SettingsError, match="lower replay_size"):
        Replay(1000).add(with_columns(batch, search_policy=np.zeros((len(batch), 200))))
