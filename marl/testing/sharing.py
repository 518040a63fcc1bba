"""The checker's view of the trial for shared state."""

import math

from marl.testing.findings import Oddity
from marl.testing.subject import Subject
from marl.worlds.trial import try_env


def find_sharing(subject: Subject, ticks: int, seed: int) -> tuple[Oddity, int, int] | None:
    """What two copies of the env in one process share, with the seed and tick that show it."""
    verdict = try_env(subject._source, ticks, seed, seconds=math.inf)
    if found := verdict.sharing:
        return Oddity("shared-state", None, found.message), found.seed, found.tick
    if verdict.global_generator:
        message = f"It seeds or draws from the global generator of {verdict.global_generator}."
        return Oddity("global-generator", None, message), seed, 0
    return None
