"""Small files that stand for huge things are refused."""

import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import jqnn
from jqnn import _limits as limits
from jqnn.model import language
from tests.graph.editing import edit_description, replace_description
from tests.interop.onnx_files import Net
from tests.interop.tflite_draws import Draw
from tests.interop.tflite_files import Tensor

ROOT = Path(__file__).parents[1]
CAP = 8 * 10**9
UNDER_A_CAP = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP}))
import jqnn
readers = dict(jqnn=jqnn.load, onnx=jqnn.interop.from_onnx, tflite=jqnn.interop.from_tflite)
for path in sys.argv[1:]:
    try:
        readers[path.rpartition(".")[2]](path)
    except ValueError as error:
        print(error)
"""


@pytest.fixture
def saved(tmp_path):
    return shutil.copyfile(ROOT / "tests/graph/version_1/narrow.jqnn", tmp_path / "m.jqnn")


def aliases(line, count):
    return "a0: &a0 [x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} {line(f'*a{n}')}\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "limit of 1,000,000 bytes"),
        ("[" * 5000 + "]" * 5000, "limit of 32 levels"),
        (aliases(lambda a: f"[{a}]", 40), "limit of 32 levels"),
        (aliases(lambda a: f"[{', '.join([a] * 10)}]", 12), "limit of 200,000 values"),
        ("rules: &a [*a]", "an alias stands for a part that holds it"),
    ],
    ids=["bytes", "brackets", "a chain", "aliases", "a circle"],
)
def test_recipes(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        jqnn.Recipe.load(tmp_path / "r.yaml")


def nest(model):
    for _ in range(40):
        node = {
            "op": "map",
            "inputs": [0],
            "outputs": [1],
            "options": {"body": {"graph": model["graph"]}},
        }
        model["graph"] = {"inputs": [0], "nodes": [node], "outputs": [1]}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (nest, "limit of 32 levels"),
        (
            lambda m: m["graph"].update(
                nodes=[{"op": "neg", "inputs": [], "outputs": []}] * 200_001
            ),
            "limit of 200,000 nodes",
        ),
        (
            lambda m: m["inputs"][0].update(shape=["max(" * 30 + "2" + ", 2)^16" * 30, 16]),
            "elements in a tensor",
        ),
    ],
)
def test_descriptions(saved, edit, message):
    edit_description(saved, edit)
    with pytest.raises(ValueError, match=message):
        jqnn.load(saved)


def test_a_description_of_brackets(saved):
    replace_description(saved, '{"arguments": ' + "[" * 10**6 + "]" * 10**6 + "}")
    with pytest.raises(ValueError, match="nested too deeply"):
        jqnn.load(saved)


def test_onnx_functions_that_stand_for_billions_of_nodes(tmp_path):
    def calls(level):
        op, domain = (f"f{level - 1}", "own") if level else ("Neg", "")
        return [helper.make_node(op, [a], [b], domain=domain) for a, b in ("xt", "ty")]

    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    functions = [
        helper.make_function("own", f"f{n}", "x", "y", calls(n), opsets) for n in range(30)
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [1]) for name in "xy")
    graph = helper.make_graph(calls(30), "net", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=opsets, functions=functions), tmp_path / "m")
    with pytest.raises(ValueError, match="limit of 200,000 nodes"):
        jqnn.interop.from_onnx(tmp_path / "m")


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_constants_and_files_larger_than_the_memory(tmp_path, saved):
    files, count = [saved], 5 * 10**9
    with saved.open("ab") as stream:
        stream.truncate(2 * CAP)
    for make in (
        lambda net: net.ConstantOfShape([count]),
        lambda net: net.Tile(np.float32([1, 2]), [count]),
        lambda net: net.Range(0.0, float(count), 1.0),
    ):
        net = Net()
        total = net.ReduceSum(net.Neg(make(net)))
        files.append(net.save(tmp_path / f"{len(files)}.onnx", net.Add(net.input([1]), total)))
    draw = Draw("float32", 0)
    huge = Tensor("float32", shape=(10**5, 10**5))
    draw.op("ADD", [draw.x(1), draw.op("TILE", [draw.fixed(1, 1), list(huge.shape)], huge)])
    files.append(draw.write(tmp_path / "m.tflite"))
    lines = subprocess.check_output(
        [sys.executable, "-c", UNDER_A_CAP, *files], text=True, cwd=ROOT
    )
    assert lines.count("of memory that this process may use") == len(files), lines


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_a_transposed_convolution_with_a_huge_stride(tmp_path):
    def spread(model):
        conv = next(node for node in model["graph"]["nodes"] if node["op"] == "q.conv")
        conv["options"]["geometry"][3] = [1, 2**40]

    path = shutil.copyfile(ROOT / "tests/graph/version_1/nnx.jqnn", tmp_path / "m.jqnn")
    edit_description(path, spread)
    line = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, path], text=True, cwd=ROOT)
    assert "m.jqnn" in line
    assert "elements in a tensor" in line


def test_a_saved_tokenizer_is_not_decompressed_past_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "TOKENIZER_BYTES", limits.Limit(1000, "bytes"))
    description = language.Description(None, {}, zlib.compress(b" " * 1001))
    with pytest.raises(ValueError, match=r"tokenizer.*limit of 1,000 bytes"):
        description.tokenizer()


def test_the_docs_state_each_limit():
    page = (ROOT / "docs" / "reference" / "limits.md").read_text("utf-8")
    for limit in vars(limits).values():
        assert not isinstance(limit, limits.Limit) or f"{limit.most:,}" in page
