"""Exporting a model, and seeing what ONNX Runtime makes of the file."""

import collections
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

from jqnn.interop import to_onnx
from jqnn.interop.building import build

FLOAT_LAYERS = {"Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
INTEGER_LAYER = re.compile("(Q|Quantize|QLinear)(Conv|Gemm|MatMul)|Integer")
CONDITIONS = {
    "t >= 3": lambda b, t: t >= 3,
    "b != 1": lambda b, t: b != 1,
    "t <= 2*b": lambda b, t: t <= 2 * b,
    "b*t >= 6": lambda b, t: b * t >= 6,
    "mod(t, 2) == 0": lambda b, t: t % 2 == 0,
    "floordiv(t, 2) == b - 1": lambda b, t: t // 2 == b - 1,
}


def counting(condition):
    """A model of an input `(b, t)`, whose result depends on those sizes alone."""
    x = np.zeros((3, 4), np.float32)
    return build(lambda x: jnp.arange(x.size), (x,), ("b, t",), [condition], metadata={})


class Exported:
    """A checked file in a default session. `kernels` counts the optimized graph's operators."""

    def __init__(self, qmodel, folder, **options):
        self.qmodel, self.path = qmodel, folder / "model.onnx"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            self.result = to_onnx(qmodel, self.path, **options)
        self.warnings = [str(each.message) for each in caught if each.category is UserWarning]
        onnx.checker.check_model(self.path, full_check=True)
        self.file = onnx.load(self.path)
        assert {node.domain for node in self.file.graph.node} == {""}
        self.session = onnxruntime.InferenceSession(self.path)

    @functools.cached_property
    def optimized(self):
        """The graph that the session runs, as a second one writes it out."""
        settings, file = onnxruntime.SessionOptions(), self.path.with_name("optimized.onnx")
        settings.log_severity_level, settings.optimized_model_filepath = 3, str(file)
        onnxruntime.InferenceSession(self.path, settings)
        return onnx.load(file).graph

    @property
    def kernels(self):
        return collections.Counter(node.op_type for node in self.optimized.node)

    @property
    def saturating(self):
        """The kernels in which a pair of uint8 x int8 products can pass int16, without VNNI."""
        constants = {each.name: each for each in self.optimized.initializer}

        def can_saturate(name):
            if name not in constants or constants[name].data_type != onnx.TensorProto.INT8:
                return False
            weights = onnx.numpy_helper.to_array(constants[name]).astype(int)
            return weights.ndim > 1 and 2 * 255 * abs(weights).max() >= 2**15

        layers = (node for node in self.optimized.node if INTEGER_LAYER.search(node.op_type))
        return [node.op_type for node in layers if any(map(can_saturate, node.input))]

    def __call__(self, *args):
        feeds = zip(self.result.input_names, jax.tree.leaves(args), strict=True)
        return self.session.run(None, {name: np.asarray(x) for name, x in feeds})

    @property
    def float_layer_count(self):
        return sum(self.kernels[op] for op in FLOAT_LAYERS)

    def pairs(self, *args):
        """Each output from ONNX Runtime, with jqnn's."""
        expected = map(np.asarray, jax.tree.leaves(self.qmodel(*args)))
        return list(zip(self(*args), expected, strict=True))

    def assert_identical(self, *args):
        for found, expected in self.pairs(*args):
            np.testing.assert_array_equal(found, expected, strict=True)

    def assert_close(self, *args):
        """Equal but for the order and the last bits of float arithmetic."""
        for found, expected in self.pairs(*args):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)
