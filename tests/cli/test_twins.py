"""Twins on the command line: the hint, and runs that change between a twin and its original."""

import pytest

from marl.training.progress import twin_hint
from marl.worlds import EnvSource

TINY = "--num-envs 2 --workers 0 --batch-size 32 --hidden 8 --steps 32"


@pytest.mark.parametrize(
    ("env", "arguments", "twin"),
    [
        ("mpe/simple_spread-v4", {"N": 4}, "fast/simple_spread-v4"),
        ("mpe/simple_tag", {}, "fast/simple_tag-v4"),
        ("mpe2.simple_reference_v3", {}, "fast/simple_reference-v3"),
        ("mpe2:simple_adversary_v3", {}, "fast/simple_adversary-v3"),
        ("classic/connect_four_v3", {}, "fast/connect_four-v3"),
        ("pettingzoo.classic.tictactoe_v3", {}, "fast/tictactoe-v3"),
        ("lbforaging:Foraging-2s-6x6-3p-1f-v3", {}, "fast/Foraging-2s-6x6-3p-1f-v3"),
        ("mpe/simple_spread-v4", {"curriculum": True}, None),
        ("mpe/simple_push-v3", {}, None),
        ("fast/simple_spread-v4", {}, None),
    ],
)
def test_a_twin_is_named_only_if_it_would_do(env, arguments, twin):
    hint = twin_hint(EnvSource(env, arguments))
    assert (hint and hint.split()[-1]) == twin


@pytest.mark.parametrize(
    ("twin", "original"),
    [
        ("fast/simple_speaker_listener-v4", "mpe/simple_speaker_listener-v4"),
        ("fast/Foraging-5x5-2p-1f-v3", "lbforaging:Foraging-5x5-2p-1f-v3"),
        ("fast/tictactoe-v3", "classic/tictactoe-v3"),
    ],
)
def test_a_run_plays_alike_on_a_twin_and_its_original(cli, tmp_path, twin, original):
    for run, (env, other) in enumerate([(twin, original), (original, twin)]):
        trained = cli(f"train {env} {TINY} --out run{run}")
        assert trained.status == 0, trained.err
        assert trained.out.count("compiled twin") == (env == original)
        assert f'env = "{env}"' in (tmp_path / f"run{run}" / "config.toml").read_text()
        # One episode a world, since lbforaging's later ones depend on the one before.
        play = f"eval run{run} --episodes 4 --num-envs 4 --json"
        at_home, away = cli(play), cli(f"{play} --env {other}")
        assert (away.status, away.err.count("warning")) == (0, at_home.err.count("warning")), (
            away.err
        )
        assert away.json["mean_return"] == pytest.approx(at_home.json["mean_return"])
