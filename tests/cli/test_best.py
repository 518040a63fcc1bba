from pathlib import Path

import numpy as np
import onnxruntime

import marl
from tests.cli.conftest import SMALL


def test_eval_and_export_take_the_best_checkpoint(cli):
    # Greedy play is soon perfect, and that checkpoint stays the best as the weights move on.
    flags = "--eval-every 64 --eval-greedy --steps 256 --out run"
    assert cli(f"train BIDS {SMALL} {flags}").status == 0
    shown = cli("eval run --checkpoint best --episodes 2")
    assert shown.status == 0 and cli("eval run/best --episodes 2").out == shown.out
    status, _, err = cli("export run")
    assert status == 2 and "['red', 'blue']; name one with --policy" in err

    assert cli("train BIDS --steps 64 --hidden 8 --start-from run/best --out next").status == 0
    assert "no best checkpoint" in cli("eval next --checkpoint best").err

    assert "give --out" in cli("export run --policy red")[2]
    assert cli("export run --policy red --checkpoint best --out red.onnx").status == 0
    inputs = {"obs": np.ones((1, 1), np.float32), "mask": np.ones((1, 2), np.bool_)}
    (found,) = onnxruntime.InferenceSession(Path("red.onnx")).run(["probabilities"], inputs)
    best = marl.load("run", checkpoint="best")["red"]
    np.testing.assert_allclose(found[0], best.probabilities([1]), atol=1e-6)
    assert not np.allclose(found[0], marl.load("run")["red"].probabilities([1]), atol=1e-4)


def test_lists_of_names_add_up_and_a_path_stays_whole(cli):
    flags = "--log-infos a --eval-every 1k --log-infos=b c --eval-against algo=ppo/seed=0"
    config = cli(f"train BIDS {flags} --print-config").toml
    assert (config["log_infos"], config["eval_against"]) == (["a", "b", "c"], ["algo=ppo/seed=0"])
