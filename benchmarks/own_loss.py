"""Decisions per second of CPU time: PPO, a loss of one's own, Box actions, and each algorithm.

    python benchmarks/own_loss.py [ROW...] [--against OTHER_VENV/bin/python]

Each row trains on one thread in short turns. With `--against`, a second installation takes turns
with this one, so that the machine's load is the same for both. It uses only public names, and so
runs under any release.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SPREAD, BOX = "fast/simple_spread-v4", {"env_args": {"continuous_actions": True}}
TURNS, TURN_SECONDS = 9, 0.15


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

    def trainer(algo, env=SPREAD, **settings):
        return lambda: marl.Trainer(env, algo, workers=0, device="cpu", **settings)

    return {
        "ppo": trainer(marl.PPO()),
        "own-loss": trainer(DualClipPPO()),
        "extra-loss": trainer(marl.PPO(extra_loss=small_logits)),
        "own-learner": trainer(OwnAlgorithm()),
        "box": trainer(marl.PPO(), **BOX),
        "a2c": trainer(marl.A2C()),
        "klent": trainer(marl.KLENT()),
        "klent-connect-four": trainer(marl.KLENT(), "fast/connect_four-v3"),
        "regularised": trainer(marl.PPO.regularised()),
        "team-critic": trainer(marl.PPO(critic="team")),
        "central-critic": trainer(marl.PPO(critic="central")),
        "gru": trainer(marl.PPO(), net=marl.Net(recurrent="gru")),
        "grid-views": trainer(marl.PPO(), "churn/ecosystem-v0"),
        "dqn": trainer(marl.DQN()),
        "vdn": trainer(marl.VDN()),
        "qmix": trainer(marl.QMIX()),
        "sac": trainer(marl.SAC(), **BOX),
        "alphazero": trainer(marl.AlphaZero(), "fast/connect_four-v3"),
    }


def serve():
    """For each row's name that is read, print the rate of one turn."""
    makers, trainers = rows(), {}
    print(*makers, flush=True)
    for name in map(str.strip, sys.stdin):
        if name not in trainers:
            trainers[name] = makers[name]()
            trainers[name].train(12_000)  # Compiles the kernels, and fills a replay.
        trainer = trainers[name]
        steps, start = trainer.steps, time.process_time()
        while time.process_time() - start < TURN_SECONDS:
            trainer.train(2048)
        print((trainer.steps - steps) / (time.process_time() - start), flush=True)


def measure(names, pythons, folder):
    """Each row's rates, by installation and then by turn."""
    command = [Path(__file__).resolve(), "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    servers = [subprocess.Popen([python, *command], **pipes) for python in pythons]
    known = [server.stdout.readline().split() for server in servers]
    rates = {name: [[] for _ in servers] for name in names or known[0]}
    for _ in range(TURNS):
        for name, by_server in rates.items():
            for server, own in zip(servers, by_server, strict=True):
                print(name, file=server.stdin, flush=True)
                own.append(float(server.stdout.readline()))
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
    for name, (ours, *others) in rates.items():
        line = f"{name:<20}{statistics.median(ours):>9,.0f}"
        if "ppo" in rates:
            line += f"  {ratio(ours, rates['ppo'][0]):.2f} of ppo"
        for theirs in others:
            line += f"  {ratio(ours, theirs):.2f} of the other's {statistics.median(theirs):,.0f}"
        print(line)


if __name__ == "__main__":
    main()
