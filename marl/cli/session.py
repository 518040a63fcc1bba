"""Drive a Trainer or a League to its target, and say how it went."""

import shlex
import sys
from pathlib import Path

from marl.cli.output import ratings_table, show
from marl.distributed.ranks import first_on_machine
from marl.league.league import League
from marl.training.trainer import Trainer

_TOP_RATINGS = 10


def drive(trainer: Trainer, folder: Path, steps: int | None = None) -> int:
    """Train for `steps` more decisions, or up to the trainer's target."""
    if not first_on_machine():
        trainer.train(steps)
        return 0
    quoted = shlex.quote(str(folder))
    target = trainer.target if steps is None else trainer.steps + steps
    try:
        trainer.train(steps, progress=True)
    except (KeyboardInterrupt, SystemExit) as stop:
        print(
            f"Stopped at {trainer.steps:,} of {target:,} decisions. "
            f"To carry on from the last checkpoint:\n  marl resume {quoted}",
            file=sys.stderr,
        )
        if isinstance(stop, KeyboardInterrupt):
            return 130
        return stop.code if isinstance(stop.code, int) and stop.code else 1
    if isinstance(trainer, League):
        _summarise(trainer)
    show(f"Saved {trainer.steps:,} decisions in {folder}. Next: marl eval {quoted}")
    return 0


def _summarise(league: League) -> None:
    rated = [(name, rating) for name, rating in league.ratings().items() if rating.games]
    if rated:
        show("", ratings_table(dict(sorted(rated, key=lambda pair: -pair[1])[:_TOP_RATINGS])), "")
    store, stats = league.store, league.store.stats
    show(
        f"Pool: {len(store):,} snapshots, at most {store.capacity:,} in memory. "
        f"Store: {stats.loads:,} loads, {stats.hits:,} hits, {stats.writes:,} writes."
    )
