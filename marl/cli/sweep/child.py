"""One run of a sweep: a `marl` command that ends when the sweep's process does."""

import os
import sys
import threading

from marl.cli import main


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # Nothing is written, so this returns when the parent is gone.
    # The sweep was killed. A run that went on would hold its folder against the next attempt.
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    sys.exit(main(sys.argv[2:]))
