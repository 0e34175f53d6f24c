"""The files that the command writes."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jqnn
from tests.interop.onnx_files import Net, cnn, in_runtime
from tests.models import mlp, normal

ROWS = normal(0, 16, 16)


def contents():
    files = (path for path in Path().rglob("*") if "__pycache__" not in path.parts)
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.fixture(autouse=True)
def inputs(command):
    np.save("rows.npy", ROWS)
    Path("net.py").write_text("from layers_of_net import mlp\nmake = lambda: mlp\n")
    Path("layers_of_net.py").write_text("from tests.models import mlp\n")
    Path("recipe").write_text("rules: []")
    for name, data in (("f", "f.onnx.data"), ("g", "new.onnx.data"), ("h", "weights")):
        external = {"save_as_external_data": True, "location": data, "size_threshold": 0}
        cnn(f"{name}.onnx", ("n", 3, 8, 8), **external)


@pytest.mark.parametrize(
    "line",
    [
        "quantize net:make --data rows.npy --out net.py",
        "quantize net.py:make --data rows.npy --out pictures/../net.py",
        "quantize f.onnx --data pictures --out f.onnx.data",
        "quantize h.onnx --data pictures --out weights",
        "quantize g.onnx --data pictures --out new.onnx",
        "quantize f.onnx --data pictures --out pictures/00.png",
        "quantize f.onnx --data pictures --recipe recipe --out recipe",
        "report net:make --data rows.npy --html net.py",
        "report f.onnx --data pictures --html pictures/00.png",
        "report f.onnx h.onnx --data pictures --html weights",
        "report f.onnx --data pictures --recipe recipe --html recipe",
        "run h.onnx --data pictures --out weights",
        "run f.onnx --data pictures --out pictures/17.png",
        "export g.onnx new.onnx",
        "demo --recipe recipe --out recipe",
    ],
)
def test_an_input_is_never_overwritten(command, line):
    before = contents()
    status, out, err = command(line)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert "would overwrite the input" in err
    assert contents() == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("quantize net:make --data rows.npy --out m.jqnn", "layers_of_net.py"),
        ("quantize f.onnx --data pictures --out m.jqnn", "pictures/05.png"),
        ("report net:make --data rows.npy --html m.html", "layers_of_net.py"),
        ("run f.onnx --data pictures --out m.npy", "f.onnx.data"),
        ("export f.onnx m.stablehlo", "f.onnx.data"),
    ],
)
def test_nor_through_a_link(command, line, read, link):
    link(read, line.split()[-1])
    before = contents()
    status, _, err = command(line)
    assert (status, len(err.splitlines()), "would overwrite" in err) == (1, 1, True)
    assert contents() == before


@pytest.mark.parametrize("model", ["net:make", "timm/resnet18.a1_in1k"])
@pytest.mark.parametrize("out", ["f.onnx", "float.jqnn", "w.safetensors", "weights", "recipe"])
def test_nor_what_a_factory_or_the_hub_may_read(command, model, out):
    save_file({"w": ROWS}, "w.safetensors")
    if out == "float.jqnn":
        assert command("export f.onnx float.jqnn")[0] == 0
    before = contents()
    status, _, err = command(f"quantize {model} --data rows.npy --out {out}")
    assert (status, len(err.splitlines()), "may read" in err) == (1, 1, True)
    assert contents() == before


@pytest.mark.thorough
def test_earlier_results_are_replaced(command):
    jqnn.save(jqnn.quantize_model(mlp, [2 * ROWS], "w8a8"), "earlier")
    before = Path("earlier").read_bytes()
    assert command("quantize net:make --data rows.npy --out earlier")[0] == 0
    assert Path("earlier").read_bytes() != before
    for _ in range(2):
        assert command("report net:make earlier --data rows.npy --html page")[0] == 0


def test_the_suffix_names_the_format(command):
    shutil.copy("recipe", "m.jqnn")
    line = "quantize net:make --data rows.npy --json --out"
    assert command(f"{line} m.jqnn")[0] == command("export m.jqnn int8.onnx")[0] == 0
    expected = jqnn.load("m.jqnn")(ROWS)

    status, out, _ = command(f"{line} int8.onnx")
    assert (status, json.loads(out)["file_bytes"]) == (0, Path("int8.onnx").stat().st_size)
    np.testing.assert_allclose(in_runtime("int8.onnx", ROWS)[0], expected, atol=1e-5)

    assert command(f"{line} m.StableHLO")[0] == 0
    restored = jax.export.deserialize(bytearray(Path("m.StableHLO").read_bytes()))
    np.testing.assert_array_equal(restored.call(ROWS), expected)

    assert command("run m.jqnn --data rows.npy --out y.NPZ")[0] == 0
    np.testing.assert_array_equal(np.load("y.NPZ")["output"], expected)


@pytest.mark.thorough
def test_an_onnx_file_remembers_how_pictures_are_prepared(command):
    assert command("quantize f.onnx --data pictures --mean 0.5 --std 0.2 --out m.ONNX")[0] == 0
    assert command("run m.ONNX --data pictures --out own.npy")[0] == 0
    assert command("run m.ONNX --data pictures --mean 0.5 --std 0.2 --out given.npy")[0] == 0
    np.testing.assert_array_equal(np.load("own.npy"), np.load("given.npy"))


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"quantize net:make --data rows.npy --out m.{suffix}"
            for suffix in ("ort", "GGML", "npy", "pt", "json", "png")
        ),
        "demo --out m.pt",
        "run f.onnx --data pictures --out y.csv",
        "run f.onnx --data pictures --out y.safetensors",
        "report f.onnx --data pictures --html r.pdf",
    ],
)
def test_other_formats_are_refused(command, line):
    status, _, err = command(line)
    assert (status, len(err.splitlines()), "cannot write. It writes" in err) == (1, 1, True)
    assert not Path(line.split()[-1]).exists()


def test_a_pipe_is_not_replaced(command):
    os.mkfifo("pipe")
    assert "a device or a pipe" in command("run f.onnx --data pictures --out pipe")[2]
    assert Path("pipe").is_fifo()


def test_export_offers_the_quicker_files(command):
    jqnn.save(qmodel := jqnn.quantize_model(mlp, [ROWS], "w8a8"), "m.jqnn")
    choices = {
        "": {},
        "--weight-dtype int8": {"weight_dtype": "int8"},
        "--inexact": {"exact": False},
    }
    found = []
    for option, arguments in choices.items():
        assert command(f"export m.jqnn m.onnx {option}")[0] == 0
        jqnn.interop.to_onnx(qmodel, "own.onnx", **arguments)
        found.append(Path("m.onnx").read_bytes())
        assert found[-1] == Path("own.onnx").read_bytes()
    assert found[0] not in found[1:]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize net:make --data rows.npy --mean 0.5", "are for pictures"),
        ("quantize f.onnx --data x.npy --image-size 4", "are for pictures"),
        ("report net:make --data rows.npy --std 2", "are for pictures"),
        ("run f.onnx --data pictures --mean nan", "must be finite"),
        ("run four.onnx --data rows.npy --batch-size 8", "--batch-size 8 cannot apply"),
        ("report net:make four.onnx --data rows.npy --batch-size 8", "only batches of 4"),
        ("verify four.onnx --data rows.npy --examples 8", "--examples 8 cannot apply"),
        ("verify f.onnx --examples 8", "--examples 8 needs --data"),
        ("verify f.onnx --data pictures --examples 19", "is more than the 18"),
        ("export f.onnx m.jqnn --weight-dtype int8", "--weight-dtype int8 is for ONNX"),
        ("export f.onnx m.stablehlo --inexact", "--inexact is for ONNX"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(command, line, message):
    net = Net()
    net.save("four.onnx", net.Neg(net.input([4, 16])))
    status, out, err = command(line)
    assert (status, out) == (1, "")
    assert message in err
