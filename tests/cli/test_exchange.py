import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jqnn
from tests.interop.onnx_files import Net, cnn, in_runtime


def pictures():
    return np.stack([Image.open(file) for file in sorted(Path("pictures").iterdir())])


@pytest.mark.thorough
def test_a_float_onnx_file_is_quantized_exported_and_verified(command):
    cnn("float.onnx", ("n", 3, 8, 8))
    status, out, _ = command(
        "quantize float.onnx --data pictures --mean 0.5 --std 0.2,0.25,0.5 --out m.jqnn --json"
    )
    assert (status, json.loads(out)["integer_share"]) == (0, 1)
    assert command("run m.jqnn --data pictures --out y.npy")[0] == 0
    x = ((pictures() / np.float32(255) - 0.5) / np.float32([0.2, 0.25, 0.5])).transpose(0, 3, 1, 2)
    assert jqnn.compare(*in_runtime("float.onnx", x), np.load("y.npy")).sqnr_db > 25

    assert "x0 -> fc:0" in command("export m.jqnn m.onnx")[1]
    np.save("first.npy", x)
    status, out, _ = command("verify m.onnx --data first.npy --strict --json")
    assert (status, json.loads(out)["first_difference"]) == (0, None)
    assert json.loads(command("inspect m.onnx --json")[1])["integer_share"] == 1
    assert "already quantized" in command("quantize m.onnx --data pictures")[2]


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", 128)])
def test_pictures_reach_an_integer_input_as_pixels(command, dtype, shift):
    net = Net()
    net.save("same.onnx", net.Identity(net.input([1, 8, 8, 3], dtype)))
    assert command("run same.onnx --data pictures --out y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), pictures().astype(int) - shift)
    assert "are for floats" in command("run same.onnx --data pictures --mean 0.5")[2]


def test_arrays_named_as_the_inputs_go_to_them(command):
    net = Net()
    net.save("less.onnx", net.Sub(net.input(["n"]), net.input(["n"])))
    np.savez("both.npz", x1=[1.0], x0=[10.0])
    assert command("run less.onnx --data both.npz --out y.npy")[0] == 0
    assert np.load("y.npy").tolist() == [9]


def test_export_to_the_other_formats(command):
    net = Net()
    net.save("neg.onnx", net.Neg(net.input(["n", 2])))
    assert json.loads(command("export neg.onnx --out m.stablehlo --json")[1])["bytes"] > 0
    assert command("export neg.onnx m.jqnn")[0] == 0
    restored = jax.export.deserialize(bytearray(Path("m.stablehlo").read_bytes()))
    x = np.ones((3, 2), "float32")
    assert restored.call(x).tolist() == jqnn.load("m.jqnn")(x).tolist() == (-x).tolist()


@pytest.mark.thorough
def test_a_tflite_file_gets_its_recipe_and_remembers_the_preprocessing(command):
    cnn("float.onnx", ("n", 3, 8, 8))
    line = "quantize float.onnx --data pictures --mean 0.5 --std 0.2"
    assert json.loads(command(f"{line} --out m.tflite --json")[1])["recipe"] == "litert"
    assert command(f"{line} --recipe litert --out m.jqnn")[0] == 0
    for name in ("tflite", "jqnn"):
        assert command(f"run m.{name} --data pictures --out {name}.npy")[0] == 0
    np.testing.assert_array_equal(np.load("tflite.npy"), np.load("jqnn.npy"))

    out = command("export m.jqnn int8.tflite --input-dtype int8 --size n=1")[1]
    assert "LiteRT will run all of it on integers" in out
    codes = jqnn.interop.from_tflite("int8.tflite")
    assert "scale" in codes.metadata["inputs"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export a.onnx", "name the file to write once"),
        ("export a.onnx b.pt", "'.pt' is not one of '.onnx'"),
        ("export a.onnx b.onnx --input-dtype int8", "is for TFLite files"),
        ("export a.onnx b.tflite --inexact", "is for ONNX files"),
        ("export a.onnx b.tflite --size batch", "--size 'batch' must be a name and a number"),
        ("export a.onnx b.tflite --size batsh=1", "'batsh'"),
        ("export a.onnx b.gguf", "zoo.quantize"),
        ("export a.onnx folder --compressed-tensors", "zoo.quantize"),
        ("export a.onnx a.onnx", "would overwrite the input"),
        ("inspect pointer.tflite", "Git LFS pointer"),
        ("inspect pointer.jqnn", "Git LFS pointer"),
        ("verify pointer.onnx", "Git LFS pointer"),
        ("verify a.onnx --mean 1", "need --data"),
        ("quantize missing.onnx --data x.npy", "'missing.onnx' does not exist"),
        ("quantize a.onnx --data pictures --out a.onnx", "would overwrite the input"),
        ("run a.onnx --data pictures --std one", "--std 'one' must be numbers"),
    ],
)
def test_mistakes_get_one_line(command, line, message):
    cnn("a.onnx")
    for suffix in ("onnx", "tflite", "jqnn"):
        Path(f"pointer.{suffix}").write_text("version https://git-lfs.github.com/spec/v1\n")
    status, out, err = command(line)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err


def test_a_missing_package_names_its_extra(command, monkeypatch):
    cnn("a.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "from the extra 'onnx'" in command("inspect a.onnx")[2]
