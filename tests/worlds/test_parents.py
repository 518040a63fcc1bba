"""From `info["parent"]`, or a native env's column, to the parent's slot."""

from contextlib import closing
from typing import ClassVar

import numpy as np
import pytest
from pettingzoo import ParallelEnv

from marl import EnvError
from marl.worlds import EnvSource, open_worlds
from marl_envs import ACTS, BORN, OBSERVED, TERMINATED, Group, Kind, NativeEnv, Tick, as_pettingzoo
from marl_envs.pettingzoo_adapters import AECFace
from tests.worlds.envs import BOX, THREE, Script, frame, vec
from tests.worlds.play import Play, play


def parents(tick):
    """(world, newborn) -> parent, by way of the slots."""
    entries = [(g, entry) for g in tick.groups for entry in range(len(g.world))]
    ids = {(g.world[entry], g.slot[entry]): g.ids[entry] for g, entry in entries}
    return {
        (g.world[entry], g.ids[entry]): ids[g.world[entry], g.parent[entry]]
        for g, entry in entries
        if g.parent is not None and g.parent[entry] >= 0
    }


class Breeders(ParallelEnv):
    """Eight ids of two kinds are used again and again. Each birth is noted in a ledger."""

    def observation_space(self, agent):
        return BOX if agent % 2 else THREE

    def action_space(self, agent):
        return THREE

    def reset(self, seed):
        self.rng, self.agents, self.births = np.random.default_rng(seed), [0, 1], {}
        return self.look(), {}

    def look(self):
        return {agent: vec(0) if agent % 2 else 0 for agent in self.agents}

    def step(self, actions):
        before = self.agents
        dead = {agent: self.rng.random() < 0.3 for agent in before}
        free = [agent for agent in range(8) if agent not in before and self.rng.random() < 0.3]
        self.births = {agent: self.rng.choice(before) for agent in free}
        self.agents = [agent for agent in before if not dead[agent]] + free
        # The living keep a parent in their infos too, as envs often have it.
        infos = {agent: {"parent": self.births.get(agent, 99)} for agent in self.agents}
        return self.look(), {}, dead, {}, infos

    def ledger(self):
        return self.births


@pytest.mark.parametrize("workers", [0, 2])
def test_parents_equal_the_envs_ledger(workers):
    births = 0
    with closing(open_worlds(EnvSource(Breeders), 3, workers=workers)) as worlds:
        game = Play(worlds, 3)
        for _ in range(150):
            found, ledgers = parents(game.next()), enumerate(worlds.call("ledger"))
            assert found == {(w, child): p for w, born in ledgers for child, p in born.items()}
            births += len(found)
    assert births > 300


def with_parents(**named):
    infos = {child: {"parent": parent} for child, parent in named.items()}
    frames = frame("ab"), frame("a", dead="b"), frame(["a", *named], infos=infos)
    return play(lambda: Script(*frames), 3)[-1]


def test_an_env_that_names_no_parent_has_no_column():
    assert with_parents(c=None).groups[0].parent is None


def test_a_parent_may_be_newborn_itself():
    assert parents(with_parents(c="d", d="a")) == {(0, "c"): "d", (0, "d"): "a"}


@pytest.mark.parametrize("parent", ["b", "nobody", ["a", "b"], "c"])
def test_an_unknown_parent_is_a_warning_and_no_guess(parent):
    with pytest.warns(UserWarning, match="agent 'c'.* names the parent .* counts as having none"):
        assert parents(with_parents(c=parent, d="a")) == {(0, "d"): "a"}


def test_a_circle_of_parents_is_cut():
    with pytest.warns(UserWarning, match="its own ancestor"):
        assert parents(with_parents(c="d", d="c")) == {(0, "c"): "d"}


class Relay(NativeEnv):
    """In each tick the one agent dies, and leaves a child of the other kind."""

    kinds: ClassVar = [Kind("hen", BOX, THREE), Kind("egg", BOX, THREE)]

    def __init__(self, shift=0):
        self.shift = shift

    def allocate(self, num_worlds):
        self.now = 0

    def reset(self, worlds, seeds):
        self.now = 0

    def step(self, worlds, orders):
        self.now += 1

    def observe(self, worlds):
        def group(number, flags, parent):
            columns = {"slot": number % 2, "number": number, "reward": 0.0, "parent": parent}
            return Group(
                kind=number % 2,
                world=worlds,
                flags=np.full(len(worlds), flags, np.uint8),
                obs=np.zeros((len(worlds), 2), np.float32),
                **{name: np.full(len(worlds), value) for name, value in columns.items()},
            )

        parent = (self.now - 1) % 2 + self.shift if self.now else -1
        groups = [group(self.now, BORN | ACTS | OBSERVED, parent)]
        groups += [group(self.now - 1, TERMINATED, 77)] if self.now else []
        return Tick(groups=groups, done=worlds[:0])


def test_a_native_column_is_kept_for_newborns_and_shown_in_infos():
    hens, eggs = play(Relay, 2, count=2, infos=True)[-1].groups
    assert (hens.parent.tolist(), eggs.parent.tolist()) == ([-1, -1], [0, 0])
    assert (hens.infos, eggs.infos) == ([{}, {}], [{"parent": "hen_0"}] * 2)


@pytest.mark.parametrize("shift", [1, 2, 50, -5])
def test_a_native_parent_must_be_an_older_entry(shift):
    with pytest.raises(EnvError, match=r"agent 'egg_1'.*`parent` must be -1, or the slot"):
        play(Relay, 2, args={"shift": shift})


@pytest.mark.parametrize("adapt", [as_pettingzoo, AECFace])
def test_parents_pass_through_the_pettingzoo_forms(adapt):
    ticks = play(lambda: adapt(Relay()), 3)
    assert [*map(parents, ticks)] == [{}, {(0, "egg_1"): "hen_0"}, {(0, "hen_2"): "egg_1"}]
