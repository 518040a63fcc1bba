"""The main function of a rank that another rank started."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from marl.distributed.local_ranks import SocketCommunicator
from marl.distributed.ranks import CallbackFailed, RankLost
from marl.errors import EnvError, MarlError
from marl.training.rank_sync import JOIN_ENV_CALL
from marl.training.signals import STOP_SIGNALS


def main(commands: int, link: int) -> None:
    # A signal during training reaches the leader, which saves the run and then ends this process.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    status = 1
    try:
        for file in (commands, link):
            os.set_inheritable(file, False)
        _follow(Connection(commands), Connection(link))
        status = 0
    except (EnvError, RankLost):
        pass  # The leader reports an env's error, which has reached it, and its own end.
    except MarlError as error:
        print(f"another rank: {error}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _follow(commands: Connection, link: Connection) -> None:
    rank, size, payload = commands.recv()
    targets: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(commands, targets), daemon=True).start()
    kind, launch = pickle.loads(payload)
    comm = SocketCommunicator([link], rank, size)
    comm.gather(None)
    with kind._follow(launch, comm) as trainer:
        while (target := targets.get()) is not None:
            if target == JOIN_ENV_CALL:
                trainer._rank_sync.join_announced_call()
                continue
            with contextlib.suppress(CallbackFailed):  # The leader's caller decides what is next.
                trainer.train(max(target - trainer.steps, 0))


def _listen(commands: Connection, targets: "queue.SimpleQueue[int | None]") -> None:
    try:
        while True:
            targets.put(commands.recv())
    except (EOFError, OSError):
        targets.put(None)
    # The leader is done or dead. Leave even if the main thread is stuck in an env.
    time.sleep(3)
    os._exit(1)
