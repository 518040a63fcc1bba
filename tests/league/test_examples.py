import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("connect_four", "pool/main@0"),
        ("battle", "main_exploiter"),
        ("asymmetric", "learners: adversary, agent"),
        ("matchmaker", "main@1 against main@0"),
    ],
)
def test_the_league_examples_run(name, printed, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, "1"])
    runpy.run_path(str(EXAMPLES / f"league_{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
