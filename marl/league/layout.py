"""Moved to marl.evaluation.layout."""

from typing import Any

from marl.evaluation.layout import Layout as Layout
from marl.evaluation.layout import check_rivals, starting_layout


def find_layout(worlds: Any, episodes: Any, teams: Any, comm: Any) -> tuple[Layout, None]:
    layout = starting_layout(worlds, episodes, teams, comm)
    check_rivals(layout, teams, worlds.name)
    return layout, None
