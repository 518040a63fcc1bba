import json
import shlex
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from marl.cli import main

BIDS = f"{Path(__file__).with_name('envs.py')}:Bids"
SMALL = "--num-envs 2 --workers 0 --batch-size 64 --hidden 8 --lr 0.05 --entropy-coef 0"


def words(line):
    return [BIDS if word == "BIDS" else word for word in shlex.split(line)]


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse)

    @property
    def toml(self):
        assert self.status == 0, self.err
        return tomllib.loads(self.out)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command line in an empty working directory. BIDS stands for our test env."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(line):
        capfd.readouterr()
        return Outcome(main(words(line)), *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Runs whose policies have learned to bid 1, quoted for a command line."""
    lines = {
        "plain": "train BIDS --env-arg prize=3 --assign 'red*=[bold]r'",
        "league": "league BIDS --snapshot-every 200 --capacity 2 --main-exploiters 1",
        "mixed": """league BIDS --env-arg 'agents=["a_0","a_1","b_0"]' --env-arg 'wide=["a_1"]'""",
    }
    root = tmp_path_factory.mktemp("runs")
    for name, line in lines.items():
        assert main([*words(f"{line} {SMALL} --steps 640"), "--out", str(root / name)]) == 0
    return {name: shlex.quote(str(root / name)) for name in lines}
