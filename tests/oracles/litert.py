"""Each case as a model of one operator, run by LiteRT's reference kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.oracles.cases import P, Q


def run(case):
    return globals()[f"_{case.op}"](*case.inputs, case.out, **case.options)


def _make(cls, **fields):
    made = getattr(schema, f"{cls}T")()
    vars(made).update(fields)
    return made


def operator(op, tensors, constants, out, options=None, **fields):
    buffers, described = [_make("Buffer")], []

    def describe(x, is_constant):
        array, p = x if isinstance(x, Q) else (np.asarray(x), None)
        buffers.append(
            _make("Buffer", data=np.frombuffer(array.tobytes(), "u1") if is_constant else None)
        )
        quantization = p and _make(
            "QuantizationParameters",
            scale=p.scale.ravel().tolist(),
            zeroPoint=p.zero_point.ravel().tolist(),
            quantizedDimension=p.axis or 0,
        )
        dtype = getattr(schema.TensorType, array.dtype.name.upper())
        described.append(
            _make(
                "Tensor",
                shape=list(array.shape),
                type=dtype,
                buffer=len(buffers) - 1,
                quantization=quantization,
            )
        )
        return len(described) - 1

    inputs = [describe(x, False) for x in tensors]
    fixed = [describe(x, True) for x in constants]
    outputs = [describe(Q(np.zeros(1, out.zero_point.dtype), out), False)]
    call = _make("Operator", inputs=inputs + fixed, outputs=outputs)
    if options:
        call.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        call.builtinOptions = _make(options, **fields)
    code = getattr(schema.BuiltinOperator, op)
    model = _make(
        "Model",
        version=3,
        operatorCodes=[
            _make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        ],
        subgraphs=[
            _make("SubGraph", tensors=described, inputs=inputs, outputs=outputs, operators=[call])
        ],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    for index, x in zip(inputs, tensors, strict=True):
        interpreter.set_tensor(index, x.codes if isinstance(x, Q) else x)
    interpreter.invoke()
    return interpreter.get_tensor(outputs[0])


def _weights(x, w, bias, codes, axis):
    step = x.p.scale * w.p.scale
    steps = np.zeros(w.codes.shape[-1]) if bias is None else bias / step
    whole = np.trunc(steps + np.copysign(0.5, steps)).astype(np.int32)
    kernel = Q(codes, w.p._replace(axis=None if w.p.axis is None else axis))
    return kernel, Q(whole, P(step, np.zeros(step.shape, np.int32)))


def _fused(activation):
    return {
        "fusedActivationFunction": getattr(
            schema.ActivationFunctionType, (activation or "none").upper()
        )
    }


def _window(strides, padding):
    kind = schema.Padding.SAME if padding else schema.Padding.VALID
    return {"strideW": strides, "strideH": strides, "padding": kind}


def _quantize(x, out):
    return operator("QUANTIZE", [x], [], out)


_requantize = _quantize


def _linear(x, w, bias, out, activation=None):
    weights = _weights(x, w, bias, w.codes.T, 0)
    return operator(
        "FULLY_CONNECTED", [x], weights, out, "FullyConnectedOptions", **_fused(activation)
    )


def _conv(x, w, bias, out, strides=1, padding=0, groups=1, activation=None):
    fields = _window(strides, padding) | _fused(activation)
    if groups == x.codes.shape[-1]:
        weights = _weights(x, w, bias, w.codes.transpose(2, 0, 1, 3), 3)
        return operator(
            "DEPTHWISE_CONV_2D",
            [x],
            weights,
            out,
            "DepthwiseConv2DOptions",
            depthMultiplier=1,
            **fields,
        )
    weights = _weights(x, w, bias, w.codes.transpose(3, 0, 1, 2), 0)
    return operator("CONV_2D", [x], weights, out, "Conv2DOptions", **fields)


def _add(a, b, out, activation=None):
    return operator("ADD", [a, b], [], out, "AddOptions", **_fused(activation))


def _subtract(a, b, out):
    return operator("SUB", [a, b], [], out, "SubOptions")


def _multiply(a, b, out):
    return operator("MUL", [a, b], [], out, "MulOptions")


def _concatenate(parts, out, axis):
    """Its int8 kernel needs equal parameters, so the converter requantizes each part."""
    alike = [Q(_requantize(part, out), out) for part in parts]
    return operator("CONCATENATION", alike, [], out, "ConcatenationOptions", axis=axis)


def _leaky_relu(q, out, negative_slope):
    return operator("LEAKY_RELU", [q], [], out, "LeakyReluOptions", alpha=negative_slope)


def _unary(op, options=None, **fields):
    return lambda q, out: operator(op, [q], [], out, options, **fields)


_relu, _elu, _sigmoid, _tanh = map(_unary, ("RELU", "ELU", "LOGISTIC", "TANH"))
_hardswish, _gelu = _unary("HARD_SWISH"), _unary("GELU", "GeluOptions")
_softmax = _unary("SOFTMAX", "SoftmaxOptions", beta=1.0)


def _avg_pool(q, out, window, strides, padding, count_include_pad):
    fields = _window(strides, padding) | {"filterWidth": window, "filterHeight": window}
    return operator("AVERAGE_POOL_2D", [q], [], out, "Pool2DOptions", **fields)


def _global_avg_pool(q, out, keepdims):
    fields = _window(1, 0) | {"filterHeight": q.codes.shape[1], "filterWidth": q.codes.shape[2]}
    return operator("AVERAGE_POOL_2D", [q], [], out, "Pool2DOptions", **fields)


def _mean(q, out, axis, keepdims):
    return operator("MEAN", [q], [np.int32(axis)], out, "ReducerOptions", keepDims=keepdims)


def _resize(q, out, size, method):
    sizes = np.int32([size, size])
    return operator(
        "RESIZE_BILINEAR", [q], [sizes], out, "ResizeBilinearOptions", halfPixelCenters=True
    )
