"""Makes the docs site from Markdown that is written to be read in the repository.

The README becomes the first page and, through its table of pages, the navigation. Files that the
pages link to outside docs/ are copied in. The API reference is made from the public names.
"""

import importlib
import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+://|#)([^)#\s]+)")
MODULES = ("marl", "marl.league", "marl.report", "marl.testing", "marl_envs")
MODULES += tuple(
    f"marl_envs.{name}" for name in ("boards", "ecosystem", "frontier", "games", "skirmish")
)
API_MARK = "<!-- The site lists every public name here. -->"


def on_config(config):
    config.nav = [{"marl": "index.md"}]
    table = (ROOT / "README.md").read_text("utf-8").partition("\n## Docs")[2]
    for topic, pages in re.findall(r"(?m)^\| (\w[^|]*) \| (\[.+) \|$", table):
        links = re.findall(r"\[([^]]+)\]\(docs/([^)]+)\)", pages)
        config.nav.append({topic: [{title: path} for title, path in links]})


def on_files(files, config):
    readme = (ROOT / "README.md").read_text("utf-8")
    content = LINK.sub(lambda link: os.path.relpath(ROOT / link[1], DOCS), readme)
    files.append(File.generated(config, "index.md", content=content))
    outside = {
        target
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
        if (target := _outside_docs(page, link))
    }
    for target in outside:
        files.append(File.generated(config, _copy_of(target), abs_src_path=str(target)))


def on_page_markdown(markdown, page, **_):
    def moved(link):
        target = _outside_docs(page.file, link[1])
        here = Path(page.file.src_uri).parent
        return os.path.relpath(_copy_of(target), here) if target else link[1]

    return LINK.sub(moved, markdown).replace(API_MARK, _reference() if API_MARK in markdown else "")


def _outside_docs(page, link):
    target = (DOCS / page.src_uri).parent.joinpath(link).resolve()
    return target if target.is_file() and not target.is_relative_to(DOCS) else None


def _copy_of(target):
    """As text, which a browser shows and does not download."""
    return f"repository/{target.relative_to(ROOT).as_posix()}.txt"


def _reference():
    """Only the members that public-api.txt promises."""
    promised = (ROOT / "tests" / "release" / "public-api.txt").read_text("utf-8")
    parts = []
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}")
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            if not hasattr(getattr(module, name), "__path__"):
                members = re.findall(rf"(?m)^{re.escape(path)}\.([a-z]\w*)", promised)
                options = f"members: {members or 'false'}\n      inherited_members: true"
                parts.append(f"::: {path}\n    options:\n      {options}")
    return "\n\n".join(parts)
