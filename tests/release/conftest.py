import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the runs in format-1, in an otherwise empty working directory."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "format-1"))
