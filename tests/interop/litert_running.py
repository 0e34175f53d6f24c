"""Writing a model as a TFLite file, and running that in LiteRT."""

import jax
import numpy as np
import pytest
import tflite

import jqnn


class Written:
    def __init__(self, qmodel, folder, **options):
        self.qmodel, self.path = qmodel, folder / "model.tflite"
        self.result = jqnn.interop.to_tflite(qmodel, self.path, **options)
        self.root = tflite.Model.GetRootAs(self.path.read_bytes(), 0)

    @property
    def operators(self):
        graph, code = self.root.Subgraphs(0), self.root.OperatorCodes
        steps = map(graph.Operators, range(graph.OperatorsLength()))
        return [tflite.opcode2name(code(step.OpcodeIndex()).BuiltinCode()) for step in steps]

    def interpreter(self, kernels="BUILTIN_REF"):
        litert = pytest.importorskip("ai_edge_litert.interpreter")
        resolver = litert.OpResolverType[kernels]
        return litert.Interpreter(str(self.path), experimental_op_resolver_type=resolver)

    def run(self, *args, kernels="BUILTIN_REF"):
        interpreter, feeds = self.interpreter(kernels), jax.tree.leaves(args)
        inputs = [each["index"] for each in interpreter.get_input_details()]
        for index, x in zip(inputs, feeds, strict=True):
            interpreter.resize_tensor_input(index, x.shape, strict=True)
        interpreter.allocate_tensors()
        for index, x in zip(inputs, feeds, strict=True):
            interpreter.set_tensor(index, np.asarray(x))
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    def pairs(self, *args, **options):
        return zip(self.run(*args, **options), jax.tree.leaves(self.qmodel(*args)), strict=True)

    def assert_identical(self, *args):
        """In the reference kernels and imported again. The default delegate rounds otherwise."""
        expected = jax.tree.leaves(self.qmodel(*args))
        imported = jax.tree.leaves(jqnn.interop.from_tflite(self.path)(*jax.tree.leaves(args)))
        for found in (self.run(*args), imported):
            for y, wanted in zip(found, expected, strict=True):
                np.testing.assert_array_equal(y, wanted, strict=True)
        for y, wanted in zip(self.run(*args, kernels="AUTO"), expected, strict=True):
            assert y.dtype.kind != "f" or jqnn.compare(wanted, y).sqnr_db > 20

    def assert_close(self, *args):
        for index, (y, wanted) in enumerate(self.pairs(*args)):
            tolerance = {"rtol": 2e-5, "atol": 2e-5, "err_msg": f"output {index}"}
            np.testing.assert_allclose(y, wanted, **tolerance, strict=True)
