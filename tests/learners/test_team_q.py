"""The targets, mixers and gradients of VDN and QMIX, against plain loops."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo.utils import BaseParallelWrapper

import marl
from marl.algorithms.qmix.mixers import Mixer, MonotonicMixer, additive_mix, monotonic_mix
from marl.kernels.gate import set_fused
from marl.sampling.team_log import TeamLog
from marl.testing import Timeline
from tests.learners.helpers import assert_same_gradient, flat
from tests.learners.test_dqn import plain_q
from tests.policies.helpers import Noise, assert_close, plain_mlp, shaken

STORY = (
    "a dies at 3, a returns at 8, b is born at 1 with other spaces, b waits from 2 to 4, "
    "b dies at 6, c waits at 3, c is truncated at 5, d is born at 9, d gets 7 at 9, a gets 5 at 4, "
    "e starts, e waits from 2 to 7, masks are in infos"
)
"""Nobody decides in tick 3, and a member waits across several cuts."""
ONE_TEAM = {"teams": {"*": "all"}, "device": "cpu"}


class Logged(BaseParallelWrapper):
    """Keeps each episode as a list of ticks: who was there, what they did and what it paid."""

    def __init__(self, timeline, episodes):
        super().__init__(timeline.parallel_env())
        self.episodes = episodes

    def state(self):
        return np.float32([len(self.episodes[-1]), len(self.agents)])

    def reset(self, seed=None, options=None):
        obs, infos = self.env.reset(seed=seed % 5)  # The seed is in observations.
        self.episodes.append([])
        self.seen, self.did = {}, {}
        self._note(obs, infos, list(self.agents), False)
        return obs, infos

    def step(self, actions):
        self.did |= actions
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        self.episodes[-1][-1] |= {"reward": sum(rewards.values()), "did": dict(self.did)}
        cut = [a for a in truncated if truncated[a] and not terminated[a] and not self.agents]
        self._note(obs, infos, [*self.agents, *cut], not (self.agents or cut))
        self.seen = {agent: self.seen[agent] for agent in self.agents}
        return obs, rewards, terminated, truncated, infos

    def _note(self, obs, infos, members, terminal):
        deciders = {a: np.flatnonzero(infos[a]["action_mask"]) for a in members if a in obs}
        self.seen |= {a: [*self.seen.get(a, []), np.float32(obs[a])] for a in deciders}
        tick = {
            "seen": {a: self.seen[a] for a in members},
            "legal": deciders,
            "did": dict(self.did),
        }
        self.episodes[-1].append(tick | {"terminal": terminal})
        self.episodes[-1][-1]["state"] = self.state()


def plain_utility(policies, seen):
    policy = policies[len(seen[0]) > 5]
    return plain_q(policy, seen, torch.zeros(1, policy.state_size))[-1]


def plain_features(policy, seen):
    state = torch.zeros(1, policy.state_size)
    for obs in seen:
        features = torch.tensor(obs)[None]
        if policy.network.memory:
            features, state = policy.network.memory(features, state, None)
    return features


def plain_best(policies, tick, agent):
    legal = tick["legal"][agent]
    return legal[plain_utility(policies, tick["seen"][agent])[legal].argmax()]


def plain_team_value(networks, tick, actions):
    policies, mixer, seen = networks.policies, networks.mixer, tick["seen"]
    q = [plain_utility(policies, seen[agent])[actions[agent]] for agent in seen]
    if not isinstance(mixer, MonotonicMixer):
        return sum(q) + mixer.offset[0]
    kinds = [(int(len(own[0]) > 5), own) for own in seen.values()]
    each = torch.cat(
        [plain_mlp(mixer.embeddings[k], plain_features(policies[k], own)) for k, own in kinds]
    )
    state = mixer.state_normaliser(torch.tensor(tick["state"])[None])[0]
    context = torch.cat([each.mean(0), each.max(0).values, torch.tensor([len(q)]).log1p(), state])
    shared, bias, output, last = plain_mlp(mixer.hypernetwork, context).split(32)
    hidden = bias + sum(q[i] * (each[i] + shared).abs() for i in range(len(q))) / len(q)
    return torch.nn.functional.elu(hidden) @ output.abs() / 32**0.5 + last[0] + mixer.offset[0]


def plain_targets(learner, behaviour, episodes):
    algo = learner.algo
    chooser = (learner.online if algo.double else learner.target).policies

    def in_rewards(networks, tick, actions):
        centre, spread = networks.mixer.value_normaliser.units()
        return centre + spread * plain_team_value(networks, tick, actions).item()

    def explored(tick):
        return any(tick["did"][a] != plain_best(behaviour, tick, a) for a in tick["legal"])

    for ticks in episodes:
        for start in (t for t, tick in enumerate(ticks[:-1]) if tick["legal"]):
            t, decisions = start + 1, 1
            while t < len(ticks) - 1:
                if ticks[t]["legal"] and (decisions == algo.n_step or explored(ticks[t])):
                    break
                t, decisions = t + 1, decisions + bool(ticks[t]["legal"])
            total, last = (
                sum(0.9**k * ticks[start + k]["reward"] for k in range(t - start)),
                ticks[t],
            )
            if last["seen"]:
                actions = last["did"] | {a: plain_best(chooser, last, a) for a in last["legal"]}
                judges = [learner.target, learner.online][: 1 + algo.double]
                value = min(in_rewards(networks, last, actions) for networks in judges)
                total += 0.9 ** (t - start) * value
            yield total


@contextlib.contextmanager
def sampled(env, algo, steps, head="q", net=(), **options):
    """The learner of two shaken policies, one for each of a Timeline's spaces."""
    net = marl.Net(**{"hidden": (16,), "memory_size": 4, "normalise": "never"} | dict(net))
    probe = Timeline(STORY).parallel_env()
    probe.reset(seed=0)
    probe.step(dict.fromkeys(probe.agents, 0))
    policies = {
        name: shaken(marl.Policy(probe.observation_space(a), probe.action_space(a), net, head=head))
        for name, a in {"most": "a", "other": "b"}.items()
    }
    options = ONE_TEAM | {"assign": {"b": "other", "*": "most"}, "num_envs": 1} | options
    with marl.Trainer(env, algo, policies=policies, **options) as trainer:
        trainer.train(steps)
        yield trainer._learner_group.learners["most"]


