"""The main function of a rank that another rank started."""

import os
import pickle
import queue
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from marl.errors import EnvError, MarlError
from marl.training.local_ranks import SocketCommunicator
from marl.training.ranks import RankLost


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    link, rank, size, payload = pickle.load(sys.stdin.buffer)
    targets: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(targets,), daemon=True).start()
    kind, launch = pickle.loads(payload)
    os.set_inheritable(link, False)
    comm = SocketCommunicator([Connection(link)], rank, size)
    comm.gather(None)
    try:
        with kind._follow(launch, comm) as trainer:
            while (target := targets.get()) is not None:
                trainer.train(max(target - trainer.steps, 0))
    except MarlError as error:
        # The leader reports an env's error, which has reached it, and its own end.
        if not isinstance(error, EnvError | RankLost):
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
