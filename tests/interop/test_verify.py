import numpy as np
import pytest

import jqnn
from jqnn.interop import onnx_in, verify
from jqnn.interop.onnx_in import interpreter
from jqnn.interop.operators import Operator
from tests.interop.onnx_files import Net


@pytest.fixture
def path(tmp_path):
    net, parameters = Net(), (0.02, np.int8(-3))

    def rounded(x, name):
        return net.DequantizeLinear(net.QuantizeLinear(x, *parameters, name=name), *parameters)

    x = rounded(net.input(["n", 64]), "start")
    x = rounded(net.LeakyRelu(x, alpha=0.3), "leaky")
    x = rounded(net.Abs(x), "size")
    return net.save(tmp_path / "chain.onnx", rounded(net.Sigmoid(x), "end"))


def test_a_faithful_import_is_identical_in_every_layer(path):
    result = verify(path)
    assert result.first_difference is None
    assert list(result.layers)[:4] == ["start:0", "leaky:0", "size:0", "end:0"]
    assert "5 layers compared: all identical" in str(result)


def test_the_first_layer_that_differs_is_named(path, monkeypatch):
    faulty = Operator(lambda x: abs(x) + np.float32(0.04))
    monkeypatch.setattr(interpreter, "OPERATORS", {**onnx_in.OPERATORS, "Abs": faulty})
    result = verify(path, np.full((2, 64), 0.5))
    assert result.first_difference == "size:0"
    assert result.layers["size:0"].max_abs_diff == 2
    assert "The first that differs is size:0: by up to 2, 0% match" in str(result)


def test_a_saved_model_has_no_runtime(path, tmp_path):
    jqnn.save(jqnn.interop.from_onnx(path), tmp_path / "chain.jqnn")
    with pytest.raises(ValueError, match="export it first"):
        verify(tmp_path / "chain.jqnn")