def drawable(learner):
    records = learner.replay.records
    return np.flatnonzero(records.priorities.get(np.arange(records.capacity)))


@pytest.mark.parametrize(
    ("kind", "ending", "recurrent", "settings"),
    [
        (marl.VDN, "is truncated", None, {"n_step": 1, "batch_size": 1, "double": False}),
        (marl.VDN, "ends", "gru", {"n_step": 2, "batch_size": 3}),
        (marl.QMIX, "is truncated", None, {"n_step": 3, "batch_size": 2, "dueling": True}),
        (marl.QMIX, "ends", None, {"n_step": 3, "batch_size": 45, "microbatch_size": 4}),
        (marl.QMIX, "is truncated", "lstm", {"n_step": 2, "batch_size": 5}),
    ],
)
def test_joint_targets_through_births_deaths_truncation_and_cuts(kind, ending, recurrent, settings):
    timeline, episodes = Timeline(f"{STORY}, the episode {ending} at 11"), []
    still = {"warmup": 10**6, "gamma": 0.9, "burn_in": 12, "exploration": marl.EpsilonGreedy(0.3)}
    env, algo = functools.partial(Logged, timeline, episodes), kind(**still, **settings)
    with sampled(env, algo, 70, algo.head, {"recurrent": recurrent}) as learner, torch.no_grad():
        behaviour = [policy.frozen() for policy in learner.online.policies]
        shaken(learner.online, 1), shaken(learner.target, 2, 0.1)
        learner.target.mixer.value_normaliser.observe(np.array([1.0, 7.0]), lambda sums: sums)
        starts = drawable(learner)
        drawn = learner.windows(starts)
        found = learner.targets(drawn)[drawn.records == starts[drawn.window]]
        assert len(episodes) > 2 and not all(tick["legal"] for tick in episodes[-2][:-1])
        assert_close(found, np.array([*plain_targets(learner, behaviour, episodes)]), 1e-4)


