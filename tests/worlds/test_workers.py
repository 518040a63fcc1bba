import copy
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from marl.errors import EnvError, SettingsError
from marl.worlds import EnvSource, open_worlds
from marl_envs import TRUNCATED
from tests.worlds.envs import Colony, Counter, Script, frame, vec
from tests.worlds.play import Play, column, indices, plain, play, show
from tests.worlds.worker_envs import Fragile, Talkative, Thrifty


def is_gone(pid):
    """Waits for the process to end. A zombie that init has not reaped yet counts as ended."""
    for _ in range(400):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def start(worlds, seeds):
    game = Play(worlds, len(seeds))
    game.tick = worlds.advance(indices(), [], indices(range(len(seeds))), indices(seeds))
    return game, [info for info in game.tick.groups[0].infos if info]


def history(source, talks, **options):
    """Each tick as it stands just before the next, and the pictures."""
    ticks, pictures = [], []
    with closing(open_worlds(source, 3, infos=True, states=True, **options)) as worlds:
        game = Play(worlds, 3)
        for now in range(20):
            resetting = indices(range(3)) if game.tick is None else game.tick.done
            stepping = np.setdiff1d(np.arange(3), resetting)
            orders, cutting = game.orders(stepping), stepping[now % 3 :]
            game.tick = worlds.advance(stepping, orders, resetting, resetting + now, cutting)
            if talks:
                assert all(len(layout) == 5_000 for layout in worlds.call("layout"))
                worlds.save()
                pictures.append(plain(worlds.render(now % 3)))
            ticks.append((plain(game.tick), [group.obs.dtype for group in game.tick.groups]))
        return (ticks, worlds.kinds, worlds.teams, worlds.prefixes), pictures


@pytest.mark.parametrize("source", [EnvSource(Talkative, {"births": 12}), EnvSource(Thrifty)])
def test_neither_workers_nor_calls_saves_and_pictures_change_a_tick(source):
    expected, _ = history(source, talks=False)
    ticks, pictures = history(source, talks=True)
    assert ticks == expected
    assert all(pictures)
    assert history(source, talks=True, workers=1) == (expected, pictures)
    assert history(source, talks=True, workers=2, restarts=1) == (expected, pictures)


def test_more_workers_than_worlds_under_a_default_socket_timeout():
    socket.setdefaulttimeout(0.001)
    try:
        assert plain(play(Colony, 3, workers=9)) == plain(play(Colony, 3))
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.parametrize("workers", [0, 2])
def test_native_worlds_save_and_restore(workers):
    with closing(open_worlds(EnvSource(Counter), 3, workers=workers)) as worlds:
        game = Play(worlds, 3)
        game.run(2)
        saved, rng, tick = worlds.save(), copy.deepcopy(game.rng), game.tick
        first = plain(game.run(6))
        worlds.restore(saved)
        game.rng, game.tick = rng, tick
        assert plain(game.run(6)) == first


def test_warnings_come_once_and_errors_name_the_world():
    frames = frame("ab"), frame("a"), frame("a", {"a": vec(float("nan"))})
    with (
        pytest.warns(UserWarning, match="neither flag") as caught,
        pytest.raises(EnvError, match=r"agent 'a', world 10, tick 2, seed \d+: .*NaN"),
    ):
        play(lambda: Script(*frames), 3, count=2, workers=2, first_world=10)
    assert len(caught) == 1


def test_mistakes_in_the_settings_reach_the_parent():
    with pytest.raises(SettingsError, match="no setting 'birth'"):
        open_worlds(EnvSource(Colony, {"birth": 1}), 1, workers=1, restarts=3)
    with pytest.raises(SettingsError, match="cannot be sent to a worker"):
        open_worlds(EnvSource(Colony, {"births": threading.Lock()}), 1, workers=1)


@pytest.mark.parametrize(
    ("fail", "timeout", "words"),
    [
        (lambda: 1 / 0, 60, "(?s)world 1, tick 2, seed 13.*in step.*ZeroDivisionError"),
        (lambda: sys.exit(3), 60, r"(?s)world 1, tick 2.*sys.exit\(\), with exit code 3.*in step"),
        (lambda: os._exit(3), 60, "world 1 died with exit code 3"),
        (lambda: ctypes.string_at(0), 60, r"(?s)exit code -11 \(SIGSEGV\).*in step"),
        (lambda: time.sleep(600), 2, "(?s)world 1 did not answer.* 2 seconds.*in step"),
    ],
    ids=["raises", "exits", "dies", "segfaults", "hangs"],
)
def test_a_failed_worker_is_an_error_and_leaves_nothing(fail, timeout, words):
    files = len(os.listdir("/dev/fd"))
    source = EnvSource(Fragile, {"fail": fail})
    worlds = open_worlds(source, 2, workers=2, infos=True, timeout=timeout)
    game, about = start(worlds, [1, 13])
    game.next()
    with pytest.raises(EnvError, match=words):
        game.next()
    assert all(is_gone(info["pid"]) for info in about)
    assert worlds.save() is None
    worlds.close()
    del game, worlds
    assert len(os.listdir("/dev/fd")) <= files + 4  # The traceback still holds the mappings.


