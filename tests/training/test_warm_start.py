import shutil

import pytest

import marl
from tests.named import ppo
from tests.training.levels import small
from tests.training.test_periodic_evaluation import same


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "run"
    with small(out=folder, seed=7, eval_every=48, eval_episodes=2) as trainer:
        trainer.train(72)
    return folder


@pytest.mark.filterwarnings("ignore:the running episodes")
def test_only_weights_are_taken_and_only_once(source, tmp_path):
    shutil.copytree(source, tmp_path / "copy")
    options = {"start_from": tmp_path / "copy", "env_args": {"duel": True}}
    with small(algo=ppo(batch_size=24), out=tmp_path / "new", **options) as trainer:
        assert trainer.steps == 0
        assert all(same(trainer.policies[name], old) for name, old in marl.load(source).items())
        trainer.train(24)
    shutil.rmtree(tmp_path / "copy")
    with marl.Trainer.resume(tmp_path / "new") as resumed:
        assert same(resumed.policies["red"], trainer.policies["red"])
        assert not same(resumed.policies["red"], marl.load(source)["red"])


def test_what_did_not_fit_is_named(source):
    options = {"env_args": {"agents": ["red_0", "wide_0", "green_0"]}, "assign": {"wide*": "blue"}}
    with pytest.warns(UserWarning) as caught, small(start_from=source / "best", **options) as run:
        assert same(run.policies["red"], marl.load(source, checkpoint="best")["red"])
        assert not same(run.policies["red"], marl.load(source)["red"])
    text = str(caught[0].message)
    assert "'blue' (its observation space is Box(-9.0, 9.0, (3,)" in text
    assert "'green' (it has no namesake)" in text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"net": marl.Net(hidden=(9,))}, r"its hidden is \[9\], but was \[8\]"),
        ({"net": marl.Net(hidden=(8,), activation="tanh")}, "its activation is tanh"),
        ({"algo": marl.DQN()}, "needs the head 'dueling_q'"),
        ({"assign": {"*": "all"}}, r"has \['red', 'blue'\], fits 'all'"),
    ],
)
def test_a_source_of_which_nothing_fits_is_refused(source, tmp_path, options, words):
    with pytest.raises(marl.SettingsError, match=words):
        small(start_from=source, out=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_league_starts_from_a_run_and_a_run_from_its_snapshot(source, tmp_path):
    red = marl.load(source)["red"]
    with (
        pytest.warns(UserWarning, match="'main' starts from 'red'"),
        small(marl.League, start_from=source, out=tmp_path) as league,
    ):
        league.train(24)
        assert same(league.store["main@0"], red) and not same(league.policies["main"], red)
    with pytest.warns(UserWarning), small(start_from=tmp_path / "pool/main@0") as trainer:
        assert same(trainer.policies["blue"], red)
    with pytest.raises(marl.SettingsError, match="did you mean 'main@0'"):
        small(start_from=tmp_path / "pool/main@9")
    with pytest.raises(marl.StorageError, match="no run or snapshot"):
        small(start_from=tmp_path / "nothing")
