import json
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest

import marl
from marl.errors import EnvError, SettingsError
from marl.worlds import EnvSource, env_style, list_envs, open_worlds
from tests.worlds.envs import Colony
from tests.worlds.play import Play, column, indices, play

TEST_ENVS = "pettingzoo.test.example_envs"


@pytest.mark.parametrize(
    ("env", "args", "style", "agents"),
    [
        ("mpe/simple_spread-v4", {"max_cycles": 5}, "parallel", 3),
        ("classic/tictactoe_v3", {}, "aec", 2),
        ("magent2.environments.battle_v4", {"map_size": 12, "max_cycles": 5}, "parallel", None),
        (f"{TEST_ENVS}.generated_agents_env_v0:raw_env", {"max_cycles": 3}, "aec", 5),
        ("CartPole-v1", {"max_episode_steps": 5}, "gymnasium", 1),
        ("lbforaging:Foraging-8x8-2p-1f-v3", {}, "gymnasium", 2),
    ],
)
def test_real_envs_play_whole_episodes(env, args, style, agents):
    source = EnvSource(env, args)
    assert env_style(EnvSource(source.reference, args).make()) == style
    ticks = play(source, 55)
    assert agents in (None, len(column(ticks[0], "slot")))
    assert any(len(tick.done) for tick in ticks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_env_that_never_ends_keeps_inventing_spaces():
    ticks = play(f"{TEST_ENVS}.generated_agents_parallel_v0", 200)
    assert not any(len(tick.done) for tick in ticks)
    assert ticks[-1].groups[-1].kind > ticks[0].groups[-1].kind


def test_observations_are_those_of_the_bare_env():
    source = EnvSource("magent2.environments.battle_v4", {"map_size": 12})
    tick = open_worlds(source, 1).advance(indices(), [], indices([0]), indices([3]))
    bare, _ = source.make().reset(seed=3)
    assert column(tick, "obs") == {agent: obs.tolist() for agent, obs in bare.items()}


def test_render():
    worlds = open_worlds(EnvSource("FrozenLake-v1", {"render_mode": "ansi"}), 1)
    Play(worlds, 1).next()
    assert "FHFH" in worlds.render(0)


def test_registered_ids():
    assert env_style(EnvSource("churn/rps-v0").make()) == "native"
    listed = list_envs()
    ids = "churn/kuhn-v0", "mpe/simple_spread-v4", "classic/rps-v2", "classic/go-v6", "CartPole-v1"
    assert [listed[name] for name in ids] == ["native", "parallel", "parallel", "aec", "gymnasium"]


def test_args_merge_and_references():
    source = EnvSource(EnvSource(partial(Colony, births=5, length=1), {"length": 2}), {"births": 6})
    assert (source.name, source.args) == ("Colony", {"births": 6, "length": 2})
    assert source.make(length=9).length == 9
    assert EnvSource(lambda: Colony()).reference is None
    assert EnvSource(partial(Colony, births=np.int64(1))).reference is None
    closure = pytest.importorskip("mpe2.simple_spread_v4").parallel_env
    assert EnvSource(EnvSource(closure).reference).make().possible_agents[0] == "agent_0"


def test_an_id_registered_by_the_user_has_no_reference(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", lambda: gymnasium.make("CartPole-v1"))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert EnvSource("Mine-v0").reference is None


class Own:
    births = 5


def needs_its_own(config=None):
    return Colony((Own() if config is None else config).births)


@pytest.mark.parametrize(
    ("make", "args", "expected"),
    [
        (lambda config=None: Colony(config.get("births", 3)), {}, (3, 12)),
        (lambda env_config=None: Colony(**env_config), {"births": 7}, (7, 12)),
        (lambda config=None, length=1: Colony(**config, length=length), {"births": 7}, (7, 1)),
        (lambda config, length=1: Colony(**config, length=length), {"length": 4}, (2, 4)),
        (lambda config=None, **rest: Colony(config["births"]), {"births": 7}, (7, 12)),
        (lambda config=None, **rest: Colony(**rest), {"births": 7}, (7, 12)),
        (lambda config=None: Colony(**config), {"config": {"births": 7}}, (7, 12)),
        (lambda config=Own: Colony(config.births), {}, (5, 12)),
        (needs_its_own, {}, (5, 12)),
    ],
)
def test_an_optional_config_gets_a_dict(make, args, expected):
    env = EnvSource(make, args).make()
    assert (env.births, env.length) == expected


def test_a_config_dict_is_passed_as_rllib_does():
    assert EnvSource(lambda config: Colony(**config), {"births": 7}).make().births == 7


def test_references_work_from_another_folder(tmp_path):
    home = tmp_path / "my café"
    body = "import gymnasium\ndef env():\n    return gymnasium.make(ID)\n"
    for name, text in {
        "names.py": "ID = 'CartPole-v1'",
        "flat.py": "from names import ID\n" + body,
        "json.py": "from names import ID\n" + body,
        "games/loose.py": "from names import ID\n" + body,
        "pack/__init__.py": "ID = 'CartPole-v1'",
        "pack/inner.py": "from . import ID\n" + body,
    }.items():
        (home / name).parent.mkdir(exist_ok=True, parents=True)
        (home / name).write_text(text)
    forms = ["flat", "flat.py:env", "./json.py", "games.loose:env", "pack/inner.py:env"]
    program = (
        "import json, sys; from marl.worlds import EnvSource; "
        "sources = [EnvSource(env) for env in sys.argv[1:]]; "
        "print(json.dumps([(s.reference, s.make().spec.id) for s in sources]))"
    )
    for folder in (home, tmp_path):
        command = [sys.executable, "-P", "-c", program, *forms]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        forms, made = zip(*json.loads(result.stdout), strict=True)
        assert set(made) == {"CartPole-v1"}


@pytest.mark.parametrize(
    ("env", "args", "words"),
    [
        ("mpe/simple_sprad-v4", {}, "did you mean 'mpe/simple_spread-v4'"),
        ("simple_spread_v4", {}, "did you mean 'mpe/simple_spread-v4'"),
        ("Cartpole-v1", {}, "did you mean 'CartPole-v1'"),
        ("magent2.environments.batle_v4", {}, "did you mean 'magent2.environments.battle_v4'"),
        ("lbforaging:Foraging-8x8-2p-1f-v9", {}, "did you mean 'Foraging-8x8-2p-1f-v3'"),
        ("no_such_package.envs:Env", {}, "pip install no_such_package"),
        ("", {}, "there is no env"),
        ("nowhere/game.py:Env", {}, "there is no file"),
        ("json", {}, "none of parallel_env, env, raw_env"),
        ("mpe/simple_spread-v4", {"max_cycle": 3}, "no setting 'max_cycle'.*'max_cycles'"),
        ("mpe/simple_spread-v4", {"local_ratio": 7}, "refuses the env_args.*local_ratio"),
        ("churn/skirmish-v0", {"nonsense": 7}, "nonsense"),
        (Colony, {"birth": 3}, "did you mean 'births'"),
        (Colony, [1], "env_args must be a dict"),
        (Colony(), {}, "instance of Colony.*factory"),
        (lambda: None, {}, "must return an env"),
        (7, {}, "must be an id"),
    ],
)
def test_mistakes_are_explained(env, args, words):
    with pytest.raises(SettingsError, match=words):
        EnvSource(env, args).make()


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpe2", None)
    with pytest.raises(SettingsError, match="pip install mpe2"):
        EnvSource("mpe/simple_spread-v4")


def test_a_file_that_raises_shows_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "broken game.py").write_text("1 / 0")
    with pytest.raises(EnvError, match=r"(?s)broken game.py.*line 1.*ZeroDivisionError"):
        EnvSource(tmp_path / "broken game.py")


@pytest.mark.parametrize("options", [{"num_envs": 0}, {"workers": -1}])
@pytest.mark.parametrize("opener", ["Sampler", "evaluate", "exploit"])
def test_settings_out_of_range(opener, options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        getattr(marl, opener)(Colony, {"main": marl.Random()}, **options)


def test_a_timeout_must_be_positive():
    with pytest.raises(SettingsError, match="timeout"):
        marl.Trainer(Colony, timeout=0)


def test_openspiel_ids_take_their_games_parameters():
    source = EnvSource("openspiel/leduc_poker", {"players": 3})
    assert len(source.make().possible_agents) == 3
    assert source.reference.startswith("openspiel/leduc_poker")
    for refused in (EnvSource(source, {"playrs": 3}), EnvSource("openspiel/tarok")):
        with pytest.raises(SettingsError, match=r"^[^\n]*\Z"):
            refused.make()
