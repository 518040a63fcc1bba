"""A league under torchrun on two "machines", whose link is cut. Both must stop, and then resume.

Run: python benchmarks/machines.py [--timeout 10]. It takes about a minute.
The machines are two network namespaces with a virtual cable between them and no other way out.
They need Linux with `unshare`, `nsenter` and `ip`, but not root, and end with this command.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

INSIDE = "MARL_BENCHMARK_NAMESPACE"
ADDRESSES = "10.0.0.1", "10.0.0.2"
PATIENCE = 600
"""Seconds. The first start may have kernels to compile."""


def check(holds, claim):
    if not holds:
        sys.exit(f"FAILED: {claim}")


def wait_until(condition, claim, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        check(time.monotonic() < deadline, claim)
        time.sleep(0.05)


def ip(machine, words):
    subprocess.run([*machine, "ip", *words.split()], check=True)


@contextlib.contextmanager
def two_machines():
    """The words that run a command on each. This process is on the first."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        machines = [], ["nsenter", "--net", f"--target={holder.pid}"]
        ip([], f"link add cable0 type veth peer name cable1 netns {holder.pid}")
        for number, machine in enumerate(machines):
            ip(machine, f"address add {ADDRESSES[number]}/24 dev cable{number}")
            ip(machine, f"link set cable{number} up")
            ip(machine, "link set lo up")
        yield machines


@contextlib.contextmanager
def job(machines, folder, port, command):
    """torchrun on each machine. In the marl command, OUT is that machine's run folder."""
    nodes = []
    try:
        for number, machine in enumerate(machines):
            torchrun = (
                f"-m torch.distributed.run --nnodes 2 --node-rank {number} --master-port {port} "
                f"--master-addr {ADDRESSES[0]} --local-addr {ADDRESSES[number]} --log-dir logs"
            )
            words = f"{torchrun} -m marl {command.replace('OUT', f'run{number}')}".split()
            with (folder / f"output{number}").open("w") as output:
                settings = {"cwd": folder, "stdout": output, "stderr": output}
                env = os.environ | {"GLOO_SOCKET_IFNAME": f"cable{number}"}
                nodes.append(
                    subprocess.Popen([*machine, sys.executable, *words], env=env, **settings)
                )
        yield nodes
    except BaseException:
        for output in sorted(folder.glob("output*")):
            print(f"--- {output.name}\n{output.read_text()[-3000:]}", file=sys.stderr)
        raise
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.wait()


def logged(run):
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def train_and_cut(machines, folder, env, timeout):
    command = f"league {env} --steps 1000M --snapshot-every 10k --timeout {timeout} --out OUT"
    with job(machines, folder, 29500, command) as nodes:

        def has_pool():
            check(all(node.poll() is None for node in nodes), "the job runs")
            return any(line["league/pool"] >= 4 for line in logged(folder / "run1"))

        wait_until(has_pool, "the league takes snapshots")
        ip(machines[1], "link set cable1 down")
        cut, ended = time.monotonic(), {}

        def have_ended():
            for number, node in enumerate(nodes):
                if node.poll() is not None:
                    ended.setdefault(number, time.monotonic() - cut)
            return len(ended) == len(nodes)

        wait_until(have_ended, "both machines stop soon after the cut", timeout + 60)
        for number, node in enumerate(nodes):
            lines = (folder / f"output{number}").read_text().splitlines()
            said = [line for line in lines if line.startswith("marl: error: a rank was lost")]
            check(node.returncode and said, f"machine {number} fails and says why")
            print(f"Machine {number} stopped {ended[number]:.1f} s after the cut. {said[0]}")
    ip(machines[1], "link set cable1 up")


def resume(machines, folder):
    runs = folder / "run0", folder / "run1"
    before = logged(runs[0])
    with job(machines, folder, 29501, "resume OUT --steps 30k") as nodes:
        check(not any(node.wait(PATIENCE) for node in nodes), "the resumed job finishes")
    after = logged(runs[0])
    kept = sum(old == new for old, new in zip(before, after, strict=False))
    for run in runs:
        steps = [line["steps"] for line in logged(run)]
        check(steps == sorted(set(steps)), "each step is logged once")
    check(all_weights(runs[0]) == all_weights(runs[1]), "the machines hold equal runs")
    print(
        f"The resume kept {kept} of {len(before)} updates, and went on to {len(after)}. "
        f"The machines' learners and {after[-1]['league/pool']} snapshots are equal bit for bit."
    )


def all_weights(run):
    import marl

    store = marl.PolicyStore(run / "pool")
    policies = marl.load(run) | {name: store[name] for name in store}
    return {
        (name, key): value.numpy().tobytes()
        for name, policy in policies.items()
        for key, value in policy.state_dict().items()
    }


def main(env: str = "churn/skirmish-v0", timeout: int = 10) -> None:
    """Train, cut the link, and resume.

    Args:
        env: The league's env.
        timeout: The run's `timeout`: seconds of silence after which a rank counts as lost.
    """
    if INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {INSIDE: "1"})
    with two_machines() as machines, tempfile.TemporaryDirectory() as folder:
        train_and_cut(machines, Path(folder), env, timeout)
        resume(machines, Path(folder))


if __name__ == "__main__":
    tyro.cli(main)
