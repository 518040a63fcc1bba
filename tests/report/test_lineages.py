import numpy as np
import pytest

import marl
from marl.data.genealogy import Genealogy
from marl.report.lineages import lineage_figure
from tests.imitation.envs import Signs


def life(number, agent, parent, born, died):
    ended = "truncated" if died == 10 else "terminated"
    record = {"life": number, "agent": agent, "parent": parent, "born": born, "died": died}
    return record | {"ended": ended, "policy": "_$x$", "world": 0, "episode": 0}


LIVES = [
    life(7, "ant_0", None, 0, 4),
    life(8, "ant_1", None, 0, 6),
    life(9, "bee_0", None, 0, 10),
    life(11, "ant_2", 7, 2, 10),
    life(12, "ant_3", 8, 3, 5),
    life(15, "ant_0", 11, 7, 10),
]


def test_populations_founders_and_ancestry_by_hand():
    lives = Genealogy.of(LIVES)
    assert lives.founders.tolist() == [0, 1, 2, 0, 1, 0]
    assert lives.alive(lives.kind == "ant", np.arange(8)).tolist() == [2, 2, 3, 4, 3, 2, 1, 2]
    assert lives.ancestry(np.flatnonzero(lives.survived).tolist()) == [0, 2, 3, 5]


def test_the_tree_has_only_the_lines_that_survive():
    by_title = {axes.get_title(): axes for axes in lineage_figure(Genealogy.of(LIVES)).get_axes()}
    ants, bees = by_title["Population by kind"].lines
    assert ants.get_ydata()[:4].tolist() == [2, 2, 3, 4] and set(bees.get_ydata()) == {1}
    (tree,) = by_title["Ancestry of 2 survivors"].collections
    assert [segment.tolist() for segment in tree.get_segments()] == [
        [[0, 0], [0, 0], [2, 0]],
        [[2, 0], [2, 0], [10, 0]],
        [[7, 0], [7, 1], [10, 1]],
    ]


def test_only_a_picture_is_written(tmp_path):
    assert marl.report.plot_lives(LIVES, tmp_path / "new" / "a.PNG").read_bytes()[1:4] == b"PNG"
    with pytest.raises(marl.SettingsError, match=r"\.svg"):
        marl.report.plot_lives(LIVES, tmp_path / "a.txt")


@pytest.mark.filterwarnings("ignore::marl.evaluation.referee.ResultWarning")
@pytest.mark.parametrize("episodes", [1, 2])
def test_the_turns_against_an_opponent_are_not_drawn_as_one_episode(
    tmp_path, monkeypatch, episodes
):
    drawn = []
    monkeypatch.setattr("marl.report.lineages.lineage_figure", drawn.append)
    monkeypatch.setattr("marl.report.lineages.rendered", lambda drawing, kind: drawing() or b"")
    result = marl.evaluate(Signs, "random", against="random", episodes=episodes, max_ticks=9)
    marl.report.plot_lives(result.lives, tmp_path / "a.svg")
    assert drawn[0].alive(drawn[0].born >= 0, np.arange(4)).tolist() == [2, 3, 3, 2]
