import subprocess
import sys
from pathlib import Path

import pytest

from marl import testing

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*args, cwd=None):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_plugin_loads_nothing_heavy_and_the_kit_no_torch():
    script = """
import sys, marl.testing.plugin
print([name for name in ("numpy", "pettingzoo", "gymnasium", "hypothesis") if name in sys.modules])
from marl.testing import *
print("torch" in sys.modules)
"""
    assert python("-c", script).split() == ["[]", "False"]


def test_another_project_gets_the_fixtures_with_no_setup(tmp_path):
    (tmp_path / "test_own.py").write_text((EXAMPLES / "test_own_collector.py").read_text())
    output = python("-m", "pytest", "-v", "-p", "no:cacheprovider", cwd=tmp_path)
    assert "[L7-return] PASSED" in output and f"{len(testing.SCENARIOS)} passed" in output


@pytest.mark.parametrize("churn_scenario", ["L1-birth"], indirect=True)
def test_a_test_may_choose_its_scenarios(churn_scenario):
    assert churn_scenario.name == "L1-birth"


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="attribute Timelines"):
        testing.Timelines  # noqa: B018
