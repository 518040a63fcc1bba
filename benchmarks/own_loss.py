"""Decisions per second of CPU time: PPO, a loss of one's own, Box actions, and each algorithm.

    python benchmarks/own_loss.py [ROW...] [--against OTHER_VENV/bin/python]

Each row trains on one thread in short turns. With `--against`, a second installation takes turns
with this one, so that the machine's load is the same for both, and their weights after the first
updates are compared. All rows but "defaults" give every setting that a release may choose.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SPREAD, BOX = "fast/simple_spread-v4", {"env_args": {"continuous_actions": True}}
TURNS, TURN_SECONDS, COMPARED_UPDATES = 15, 0.06, 3
ACTOR_CRITIC = {"gamma": 0.97, "gae_lambda": 0.9, "critic": "local", "own_credit": 0.0}
PPO = ACTOR_CRITIC | {
    "batch_size": 2048,
    "epochs": 4,
    "lr": 1e-3,
    "optimiser": "adam",
    "momentum": 0.9,
    "advantage_scale": "batch",
    "entropy_coef": 0.04,
    "kl_coef": 0.0,
    "reference_every": 80_000,
    "average_reference": True,
    "barrier_coef": 0.0,
    "action_floor": 0.0,
}
REGULARISED = PPO | {"batch_size": 8192, "epochs": 1, "kl_coef": 0.3, "barrier_coef": 0.02}
KLENT = {
    "batch_size": 4096,
    "minibatch_size": 256,
    "epochs": 2,
    "gamma": 1.0,
    "td_lambda": 0.6,
    "kl_coef": 0.1,
    "lr": 3e-3,
    "optimiser": "adam",
    "entropy_coef": 0.25,
    "opening_moves": 0,
}


def rows():
    import torch

    import marl

    class DualClipPPO(marl.PPO):
        def policy_loss(self, log_ratio, advantage):
            loss = super().policy_loss(log_ratio, advantage)
            return torch.where(advantage < 0, torch.minimum(loss, -3 * advantage), loss)

    def small_logits(policy, batch, outputs):
        return 1e-3 * outputs.logits.square().mean(dim=1)

    class OwnLearner(marl.Learner):
        """As many steps as PPO takes, on a loss of the policy and the value."""

        def __init__(self, context):
            super().__init__(context)
            self.step = self.gradient_step(self.policy)

        def update(self, rollout):
            self.observe_inputs(rollout.batch)
            for parts in self.minibatches(rollout.batch, 512, 4):
                self.step(parts, self.loss, self.algo.lr)

        def loss(self, part):
            batch, lengths = part
            outputs = self.policy(batch, lengths)
            distribution = self.policy.distribution(batch, outputs)
            log_prob, entropy = distribution.log_prob_and_entropy(batch["action"])
            error = torch.as_tensor(batch["reward"], dtype=torch.float32) - outputs.value
            return error.square() - error.detach() * log_prob - 0.01 * entropy

    class OwnAlgorithm(marl.Algorithm):
        def make_learner(self, context):
            return OwnLearner(context)

    def trainer(kind, settings, env=SPREAD, net=None, **more):
        """Leaves out the settings that this release does not have."""
        known = {field.name for field in dataclasses.fields(kind)}
        algo = kind(**{name: value for name, value in settings.items() if name in known})
        more |= {"net": marl.Net(**{"hidden": (64, 64)} | (net or {})), "num_envs": 16}
        return lambda: marl.Trainer(env, algo, workers=0, device="cpu", **more)

    q_learning = {"lr": 2e-3, "exploration": marl.EpsilonGreedy(0.5)}
    deep, board = {"hidden": (96, 96, 96)}, "fast/connect_four-v3"
    return {
        "ppo": trainer(marl.PPO, PPO),
        "defaults": lambda: marl.Trainer(SPREAD, workers=0, device="cpu"),
        "own-loss": trainer(DualClipPPO, PPO),
        "extra-loss": trainer(marl.PPO, PPO | {"extra_loss": small_logits}),
        "own-learner": trainer(OwnAlgorithm, {}),
        "box": trainer(marl.PPO, PPO, **BOX),
        "box-no-entropy": trainer(marl.PPO, PPO | {"entropy_coef": 0.0}, **BOX),
        "a2c": trainer(marl.A2C, ACTOR_CRITIC),
        "klent": trainer(marl.KLENT, KLENT, net=deep),
        "klent-connect-four": trainer(marl.KLENT, KLENT, board, deep),
        "regularised": trainer(marl.PPO, REGULARISED),
        "team-critic": trainer(marl.PPO, PPO | {"critic": "team"}),
        "central-critic": trainer(marl.PPO, PPO | {"critic": "central"}),
        "gru": trainer(marl.PPO, PPO, net={"recurrent": "gru"}),
        "grid-views": trainer(marl.PPO, PPO, "churn/ecosystem-v0"),
        "dqn": trainer(marl.DQN, q_learning),
        "vdn": trainer(marl.VDN, q_learning),
        "qmix": trainer(marl.QMIX, q_learning),
        "sac": trainer(marl.SAC, {"warmup": 512}, **BOX),
        "alphazero": trainer(marl.AlphaZero, {}, board),
    }


def weights_of(trainer):
    policies = (trainer.policies[name] for name in sorted(trainer.policies))
    return [x for policy in policies for w in policy.parameters() for x in w.flatten().tolist()]


def serve():
    """For each row's name that is read, print its early weights, or later the rate of one turn."""
    makers, trainers = rows(), {}
    print(*makers, flush=True)
    for name in map(str.strip, sys.stdin):
        if name not in trainers:
            trainer = trainers[name] = makers[name]()
            for _ in range(COMPARED_UPDATES):
                trainer.train(1)
            print(json.dumps(weights_of(trainer)), flush=True)
            continue
        trainer = trainers[name]
        steps, start = trainer.steps, time.process_time()
        while time.process_time() - start < TURN_SECONDS:
            trainer.train(512)
        print((trainer.steps - steps) / (time.process_time() - start), flush=True)


def measure(names, pythons, folder):
    """By row and installation: the early weights, and then each turn's rate."""
    command = [Path(__file__).resolve(), "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    servers = [subprocess.Popen([python, *command], **pipes) for python in pythons]
    known = [server.stdout.readline().split() for server in servers]
    rates = {name: [[] for _ in servers] for name in names or known[0]}
    for _ in range(1 + TURNS):
        for name, by_server in rates.items():
            for server, own in zip(servers, by_server, strict=True):
                print(name, file=server.stdin, flush=True)
                own.append(json.loads(server.stdout.readline()))
    for server in servers:
        server.communicate()
    return rates


def ratio(ours, theirs):
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--against", help="the Python of another installation")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return serve()
    pythons = [sys.executable, *([Path(given.against).absolute()] if given.against else [])]
    with tempfile.TemporaryDirectory() as folder:
        rates = measure(given.rows, pythons, folder)
    weights = {name: [own.pop(0) for own in by_server] for name, by_server in rates.items()}
    for name, (ours, *others) in rates.items():
        line = f"{name:<20}{statistics.median(ours):>9,.0f}"
        if "ppo" in rates:
            line += f"  {ratio(ours, rates['ppo'][0]):.2f} of ppo"
        for theirs in others:
            line += f"  {ratio(ours, theirs):.2f} of the other's {statistics.median(theirs):,.0f}"
            gap = max(abs(one - other) for one, other in zip(*weights[name], strict=False))
            line += f", weights within {gap:.0e}"
        print(line)


if __name__ == "__main__":
    main()
