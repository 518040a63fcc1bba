"""What a user does to a running trainer's policies takes effect, on every path and rank."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import marl
from marl.policies.network_actors import NetworkActor
from tests.policies.helpers import assert_close, weights
from tests.seams import parts
from tests.training.envs import BOXES, THREE, Arena
from tests.training.runs import QUICK, SMALL, updates

LAST = torch.tensor([0.0, 0.0, 50.0])


def played(trainer, actions, team):
    updates(trainer, 1)  # Some rows were decided before the change.
    actions.clear()
    updates(trainer, 1)
    return {action for agent, action in actions if agent.startswith(team)}


@pytest.mark.parametrize("where", ["policy", "layer"])
def test_a_forward_hook_on_a_running_policy_is_used_in_acting(where):
    actions = []
    with marl.Trainer(lambda: Arena(actions=actions), QUICK, **SMALL) as trainer:
        red = trainer.policies["red"]
        if where == "policy":
            hook = red.register_forward_hook(
                lambda _, __, out: dataclasses.replace(out, logits=out.logits + LAST)
            )
        else:
            hook = red.network.actor.layers[-1].register_forward_hook(lambda *io: io[2] + LAST)
        assert played(trainer, actions, "red") == {2}
        assert len(played(trainer, actions, "blue")) > 1
        hook.remove()
        assert len(played(trainer, actions, "red")) > 1


def test_a_hook_in_the_memory_is_called():
    policy, calls = marl.Policy(BOXES[2], THREE, marl.Net(recurrent="gru")), []
    policy.network.memory.core.register_forward_hook(lambda *_: calls.append(1))
    policy.probabilities(np.zeros(2))
    assert calls == [1]


def test_a_pruned_layer_trains_what_is_left():
    with marl.Trainer(Arena, QUICK, **SMALL) as trainer:
        layer = prune.l1_unstructured(
            trainer.policies["red"].network.actor.layers[0], "weight", 0.5
        )
        before = layer.weight.detach().clone()
        updates(trainer, 2)
    assert (layer.weight[before == 0] == 0).all() and not torch.equal(layer.weight, before)


def test_a_gradient_hook_is_called():
    with marl.Trainer(Arena, QUICK, **SMALL) as trainer:
        weight = trainer.policies["red"].network.actor.layers[0].weight
        weight.register_hook(torch.zeros_like)
        before = weight.detach().clone()
        updates(trainer, 2)
    assert torch.equal(weight, before)


@pytest.mark.parametrize("algo", [QUICK, marl.DQN(batch_size=32, minibatch_size=16, warmup=0)])
def test_a_layer_may_be_thawed_and_frozen_between_updates(algo):
    policy = marl.Policy(BOXES[2], THREE, head=algo.head)
    weight = policy.network.actor.layers[0].weight.requires_grad_(False)
    with marl.Trainer(Arena, algo, policies={"red": policy}, **SMALL) as trainer:
        for trains in (False, True, False):
            before = weight.requires_grad_(trains).detach().clone()
            updates(trainer, 2)
            assert torch.equal(weight, before) != trains


def test_weights_copied_into_a_frozen_opponent_are_played():
    actions, blue = [], marl.Policy(BOXES[2], THREE).frozen()
    with marl.Trainer(
        lambda: Arena(actions=actions), QUICK, policies={"blue": blue}, **SMALL
    ) as trainer:
        updates(trainer, 1)
        blue.network.actor.layers[-1].bias.copy_(LAST)
        assert played(trainer, actions, "blue") == {2}


class Insist(marl.Hook):
    def after_update(self, trainer, metrics):
        for policy in trainer.policies.values():
            policy.network.actor.layers[-1].bias.data.copy_(LAST)


class Report(marl.Hook):
    every_rank = True

    def after_update(self, trainer, metrics):
        for policy in trainer.policies.values():
            assert metrics["update"] == 1 or policy.probabilities(np.zeros(2))[2] > 0.99


def test_changes_through_data_and_to_frozen_policies_reach_the_other_ranks(processes):
    def work():
        given = {"policies": {"blue": marl.Policy(BOXES[2], THREE).frozen()}, **SMALL}
        with marl.Trainer(Arena, QUICK, hooks=[Insist(), Report()], ranks=2, **given) as trainer:
            assert trainer.train(4 * QUICK.batch_size)["policy/red/entropy"] < 1e-6

    processes.run(work).result()


class Wrapping(marl.Actor):
    def __init__(self, policy):
        self.inner = policy.make_actor()

    def inputs(self, seen):
        return self.inner.inputs(seen)

    def decide(self, seen, rng, greedy):
        return {**self.inner.decide(seen, rng, greedy), "wrapped": np.ones(len(seen))}


class UnwrappedPPO(marl.PPO):
    def make_actor(self, policy):
        return NetworkActor(policy)


class WrappedPPO(marl.PPO):
    def make_actor(self, policy):
        return Wrapping(policy)


@pytest.mark.parametrize("net", [marl.Net(), marl.Net(recurrent="gru")], ids=["plain", "gru"])
def test_an_actor_may_wrap_a_policys_own(net):
    found = []
    for kind in (WrappedPPO, UnwrappedPPO):
        with marl.Trainer(Arena, kind(batch_size=64), net=net, num_envs=2) as trainer:
            trainer.train(128)
        found.append(weights(trainer.policies["red"]))
    assert_close(*found, tolerance=1e-4)


def test_ppo_names_an_actor_that_gives_no_log_prob():
    class Blind(marl.PPO):
        def make_actor(self, policy):
            return parts.Cycling()

    trainer = marl.Trainer(Arena, Blind(batch_size=32), **SMALL)
    with trainer, pytest.warns(UserWarning, match='Cycling gave no "log_prob"'):
        trainer.train(1)
