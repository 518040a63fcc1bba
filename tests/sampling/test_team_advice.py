"""Teams from ids."""

import ast
import re

import pytest

import marl
from marl.sampling.naming import Teams
from tests.worlds.envs import Script, frame

pytestmark = pytest.mark.filterwarnings("error:the agents form")


def league_of(agents, **options):
    frames = frame(agents), frame([], dead=agents)
    with marl.League(lambda: Script(*frames), net=marl.Net(hidden=(4,)), num_envs=1, **options):
        pass


@pytest.mark.parametrize(
    "agents",
    [
        ["red0", "red1", "blue0", "blue1"],
        ["red-0", "red-1", "blue-0", "blue-1"],
        ["0_red", "1_red", "0_blue", "1_blue"],
        ["unit_0_red", "unit_1_red", "unit_2_blue", "unit_3_blue"],
        [("red", 0), ("red", 1), ("blue", 0), ("blue", 1)],
        [(0, 0), (0, 1), (1, 0), (1, 1)],
    ],
    ids=str,
)
def test_a_league_that_splits_apparent_teams_gives_advice_that_works(agents):
    with pytest.warns(UserWarning, match=r"the agents form [24] teams") as caught:
        league_of(agents)
    advice = ast.literal_eval(re.search(r"teams=(\{.*\})", str(caught[0].message))[1])
    a, b, c, d = map(Teams(advice, ()).name_of, agents)
    assert a == b != c == d
    league_of(agents, teams=advice)
    league_of(agents, teams=str)


@pytest.mark.parametrize(
    "agents",
    [
        ["red_0", "red_1", "blue_0"],
        ["player_0", "player_1", "player_2"],
        ["white", "black"],
        [0, 1],
    ],
    ids=str,
)
def test_plain_ids_need_no_advice(agents, recwarn):
    league_of(agents)
    assert not [warning for warning in recwarn if "teams=" in str(warning.message)]
