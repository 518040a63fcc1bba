import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gymnasium import spaces
from pettingzoo.test.example_envs import generated_agents_parallel_v0

import marl
from marl.distributed.communicator import Communicator
from marl.distributed.local_ranks import SocketCommunicator
from marl.distributed.ranks import join_torchrun
from tests.learners.helpers import learner_for, update
from tests.named import a2c, ppo
from tests.training.envs import Arena, Trapped, noted_pids, noted_seeds, set_trap
from tests.training.processes import is_running
from tests.training.runs import (
    QUICK,
    SMALL,
    assert_each_step_once,
    checkpoint_steps,
    outcome_of,
    repeatable,
    updates,
    weights,
)

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface"),
    pytest.mark.filterwarnings("ignore:the running episodes"),
]
SKIRMISH = {"env": "churn/skirmish-v0", "env_args": {"units": 2, "max_cycles": 6}}


def on_machines(processes, work, size=2):
    """Run `work(rank)` as torchrun would, with one rank a machine. Returns how each ended."""

    def main(rank):
        os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK="0")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        return work(rank)

    with tempfile.TemporaryDirectory() as folder:
        return processes.together(*(partial(main, rank) for rank in range(size)))


def gradient(comm, rows):
    return prepared_gradient(comm, rows)()


def prepared_gradient(comm, rows):
    """Of one A2C update, on these rows of a batch that is the same in every process."""
    net = marl.Net(hidden=(8,), normalise="always")
    policy = marl.Policy(spaces.Box(-1, 1, (2,)), spaces.Discrete(3), net)
    with marl.Sampler(Arena, {"main": policy}, num_envs=4) as sampler:
        batch = sampler.collect(48)["main"]
    algo = a2c(microbatch_size=7, max_grad_norm=1e9)
    learner = learner_for(policy, algo, comm)

    def gradient():
        update(learner, batch[rows])
        return torch.cat([part.flatten() for part in learner.step.gradients]).numpy()

    return gradient


def linked_gradients(shares):
    pairs = [multiprocessing.Pipe() for _ in shares[1:]]
    links = [[near for near, _ in pairs], *([far] for _, far in pairs)]
    comms = [SocketCommunicator(own, rank, len(shares)) for rank, own in enumerate(links)]
    # Building a network borrows torch's global generator, so only the updates run side by side.
    updates = [*map(prepared_gradient, comms, shares)]
    with ThreadPoolExecutor(len(shares)) as threads:
        return [threads.submit(update) for update in updates]


@pytest.mark.parametrize("started_by", ["marl", "torchrun"])
def test_the_gradient_equals_that_of_the_joined_batch(processes, started_by):
    shares = [slice(0, 5), slice(0, 0), slice(5, 48)]
    if started_by == "marl":
        endings = linked_gradients(shares)
    else:
        endings = on_machines(processes, lambda rank: gradient(join_torchrun(200), shares[rank]), 3)
    joined = gradient(Communicator(), slice(0, 48))
    assert np.abs(joined - gradient(Communicator(), shares[2])).max() > 1e-2
    for ending in endings:
        np.testing.assert_allclose(ending.result(), joined, atol=1e-6)


def test_ranks_hold_equal_weights_with_every_learner(processes):
    recurrent = marl.Net(hidden=(8,), recurrent="gru", memory_size=8)
    dqn = marl.DQN(batch_size=32, minibatch_size=16, warmup=0)
    qmix = marl.QMIX(batch_size=32, minibatch_size=16, warmup=0)
    team = ppo(batch_size=32, epochs=1, critic="team", optimiser="muon", own_credit=1.0)
    klent = marl.KLENT(batch_size=32, minibatch_size=8)

    def work(rank):
        # Each rank meets a policy that the other has no rows for, and another size of "red".
        lives = {"red_0": 3 + rank, "red_1": 2, f"only{rank}_0": 4}
        lopsided = {"env": Arena, "env_args": {"lives": lives, "sizes": {"red_0": 3 + rank}}}
        cases = [
            *((marl.Trainer, lopsided | {"algo": algo}) for algo in (QUICK, dqn, team, klent)),
            (marl.Trainer, lopsided | {"algo": qmix}),
            (marl.Trainer, lopsided | {"algo": dqn, "net": recurrent}),
            (marl.League, SKIRMISH | {"algo": QUICK, "snapshot_every": 50, "payoff_games": 3}),
        ]
        outcomes = []
        for kind, options in cases:
            with kind(**SMALL | options | {"num_envs": 3}) as trainer:
                before = weights(trainer.policies)
                metrics = updates(trainer, 4)
                changed = {k for k, v in weights(trainer.policies).items() if v != before[k]}
                assert {key.split("/")[0] for key in changed} == set(trainer.policies)
                rows = {key: value for key, value in metrics.items() if key.endswith("rows")}
                outcomes.append((outcome_of(trainer), rows))
        return outcomes

    first, second = (ending.result() for ending in on_machines(processes, work))
    assert first == second
    assert len(first[0][1]) == 5
    assert first[-1][0]["payoff"]


def test_policies_that_one_rank_meets_later_reach_all_ranks(processes):
    def work(rank):
        env, algo = generated_agents_parallel_v0.parallel_env, ppo(batch_size=256, epochs=1)
        with marl.Trainer(env, algo, **SMALL) as trainer:
            first = len(trainer.policies)
            trainer.train(1200)
            assert len(trainer.policies) > first
            return list(trainer.policies), outcome_of(trainer)

    first, second = (ending.result() for ending in on_machines(processes, work))
    assert first == second


