"""The Python examples of docs/extending.md run, and do what the page says."""

import re
import runpy
from pathlib import Path

import marl
from tests.training.envs import Arena
from tests.training.runs import SMALL

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


def test_the_examples_run(tmp_path):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text("utf-8"))
    script = tmp_path / "manual.py"
    script.write_text("\n".join(blocks), "utf-8")
    made = runpy.run_path(str(script))

    algo = made["CuriousPPO"](batch_size=64, lr=0.01)
    given = {"policies": {"blue": made["Cycling"]()}, "hooks": [made["Mine"]()]}
    with marl.Trainer(Arena, algo, **given, **SMALL) as trainer:
        first, last = trainer.train(1), trainer.train(1000)
    assert last["policy/red/reward_loss"] < first["policy/red/reward_loss"] / 2
    assert last["mine/x"] == 1.0
