"""Small ONNX files, written by hand and quantized by ONNX Runtime's own tools."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from jqnn.interop.onnx_in.runtime import exact_session


class Net:
    """`net.Relu(x)` adds a node. An array becomes a weight, and `ms_` marks com.microsoft."""

    def __init__(self, opset=21):
        self.opset, self.nodes, self.weights, self.inputs = opset, [], [], []
        self.rng = np.random.default_rng(0)

    def input(self, shape, dtype="float32"):
        name, kind = f"x{len(self.inputs)}", helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def normal(self, *shape, scale=0.3):
        return self.rng.normal(0, scale, shape).astype("float32")

    def codes(self, *shape, dtype="int8"):
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)

    def _name(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.float32(value) if type(value) is float else np.asarray(value)
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op):
        def add(*inputs, results=1, name=None, **attributes):
            kind, domain = op.removeprefix("ms_"), "com.microsoft" * op.startswith("ms_")
            name = name or f"{kind}_{len(self.nodes)}"
            outputs = [f"{name}:{index}" for index in range(results)]
            names = list(map(self._name, inputs))
            self.nodes.append(
                helper.make_node(kind, names, outputs, name, domain=domain, **attributes)
            )
            return outputs[0] if results == 1 else outputs

        return add

    def save(self, path, *outputs, **options):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path, **options)
        return path


def in_runtime(path, *arrays):
    session = exact_session(str(path))
    return session.run(None, dict(zip((x.name for x in session.get_inputs()), arrays, strict=True)))


def cnn(path, shape=("n", 3, 16, 16), **options):
    net = Net()
    x = net.Conv(net.input(shape), net.normal(8, 3, 3, 3), net.normal(8), pads=[1] * 4, name="stem")
    x = net.MaxPool(net.Relu(x), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    y = net.Conv(
        x, net.normal(8, 1, 3, 3), net.normal(8), group=8, auto_pad="SAME_UPPER", name="dw"
    )
    y = net.Add(x, net.LeakyRelu(y, alpha=0.1))
    y = net.Concat(net.Mul(y, net.Sigmoid(y)), x, axis=1)
    y = net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2])
    y = net.Flatten(net.GlobalAveragePool(y))
    return net.save(
        path, net.Gemm(y, net.normal(5, 16), net.normal(5), transB=1, name="fc"), **options
    )


def encoder(path):
    """As PyTorch exports one: each reshape computes its shape, and positions are sliced."""
    net = Net(opset=14)
    ids, mask = net.input(["batch", "length"], "int64"), net.input(["batch", "length"], "int64")
    batch, length = (net.Unsqueeze(net.Gather(net.Shape(ids), i), [0]) for i in (0, 1))
    positions = net.Slice(np.arange(24)[None], [0], length, [1])
    x = net.Add(net.Gather(net.normal(50, 16), ids), net.Gather(net.normal(24, 16), positions))

    def heads(order):
        y = net.Add(net.normal(16), net.MatMul(x, net.normal(16, 16)))
        return net.Transpose(
            net.Reshape(y, net.Concat(batch, length, [2], [-1], axis=0)), perm=order
        )

    scores = net.Div(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 8**0.5)
    shape = net.Concat(batch, [-1], length, length, axis=0)
    shape = net.Where(
        net.Equal(shape, -1),
        net.ConstantOfShape(net.Shape(shape), value=numpy_helper.from_array(np.array([1]))),
        shape,
    )
    hidden = net.Equal(net.Expand(net.Unsqueeze(mask, [1, 2]), shape), 0)
    y = net.MatMul(net.Softmax(net.Where(hidden, -1e9, scores)), heads([0, 2, 1, 3]))
    y = net.Add(x, net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 16]))
    y = net.Sub(y, net.ReduceMean(y, axes=[-1]))
    y = net.Div(y, net.Sqrt(net.Add(net.ReduceMean(net.Pow(y, 2.0), axes=[-1]), 1e-5)))
    steps = net.Cast(net.Range(0, net.Squeeze(length, [0]), 1), to=1)
    return net.save(path, net.Add(net.Erf(y), net.Unsqueeze(steps, [1])))


def quantized_by_runtime(source, path, batches, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x0": batch} for batch in batches)

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(source, path, Reader(), **options)
    return path
