"""Calling the envs' own methods, and giving each world its own arguments."""

import functools
import os
import threading
import tomllib
from contextlib import closing

import gymnasium
import pytest
from gymnasium import spaces
from pettingzoo.utils import aec_to_parallel, parallel_to_aec

from marl import EnvError, PerWorld, SettingsError
from marl.cli.flags import env_args
from marl.runs.config_file import config_text
from marl.runs.run_config import RunConfig
from marl.settings.encoding import decode, encode
from marl.settings.per_world import parse_per_world
from marl.worlds import EnvSource, open_worlds
from tests.worlds.envs import BOX, THREE, Counter, Script, frame, vec
from tests.worlds.play import Play, play


class Levels(Script):
    metadata = {"is_parallelizable": True}  # noqa: RUF012
    possible_agents, render_mode = ("a",), None

    def __init__(self, port=0, link=None):
        super().__init__(*[frame("a")] * 9)
        self.port, self.link, self.levels, self.doomed = port, link, [], False

    @functools.lru_cache(maxsize=None)  # noqa: B019, UP033 (PettingZoo's tutorial does this)
    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))

    def add(self, level, name=""):
        self.levels.append(level + name)
        return self.port, self.levels

    def address(self):
        return self.port, self.link

    def lock(self):
        return threading.Lock()

    def doom(self, pid):
        self.doomed = pid == os.getpid()
        return os.getpid()

    def step(self, actions):
        if self.doomed:
            os._exit(3)
        return super().step(actions)


@pytest.mark.parametrize("workers", [0, 2])
def test_every_world_answers_in_order_and_errors_leave_them_running(workers):
    source = EnvSource(Levels, {"port": PerWorld(5005), "link": {"ids": [PerWorld(), "x"]}})
    with closing(open_worlds(source, 3, workers=workers, first_world=4)) as worlds:
        assert worlds.call("address") == [(5005 + n, {"ids": [n, "x"]}) for n in (4, 5, 6)]
        first = worlds.call("add", "a", name="b")
        with pytest.raises(SettingsError, match=r"no method 'adress'.*address"):
            worlds.call("adress")
        with pytest.raises(EnvError, match=r"world 4, in add\(\): the env raised TypeError"):
            worlds.call("add", 1)
        if workers:
            with pytest.raises(SettingsError, match=r"the answer of lock\(\) cannot be sent"):
                worlds.call("lock")
            with pytest.raises(SettingsError, match=r"the arguments of add\(\) cannot be sent"):
                worlds.call("add", threading.Lock())
        assert worlds.call("add", "c") == [(port, ["ab", "c"]) for port in (5009, 5010, 5011)]
        assert first[0] == (5009, ["ab"])
        assert len(Play(worlds, 3).run(2)[-1].groups[0].ids) == 3


def test_a_replaced_worker_gets_the_earlier_calls_and_its_own_port():
    source = EnvSource(Levels, {"port": PerWorld(10)})
    with closing(open_worlds(source, 1, workers=1, restarts=1, first_world=2)) as worlds:
        game = Play(worlds, 1)
        game.next()
        worlds.call("add", "a"), worlds.call("add", "b")
        worlds.call("doom", *worlds.call("doom", 0))
        with pytest.warns(UserWarning, match="replacing a worker"):
            game.run(3)
        assert worlds.call("add", "c") == [(12, ["a", "b", "c"])]


def test_a_method_is_found_inside_wrappers_and_a_native_env_answers_once():
    with closing(
        open_worlds(EnvSource(lambda: aec_to_parallel(parallel_to_aec(Levels()))), 2)
    ) as w:
        assert w.call("address") == [(0, None)] * 2
    with closing(open_worlds(EnvSource(Counter), 5)) as worlds:
        assert worlds.call("info", 0, slot=1) == [{"slot": 1}]


def test_no_spare_env_takes_a_port_that_is_in_use():
    taken = set()

    class Pair(gymnasium.Env):
        observation_space, action_space = spaces.Tuple([BOX] * 2), spaces.Tuple([THREE] * 2)

        def __init__(self, port):
            assert port not in taken
            taken.add(port)

        def reset(self, seed):
            return (vec(0), vec(1)), {}

        def step(self, action):
            return (vec(0), vec(1)), [0, 1], False, False, {}

    (tick,) = play(Pair, 1, count=2, args={"port": PerWorld(7)})
    assert taken == {7, 8}
    assert tick.groups[0].ids == ["agent_0", "agent_1"] * 2


def test_per_world_survives_checkpoints_configs_and_flags():
    args = {"port": PerWorld(5005), "link": {"ids": [PerWorld(0)]}, "map": "world"}
    assert decode(encode(args)) == args
    stored = tomllib.loads(config_text(RunConfig(env="x", env_args=args)))
    assert parse_per_world(stored["env_args"]) == args
    assert env_args(["port=5005+world", 'link={ids=["0+world"]}', "map=world"]) == args
    with pytest.raises(SettingsError, match="whole number"):
        PerWorld("5005")
