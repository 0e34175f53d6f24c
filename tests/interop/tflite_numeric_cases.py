"""Files of the operators that compute."""

import dataclasses
import itertools

import numpy as np

from tests.interop.tflite_draws import ALL, EXAMPLES, case
from tests.interop.tflite_files import Tensor, constant


@case(*ALL)
def convolutions(f):
    x, dilated = f.x(11, 10, 4), {"dilation_h_factor": 2, "dilation_w_factor": 3}
    f.op("CONV_2D", [x, *f.layer(x, (6, 3, 2, 4), 0)], f.out(degree=2), **f.window(padding="SAME"))
    f.op(
        "CONV_2D", [x, *f.layer(x, (6, 3, 3, 2), 0, False)], f.out(degree=2), **f.window(**dilated)
    )
    options = f.window(depth_multiplier=2, **dilated)
    f.op("DEPTHWISE_CONV_2D", [x, *f.layer(x, (1, 3, 2, 8), 3)], f.out(degree=2), **options)


@case(*ALL)
def transposed_convolutions(f):
    x = f.x(4, 5, 3)
    for padding, kernel, size in [("SAME", (3, 4), (8, 14)), ("VALID", (3, 2), (10, 15))]:
        w, bias = f.layer(x, (4, *kernel, 3), 0)
        inputs = [[1, *size, 4], w, x, *[bias] * (padding == "SAME")]
        f.op(
            "TRANSPOSE_CONV",
            inputs,
            f.out(degree=2),
            **f.window(padding=padding, stride_h=2, stride_w=3),
        )


@case(*ALL)
def dense(f):
    x = f.x(30, 12)
    f.op(
        "FULLY_CONNECTED",
        [x, *f.layer(x, (9, 12), 0)],
        f.out(degree=2),
        keep_num_dims=True,
        **f.fused(),
    )
    f.op("FULLY_CONNECTED", [x, *f.layer(x, (20, 6), 0, False)], f.out(degree=2), **f.fused())
    unbiased = [x, f.layer(x, (5, 12), 0, False)[0], None]
    f.op("FULLY_CONNECTED", unbiased, f.out(degree=2), keep_num_dims=False)


@case("int8", "int16", "float32")
def products(f):
    a, symmetric = f.x(2, 20, 3), dataclasses.replace(f.parameters(), zero_point=0)
    f.op("BATCH_MATMUL", [a, f.x(2, 20, 3)], f.out(1, 2), adj_y=True)
    f.op("BATCH_MATMUL", [a, f.x(1, 20, 4)], f.out(2, 2), adj_x=True)
    f.op("BATCH_MATMUL", [a, f.fixed(3, 9, like=symmetric)], f.out(1, 2), adj_x=False)
    weights = f.op("RESHAPE", [f.x(15, like=symmetric), [5, 3]])
    f.op("FULLY_CONNECTED", [a, weights, None], f.out(1, 2), keep_num_dims=False)


