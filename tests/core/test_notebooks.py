"""The notebooks run at their small size, and are saved with clean outputs from a GPU."""

import os

import nbclient
import nbformat
import pytest

from tests.support.helpers import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_the_index_lists_every_notebook():
    index = (ROOT / "notebooks/README.md").read_text(encoding="utf-8")
    assert NOTEBOOKS and all(f"({path.name})" in index for path in NOTEBOOKS)


@pytest.mark.exhaustive
@each_notebook
def test_runs_on_the_cpu(path, tmp_path):
    """In an empty folder, as a copy would. The notebook asserts its own findings."""
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=900, startup_timeout=300)
    client.execute(cwd=tmp_path, env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)})
    assert "Speed-up" in code_cells(notebook)[-1].outputs[-1].text


@each_notebook
def test_is_small_and_has_no_timestamps(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 1_000_000
    assert not any("execution" in cell.metadata for cell in notebook.cells)


@each_notebook
def test_is_saved_from_one_clean_run_on_a_gpu(path):
    notebook = nbformat.read(path, as_version=4)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "NVIDIA" in "".join(output.get("text", "") for output in cells[0].outputs)
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert any(kind.startswith("image/") for o in outputs for kind in o.get("data", ()))
    assert "Speed-up" in outputs[-1].text
