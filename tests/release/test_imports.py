"""Imports point downwards, in the order of the table in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def layers():
    """Each package's row in the table, counted from the top."""
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| (`marl[._][^|]*) \|", text)
    return {name: depth for depth, row in enumerate(rows) for name in re.findall("`(.+?)`", row)}


def imports(path):
    """Also those inside functions, and those made only for type checking."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def row_of(module, depth):
    """The longest name in the table that holds the module."""
    holders = [name for name in depth if f"{module}.".startswith(f"{name}.")]
    return max(holders, key=len, default=module)


def test_imports_point_downwards():
    depth, upwards = layers(), []
    for path in (ROOT / "marl").rglob("*.py"):
        own = row_of(".".join(path.relative_to(ROOT).with_suffix("").parts), depth)
        if own in ("marl.__init__", "marl.__main__"):
            continue
        assert own in depth, f"add {own} to the table in docs/architecture.md"
        for used in (row_of(name, depth) for name in imports(path)):
            # The names in `marl` itself come from every layer, so they count as the top one.
            if used.startswith("marl") and depth.get(used, 0) < depth[own]:
                upwards.append(f"{path.relative_to(ROOT)} imports {used}")
    assert upwards == []


def test_the_envs_import_neither_torch_nor_marl():
    used = {name.split(".")[0] for path in (ROOT / "envs").rglob("*.py") for name in imports(path)}
    assert "numpy" in used and used.isdisjoint({"marl", "torch"})


def test_the_envs_do_not_bring_them_in_through_another_package():
    script = (
        "import sys, marl_envs.ecosystem, marl_envs.games, marl_envs.skirmish; "
        "print(sorted({'marl', 'marl_envs', 'torch'} & sys.modules.keys()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines()[-1] == "['marl_envs']"
