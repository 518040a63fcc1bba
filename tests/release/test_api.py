"""Whatever public-api.txt lists must keep working in every later release."""

import importlib

import pytest

from tests.release import api


@pytest.fixture(scope="module")
def current():
    return api.current()


def test_nothing_public_is_removed_or_changed(current):
    assert api.broken(api.pinned(), current) == []


def test_whatever_the_docs_show_is_promised(current):
    new = sorted(set(current) - set(api.pinned()))
    assert new == [], "the docs show these, so promise them with `python -m tests.release.api`"


@pytest.mark.parametrize("name", ["marl", "marl.league", "marl.report", "marl.testing"])
def test_a_lazy_package_offers_just_its_public_names(name):
    module = importlib.import_module(name)
    assert dir(module) == sorted(module.__all__)
    assert [name for name in dir(module) if not hasattr(module, name)] == []


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("f(a, b=, *, c=, **more)", True),
        ("f(a=, b=, d=, *, e=, c=, **more)", True),
        ("f(a, b=, c=, **more)", True),
        ("g(a, b=, *, c=, **more)", False),
        ("f", False),
        ("f(a, d=, b=, *, c=, **more)", False),
        ("f(a, *, b=, c=, **more)", False),
        ("f(a, b, *, c=, **more)", False),
        ("f(a, b=, *, c=, d, **more)", False),
        ("f(a, b=, **more)", False),
        ("f(a, b=, *, c=)", False),
    ],
)
def test_a_signature_may_only_grow(now, kept):
    assert (api.broken(["f(a, b=, *, c=, **more)"], [now]) == []) == kept
