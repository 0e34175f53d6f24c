import os
import runpy
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("docs/notebooks/*.ipynb")), ids=lambda path: path.stem
)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def has_plot(notebook):
    return any("image/png" in output.get("data", ()) for output in outputs(notebook))


@each_notebook
def test_it_is_stored_small_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run `python3 scripts/run.py notebooks`"
    assert has_plot(notebook)
    assert not [output for output in outputs(notebook) if output.get("name") == "stderr"]
    assert path.stat().st_size < 200_000


@pytest.mark.thorough
@each_notebook
def test_it_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    if "zoo.load" not in path.read_text("utf-8"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = runpy.run_path(str(ROOT / "scripts" / "run_notebooks.py"))["executed"](
        path, tmp_path
    )
    assert has_plot(notebook)
    assert not [out.text for out in outputs(notebook) if "UserWarning" in out.get("text", "")]
