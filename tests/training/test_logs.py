"""What TensorBoard's own two readers show of a run that resumes while they watch."""

import contextlib
import shutil
import time

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.data import server_ingester
from tensorboard.summary import Writer
from tensorboard.util import grpc_util

from marl.runs.metrics_log import MetricsLog
from tests.training.runs import board_steps, logged


def log(run, resumed_at, *steps):
    metrics_log = MetricsLog(run, resumed_at)
    for step in steps:
        metrics_log.write({"steps": step, "loss": 1 / step})
    return metrics_log


@contextlib.contextmanager
def python_reader(run):
    reader = EventAccumulator(str(run / "tensorboard"))
    yield lambda: [event.step for event in reader.Reload().Tensors("loss")]


@contextlib.contextmanager
def fast_reader(run):
    ingester = server_ingester.SubprocessServerDataIngester(
        server_ingester.get_server_binary(),
        str(run),
        reload_interval=1,
        channel_creds_type=grpc_util.ChannelCredsType.LOCAL,
    )
    ingester.start()

    def steps():
        found = ingester.data_provider.read_scalars(
            RequestContext(), experiment_id="", plugin_name="scalars", downsample=100
        )
        return [point.step for point in found.get("tensorboard", {}).get("loss", [])]

    try:
        yield steps
    finally:
        ingester._stdin_handle.close()  # The server ends with its input.


def assert_shows(read, expected):
    deadline = time.monotonic() + 30
    while read() != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert read() == expected


@pytest.mark.parametrize("reader", [python_reader, fast_reader])
def test_a_running_tensorboard_forgets_what_a_resume_has_undone(tmp_path, reader):
    log(tmp_path, 0, 10, 20, 30, 40)
    with reader(tmp_path) as read:
        assert_shows(read, [10, 20, 30, 40])
        log(tmp_path, 20, 32, 44)
        assert_shows(read, [10, 20, 32, 44])
        log(tmp_path, 10)  # This undoes all of the file that is being read.
        assert_shows(read, [10])
        log(tmp_path, 10, 21)
        assert_shows(read, [10, 21])
    with reader(tmp_path) as read:
        assert_shows(read, [10, 21])
    assert board_steps(tmp_path) == [line["steps"] for line in logged(tmp_path)] == [10, 21]


def test_logs_that_are_deleted_or_saved_anew_during_training_go_on(tmp_path):
    metrics_log = log(tmp_path, 0, 10)
    shutil.rmtree(tmp_path / "tensorboard")
    shutil.copy(tmp_path / "metrics.jsonl", tmp_path / "edited").rename(tmp_path / "metrics.jsonl")
    metrics_log.write({"steps": 20, "loss": 0.0})
    assert [line["steps"] for line in logged(tmp_path)] == [10, 20]
    with python_reader(tmp_path) as read:
        assert read() == [20]


def test_a_resume_leaves_the_users_own_event_files_whole(tmp_path):
    writer = Writer(str(tmp_path / "tensorboard"))
    writer.add_scalar("mine", 1.0, step=1000)
    writer.close()
    (mine,) = (tmp_path / "tensorboard").iterdir()
    before = mine.read_bytes()
    log(tmp_path, 0, 10, 20)
    log(tmp_path, 10)
    assert mine.read_bytes() == before


@pytest.mark.parametrize("resumes", [False, True])
def test_a_log_that_an_editor_saved_without_its_last_line_break_goes_on(tmp_path, resumes):
    metrics_log, file = log(tmp_path, 0, 10), tmp_path / "metrics.jsonl"
    file.write_bytes(file.read_bytes().rstrip())
    (log(tmp_path, 10) if resumes else metrics_log).write({"steps": 20, "loss": 0.0})
    assert [line["steps"] for line in logged(tmp_path)] == [10, 20]
