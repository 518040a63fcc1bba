from pathlib import Path

JUNCTION = f"{Path(__file__).parents[1] / 'testing' / 'simulators.py'}:Junction"
TRAIN = f"train {JUNCTION} --num-envs 2 --batch-size 16 --steps 16 --hidden 8 --out run"


def test_worlds_that_share_state_are_not_put_in_one_process(cli):
    refused = cli(f"{TRAIN} --env-arg shares=position --workers 0")
    assert refused.status and "--workers 2" in refused.err and not Path("run").exists()

    chosen = cli(f"{TRAIN} --env-arg shares=position")
    assert chosen.status == 0 and "2 workers" in chosen.out and "share state" in chosen.err

    played = cli("eval run --num-envs 3 --workers 0")
    assert played.status and "--workers 3" in played.err