@case("int8")
def four_bit_weights(f):
    x = f.x(5, 5, 3)
    for name, shape, options in [
        ("CONV_2D", (5, 3, 3, 3), f.window()),
        ("FULLY_CONNECTED", (4, 6), {}),
    ]:
        x = x if name == "CONV_2D" else f.x(7, 6)
        w, bias = f.layer(x, shape, 0)
        packed = f.rng.bytes((np.prod(shape) + 1) // 2)
        f.op(
            name,
            [x, dataclasses.replace(w, type="int4", data=packed), bias],
            f.out(0.2, 2),
            **options,
        )


@case("float32")
def compressed_weights(f):
    def weights(*shape, axis=None):
        scale = f.scale(0.01, None if axis is None else shape[axis])
        return constant(f.values(shape, "int8").clip(-127), scale, 0, axis or 0)

    x, bias = f.input(np.float32(f.rng.normal(0.5, 1, (EXAMPLES, 6, 7, 4)))), f.values(4)
    for asymmetric, axis in [(False, None), (True, 0)]:
        options = {"asymmetric_quantize_inputs": asymmetric}
        f.op("FULLY_CONNECTED", [x, weights(4, 28, axis=axis), bias], **options, **f.fused())
        f.op("BATCH_MATMUL", [x, weights(4, 5)], **options)
        f.op("CONV_2D", [x, weights(4, 3, 3, 4, axis=axis), bias], **f.window(padding="SAME"))
    options = f.window(depth_multiplier=1)
    f.op("DEPTHWISE_CONV_2D", [x, weights(1, 3, 3, 4, axis=3), bias], **options)
    options = f.window(padding="SAME", stride_h=2, stride_w=2)
    f.op(
        "TRANSPOSE_CONV",
        [[1, 12, 14, 4], weights(4, 3, 3, 4, axis=0), x, bias],
        "float32",
        **options,
    )
    for stored in (constant(np.float16(f.values((4, 4)))), weights(4, 4, axis=0)):
        w = f.op("DEQUANTIZE", [stored], Tensor("float32", shape=(4, 4)))
        f.op("FULLY_CONNECTED", [x, w, bias])
    rows = f.op("RESHAPE", [f.input(np.int32([[0, 8], [3, 3], [1, 2], [7, 0]])), [2]])
    for table in (weights(9, 5), weights(9, 5, axis=0), f.values((9, 5))):
        f.op("EMBEDDING_LOOKUP", [rows, table], "float32")


@case(*ALL)
def pools(f):
    x = f.x(9, 8, 5)
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", *["L2_POOL_2D"] * (not f.has_codes)):
        f.op(name, [x], **f.window(filter_height=3, filter_width=2, padding="SAME"))
    f.op("AVERAGE_POOL_2D", [x], **f.window(filter_height=9, filter_width=8, padding="VALID"))


@case(*ALL)
def reductions(f):
    x = f.x(4, 3, 50)
    for name, near in [("MEAN", 0.03), ("SUM", 0.2)]:
        f.op(name, [x, [1, 2]], f.out(near), keep_dims=True)
        f.op(name, [x, [-3]], f.out(near), keep_dims=False)
        f.op(name, [x, [1, 2]], keep_dims=f.pick(True, False))
    f.op("REDUCE_MAX", [x, [1, -3]], keep_dims=True)
    f.op("REDUCE_MIN", [x, 2], keep_dims=False)
    if f.type != "int16":
        f.op("ARG_MAX", [x, -1], "int64", output_type=4)
        f.op("ARG_MIN", [x, [3]], "int32", output_type=2)
    f.op("TOPK_V2", [x, 7], [x.like(), Tensor("int32")])


@case("int8", "uint8", "float32")
def normalizations(f):
    def fixed(scale, int8_zero):
        zero_point = int8_zero + 128 * (f.type == "uint8")
        return Tensor(f.type, scale, zero_point) if f.has_codes else None

    x = f.x(60, 7)
    f.feeds[-1][0] = (f.rng.random((60, 7)) < 0.2) + x.zero_point  # norms of 0, 1 and little more
    f.op("SOFTMAX", [x], fixed(1 / 256, -128), beta=f.pick(1.0, 0.5))
    f.op("L2_NORMALIZATION", [x], fixed(1 / 128, 0), fused_activation_function="NONE")
    if not f.has_codes:
        f.op("LOG_SOFTMAX", [x])


@case(*ALL, "int32")
def arithmetic(f):
    a, b = f.x(40, 1, 5), f.x(20, 5)
    for name, out in [("ADD", (0.1, 1)), ("SUB", (0.1, 1)), ("MUL", (0.05, 2))]:
        general = {"pot_scale_int16": False} if name != "MUL" else {}
        f.op(name, [a, b], f.out(*out), **f.fused(), **general)
        f.op(name, [f.fixed(5), a], f.out(*out), **f.fused(), **general)
    divisor = f.x(20, 5)
    f.feeds[-1][f.feeds[-1] == divisor.zero_point] += 1
    f.op(
        "DIV",
        [a, divisor],
        f.out(a.scale / divisor.scale / 300, 0) if f.has_codes else None,
        **f.fused(),
    )
    for name in ("MAXIMUM", "MINIMUM"):
        f.op(name, [a, f.fixed(5, like=a)])
    if f.type not in ("uint8", "int16"):
        f.op("SQUARED_DIFFERENCE", [a, b], f.out(0.2, 2))
    if f.type != "int32":
        for degree in (1, 2):
            x, slopes = f.x(8, 20, 5), f.fixed(20, 5, like=f.parameters(0.01))
            if f.type == "int16":  # the runtime reads these as int8, whatever their type
                slopes = constant(f.values((20, 5), "int8"), slopes.scale * 256)
            f.op("PRELU", [x, slopes], f.out(0.01, degree))


@case(*ALL, "int32")
def comparisons(f):
    a, b = f.x(40, 1, like=f.parameters(0.004)), f.x(1, 40, like=f.parameters(0.004))
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER"):
        f.op(name, [a, b], "bool")
    mask, other = f.op("GREATER_EQUAL", [a, b], "bool"), f.input(f.rng.random((EXAMPLES, 40)) < 0.9)
    f.op("LOGICAL_NOT", [f.op("LOGICAL_AND", [mask, other])])
    f.op("REDUCE_ALL", [f.op("LOGICAL_OR", [mask, other]), [2]], keep_dims=True)
    f.op("REDUCE_ANY", [mask, [2]], keep_dims=False)
    f.op("SELECT_V2", [mask, a, f.fixed(40, like=a)], a.like())
    square = f.op("RESHAPE", [f.x(4, like=a), [2, 2]])
    f.op("SELECT", [np.array([True, False]), square, f.fixed(2, 2, like=a)], a.like())


@case("int8", "uint8", "float32")
def activations(f):
    like = f.parameters(0.03)
    every = np.arange(256).astype(f.type)[None] if f.has_codes else f.values((1, 256))
    x = f.input(every, like.scale, like.zero_point)
    for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"):
        f.op(name, [x], f.out())
    f.op("LEAKY_RELU", [x], f.out(), alpha=f.pick(0.1, 0.25))
    for approximate in (False, True):
        f.op("GELU", [x], f.out(0.02), approximate=approximate)
    shift = 128 * (f.type == "uint8")
    f.op("LOGISTIC", [x], Tensor(f.type, 1 / 256, shift - 128) if f.has_codes else None)
    f.op("TANH", [x], Tensor(f.type, 1 / 128, shift) if f.has_codes else None)
    if f.type == "uint8":
        return
    for name in ("ELU", "EXP", "ABS"):
        f.op(name, [x], f.out())
    positive = f.input(every, like.scale, -128) if f.has_codes else f.input(abs(every) + 1)
    for name in ("SQRT", "RSQRT", "LOG"):
        f.op(name, [positive], f.out(0.02))


@case("int8")
def values_beside_ties(f):
    """Scales that put a bound of a clamp, or entries of a table, within an ulp of a tie."""
    every = np.arange(256).astype(f.type).reshape(1, 16, 16, 1)
    for bound, name in [(6, "RELU6"), (1, "RELU_N1_TO_1")] * 3:
        x = f.input(every, np.float32(bound / (f.rng.integers(20, 120) + 0.5)))
        f.op(name, [x])
        f.op("ADD", [x, x], fused_activation_function=name)
        window = f.window(filter_height=1, filter_width=1, fused_activation_function=name)
        f.op("MAX_POOL_2D", [x], **window)
    x = f.input(every, f.scale(0.03), -128)
    root = np.sqrt(float(x.scale))
    f.op("SQRT", [x], Tensor(f.type, root / 12, -128))
    f.op("RSQRT", [x], Tensor(f.type, 1 / root / 210, -128))
    f.op("ELU", [x], Tensor(f.type, x.scale / 0.75, -128))


@case("float32", "int32")
def plain_functions(f):
    x, y = f.x(6, 5), f.input(abs(f.values((EXAMPLES, 1, 5))) % 3 + 1)
    floats = ("SQUARE", "SIN", "COS", "FLOOR", "CEIL", "ROUND") * (f.type == "float32")
    for name in ("NEG", "SIGN", "ZEROS_LIKE", "ABS", *floats):
        f.op(name, [x])
    for name in ("FLOOR_DIV", "FLOOR_MOD"):
        f.op(name, [x, y])
    f.op("POW", [x, np.array(3, f.type)])
    f.op("ADD_N", [x, f.x(6, 5), x])
    f.op("REDUCE_PROD", [y, [2]], keep_dims=False)
    for exclusive, reverse in itertools.product((False, True), repeat=2):
        f.op("CUMSUM", [x, -2], exclusive=exclusive, reverse=reverse)
    for type in ("float32", "int32", "int64", "int8", "bool"):
        f.op("CAST", [x], type)
    if floats:
        f.op("ATAN2", [x, f.x(6, 5)])


@case("int8", "uint8")
def conversions(f):
    x = f.x(600)
    f.op("DEQUANTIZE", [x], "float32")
    f.op("DEQUANTIZE", [f.op("QUANTIZE", [x], Tensor("int16", f.scale(0.001)))], "float32")
    f.op("QUANTIZE", [x], f.out())
    f.op("QUANTIZE", [x], Tensor("int8" if f.type == "uint8" else "uint8", x.scale, 100))
    out = f.out()
    f.op(
        "QUANTIZE",
        [f.input(np.float32(np.arange(-400, 400)[None].repeat(EXAMPLES, 0) / 2) * out.scale)],
        out,
    )
    other = f.x(500, like=None if f.type == "uint8" else x)
    f.op("CONCATENATION", [x, other], axis=-1)
