import ast
import base64
import io
import os
from pathlib import Path

import nbformat
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


def picture(output, kind):
    return Image.open(io.BytesIO(base64.b64decode(output["data"][f"image/{kind}"])))


def test_the_notebook_trains_an_env_from_a_cell_and_shows_the_run(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    kernel = AsyncKernelManager(ip="127.0.0.1")
    client = NotebookClient(notebook, km=kernel, timeout=300)
    client.execute(cleanup_kc=True, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})

    _, progress, curves, wins, gif = (cell.outputs[-1] if cell.outputs else None for cell in cells)
    assert "6,000 decisions (100%)" in progress["data"]["text/plain"]
    assert picture(curves, "png").width > 200
    assert min(ast.literal_eval(wins["data"]["text/plain"]).values()) > 0.8
    assert picture(gif, "gif").n_frames > 3
