import numpy as np
import pytest

from marl.errors import EnvError, SettingsError
from marl.worlds import EnvSource, open_worlds
from marl_envs import ACTS, BORN, ENDED, OBSERVED, TERMINATED, Orders
from tests.worlds.envs import Counter
from tests.worlds.play import indices, plain, play


def test_defaults_actions_masks_infos_and_outcomes():
    worlds = open_worlds(EnvSource(Counter), 3, infos=True, states=True)
    assert (worlds.teams, worlds.prefixes, worlds.render(0)) == (("adder",), [["adder"]], None)
    worlds.advance(indices(), [], indices([1]), indices([0]))
    orders = [Orders(kind=0, world=indices([1, 1]), slot=indices([0, 1]), action=indices([0, 2]))]
    for _ in range(3):
        tick = worlds.advance(indices([1]), orders, indices([0]), indices([5]))
    (group,) = tick.groups
    assert group.world.tolist() == [0, 0, 1, 1]
    assert (group.number.tolist(), group.team.tolist()) == ([0, 1, 0, 1], [0] * 4)
    assert group.reward.tolist() == [0, 0, 30, 36]
    assert group.mask[:2].tolist() == [[True, False, True], [True] * 3]
    assert plain(group.infos[0]) == {"slot": 0, "action_mask": [1, 0, 1]}
    assert group.infos[0]["action_mask"].dtype == np.int8
    assert (tick.done.tolist(), tick.outcomes) == ([1], {1: {"adder": 66}})
    assert plain(tick.states) == {0: [0, 0], 1: [30, 36]}


def setting(name, value):
    return lambda group: getattr(group, name).__setitem__(1, value)


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (setting("obs", np.nan), r"agent 'adder_1', world 0, tick 0, seed \d+: the observation"),
        (setting("reward", np.inf), "agent 'adder_1'.*reward inf"),
        (setting("flags", ACTS), "agent 'adder_1'.*ACTS needs OBSERVED"),
        (setting("world", 9), "ordered by world"),
        (lambda group: setattr(group, "obs", group.obs[:, :1]), r"`obs`.*\(4, 2\), not \(4, 1\)"),
        (lambda group: 1 / 0, "(?s)tick 0, seed.*in observe.*ZeroDivisionError"),
    ],
)
def test_bad_ticks_are_refused(tamper, words):
    with pytest.raises(EnvError, match=words):
        play(Counter, 1, count=2, args={"tamper": tamper})


def test_untidy_ticks_are_cleaned():
    def tamper(group):
        group.flags[:] = BORN, BORN | TERMINATED, ENDED, ACTS | OBSERVED
        group.obs = np.array([[np.nan] * 2, [0, 0], [0, 0], [4, 5]])
        group.reward[1] = 2

    (tick,) = play(Counter, 1, count=2, args={"tamper": tamper})
    (group,) = tick.groups
    assert group.flags.tolist() == [BORN, TERMINATED, ACTS | OBSERVED]
    assert (group.obs.dtype, group.obs.tolist()) == (np.float32, [[0, 0], [0, 0], [4, 5]])
    assert tick.strays == [(0, "adder_1", 2)]


def test_a_save_of_other_worlds_is_refused():
    saved = open_worlds(EnvSource(Counter), 2).save()
    with pytest.raises(SettingsError, match="other numbers of worlds"):
        open_worlds(EnvSource(Counter), 3).restore(saved)
