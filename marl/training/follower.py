"""The main function of a rank that another rank started."""

import os
import pickle
import queue
import signal
import sys
import threading
import time
from pathlib import Path

from marl.errors import EnvError, MarlError
from marl.training.ranks import GroupPeers, loopback_group


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    folder, rank, size, timeout, payload = pickle.load(sys.stdin.buffer)
    targets: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(targets,), daemon=True).start()
    kind, job = pickle.loads(payload)
    (Path(folder) / f"ready-{rank}").touch()
    peers = GroupPeers(loopback_group(folder, rank, size, timeout), writes=False, local_rank=rank)
    peers.gather(None)
    try:
        with kind._follow(job, peers) as trainer:
            while (target := targets.get()) is not None:
                trainer.train(max(target - trainer.steps, 0))
    except MarlError as error:
        # An env's error has reached the leader already, and it reports it.
        if not isinstance(error, EnvError):
            print(f"rank {rank}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def _listen(targets: "queue.SimpleQueue[int | None]") -> None:
    try:
        while True:
            targets.put(pickle.load(sys.stdin.buffer))
    except EOFError:
        targets.put(None)
    # The leader is done or dead. Leave even if the main thread is stuck in an env.
    time.sleep(3)
    os._exit(1)
