import json

import pytest

import marl
from tests.training.test_periodic_evaluation import same


@pytest.mark.filterwarnings("ignore:log_infos")
@pytest.mark.parametrize("kind", [marl.Trainer, marl.League])
def test_a_native_run_resumes_to_the_same_evaluations_and_best(tmp_path, kind):
    def begin(name, **watching):
        options = {"net": marl.Net(hidden=(8,)), "num_envs": 4, "out": tmp_path / name}
        return kind("churn/rps-v0", marl.A2C(batch_size=32), steps=256, **options, **watching)

    def evaluations(name):
        lines = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return [(m["steps"], k, v) for m in lines for k, v in m.items() if k.startswith("eval/")]

    watching = {"eval_every": 64, "eval_against": "random", "log_infos": "absent"}
    with begin("plain") as plain, begin("whole", **watching) as whole:
        plain.train(), whole.train()
    with begin("cut", **watching) as cut:
        cut.train(callback=lambda run, _: run.steps < 90)
    with kind.resume(tmp_path / "cut") as cut:
        cut.train()
    assert evaluations("cut") == evaluations("whole") != []
    best = [marl.load(tmp_path / name, checkpoint="best") for name in ("cut", "whole")]
    for name, policy in plain.policies.items():
        assert same(policy, cut.policies[name]) and same(best[0][name], best[1][name])
