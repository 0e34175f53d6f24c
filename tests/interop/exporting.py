"""Exporting a model, and seeing what ONNX Runtime makes of the file."""

import collections
import warnings

import jax
import numpy as np
import onnx
import onnxruntime

from jqnn.interop import to_onnx

FLOAT_LAYERS = {"Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


class Exported:
    """A checked file in a session. `kernels` counts the operators of the optimized graph."""

    def __init__(self, qmodel, folder, exact_sums=True, **options):
        self.qmodel, self.path = qmodel, folder / "model.onnx"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            self.result = to_onnx(qmodel, self.path, **options)
        self.warnings = [str(each.message) for each in caught if each.category is UserWarning]
        onnx.checker.check_model(self.path, full_check=True)
        self.file = onnx.load(self.path)
        assert {node.domain for node in self.file.graph.node} == {""}

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 3
        settings.optimized_model_filepath = str(folder / "optimized.onnx")
        # Without VNNI, its default kernels saturate pairs of products.
        settings.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
        # Its default kernel for weight-only layers rounds their input to int8.
        settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        self.session = onnxruntime.InferenceSession(self.path, settings, ["CPUExecutionProvider"])
        optimized = onnx.load(folder / "optimized.onnx", load_external_data=False)
        self.kernels = collections.Counter(node.op_type for node in optimized.graph.node)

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
