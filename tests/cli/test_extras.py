"""What works without the optional packages, and what the rest says."""

import contextlib
import io
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OPTIONAL = ("PIL", "tokenizers", "huggingface_hub", "sklearn", "onnx", "tflite", "gguf", "torch")


def test_the_advice_names_the_packages_of_each_extra():
    from jqnn._util import EXTRAS

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]

    def packages(extra):
        for line in project["optional-dependencies"][extra]:
            name, others = re.match(r"([\w-]+)(?:\[(.*)\])?", line).groups()
            yield from (x for own in others.split(",") for x in packages(own)) if others else [name]

    for extra, advised in EXTRAS.items():
        assert set(advised.split()) == set(packages(extra))


@pytest.mark.thorough
def test_only_what_needs_an_extra_fails_without_it(command, tmp_path):
    from tests import language
    from tests.zoo import references

    (tmp_path / "gpt2").mkdir()
    references.write(tmp_path / "gpt2", *references.stored("gpt2")[:2])
    (tmp_path / "gpt2/tokenizer.json").write_text(language.tokenizer().definition)
    (tmp_path / "a.txt").write_text(language.TEXT, "utf-8")
    (tmp_path / "own.py").write_text(
        "import numpy\ndef model(): return lambda x: x @ numpy.float32([[1, 2], [3, 4], [5, 6]])"
    )
    block = f"import runpy, sys; sys.modules.update(dict.fromkeys({OPTIONAL}))"
    run = f"sys.path.append({str(ROOT)!r}); runpy.run_path({__file__!r})['without_extras']()"
    done = subprocess.run([sys.executable, "-c", f"{block}; {run}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def without_extras():
    import pydoc

    import numpy as np

    import jqnn
    from jqnn import cli, zoo

    def command(line):
        with contextlib.redirect_stderr(err := io.StringIO()), pytest.raises(SystemExit) as stop:
            cli.main(line.split())
        return stop.value.code, err.getvalue()

    assert "class Preprocessing" in pydoc.plain(pydoc.render_doc(zoo))
    assert "quantize_model" in pydoc.plain(pydoc.render_doc(jqnn))
    np.save("tokens.npy", tokens := np.int32([[1, 2, 3, 4]]))
    jqnn.save(zoo.quantize(zoo.load("gpt2"), tokens, "w8"), "gpt2.jqnn")
    for line in (
        "--help",
        "quantize own.py:model --data x.npy --recipe w8 --out model",
        "inspect model",
        "run gpt2.jqnn --data tokens.npy",
    ):
        status, err = command(line)
        assert status == 0, err
    for line, package in {
        "demo": "scikit-learn",
        "quantize owner/model --data x.npy": "huggingface-hub",
        "quantize own.py:model --data pictures": "pillow",
        "quantize own.py:model --data pictures/00.png": "pillow",
        "run gpt2.jqnn --data a.txt": "tokenizers",
        "generate gpt2 the": "tokenizers",
        "export model model.onnx": "onnxruntime",
    }.items():
        status, err = command(line)
        assert status == 1
        assert re.fullmatch(f"error: .* the extra .* pip install .*{package}.*\n", err), err
