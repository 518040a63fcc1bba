"""The right rows of a timeline, worked out one life at a time.

This is what the sampler is held to, so it must stay plain and share no code with it.
"""

from dataclasses import dataclass
from itertools import pairwise

from marl.testing.script import Script


@dataclass(frozen=True)
class RightRow:
    life: int
    t: int
    tick: int
    """When the decision is made."""
    next_tick: int
    """When `next_obs` is seen. Equal to `tick` if the life ends with no final observation."""
    closes: int
    """When the life next must act, or ends."""
    reward: float
    terminated: bool
    truncated: bool


def right_rows(script: Script) -> list[RightRow]:
    """One episode's rows, by life and then by time."""
    rows = []
    for index, life in enumerate(script.lives):
        decisions = [tick for tick in range(life.born, life.ended) if tick not in life.waits]
        for t, (tick, closes) in enumerate(pairwise([*decisions, life.ended])):
            last = closes == life.ended
            row = RightRow(
                life=index,
                t=t,
                tick=tick,
                next_tick=tick if last and not life.seen else closes,
                closes=closes,
                reward=sum(script.reward(index, paid) for paid in range(tick + 1, closes + 1)),
                terminated=last and life.terminated,
                truncated=last and not life.terminated,
            )
            rows.append(row)
    return rows
