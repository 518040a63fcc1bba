"""The pytest plugin. It loads in every project, so it imports nothing until a test needs it."""

from typing import TYPE_CHECKING

import pytest

from marl import testing

if TYPE_CHECKING:
    from marl.testing.timeline import Timeline

_LIBRARIES = {"churn_scenario": "SCENARIOS", "broken_scenario": "BROKEN_SCENARIOS"}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for fixture, library in _LIBRARIES.items():
        if fixture in metafunc.fixturenames and not _chosen_by_the_test(metafunc, fixture):
            metafunc.parametrize(fixture, list(getattr(testing, library)), indirect=True)


def _chosen_by_the_test(metafunc: pytest.Metafunc, fixture: str) -> bool:
    marks = metafunc.definition.iter_markers("parametrize")
    return any(
        fixture in (mark.args[0] if mark.args else mark.kwargs["argnames"]) for mark in marks
    )


@pytest.fixture
def churn_scenario(request: pytest.FixtureRequest) -> "Timeline":
    """Each Timeline of marl.testing.SCENARIOS in turn. A collector must get them all right."""
    return testing.SCENARIOS[request.param]


@pytest.fixture
def broken_scenario(request: pytest.FixtureRequest) -> "Timeline":
    """Each Timeline of marl.testing.BROKEN_SCENARIOS in turn. A collector must raise on them."""
    return testing.BROKEN_SCENARIOS[request.param]
