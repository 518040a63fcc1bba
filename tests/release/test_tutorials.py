"""Each tutorial works when it is followed from top to bottom, at a small size.

A Python block that starts with a file's name is saved, and each line of a shell block is run. A
text block shows what the command before it prints.
"""

import io
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from marl.cli import main

PAGES = sorted((Path(__file__).parents[2] / "docs" / "tutorials").glob("*.md"))
SMALLER = {
    r"--(steps|eval-every|exploit-every) \w+": r"--\1 1k",
    r"--seeds( \d+)+": "--seeds 0",
    r"(marl train \S+)": r"\1 --workers 0",
    r"(?m)^(marl imitate \S+)": r"\1 --steps 1k",
    r"(episodes[ =])\d+": r"\g<1>2",
}


def blocks(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    for language, body in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text):
        for large, small in SMALLER.items():
            body = re.sub(large, small, body)
        if "pip install" not in body:
            yield language, body


def run(command):
    program, *arguments = shlex.split(command)
    if program == "marl":
        return main(arguments)
    assert program == "python"
    runpy.run_path(*arguments, run_name="__main__")
    return 0


def wording(text):
    """Without the figures and the spacing, which depend on the size and the machine."""
    return re.sub(r"\s+", "", re.sub(r"-?\d[\d,.]*", "0", text))


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for saved in tmp_path.glob("*.py"):
        sys.modules.pop(saved.stem, None)


@pytest.mark.usefixtures("empty_folder", "blank_charts", "sweeps_in_process")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_tutorial_works_and_prints_what_it_shows(page, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
    steps, compared = list(blocks(page)), 0
    for (language, body), (_, following) in zip(steps, [*steps[1:], ("", "")], strict=True):
        if language == "python":
            Path(re.match(r"# (\w+\.py)\n", body)[1]).write_text(body, "utf-8")
        elif language == "sh":
            statuses = {run(command) for command in body.splitlines()}
            printed = capsys.readouterr()
            assert statuses == {1 if "FAILED" in following else 0}, printed.err
            assert "warning" not in printed.err
        elif language == "text":
            for part in body.splitlines()[0].split("..."):
                assert wording(part) in wording(printed.out)
            compared += 1
    assert compared
