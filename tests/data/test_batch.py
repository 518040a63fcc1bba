"""Batches and sequences keep every column on its row."""

import numpy as np
import pytest
import torch

import marl
from marl.testing import Timeline
from tests.policies.helpers import Noise, collect, masked_noise, policy_for

THREE_LIVES = Timeline("a dies at 3, b dies at 1, c dies at 4")
FORMS = [list, np.array, torch.tensor]


@pytest.fixture(scope="module")
def batch():
    """Lives of 3, 1 and 4 decisions, tick after tick."""
    policy = policy_for(THREE_LIVES, recurrent="gru")
    return collect(THREE_LIVES, policy, 8, num_envs=1, keep_infos=True)[0]


def tags(batch):
    """(life, tick) of each row, which four columns must agree on."""
    found = [(info["life"], info["tick"]) for info in batch["info"]]
    assert found == [tuple(obs[2:4]) for obs in batch["obs"]]
    assert found == [(info["life"], info["tick"] - 1) for info in batch["next_info"]]
    assert batch["reward"].tolist() == [tick + 1 + life / 8 for life, tick in found]
    return found


def runs(sequences):
    found = tags(sequences.batch)
    return [found[at : at + n] for at, n in zip(sequences.offsets, sequences.lengths, strict=True)]


def life(number, start, stop):
    return [(number, tick) for tick in range(start, stop)]


def test_rows_can_be_picked_in_every_way(batch):
    everything = tags(batch)
    for key in (slice(2, 6), slice(None, None, -2), [5, 0, 5], np.arange(8) % 3 == 0, [], 3):
        expected = [everything[row] for row in np.atleast_1d(np.arange(8)[key])]
        assert tags(batch[key]) == expected
    assert tags(batch[torch.tensor([4, 1])]) == [everything[4], everything[1]]
    shuffled = tags(batch.shuffled(np.random.default_rng(0)))
    assert shuffled != everything and sorted(shuffled) == sorted(everything)


@pytest.mark.parametrize("form", FORMS)
def test_sequences_are_sliced_shuffled_and_joined(batch, form):
    sequences = marl.Sequences(batch.sequences(9).batch, form([3, 1, 4]))
    a, b, c = life(0, 0, 3), life(1, 0, 1), life(2, 0, 4)
    assert sequences.offsets.tolist() == [0, 3, 4] and runs(sequences) == [a, b, c]
    assert sequences[1:].offsets.tolist() == [0, 1] and runs(sequences[1:]) == [b, c]
    assert runs(sequences[form([2, 0])]) == [c, a]
    assert runs(sequences[form([True, False, True])]) == [a, c]
    assert runs(sequences[2:][form([True])]) == [c]
    assert runs(sequences[:0]) == []
    shuffled = runs(sequences.shuffled(np.random.default_rng(0)))
    assert shuffled != [a, b, c] and sorted(shuffled) == [a, b, c]
    assert runs(marl.Sequences.join([sequences[2:], sequences[:2]])) == [c, a, b]


def test_padding_keeps_infos_beside_their_observations(batch):
    sequences = batch.sequences(9)
    (obs, real), (infos, _) = sequences.padded("obs"), sequences.padded("info")
    assert real.tolist() == [[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 1]]
    assert not obs[~real].any()
    for number, tick in zip(*np.nonzero(real), strict=True):
        assert torch.from_numpy(obs)[number, tick, 2:4].tolist() == [number, tick]
        assert (infos[number, tick]["life"], infos[number, tick]["tick"]) == (number, tick)


def test_each_sequence_starts_from_its_own_state(batch):
    state_at = dict(zip(tags(batch), batch["state"], strict=True))
    sequences = batch.shuffled(np.random.default_rng(0)).sequences(2)
    expected = [life(0, 0, 2), life(0, 2, 3), life(1, 0, 1), life(2, 0, 2), life(2, 2, 4)]
    assert runs(sequences) == expected
    for part in (sequences, sequences[1:], sequences[[4, 1, 0]]):
        for run, state in zip(runs(part), part.start_state, strict=True):
            assert (state == state_at[run[0]]).all() and state.any() == (run[0][1] > 0)


def test_a_gap_ends_a_sequence(batch):
    assert runs(batch[(batch["life"] == 2) & (batch["t"] != 1)].sequences(9)) == [
        life(2, 0, 1),
        life(2, 2, 4),
    ]


def test_joined_samplers_share_life_numbers_but_no_sequence(batch):
    (other,) = collect(THREE_LIVES, marl.Random(), 8, num_envs=1, keep_infos=True, seed=1)
    joined = marl.Batch.join([batch[5:], other, batch[:5]])
    assert tags(joined) == tags(batch[5:]) + tags(other) + tags(batch[:5])
    assert sorted(joined.sequences(9).lengths) == [1, 1, 3, 3, 4, 4]


def test_joining_keeps_masks_that_only_some_batches_have():
    (plain,), (masked,) = (collect(env, marl.Random(), 5) for env in (Noise, masked_noise))
    mask = marl.Batch.join([plain, masked])["mask"]
    assert mask[: len(plain)].all() and (mask[len(plain) :] == masked["mask"]).all()


@pytest.mark.parametrize("lengths", [[3, 4], [8, 0], [9, -1]])
def test_lengths_must_cover_the_rows(batch, lengths):
    with pytest.raises(ValueError, match="add up to the 8 rows"):
        marl.Sequences(batch, lengths)


def test_unknown_columns_are_named(batch):
    with pytest.raises(KeyError, match=r"no column 'rewards'.*'reward'"):
        batch["rewards"]
    with pytest.raises(KeyError, match="info_keys"):
        batch.info("tick")
