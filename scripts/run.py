"""Set up a virtual environment if need be, then run one of the project's tasks in it.

    python3 scripts/run.py demo | test | lint [arguments...]
    python3 scripts/run.py docs    # build the manual, to open as site/index.html
    python3 scripts/run.py notebooks [NOTEBOOK...]    # run them, and store their outputs
    python3 scripts/run.py gpu [--gpu DESCRIPTION]...    # compile for GPUs that are not there

The environment is `.venv`, for `gpu` `.venv-gpu`, or the folder in JQNN_VENV. It gets the newest
Python found on which the dependencies install, because newer JAX is much faster. JQNN_PYTHON
narrows the choice to versions such as "3.11", and JQNN_REQUIRE adds requirements such as
"jax==0.10.*".
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / os.environ.get("JQNN_VENV", ".venv-gpu" if sys.argv[1:2] == ["gpu"] else ".venv")
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
OLDEST = (3, 11)
PYTEST = ["python", "-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
TASKS = {
    "demo": ("[demo]", [["jqnn", "demo"]]),
    "test": ("[test]", [PYTEST]),
    "docs": ("[docs]", [["zensical", "build", "--clean", "--strict"]]),
    "notebooks": ("[test]", [["python", "scripts/run_notebooks.py"]]),
    "gpu": ("[gpu-compiler]", [[*PYTEST, "tests/gpu"]]),
    "lint": (
        "[lint]",
        [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    ),
}


def pythons() -> list[str]:
    """Suitable interpreters, newest first: this one, those on PATH, and pyenv's and uv's."""
    home = Path.home()
    folders = [Path(folder) for folder in os.get_exec_path()]
    folders += Path(os.environ.get("PYENV_ROOT", home / ".pyenv")).glob("versions/*/bin")
    folders += home.glob(".local/share/uv/python/*/bin")
    paths = [path for folder in folders for path in folder.glob("python3.*")]
    found = {}
    for path in [
        sys.executable,
        *(str(p) for p in paths if re.fullmatch(r"python3\.\d\d", p.name)),
    ]:
        probe = "import ensurepip, sys; print(*sys.version_info[:2], sys.version_info.releaselevel)"
        try:
            answer = subprocess.run(
                [path, "-c", probe], capture_output=True, text=True
            ).stdout.split()
        except OSError:
            continue
        if answer[2:] == ["final"]:
            found.setdefault((int(answer[0]), int(answer[1])), path)
    allowed = os.environ.get("JQNN_PYTHON", "").split()
    versions = [v for v in found if v >= OLDEST and (not allowed or f"{v[0]}.{v[1]}" in allowed)]
    return [found[version] for version in sorted(versions, reverse=True)]


def install(extra: str) -> bool:
    """Install the project with an extra, unless that was done for the present pyproject.toml."""
    required = [f"--editable={ROOT}{extra}", *os.environ.get("JQNN_REQUIRE", "").split()]
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr(required).encode())
    stamp = VENV / f"installed-{digest.hexdigest()[:16]}"
    if not stamp.exists():
        print(f"Installing jqnn{extra} in {VENV}...", file=sys.stderr, flush=True)
        pip = [str(BIN / "python"), "-m", "pip", "install", "--quiet", "--prefer-binary"]
        if subprocess.call([*pip, *required], stdout=sys.stderr) != 0:
            return False
        stamp.touch()
    return True


def set_up(extra: str) -> None:
    if (VENV / "pyvenv.cfg").exists():
        if not install(extra):
            sys.exit(f"Installing failed. To start afresh, remove {VENV}.")
        return
    if VENV.exists():
        sys.exit(f"{VENV} exists, but is not a virtual environment.")
    for python in pythons():
        installed = False
        try:
            installed = subprocess.call([python, "-m", "venv", str(VENV)]) == 0 and install(extra)
        finally:
            if not installed:
                shutil.rmtree(VENV, ignore_errors=True)
        if installed:
            return
    sys.exit("jqnn needs Python 3.11 or later with its venv module, and a reachable package index.")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, commands = TASKS[sys.argv[1]]
    set_up(extra)
    for program, *arguments in commands:
        if status := subprocess.call([str(BIN / program), *arguments, *sys.argv[2:]], cwd=ROOT):
            sys.exit(status)


if __name__ == "__main__":
    main()