def test_a_replaced_worker_truncates_its_lives_until_the_limit():
    source = EnvSource(Fragile, {"fail": lambda: os._exit(1)})
    with closing(open_worlds(source, 4, workers=2, infos=True, states=True, restarts=1)) as worlds:
        game, _ = start(worlds, [13, 1, 1, 1])
        slots = column(game.next(), "slot")
        orders = game.orders(indices([0, 2, 3]))
        with pytest.warns(UserWarning, match="restart 1 of 1.*exit code 1"):
            tick = worlds.advance(indices([0, 2, 3]), orders, indices([1]), indices([13]))
        assert show(tick, 0) == {"b": ("C", 0), "c": ("C", 0)}
        assert show(tick, 1) == {"a": ("BAO", 0), "b": ("BAO", 0)}
        assert show(tick, 2) == {"b": ("AO", 0), "c": ("AO", 0)}
        assert tick.groups[0].slot[:2].tolist() == [slots["b"], slots["c"]]
        assert (tick.done.tolist(), tick.broken, sorted(tick.states)) == ([0], [0], [0, 1, 2, 3])
        game.tick = tick
        assert show(game.next(), 0)["a"] == ("BAO", 0)
        with pytest.raises(EnvError, match="restarts are used up"):
            worlds.advance(indices([1]), game.orders(indices([1])), indices(), indices())


def test_a_worker_lost_just_after_a_restore_truncates_the_restored_lives():
    with closing(open_worlds(EnvSource(Counter), 2, workers=1)) as worlds:
        game = Play(worlds, 2)
        game.run(2)
        saved = worlds.save()
    source = EnvSource(Counter, {"on_step": lambda: 1 / 0})
    with closing(open_worlds(source, 2, workers=1, restarts=1)) as game.worlds:
        game.worlds.restore(saved)
        with pytest.warns(UserWarning, match="ZeroDivisionError"):
            tick = game.next()
    assert (tick.groups[0].flags.tolist(), tick.broken) == ([TRUNCATED] * 4, [0, 1])
    assert tick.groups[0].number.tolist() == [0, 1, 0, 1]


def test_workers_are_light_and_ignore_the_parents_signals(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    with closing(open_worlds(EnvSource(Fragile), 1, workers=1, infos=True)) as worlds:
        game, (about,) = start(worlds, [1])
        assert (about["threads"], about["heavy"]) == ("1", set())
        assert "lock object" in about["lock"]
        os.kill(about["pid"], signal.SIGINT)
        os.kill(about["pid"], signal.SIGTERM)
        assert show(game.run(2)[1]) == {"b": ("AO", 0), "c": ("AO", 0)}
    assert is_gone(about["pid"])


SCRIPT = """
import ctypes, os
import gymnasium, numpy as np
from marl.worlds import EnvSource, open_worlds
from marl_envs import Orders

print("started", flush=True)

class Stuck(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        print(os.getpid(), flush=True)
        ctypes.PyDLL(None).sleep(600)  # Holds the GIL.

gymnasium.register("Stuck-v0", "__main__:Stuck")
zero, none = np.zeros(1, int), np.zeros(0, int)
for env in ("beside.py:env", "Stuck-v0"):
    worlds = open_worlds(EnvSource(env), 1, workers=1)
    worlds.advance(none, [], zero, zero)
    worlds.advance(zero, [Orders(kind=0, world=zero, slot=zero, action=zero)], none, none)
"""


@pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux to end a worker that holds the GIL"
)
def test_an_unguarded_script_runs_once_and_its_stuck_worker_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text(
        "import gymnasium\nenv = lambda: gymnasium.make('CartPole-v1')"
    )
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "started\n"
            worker = int(parent.stdout.readline())
        finally:
            parent.kill()
    assert is_gone(worker)


CELL = """
import dataclasses, enum, functools
import gymnasium

class Side(enum.Enum):
    LEFT = 1

@dataclasses.dataclass
class Rules:
    size: int

class Cell(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    @functools.cached_property
    def observation_space(self):
        return gymnasium.spaces.Discrete(Rules(3).size)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 2, {"side": Side.LEFT, "rules": Rules(3)}

gymnasium.register("Cell-v0", Cell)
make = lambda: gymnasium.make("Cell-v0")
"""


def test_an_env_that_a_notebook_cell_defines_and_registers_runs_in_a_worker(monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(CELL, vars(notebook))
    try:
        (tick,) = play(notebook.make, 1, workers=1, infos=True)
    finally:
        del gymnasium.registry["Cell-v0"]
    assert tick.groups[0].obs.tolist() == [2]
    assert tick.groups[0].infos == [{"side": notebook.Side.LEFT, "rules": notebook.Rules(3)}]
