"""Own parts, as a user's module would hold them."""

import dataclasses

import numpy as np
import torch
from torch import nn

import marl


class Counting(marl.Network):
    """A recurrent network with one more output than it needs."""

    state_size = 8

    def __init__(self, spec, width=16):
        super().__init__()
        self.cell = nn.GRUCell(spec.shapes["obs"][0], self.state_size)
        self.body = nn.Linear(self.state_size + spec.shapes["obs"][0], width)
        self.head = nn.Linear(width, spec.logits + 2)

    def forward(self, inputs, state):
        state = self.cell(inputs["obs"], state)
        features = self.body(torch.cat([state, inputs["obs"]], dim=1)).tanh()
        out = self.head(features)
        return marl.Outputs(features, out[:, 2:], out[:, 0], state, {"more": out[:, 1]})


class Insists(marl.Policy):
    """Always takes one action."""

    def __init__(self, observation_space, action_space, action=0, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.action = action

    def forward(self, *args, **kwargs):
        outputs = super().forward(*args, **kwargs)
        bias = 50 * torch.eye(outputs.logits.shape[1])[self.action]
        return dataclasses.replace(outputs, logits=outputs.logits + bias)


class WithObsHead(marl.Policy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.obs_head = nn.Linear(self.feature_width, 1)


class Predicting(marl.PPO):
    policy_class = WithObsHead

    def auxiliary_losses(self, policy, batch, outputs):
        wanted = torch.as_tensor(batch["obs"][:, 0]) + 1
        return {"obs_loss": (policy.obs_head(outputs.features)[:, 0] - wanted).square()}


class PaidForZero:
    """The env pays most for the highest action, and this pays more for the lowest."""

    def rewards(self, policy, batch):
        return batch["reward"] + 10.0 * (batch["action"] == 0)


class CuriousPPO(PaidForZero, marl.PPO):
    pass


class CuriousDQN(PaidForZero, marl.DQN):
    pass


class Cycling(marl.Actor):
    """Each life plays 0, 1, 2, 0, ..., from a count of its own."""

    def decide(self, seen, rng, greedy):
        count = seen.recall("count", lambda obs: np.zeros(len(obs), np.int64))
        seen.remember("count", count + 1)
        return {"action": count % 3, "count": count}


class PlainTorch(marl.Algorithm):
    """With an optimiser of torch's own, which knows nothing of ranks."""

    def make_learner(self, context):
        return Reinforce(context)


class Reinforce(marl.Learner):
    def __init__(self, context):
        super().__init__(context)
        self.optimiser = torch.optim.SGD(self.policy.parameters(), lr=0.1, momentum=0.9)
        self.updates = 0

    def update(self, rollout):
        batch, self.updates = rollout.batch, self.updates + 1
        distribution = self.policy.distribution(batch, self.policy(batch))
        log_prob, _ = distribution.log_prob_and_entropy(batch["action"])
        self.optimiser.zero_grad()
        (-log_prob * torch.as_tensor(batch["reward"])).mean().backward()
        self.optimiser.step()
        return {"updates": self.updates, "clock": self.steps, "lr": self.algo.lr}


class Together(marl.Algorithm):
    shares_learner = True

    def make_learner(self, context):
        return Counter(context)


class Counter(marl.Learner):
    def update_all(self, rollouts):
        return {"joint_rows": sum(len(rollout.batch) for rollout in rollouts.values())}
