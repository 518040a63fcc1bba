"""DQN's targets and loss, against hand-worked numbers and plain loops."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import marl
from marl.algorithms.dqn.loss import next_values, td_loss
from marl.data.batch import Batch
from marl.kernels.gate import set_fused
from marl.testing import Timeline
from tests.learners.helpers import assert_same_gradient, flat, learner_for, update
from tests.policies.helpers import (
    UNIT_BOX,
    Noise,
    assert_close,
    collect,
    lives_of,
    masked_noise,
    plain_mlp,
    policy_for,
    shaken,
    weights,
)

EXPLORING = {"exploration": marl.EpsilonGreedy(0.5), "keep_infos": True}


def filled(policy, batches, **settings):
    """A learner with these rows in its ring, and their places there."""
    learner = learner_for(policy, marl.DQN(gamma=0.9, **settings))
    for batch in batches:
        learner.remember(batch)
    return learner, np.flatnonzero(learner.replay.table.columns["next"] >= 0)


def replayed(learner, places):
    """The rows of the windows that start there; and for each its window, outputs and target."""
    lengths = (learner.replay.forward(places, learner._window + 1) >= 0).sum(axis=1) - 1
    rows, outputs = learner.replayed(places)
    window = np.repeat(np.arange(len(places)), lengths)
    return rows, window, outputs, learner.targets(places, lengths)


def constant_q(space, values):
    policy = marl.Policy(space, Discrete(len(values)), head="q")
    policy.network.actor.linears[-1].bias.data[:] = torch.tensor(values)
    return policy


def test_the_loss_and_the_next_value_on_hand_worked_numbers():
    q, target, weight = torch.tensor([[1.0, 5.0], [3.0, 4.0], [1.0, 3.0]])
    assert td_loss(q, target, weight).tolist() == [2, 1.5]
    q, other, mask = np.array([[9.0, 1, 2]]), np.array([[9.0, 5, 4]]), np.array([[0, 1, 1]], bool)
    assert next_values(q, q, None) == 9
    assert next_values(q, q, mask) == 2
    assert next_values(other, q, mask) == 1


@pytest.mark.parametrize("double", [False, True])
def test_the_target_never_takes_a_masked_action(double):
    policy = constant_q(UNIT_BOX, [9, 1, 2])
    (batch,) = collect(lambda: Noise(action=Discrete(3), masks=lambda _: [0, 1, 1]), policy, 1)
    learner, places = filled(policy, [batch], double=double, n_step=1)
    rows, _, _, targets = replayed(learner, places)
    assert targets - rows["reward"] == pytest.approx(np.where(rows["terminated"], 0, 1.8))


@pytest.mark.parametrize(("ending", "target"), [("dies", 1), ("is truncated", 19)])
def test_only_truncation_bootstraps(ending, target):
    env = Timeline(f"rewards are 1, a {ending} at 1")
    policy = constant_q(env().observation_space("a"), [20, 0, 0, 0])
    learner, places = filled(policy, collect(env, policy, 2))
    assert replayed(learner, places)[3] == pytest.approx([target] * 2)


def plain_q(policy, observations, state=None):
    """Normalised Q-values along one life, a decision at a time."""
    found = []
    for obs in observations:
        features = torch.tensor(obs)[None]
        if policy.network.memory:
            features, state = policy.network.memory(features, state, None)
        q = plain_mlp(policy.network.actor, features)[0]
        found.append(
            q - q.mean() + plain_mlp(policy.network.critic, features)[0]
            if policy.network.critic
            else q
        )
    return found


def not_greedy_for(policy, lives):
    """Whether a row's action differs from this policy's best, found by playing its life again."""
    best = {}
    for life, rows in lives.items():
        values = plain_q(policy, [row.obs for row in rows], torch.zeros(1, policy.state_size))
        for row, q in zip(rows, values, strict=True):
            best[life, row.t] = np.where(row.info["action_mask"], q.detach(), -np.inf).argmax()
    return lambda row: row.action != best[row.life, row.t]


def plain_window(learner, rows, first, start, length, is_random, state=None):
    """The Q-value and target of a life's rows from `start`, unrolled from the row `first`."""
    algo, (centre, spread) = learner.algo, learner.target.value_normaliser.units()
    observations = [row.obs for row in rows[first:]] + [rows[-1].next_obs]
    online, judge = (plain_q(net, observations, state) for net in (learner.policy, learner.target))
    for t in range(start, min(start + length, len(rows))):
        used = rows[t : t + algo.n_step]
        if algo.stop_at_exploration:
            used = used[: next((k for k in range(1, len(used)) if is_random(used[k])), None)]
        later, legal = t + len(used) - first, np.flatnonzero(used[-1].next_info["action_mask"])
        best = legal[(online if algo.double else judge)[later][legal].argmax()]
        future = 0 if used[-1].terminated else centre + spread * judge[later][best].item()
        earned = sum(0.9**k * row.reward for k, row in enumerate(used))
        yield online[t - first][rows[t].action], earned + 0.9 ** len(used) * future