def test_one_rank_can_stop_all_and_an_env_error_reaches_all(tmp_path, processes):
    def work(rank):
        trap, out = tmp_path / f"trap{rank}", tmp_path / f"run{rank}"
        with marl.Trainer(Trapped, QUICK, env_args={"trap": str(trap)}, out=out, **SMALL) as t:
            assert t.train(10_000, lambda *_: rank == 0)["update"] == 1
            t.train(10_000, lambda *_: set_trap(trap, "raise") if rank else None)

    for rank, ending in enumerate(on_machines(processes, work)):
        assert isinstance(ending.error, marl.EnvError), ending.trace
        assert "ZeroDivisionError: the trap" in str(ending.error)
        out = tmp_path / f"run{rank}"
        assert checkpoint_steps(out)[-1] == repeatable(out)[1]["steps"]


def test_no_rank_reports_success_when_another_is_signalled_or_its_callback_fails(processes):
    def work(rank):
        def on_rank_1(act):
            return lambda *_: act() if rank else None

        with marl.Trainer(Arena, QUICK, **SMALL) as trainer:
            with pytest.raises(ZeroDivisionError if rank else marl.TrainingError):
                trainer.train(10_000, on_rank_1(lambda: 1 / 0))
            trainer.train(10_000, on_rank_1(lambda: os.kill(os.getpid(), signal.SIGTERM)))

    for ending in on_machines(processes, work):
        assert repr(ending.error) == repr(SystemExit(128 + signal.SIGTERM)), ending.trace


def test_machines_whose_checkpoints_differ_resume_from_rank_0s(tmp_path, processes):
    def options(rank):
        # Rank 1's episodes are short, so it uses far more seeds.
        lives = {"red_0": 1 if rank else 8}
        return {"env_args": {"lives": lives, "notes": str(tmp_path)}}

    def first_part(rank):
        with marl.Trainer(Arena, QUICK, out=tmp_path / str(rank), **options(rank), **SMALL) as t:
            t.train(10_000, lambda *_: False)
            if rank:
                next(t.policies["red"].parameters()).data += 1
                t.save()
            return outcome_of(t)

    def second_part(rank):
        with marl.Trainer.resume(tmp_path / str(rank), steps=100 + 5000 * rank) as trainer:
            return outcome_of(trainer), trainer.train()["steps"]

    saved = on_machines(processes, first_part)[0].result()
    for ending in on_machines(processes, second_part):
        assert ending.result() == (saved, 128)
    assert len(set(noted_seeds(tmp_path))) == len(noted_seeds(tmp_path))


def test_local_ranks_stop_go_on_and_report_a_lost_one(tmp_path, processes):
    def finish():
        with marl.League.resume(out, ranks=2) as resumed:
            assert resumed.train()["steps"] >= resumed.target
        assert not any(map(is_running, noted_pids(tmp_path) - {os.getpid(), leader}))

    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)

    out, env_args, leader = tmp_path / "run", {"notes": str(tmp_path)}, os.getpid()
    trainer = marl.League(Arena, QUICK, env_args=env_args, ranks=2, out=out, **SMALL)
    with trainer:
        (follower,) = noted_pids(tmp_path) - {leader}
        assert trainer.train(10_000, lambda *_: False)["update"] == 1
        with pytest.raises(ZeroDivisionError):
            trainer.train(10_000, lambda *_: 1 / 0)
        with pytest.raises(KeyboardInterrupt):
            trainer.train(10_000, interrupt)
        assert trainer.train(1)["update"] == 4
        with pytest.raises(marl.TrainingError, match=r"rank 1 ended with exit code -9.*resumed"):
            trainer.train(500, lambda *_: os.kill(follower, signal.SIGKILL))
    assert not is_running(follower)

    with marl.League.resume(out, ranks=1) as resumed:
        assert weights(resumed.policies) == weights(trainer.policies)
        assert resumed.train(1)["update"] == 6
    processes.run(finish).result()
    assert_each_step_once(out)


SCRIPT = """
import pickle, sys
from pathlib import Path
import marl
from tests.training.runs import QUICK, SMALL, outcome_of

out = Path(sys.argv[1])
with marl.League("churn/rps-v0", QUICK, snapshot_every=50, out=out, **SMALL) as league:
    league.train(150)
    out.with_suffix(".pickle").write_bytes(pickle.dumps(outcome_of(league)))
"""


def test_two_torchrun_nodes_keep_equal_folders(tmp_path, processes):
    def node(rank):
        from torch.distributed import run

        if rank == 0:
            # torchrun's own server would listen on every interface. It reuses this one instead.
            listener = socket.create_server(("127.0.0.1", port))
            store = dist.TCPStore(
                "127.0.0.1",
                port,
                is_master=True,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=listener.detach(),
            )
            assert store.port == port
        os.environ["PYTHONPATH"] = os.getcwd()
        place = ["--nnodes=2", f"--node-rank={rank}", "--local-addr=127.0.0.1"]
        master = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--log-dir={tmp_path}/logs"]
        try:
            run.main([*place, *master, str(tmp_path / "script.py"), str(tmp_path / f"node{rank}")])
        except Exception as error:
            raise subprocess.SubprocessError(str(error)) from None

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "script.py").write_text(SCRIPT)
    for ending in processes.together(partial(node, 0), partial(node, 1)):
        ending.result()
    first, second = (pickle.loads((tmp_path / f"node{n}.pickle").read_bytes()) for n in (0, 1))
    assert first == second and first["payoff"]
    assert repeatable(tmp_path / "node0") == repeatable(tmp_path / "node1")
    with marl.League.resume(tmp_path / "node1", ranks=1) as league:
        assert outcome_of(league) == first
        league.train(1)
