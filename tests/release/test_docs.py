"""The manual's links, and its table of defaults."""

import re
from pathlib import Path

import pytest

from marl.cli.flags import spelled
from marl.cli.plan import training_flags

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_images_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(page, link)] == []


def test_the_manual_gives_each_settings_real_default():
    table = prose(ROOT / "docs" / "settings.md").partition("## Every setting")[2]
    groups = [group for heading, group in training_flags(league=True).items() if heading]
    real = {spelled(f.name): f.default or "none" for group in groups for f in group.values()}
    assert dict(re.findall(r"(?m)^\| `(--[\w-]+)` \| (.+?) \|", table)) == real
