"""The kernel cache is used when nothing has changed, and only then."""

import importlib
import subprocess
import sys

import numba
import pytest
from numba.core import caching
from numba.extending import overload_method

from marl_envs.compiled import kernel
from marl_envs.fingerprint import Fingerprint


def fingerprint(function):
    return Fingerprint(function).digest


RULES = """
import numpy as np
from typing import NamedTuple
from numba import njit
from numba.extending import overload, register_jitable

class Pair(NamedTuple):
    low: int; high: int

BY_MODULE, IMPORTED, DEEP = 1, 20, 300
TABLE = np.array([4_000])

@register_jitable
def helper():
    return DEEP

@njit
def callee():
    return helper() + 50_000

def stub(): ...

@overload(stub)
def _stub():
    return lambda: 600_000
"""
GAME = """
import cached_rules as rules
from cached_rules import IMPORTED, TABLE, callee, stub
from marl_envs.compiled import kernel

@kernel
def total(pair):
    return rules.BY_MODULE + IMPORTED + TABLE[0] + callee() + stub() + pair.high
"""


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Imports the game anew over these rules. Gives its total, and whether the cache served it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "cached_game.py").write_text(GAME)

    def forget():
        for name in ("cached_rules", "cached_game"):
            sys.modules.pop(name, None)

    def play(rules=RULES):
        (tmp_path / "cached_rules.py").write_text(rules)
        forget()
        importlib.invalidate_caches()
        game = importlib.import_module("cached_game")
        total = game.total(game.rules.Pair(low=0, high=7_000_000))
        return total, bool(game.total.stats.cache_hits)

    yield play
    forget()


def test_the_cache_follows_edits_in_other_files(play):
    assert play() == (7_654_321, False)
    assert play("# a comment\n" + RULES) == (7_654_321, True)
    for old, new, total in [
        ("= 1, 20", "= 9, 20", 7_654_329),
        ("20, 300", "90, 300", 7_654_391),
        ("300", "900", 7_654_921),
        ("4_000", "9_000", 7_659_321),
        ("50_000", "90_000", 7_694_321),
        ("600_000", "900_000", 7_954_321),
        ("low: int; high: int", "high: int; low: int", 7_654_321),
    ]:
        assert play(RULES.replace(old, new)) == (total, False), new


def test_a_damaged_file_is_compiled_again(play, tmp_path):
    play()
    (file,) = tmp_path.glob("__pycache__/*.nbc")
    file.write_bytes(file.read_bytes()[:100])
    assert play() == (7_654_321, False)
    assert play() == (7_654_321, True)


def test_with_nothing_writable_it_warns_and_runs(play, monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        assert play() == (7_654_321, False)


def test_closures_are_cached_by_what_they_close_over(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def twice(amount):
        rule = numba.njit(lambda x: x + amount)
        return kernel(lambda x: rule(rule(x)))

    first, other, again = twice(1), twice(10), twice(1)
    assert (first(0), other(0), again(0)) == (2, 20, 2)
    assert [bool(made.stats.cache_hits) for made in (first, other, again)] == [False, False, True]


def test_the_digest_follows_skirmish_rules_options_and_upgrades(monkeypatch):
    from marl_envs.skirmish import battle, rules

    def plain(x):
        return x

    assert fingerprint(kernel(plain)) != fingerprint(kernel(plain, fastmath=True))
    before = fingerprint(battle.advance)
    with monkeypatch.context() as edit:
        edit.setattr(rules, "HEALING", rules.HEALING + 1)
        assert fingerprint(battle.advance) != before
    assert fingerprint(battle.advance) == before
    monkeypatch.setattr("marl_envs.fingerprint._VERSIONS", ("newer",))
    assert fingerprint(battle.advance) != before


def cached_caller(callee):
    """What a new kernel makes of `callee(100)`, and whether the cache served it."""
    caller = kernel(lambda x: callee(x))
    return caller(100), bool(caller.stats.cache_hits)


def doubled(x):
    result = 2 * x
    return result


def compiled_by_hand(kind):
    callee = numba.njit(doubled)
    callee.compile(f"{kind}(int64)")
    return callee


@pytest.mark.parametrize(
    ("make", "cached"),
    [
        (lambda kind: numba.njit(f"{kind}({kind})")(doubled), True),
        (lambda kind: numba.njit(locals={"result": getattr(numba, kind)})(doubled), True),
        (compiled_by_hand, True),
        (lambda kind: numba.vectorize([f"{kind}(int64)"])(doubled), False),
        (lambda kind: numba.cfunc(f"{kind}(int64)")(doubled), False),
    ],
)
def test_the_cache_follows_a_callees_types(make, cached, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert cached_caller(make("int8")) == (200 - 256, False)
    assert cached_caller(make("int64")) == (200, False)
    assert cached_caller(make("int64")) == (200, cached)


def test_a_callee_compiled_before_its_global_changed_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    speed = 1
    old = numba.njit(lambda x: x * speed)
    old(0)
    speed = 2
    assert cached_caller(old) == (100, False)  # numba's own rule
    assert cached_caller(numba.njit(lambda x: x * speed)) == (200, False)


def test_a_recursion_that_another_process_could_not_link_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    even = numba.njit(lambda x: True if x == 0 else odd(x - 1))
    odd = numba.njit(lambda x: False if x == 0 else even(x - 1))
    assert cached_caller(even) == cached_caller(even) == (True, False)


def test_the_digest_follows_overloaded_methods():
    def calls_a_method(x):
        return x.marl_test_method()

    before = fingerprint(calls_a_method), fingerprint(doubled)
    overload_method(numba.types.Integer, "marl_test_method")(lambda x: lambda x: 1)
    assert fingerprint(calls_a_method) != before[0]
    assert fingerprint(doubled) == before[1]


CLOSURES = """
import os
import sys
import numba
from marl_envs.compiled import kernel

def adding(amount):
    @numba.njit
    def tree(depth):  # recursive, so that it is called by name and not inlined
        return amount if depth == 0 else max(tree(depth - 1), tree(depth // 2))

    return kernel(lambda depth: tree(depth))

if sys.argv[1] == "fork":
    for amount in (2, 3):
        if not os.fork():
            os._exit(adding(amount)(3))
        os.wait()
print([adding(int(amount))(3) for amount in sys.argv[2:]])
"""


def test_closures_cached_by_other_processes_and_forks_stay_apart(tmp_path):
    script = tmp_path / "closures.py"
    script.write_text(CLOSURES)
    for mode, amounts in (("fork", [1]), ("plain", [4, 1, 2, 3])):
        command = [sys.executable, script, mode, *map(str, amounts)]
        assert subprocess.check_output(command, text=True).strip() == str(amounts)
