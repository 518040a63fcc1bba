"""Random play by which a run chooses its settings, played once for all the runs on an env.

It starts from fixed seeds, so it always finds the same, and hundreds of runs share a few envs.
"""

import cloudpickle

from marl.search import examination
from marl.training.survey import _play
from marl.worlds import child
from marl_envs.registry import is_native

_exits, _surveys, _findings = {}, {}, {}


def attempts(job, source, *, silent):
    key = child.pickled(source), cloudpickle.dumps(job)
    if key in _exits:
        yield _exits[key]
    for ended in child.attempts(job, source, silent=silent):
        if None not in key and ended.status == 0:
            _exits[key] = ended
        yield ended


def _our_own(source):
    """A key for a built-in env, which plays in the test's process, or else None."""
    return child.pickled(source) if is_native(source.reference or "") else None


def play(max_ticks, teams, rivals, source):
    key = _our_own(source), max_ticks, rivals
    if key[0] is None or teams is not None:
        yield from _play(max_ticks, teams, rivals, source)
        return
    if key not in _surveys:
        for so_far in _play(max_ticks, teams, rivals, source):
            yield so_far
        _surveys[key] = so_far
    yield _surveys[key]


def examine(source, run):
    if run.worker_restarts or (key := _our_own(source)) is None:
        return examination.examine(source, run)
    if key not in _findings:
        _findings[key] = examination.examine(source, run)
    return _findings[key]
