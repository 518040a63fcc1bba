"""A learner from scratch: behaviour cloning, from the rows of one of skirmish's bots.

Run with `python examples/own_learner.py [STEPS]`, or from the command line:

    marl train churn/skirmish-v0 --algo examples/own_learner.py:Cloning --bot keeper
"""

import sys
from typing import Literal

import torch

import marl
from marl_envs.skirmish import BOTS


class Cloning(marl.Algorithm):
    bot: Literal["hunter", "raider", "keeper", "adapter"] = "adapter"
    """The bot to imitate."""
    minibatch_size: int = 128
    """Rows in each gradient step."""
    epochs: int = 4
    """Passes over each batch."""
    lr = 3e-3

    needs_infos = True  # The bots read their action masks from the infos.

    def make_actor(self, policy):
        """The bot plays in the policy's place, so its decisions are the rows to learn from."""
        return marl.Scripted(BOTS[self.bot])

    def make_learner(self, context):
        return Cloner(context)


class Cloner(marl.Learner):
    def __init__(self, context):
        super().__init__(context)
        # This optimiser sums gradients over ranks. As an attribute, it is kept in checkpoints.
        self.step = self.gradient_step(self.policy)

    def update(self, rollout):
        self.observe_inputs(rollout.batch)
        algo = self.algo
        for parts in self.minibatches(rollout.batch, algo.minibatch_size, algo.epochs):
            self.step(parts, self.loss, algo.lr)

    def loss(self, part):
        """One value per row."""
        batch, lengths = part
        outputs = self.policy(batch, lengths, value=False)
        distribution = self.policy.distribution(batch, outputs)
        log_prob, _ = distribution.log_prob_and_entropy(batch["action"])
        shown = torch.as_tensor(batch["action"], device=self.policy.device)
        self.log(cloning_loss=-log_prob, agreement=distribution.log_p.argmax(dim=1) == shown)
        return -log_prob


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    assign = {"*": "clone"}
    with marl.Trainer("churn/skirmish-v0", Cloning(), assign=assign, steps=steps) as trainer:
        metrics = trainer.train()
    print(f"agrees with the bot on {metrics['policy/clone/agreement']:.0%} of its decisions")
