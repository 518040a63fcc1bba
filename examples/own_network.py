"""A whole network of your own: attention over a Sequence observation of any length.

Run with `python examples/own_network.py [STEPS]`, or from the command line:

    marl train examples/own_network.py:Auction --net examples/own_network.py:Attention
"""

import sys

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import marl


class Attention(marl.Network):
    def __init__(self, spec, width=32):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(spec.shapes["obs.items"][-1], width), nn.ReLU())
        # A learned query, which is also an item, so that an empty Sequence has one to attend to.
        self.query = nn.Parameter(torch.randn(1, 1, width))
        self.attention = nn.MultiheadAttention(width, num_heads=2, batch_first=True)
        self.actor, self.critic = nn.Linear(width, spec.logits), nn.Linear(width, 1)

    def forward(self, inputs, state):
        items, present = inputs["obs.items"], inputs["obs.present"]  # [rows, longest, ...]
        query = self.query.expand(items.shape[0], -1, -1)
        keys = torch.cat([query, self.embed(items)], dim=1)
        absent = nn.functional.pad(~present, (1, 0))
        features = self.attention(query, keys, keys, key_padding_mask=absent)[0][:, 0]
        return marl.Outputs(features, self.actor(features), self.critic(features)[:, 0])


class Auction(gymnasium.Env):
    """Each bid is a bidder, one-hot, and an amount. Name the bidder of the highest."""

    observation_space = spaces.Sequence(spaces.Box(0, 1, (4,)), stack=True)
    action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(1, 7)
        bidders, amounts = self.np_random.integers(3, size=count), self.np_random.random(count)
        self.bids = np.c_[np.eye(3)[bidders], amounts].astype(np.float32)
        self.winner = bidders[amounts.argmax()]
        return self.bids, {}

    def step(self, action):
        return self.bids, float(action == self.winner), True, False, {}


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 40_000
    algo = marl.PPO(batch_size=512, lr=5e-3)
    with marl.Trainer(Auction, algo, net=Attention, steps=steps) as trainer:
        trainer.train()
    result = marl.evaluate(Auction, trainer.policies, episodes=200, greedy=True)
    print(f"names the highest bidder in {result.mean_return['agent']:.0%} of auctions")
