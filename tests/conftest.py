import gc
import os
import tempfile
import threading

import pytest
from tqdm import tqdm

from marl.runs.sweep import process
from marl.worlds import trial
from tests import shortcuts
from tests.training.processes import Processes

# The first three compile the kernels of learners, envs and entities, so that two test processes
# share that work and do not both do it. The others are long, and would leave one idle at the end.
FIRST = (
    "test_all_learners.py",
    "test_checker.py",
    "test_imitate.py",
    "test_export.py",
    "test_workers.py",
)
# The trial for shared state is not what these folders test, and it forks once for each env.
WITHOUT_TRIAL = (
    "data",
    "evaluation",
    "imitation",
    "league",
    "learners",
    "policies",
    "report",
    "runs",
    "sampling",
    "seams",
    "search",
)


def pytest_configure(config):
    # The key that signs runs must not be made in the real home.
    folder = tempfile.TemporaryDirectory(prefix="marl-config-")
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CONFIG_HOME"] = folder.name
    # Torch and numba keep millions of objects, which the collector would otherwise scan often.
    gc.set_threshold(50_000)
    # An export leaves tqdm's thread behind. Beside a thread, each trial of an env cannot fork, and
    # starts a new interpreter.
    tqdm.monitor_interval = 0


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(FIRST)))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def processes():
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    server = Processes()
    yield server
    server.close()


@pytest.fixture
def blank_charts(monkeypatch):
    """Drawing is most of a report's time, and has tests of its own."""
    monkeypatch.setattr("marl.report.charts.rendered", lambda drawing, kind: b"")


@pytest.fixture
def become_another_user(monkeypatch, tmp_path_factory):
    """After a call, the runs that were stored before are from elsewhere."""
    return lambda: monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


@pytest.fixture(autouse=True, scope="session")
def no_unseen_work():
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.skip_fsync(patch)
        shortcuts.skip_unused_wrappers(patch)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_workers_by_timing():
    """Or the machine's load would decide which tests start processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("marl.training.workers.usable_cores", lambda: 1)
        yield


@pytest.fixture(autouse=True, scope="session")
def remembered_surveys():
    from tests import remembered

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("marl.training.survey.attempts", remembered.attempts)
        patch.setattr("marl.training.survey._play", remembered.play)
        patch.setattr("marl.league.defaults.examine", remembered.examine)
        yield


@pytest.fixture(autouse=True)
def trial_only_where_it_matters(request, monkeypatch):
    if request.path.parent.name in WITHOUT_TRIAL:
        monkeypatch.setattr(trial, "try_env", lambda *_, **__: trial.Verdict(played=True))
        monkeypatch.setattr(trial, "_verdicts", {})


@pytest.fixture
def sweeps_in_process(monkeypatch):
    """Trains a sweep's runs in the test's process, which has torch imported already."""

    class Finished:
        def __init__(self, folder, planned, job, trust):
            self.planned, resumes = planned, bool(folder.prepare(planned))
            process.train(job, folder.path / planned.name, resumes, threading.Event(), trust=trust)

        has_ended, warnings, error, close = lambda _: True, list, lambda _: None, lambda _: None

    monkeypatch.setattr("marl.runs.sweep.RunProcess", Finished)
    monkeypatch.setattr("marl.runs.sweep._POLL_SECONDS", 0)