@pytest.mark.parametrize(
    ("head", "recurrent", "settings"),
    [
        ("q", None, {"n_step": 1, "double": False}),
        ("dueling_q", None, {"n_step": 3}),
        ("dueling_q", None, {"n_step": 3, "stop_at_exploration": False}),
        ("dueling_q", "gru", {"n_step": 2, "burn_in": 0}),
        ("dueling_q", "lstm", {"n_step": 3, "burn_in": 2}),
        ("q", "gru", {"n_step": 1, "burn_in": 2, "double": False}),
    ],
)
def test_every_window_across_cuts(head, recurrent, settings):
    policy = policy_for(masked_noise, head, recurrent=recurrent)
    policy.observe_targets(np.array([1.0, 7.0]), lambda sums: sums)
    batches = collect(masked_noise, policy, 5, 1, 12, 20, num_envs=1, **EXPLORING)
    learner, places = filled(policy, batches, sequence_length=3, **settings)
    # Neither network is now the one that stored the states.
    shaken(learner.policy, 1), shaken(learner.target, 2)
    rows, window, outputs, targets = replayed(learner, places)

    lives, everything = lives_of(batches), marl.Batch.join(batches)
    assert min(map(len, lives.values())) == 1 and len(places) == len(everything)
    starts, is_random = Batch(learner.replay.table, places), not_greedy_for(policy, lives)
    for number, (life, t) in enumerate(zip(starts["life"], starts["t"], strict=True)):
        first, state = max(t - settings.get("burn_in", 0), 0), None
        if recurrent:
            stored = everything[(everything["life"] == life) & (everything["t"] == first)]
            state = torch.tensor(stored["state"])
        with torch.no_grad():
            length = 3 if recurrent else 1
            plain = plain_window(learner, lives[life], first, t, length, is_random, state)
            expected = np.array([*plain])
        own = np.flatnonzero(window == number)
        assert_close(outputs.logits[own, rows["action"][own]], expected[:, 0])
        assert_close(targets[own], expected[:, 1])


def test_the_loss_weighs_rows_against_their_priorities_and_renews_them():
    drawn = []

    def note(policy, rows, outputs):
        drawn.extend(zip(rows["life"], rows["t"], strict=True))
        return torch.zeros(len(rows))

    policy = policy_for(masked_noise, "dueling_q", normalise="never")
    policy.observe_targets(np.array([1.0, 7.0]), lambda sums: sums)
    old, fresh = collect(masked_noise, policy, 30, 1, **EXPLORING)
    settings = {"minibatch_size": 40, "replay_ratio": 41 / len(fresh), "warmup": 0, "lr": 0.0}
    exponents = {"priority_exponent": 0.7, "importance_exponent": 0.4}
    learner, places = filled(policy, [old], **settings, **exponents, extra_loss=note)
    learner.replay.priorities.set(places, 1 + np.abs(old["reward"]))
    update(learner, fresh)

    lives, reference = lives_of([old, fresh]), learner_for(policy, learner.algo)
    priority = {}
    for life, t, reward in zip(old["life"], old["t"], old["reward"], strict=True):
        priority[life, t] = 1 + abs(reward)
    weight = torch.tensor([priority.get(key, 1.0) ** -0.4 for key in drawn])
    is_random = not_greedy_for(policy, lives)
    pairs = [next(plain_window(reference, lives[life], t, t, 1, is_random)) for life, t in drawn]
    error = torch.stack([q - (target - 4) / 3 for q, target in pairs])
    loss = (weight / weight.mean() * 0.5 * error.square()).mean()
    expected = flat(torch.autograd.grad(loss, list(reference.policy.parameters())))
    assert len(drawn) == 40
    assert_same_gradient(flat(learner.step.gradients), expected)

    columns = learner.replay.table.columns
    at = [np.argmax((columns["life"] == life) & (columns["t"] == t)) for life, t in drawn]
    assert_close(learner.replay.priorities.get(np.array(at)), error.abs() ** 0.7, 1e-4)


@pytest.mark.parametrize("head", ["q", "dueling_q"])
def test_compiled_layers_and_microbatches_give_torchs_gradient(head):
    policy, found = policy_for(masked_noise, head), []
    (batch,) = collect(masked_noise, policy, 70, **EXPLORING)
    for fused, microbatch in ((True, None), (False, None), (False, 9)):
        set_fused(policy, fused)
        settings = {"minibatch_size": 70, "replay_ratio": 2, "warmup": 0, "lr": 0.0}
        learner = learner_for(policy, marl.DQN(**settings, microbatch_size=microbatch))
        update(learner, batch)
        found.append(flat(learner.step.gradients))
    assert_same_gradient(found[0], found[1])
    assert_same_gradient(found[2], found[1])


def test_warm_up_replay_ratio_and_target_refreshes():
    env = Timeline("a starts")
    policy = policy_for(env, "q")
    algo = marl.DQN(minibatch_size=8, replay_ratio=0.5, warmup=20, target_every=2, lr=0.01)
    learner, counts, refreshed = learner_for(policy, algo), [], []
    for batch in collect(env, policy, *[8] * 9):
        before = weights(learner.target)
        update(learner, batch)
        counts.append(learner.step.count)
        refreshed.append(not torch.equal(weights(learner.target), before))
    assert counts == [0, 0, 0, 1, 1, 2, 2, 3, 3]
    assert refreshed[4:] == [False, False, False, True, False]
