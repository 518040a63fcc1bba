"""A hook that logs how far each network's weights move, and carries on across a resume.

Run with `python examples/own_hook.py [STEPS]`.
"""

import sys
import tempfile

from torch.nn.utils import parameters_to_vector

import marl


class WeightDrift(marl.Hook):
    """Logs the distance from where each network was first seen, every so many updates."""

    def __init__(self, every=1):
        self.every, self.first = every, {}

    def after_update(self, trainer, metrics):
        if metrics["update"] % self.every:
            return None
        logged = {}
        for name, policy in trainer.policies.items():
            if isinstance(policy, marl.Policy):
                weights = parameters_to_vector(policy.parameters()).detach().cpu()
                logged[f"drift/{name}"] = (weights - self.first.setdefault(name, weights)).norm()
        return logged

    def state_dict(self):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000
    with tempfile.TemporaryDirectory() as run:
        hooks = [WeightDrift()]
        with marl.League("churn/skirmish-v0", steps=2 * steps, hooks=hooks, out=run) as league:
            league.train(steps)
        with marl.League.resume(run, hooks=[WeightDrift()]) as league:
            metrics = league.train(steps)
    print(f"the weights have moved by {metrics['drift/main']:.2f}")
