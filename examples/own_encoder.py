"""Train with a torch module of your own as the encoder, then load the result.

Run with `python examples/own_encoder.py [STEPS]`, or from the command line:

    marl train churn/skirmish-v0 --net examples/own_encoder.py:Gated --hidden 64
"""

import math
import sys
import tempfile

from torch import nn

import marl

ENV = "churn/skirmish-v0"


class Gated(nn.Module):
    """Gets the observation space; then maps tensors [rows, *shape] to features [rows, 64]."""

    def __init__(self, space):
        super().__init__()
        inputs = math.prod(space.shape)
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 128), nn.GLU())

    def forward(self, obs):
        return self.layers(obs)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
    net = marl.Net(encoder=Gated, hidden=(64,))
    with tempfile.TemporaryDirectory() as run:
        rivals = {"blue": marl.Random()}
        with marl.Trainer(ENV, net=net, policies=rivals, steps=steps, out=run) as trainer:
            trainer.train()
        # A run folder holds weights but never code, and `load` imports none.
        red = marl.load(run, net=net)["red"]
    result = marl.evaluate(ENV, {"red": red, "blue": marl.Random()}, episodes=32)
    print(f"wins {result.win_rate['red']:.0%} against random play")