def test_a_team_with_nobody_left_is_credited_with_what_it_earns_later():
    env = Timeline(
        "a dies at 1, z starts, a gets 8 at 3, b is born at 4, b dies at 5, rewards are 1"
    )
    algo = marl.VDN(batch_size=1, warmup=10**6, gamma=0.5, n_step=1)
    options = {"teams": {"z": "them", "*": "us"}, "assign": {"z": "bot", "*": "agent"}}
    with marl.Trainer(env, algo, policies={"bot": marl.Random()}, num_envs=1, **options) as trainer:
        trainer.train(2)
        learner = trainer._learner_group.learners["agent"]
        learner.target.mixer.offset.data += 16
        learner.online.mixer.offset.data += 32
        assert learner.targets(learner.windows(drawable(learner))).tolist() == [1 + 2 + 1, 1]


def test_a_full_ring_keeps_only_records_whose_members_are_all_there():
    algo = marl.VDN(batch_size=7, minibatch_size=8, replay_size=40, warmup=10**6)
    with sampled(Timeline(STORY), algo, 300, num_envs=2) as learner:
        records = drawable(learner)
        members = learner.replay.members(records)
    assert 5 < len(records) < 30
    for record in range(len(records)):
        rows = [own.batch[own.owner == record] for own in members.values()]
        seen = np.concatenate([part["obs"][:, [0, 3]][part["decides"]] for part in rows])
        assert len(np.unique(seen, axis=0)) == 1  # One episode's tag, and one tick.
    with (
        pytest.raises(marl.SettingsError, match="raise replay_size"),
        sampled(Timeline(STORY), marl.VDN(batch_size=4, minibatch_size=4, replay_size=4), 9),
    ):
        pass


def test_the_mixing_formulas_by_hand():
    q, owner = torch.tensor([1.0, -3.0, 2.0]), torch.tensor([0, 2, 0])
    assert additive_mix(q, owner, 3).tolist() == [3, 0, -3]
    weights, output = torch.tensor([[-2.0], [1.0], [4.0]]), torch.tensor([[-2.0], [1.0], [1.0]])
    mixed = monotonic_mix(q, owner, weights, torch.ones(3, 1), output)
    assert mixed.tolist() == pytest.approx([2 * (1 + (2 + 8) / 2), 1, np.exp(-2) - 1])


@pytest.mark.parametrize("kind", [Mixer, MonotonicMixer])
def test_a_mixer_is_monotonic_ignores_order_and_keeps_its_values_in_new_units(kind):
    policy, mixer = shaken(marl.Policy(Box(-1, 1, (3,)), Discrete(1), head="q")), kind(2)
    mixer.add_policy(policy, 0)
    shaken(mixer, size=0.3)
    random = torch.Generator().manual_seed(0)
    obs, state = torch.randn(60, 3, generator=random), torch.randn(9, 2, generator=random)
    owner, order = torch.randint(8, (60,), generator=random), torch.randperm(60, generator=random)
    q = policy({"obs": obs}).logits[:, 0]
    values = mixer(q, owner, {0: obs}, state)
    assert (torch.autograd.grad(values.sum(), q)[0] > 0).all()
    assert_close(mixer(q[order], owner[order], {0: obs[order]}, state), values, 1e-4)
    mixer.rescale(0.5, 3.0, [policy])
    q = policy({"obs": obs}).logits[:, 0]
    assert_close(mixer(q, owner, {0: obs}, state), 0.5 * values + 3, 1e-4)


