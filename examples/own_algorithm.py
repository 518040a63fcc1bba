"""A variant of PPO: dual clipping (Ye et al. 2020), which also bounds a bad action's loss.

Run with `python examples/own_algorithm.py [STEPS]`, or from the command line:

    marl league churn/skirmish-v0 --algo examples/own_algorithm.py:DualClipPPO --dual-clip 2
"""

import sys

import torch

import marl


class DualClipPPO(marl.PPO):
    # An annotated field is checked, stored with the run, and is a flag and a TOML key.
    dual_clip: float = 3.0
    """The largest probability ratio that counts, where the advantage is negative."""

    def policy_loss(self, log_ratio, advantage):
        loss = super().policy_loss(log_ratio, advantage)
        bounded = torch.minimum(loss, -self.dual_clip * advantage)
        return torch.where(advantage < 0, bounded, loss)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
    with marl.Trainer("fast/simple_spread-v4", DualClipPPO(dual_clip=2.0), steps=steps) as trainer:
        metrics = trainer.train()
    print(f"return {metrics['policy/agent/return']:.1f} after {trainer.steps:,} decisions")
