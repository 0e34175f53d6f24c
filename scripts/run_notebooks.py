"""Run the notebooks that are named, or else all, and store them with their outputs."""

import json
import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager

ROOT = Path(__file__).resolve().parents[1]


def executed(path: Path, folder: Path) -> nbformat.NotebookNode:
    """The notebook after a run in `folder`."""
    # A kernel of its own, since the user's "python3" may be another interpreter.
    (kernel := folder / "kernels" / "python3").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "Python 3", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    specs = KernelSpecManager(kernel_dirs=[str(kernel.parent)])
    manager = AsyncKernelManager(kernel_name=kernel.name, kernel_spec_manager=specs)

    environment = {key: value for key, value in os.environ.items() if key != "MPLBACKEND"}
    environment |= {"IPYTHONDIR": str(folder), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(
        notebook, km=manager, timeout=1200, record_timing=False, coalesce_streams=True
    )
    return client.execute(cwd=folder, env=environment, cleanup_kc=True)


def store(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Write it without standard error, where libraries print progress and local paths."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(ROOT.glob("docs/notebooks/*.ipynb"))):
        print(path.name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            store(executed(path, Path(folder)), path)
