"""Without its extra, a function names that extra."""

import pydoc
import sys

import pytest

import jqnn
from jqnn import interop
from jqnn.interop.building import build
from tests.models import normal


@pytest.fixture
def qmodel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qmodel = build(abs, (normal(0, 2, 4),), metadata={})
    interop.to_onnx(qmodel, "model.onnx")
    interop.to_tflite(qmodel, "model.tflite")
    return qmodel


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [
        ("onnx", "onnx", lambda qmodel: interop.to_onnx(qmodel, "other.onnx")),
        ("onnx", "onnx", lambda _: interop.from_onnx("model.onnx")),
        ("onnx", "onnx", lambda _: interop.verify("model.onnx")),
        ("onnxruntime", "onnx", lambda _: interop.verify("model.onnx")),
        ("tflite", "tflite", lambda qmodel: interop.to_tflite(qmodel, "other.tflite")),
        ("tflite", "tflite", lambda _: interop.from_tflite("model.tflite")),
        ("ai_edge_litert.interpreter", "litert", lambda _: interop.verify("model.tflite")),
        ("flatbuffers", "stablehlo", lambda qmodel: interop.to_stablehlo(qmodel, "model.hlo")),
        ("gguf", "gguf", lambda qmodel: interop.to_gguf(qmodel, "model.gguf")),
        ("torch", "torch", lambda _: interop.from_torch(None)),
        ("torch", "torch", lambda _: interop.tensor_from_torch(None)),
        ("torch", "torch", lambda _: interop.tensor_to_torch(None)),
    ],
)
def test_a_missing_package_names_its_extra(module, name, call, qmodel, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"from the extra '{name}'"):
        call(qmodel)


def test_help_works_without_the_extras(monkeypatch):
    for module in ("onnx", "tflite", "gguf"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "to_stablehlo(" in pydoc.render_doc(jqnn.interop, renderer=pydoc.plaintext)
