#!/usr/bin/env bash
# Installs a wheel, and then the last commit by its URL, in a clean environment outside the checkout.
# The argument is the Python to use.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(command -v "${1:-python3}")
python=$(cd "$(dirname "$python")" && pwd)/$(basename "$python")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

check() {
    env/bin/python -m pip install --quiet --no-compile "$1"
    env/bin/python - "$root"/configs/*.yaml <<'PYTHON'
import sys
from pathlib import Path

import jqnn

assert Path(jqnn.__file__).is_relative_to(sys.prefix), jqnn.__file__
assert Path(jqnn.__file__).with_name("py.typed").exists()
for file in map(Path, sys.argv[1:]):
    assert jqnn.Recipe.load(file.stem) == jqnn.Recipe.load(file), file

readme = Path(sys.argv[1]).parents[1].joinpath("README.md").read_text("utf-8")
exec(readme.partition("```python")[2].partition("```")[0])
PYTHON
}

"$python" -m pip wheel --quiet --no-deps --wheel-dir dist "$root"
"$python" -m venv env
check dist/jqnn-*.whl
env/bin/python -m pip uninstall --quiet --yes jqnn
if env/bin/python -c "import sklearn" 2>/dev/null; then exit 1; fi  # the README ran without extras
check "jqnn[demo] @ git+file://$root"
env/bin/jqnn demo --recipe w4a8-dynamic
