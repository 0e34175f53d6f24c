"""Work that an import, or the model that it gives, has no need to do."""

import itertools
import logging

import jax
import numpy as np
import pytest

import jqnn
from jqnn.interop import from_onnx, to_onnx
from jqnn.model.qmodel import parts
from tests.interop.onnx_files import Net, in_runtime

GRID = 0.05, np.int8(-20)


def rounded(net, x, grid=GRID):
    return net.DequantizeLinear(net.QuantizeLinear(x, *grid), *grid)


def layer(net, x, inputs, outputs):
    w = net.DequantizeLinear(net.codes(outputs, inputs, 1, 1), 0.01, np.int8(0))
    return rounded(net, net.Conv(x, w))


def clamped(path, last_grid):
    """As TensorFlow's converter writes a ReLU6 whose channels were rescaled."""
    net = Net()
    x = layer(net, rounded(net, net.input(["n", 4, 6, 6])), 4, 8)
    x = rounded(net, net.Min(x, net.DequantizeLinear(net.codes(1, 8, 1, 1), 0.03, np.int8(-50))))
    x = rounded(net, net.Relu(x), last_grid)
    x = rounded(net, net.Pad(x, np.int64([0, 0, 0, 0, 0, 0, 1, 1])), last_grid)
    return net.save(path, x)


@pytest.mark.parametrize(
    ("last_grid", "marks"), [(GRID, [True]), ((0.04, np.int8(-20)), [True, False])]
)
def test_clamps_between_equal_grids_act_on_the_codes(last_grid, marks, rng, tmp_path):
    path, x = clamped(tmp_path / "in.onnx", last_grid), np.float32(rng.normal(0, 2, (3, 4, 6, 6)))
    qmodel, (expected,) = from_onnx(path), in_runtime(path, x)
    nodes = parts(qmodel)[0].graph.nodes
    assert ["only_clamps" in node.options for node in nodes if node.op == "q.map"] == marks
    assert "q.clip" not in [node.op for node in nodes]
    jqnn.save(qmodel, tmp_path / "saved.jqnn")
    to_onnx(qmodel, tmp_path / "out.onnx")
    for run in (qmodel, jax.jit(qmodel), jqnn.load(tmp_path / "saved.jqnn")):
        np.testing.assert_array_equal(run(x), expected)
    np.testing.assert_array_equal(in_runtime(tmp_path / "out.onnx", x)[0], expected)
    assert np.any(jax.grad(lambda x: qmodel(x).sum())(x))


def test_layers_of_new_widths_are_imported_without_compiling(tmp_path, caplog):
    def chain(widths):
        net = Net()
        x = rounded(net, net.input(["n", widths[0], 4, 4]))
        for inputs, outputs in itertools.pairwise(widths):
            x = layer(net, x, inputs, outputs)
        return net.save(tmp_path / f"{widths[0]}.onnx", x)

    from_onnx(chain([3, 5]))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        from_onnx(chain([7, 11, 13, 17, 19]))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text
