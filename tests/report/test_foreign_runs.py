"""A run folder from someone else leads to no other file, no hang and no import."""

import json
import os
import sys

import pytest

import marl
from marl.report import write_report
from marl.runs import metric_lines
from marl.runs.checkpoint_files import read_checkpoint, write_checkpoint
from marl.runs.metrics_log import MetricsLog
from tests.report.made_up import made_up

pytestmark = pytest.mark.usefixtures("blank_charts")
READ = ("lives.json", "metrics.jsonl", "target.json", "config.toml")


def page_or_error(run):
    try:
        return write_report(run).read_text()
    except marl.StorageError as error:
        return str(error)


def rewrite(run, change):
    checkpoint = read_checkpoint(run)
    change(checkpoint)
    write_checkpoint(run, checkpoint, keep=1)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and pipes")
@pytest.mark.parametrize("name", READ)
def test_links_and_pipes_are_not_opened(tmp_path, name):
    run, private = made_up(tmp_path / "run", [1]), tmp_path / "private"
    private.write_bytes(b"my notes \xff")
    (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(private)
    found = page_or_error(run)
    assert "symbolic link" in found and "my notes" not in found
    (run / name).unlink()
    os.mkfifo(run / name)
    assert name in page_or_error(run)


def test_nothing_is_written_through_a_link(tmp_path):
    run, elsewhere = made_up(tmp_path / "run", [1]), tmp_path / "elsewhere"
    elsewhere.mkdir()
    (mine := elsewhere / f"events.out.tfevents.{1:019}.{1:08}").write_text("mine")
    (run / "report.html").symlink_to(mine)
    write_report(run)
    (run / "tensorboard").mkdir()
    (run / "tensorboard" / mine.name).symlink_to(mine)
    with pytest.raises(marl.StorageError, match="is a symbolic link"):
        MetricsLog(run, 100)
    assert [path.read_text() for path in elsewhere.iterdir()] == ["mine"]


@pytest.mark.parametrize("text", ["[" * 100_000, "[]", '[{"life": "my notes"}]', "3"], ids=len)
def test_malformed_lives_are_named_and_not_quoted(tmp_path, text):
    run = made_up(tmp_path / "run", [1])
    (run / "lives.json").write_text(text)
    page = write_report(run).read_text()
    assert "not a list of lives" in page and "my notes" not in page


def test_huge_files_and_lines_are_not_held_in_memory(tmp_path, monkeypatch):
    run = made_up(tmp_path / "run", [1])
    with (run / "lives.json").open("wb") as file:
        file.truncate(2**26)
    assert "too large to draw" in write_report(run).read_text()
    monkeypatch.setattr(metric_lines, "_LONGEST_LINE", 4000)
    good = json.dumps({"version": 1, "steps": 5, "a": 1, "b": "text", "c": 1e308})
    bad = [" " * 4000 + good, "[" * 3000, '{"version": 1, "steps": 1e400}']
    (run / "metrics.jsonl").write_text("\n".join([*bad, good, ""]))
    assert [*metric_lines.each_update(run)] == [{"steps": 5, "a": 1}]


def test_malformed_settings_and_pools_are_named(tmp_path):
    run = made_up(tmp_path / "run", [1])
    rewrite(run, lambda c: (c.run_config.update(league={}), c.state.update(pool=[1])))
    assert "pool of run cannot be read" in write_report(run).read_text()
    rewrite(run, lambda checkpoint: checkpoint.run_config.update(run=3))
    with pytest.raises(marl.StorageError, match="lacks a run's settings"):
        write_report(run)


def test_nothing_that_a_run_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "their_code.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    run = made_up(tmp_path / "run", [1], env="their_code:Env")
    algo = {"settings": "their_code:Mine", "fields": {}}
    rewrite(run, lambda checkpoint: checkpoint.run_config.update(algo=algo))
    assert "their_code:Mine" in write_report(run).read_text()
    assert "their_code" not in sys.modules
