"""A PPO update as it is usually written in eager torch: the yardstick for scaling.py."""

import torch
from torch import nn
from torch.distributions import Categorical

TICKS = 16
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def two_layers(inputs, outputs):
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


class PlainPPO:
    """Learns again and again from one made-up rollout, whose contents do not affect the time."""

    def __init__(self, inputs, actions, batch, minibatch, epochs):
        self.minibatch, self.epochs = minibatch, epochs
        self.actor, self.critic = two_layers(inputs, actions), two_layers(inputs, 1)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimiser = torch.optim.Adam(self.parameters, lr=1e-3, eps=1e-5)
        agents = batch // TICKS
        self.obs = torch.rand(TICKS + 1, agents, inputs) * 2 - 1
        self.reward = torch.rand(TICKS, agents)
        self.alive = (torch.rand(TICKS, agents) > 0.02).float()
        with torch.no_grad():
            choice = Categorical(logits=self.actor(self.obs[:-1].flatten(0, 1)))
            self.action = choice.sample()
            self.log_prob = choice.log_prob(self.action)

    @torch.no_grad()
    def advantages_and_returns(self):
        value = self.critic(self.obs).squeeze(-1)
        advantage = torch.zeros_like(value)
        for t in reversed(range(TICKS)):
            ahead = self.alive[t] * GAMMA * (value[t + 1] + LAMBDA * advantage[t + 1])
            advantage[t] = self.reward[t] + ahead - value[t]
        return advantage[:-1].flatten(), (advantage + value)[:-1].flatten()

    def update(self):
        obs = self.obs[:-1].flatten(0, 1)
        advantage, returns = self.advantages_and_returns()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        for _ in range(self.epochs):
            for rows in torch.randperm(len(obs)).split(self.minibatch):
                seen, gain = obs[rows], advantage[rows]
                choice = Categorical(logits=self.actor(seen))
                ratio = (choice.log_prob(self.action[rows]) - self.log_prob[rows]).exp()
                objective = torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
                value_error = (self.critic(seen).squeeze(-1) - returns[rows]).square()
                loss = (
                    -objective.mean() - 0.01 * choice.entropy().mean() + 0.25 * value_error.mean()
                )
                self.optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.parameters, 0.5)
                self.optimiser.step()
