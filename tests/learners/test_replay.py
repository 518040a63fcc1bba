"""The replay ring, against plain lists of each life's rows."""

import numpy as np
import pytest

import marl
from marl.algorithms.common.priorities import Priorities
from marl.algorithms.common.replay import Replay
from marl.data.archive import read_archive, write_archive
from marl.testing import Timeline
from tests.policies.helpers import collect, lives_of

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