@pytest.mark.parametrize(
    ("kind", "dueling", "normalise"),
    [(marl.VDN, True, "never"), (marl.QMIX, False, "always"), (marl.QMIX, True, "never")],
)
def test_compiled_layers_and_microbatches_give_torchs_gradient(kind, dueling, normalise):
    found = []
    for fused, microbatch in ((True, None), (False, None), (False, 9)):
        settings = {"batch_size": 60, "minibatch_size": 70, "warmup": 10**6, "dueling": dueling}
        algo = kind(**settings, microbatch_size=microbatch, exploration=marl.EpsilonGreedy(1))
        env = functools.partial(Logged, Timeline(STORY), [])
        with sampled(env, algo, 60, algo.head, {"normalise": normalise}) as learner:
            set_fused(shaken(learner.online, 1, 0.1), fused)
            learner._learn(2, 0.0, {})
            found.append(flat(learner.step.gradients))
    assert_same_gradient(found[0], found[1])
    assert_same_gradient(found[2], found[1])


def test_own_rewards_of_every_policy_reach_the_team_once():
    class Paid(marl.VDN):
        def rewards(self, policy, batch):
            return batch["reward"] + 100

    env = Timeline(
        "a starts, b is born at 1 with other spaces, rewards are 1, the episode ends at 3"
    )
    with sampled(env, Paid(batch_size=1, warmup=10**6), 5) as learner:
        assert learner.replay.columns["reward"][drawable(learner)].tolist() == [101, 202, 202]


class Stateful(Noise):
    def __init__(self, state):
        super().__init__()
        self.state = functools.partial(state, self)


def never(env):
    raise RuntimeError("no map")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("env", "use_state", "width", "warning"),
    [
        (Noise, True, 0, None),
        (lambda: Stateful(lambda env: [env.tick, 1, 2]), True, 3, None),
        (lambda: Stateful(never), False, 0, None),
        (lambda: Stateful(never), True, 0, "no map"),
        (lambda: Stateful(lambda env: np.ones(len(env.agents))), True, 3, "state"),
        ("churn/rps-v0", True, 6, None),
        ("fast/Foraging-5x5-2p-1f-v3", True, 0, None),
    ],
)
def test_the_state_is_used_where_there_is_one(env, use_state, width, warning):
    algo = marl.QMIX(batch_size=100, minibatch_size=32, warmup=0, use_state=use_state)
    with (
        pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext(),
        marl.Trainer(env, algo, num_envs=2) as trainer,
    ):
        assert any(name.endswith("td_loss") for name in trainer.train(100))
    (learner,) = trainer._learner_group.learners.values()
    assert learner.online.mixer.state_width == width


@pytest.mark.parametrize("before", [marl.VDN, marl.DQN])
def test_a_resume_with_another_algorithm_says_what_starts_afresh(before, tmp_path):
    small = {"batch_size": 20, "minibatch_size": 8, "warmup": 0, "dueling": False}
    apart = {"player_0": "player_0", "*": "other"}
    with marl.Trainer("churn/kuhn-v0", before(**small), assign=apart, out=tmp_path) as trainer:
        trainer.train(20)
    with pytest.warns(UserWarning, match="starts afresh"):
        trainer = marl.Trainer.resume(tmp_path, algo=marl.QMIX(**small))
    with trainer:
        assert "policy/player_0/td_loss" in trainer.train(40)


@pytest.mark.parametrize("kind", [marl.VDN, marl.QMIX])
def test_a_speaker_and_its_listener_are_mixed_by_default(kind):
    with marl.Trainer(
        "fast/simple_speaker_listener-v4", kind(batch_size=20), num_envs=1
    ) as trainer:
        trainer.train(20)
        (learner,) = trainer._learner_group.learners.values()
    records = drawable(learner)
    owners = [members.owner.tolist() for members in learner.replay.members(records).values()]
    assert len(records) == 10 and owners == [list(range(10))] * 2


def test_the_team_critic_values_a_speaker_and_its_listener_together(monkeypatch):
    cuts, algo = [], marl.PPO(batch_size=20, minibatch_size=10, epochs=1, critic="team")
    cut = TeamLog.cut
    monkeypatch.setattr(TeamLog, "cut", lambda *given: cuts.append(cut(*given)) or cuts[-1])
    with marl.Trainer("fast/simple_speaker_listener-v4", algo, num_envs=1) as trainer:
        trainer.train(20)
    for records in cuts[-2:]:
        assert [len(members.life) for members in records.members] == [len(records.next)] * 2
