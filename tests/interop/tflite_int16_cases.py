"""Files of what is particular to int16 codes."""

import numpy as np

from tests.interop.tflite_draws import EXAMPLES, case
from tests.interop.tflite_files import Tensor, constant

EVERY_CODE = np.arange(-(2**15), 2**15).astype(np.int16)[None]
INT32 = 2  # as a `quantized_bias_type`


def _layers(f, x, weights, bias, out, **options):
    """Each kind of layer, with 8 outputs. `weights(shape, axis)` draws theirs."""
    window = f.window(padding="SAME", stride_h=1, stride_w=1, **options)
    f.op("FULLY_CONNECTED", [x, weights((8, 2 * x.shape[-1]), 0), bias], out(), **options)
    if weights((8, 1), 0).type == "int16":
        return
    f.op("CONV_2D", [x, weights((8, 3, 3, x.shape[-1]), 0), bias], out(), **window)
    inputs = [[1, *x.shape[1:3], 8], weights((8, 3, 3, x.shape[-1]), 0), x, bias]
    f.op("TRANSPOSE_CONV", inputs, out(), **window)
    if bias.type == "int64" and x.shape[-1] == 8:
        inputs = [x, weights((1, 3, 3, 8), 3), bias]
        f.op("DEPTHWISE_CONV_2D", inputs, out(), **window, depth_multiplier=1)


@case("int16")
def sums_past_int32(f):
    """Inputs and weights of one sign, and biases of every length whose low bits all count."""
    x = f.x(4, 4, 400)
    f.feeds[-1][:2] = f.rng.choice([32767, 32766, 32000], (2, 4, 4, 400))
    f.feeds[-1][1] ^= -1

    def large(shape, axis):
        return constant(np.int8(f.rng.integers(100, 128, shape)), f.scale(2**-19, 8), 0, axis)

    bias = constant(f.rng.integers(-(2**33), 2**33, 8), 1.0)
    _layers(f, x, large, bias, lambda: f.out(degree=2), fused_activation_function="NONE")

    # Each bias lies a few units from a tie, so the small sums cross it.
    x, powers = f.input(np.int16(f.rng.integers(-3, 4, (EXAMPLES, 4, 4, 8))), 2.0**-9), np.arange(8)
    scales, ties = 2.0 ** -(17 + 2 * powers), 2 * f.rng.integers(-(2**15), 2**15, 8) + 1

    def small(shape, axis):
        return constant(np.int8(f.rng.integers(-2, 3, shape)), scales, 0, axis)

    bias = constant((ties << 16 + 2 * powers) + f.rng.integers(-9, 10, 8), 1.0)
    _layers(f, x, small, bias, x.like, fused_activation_function="NONE")


@case("int16")
def other_accumulators(f):
    x = f.x(5, 6, 8)

    def weights(type):
        def draw(shape, axis):
            if type == "int16":
                return constant(f.values(shape), f.scale(1e-5))
            return constant(np.int8(f.rng.integers(-3, 4, shape)), f.scale(0.1, 8), 0, axis)

        return draw

    def bias(type):
        return constant(f.rng.integers(-70_000, 70_000, 8).astype(type), 1e-12)

    def out():
        return f.out(degree=2)

    _layers(f, x, weights("int8"), bias("int32"), out, quantized_bias_type=INT32)
    _layers(f, x, weights("int8"), bias("int32"), out, quantized_bias_type=0)
    for type, asked in [("int32", 0), ("int32", INT32), ("int64", 0)]:
        _layers(f, x, weights("int16"), bias(type), out, quantized_bias_type=asked)
    for asked in (0, INT32):
        inputs = [[1, 5, 6, 8], weights("int8")((8, 2, 2, 8), 0), x]
        window = f.window(padding="SAME", stride_h=1, stride_w=1, quantized_bias_type=asked)
        f.op("TRANSPOSE_CONV", inputs, out(), **window)
    w = constant(f.values((8, 9), "int8"), f.scale(0.002))
    f.op("BATCH_MATMUL", [x, w], out(), adj_x=False)


@case("int16")
def far_multipliers(f):
    """From those that the runtime takes for 0 to those above 1, and sums that wrap in int32."""
    scales = np.float32([0, 1e-12, 3e-9, 1e-5, 0.9999999, 1, 7.3, 100]) * f.scale(1.0)
    x = f.input(np.int16(f.rng.integers(-9, 10, (EXAMPLES, 4, 4, 8))), 2.0**-9)
    sizes = np.minimum(2e4 / np.maximum(scales, 1e-30), 2.0**46)
    bias = constant(np.int64(f.rng.uniform(-1, 1, 8) * sizes), 1.0)

    def weights(shape, axis):
        return constant(np.int8(f.rng.integers(-3, 4, shape)), scales, 0, axis)

    _layers(f, x, weights, bias, x.like, fused_activation_function="NONE")
    x = f.input(np.int16(f.rng.integers(20_000, 2**15, (EXAMPLES, 3, 4, 400))), f.scale(1e-4))

    def large(shape, axis):
        return constant(np.int8(f.rng.integers(100, 128, shape)), f.scale(2**-18, 8), 0, axis)

    _layers(f, x, large, constant(np.int32(range(8)), 1.0), x.like, quantized_bias_type=INT32)
    a, b = f.x(500), f.x(500, like=f.parameters(1e-4))
    for name, near in [("ADD", 1e-3), ("SUB", 9.0)]:
        f.op(name, [a, b], f.out(near), pot_scale_int16=False)


@case("int16")
def powers_of_two(f):
    """ADD and SUB have a kernel of their own for these, unless the file turns it off."""
    a, b = (f.x(900, like=Tensor("int16", 2.0**power)) for power in (-11, -13))
    for name, operands, is_on in [
        ("ADD", [a, b], True),
        ("ADD", [b, a], False),
        ("SUB", [b, a], True),
        ("SUB", [a, a], True),
    ]:
        f.op(name, operands, a.like(), pot_scale_int16=is_on, **f.fused())


@case("int16")
def tabulated_functions(f):
    x, q15 = f.input(EVERY_CODE, f.scale(f.pick(1e-4, 3e-4, 1e-3))), Tensor("int16", 2.0**-15)
    for name in ("RELU", "RELU6", "ABS"):
        f.op(name, [x], f.out())
    f.op("LEAKY_RELU", [x], f.out(), alpha=f.pick(0.1, 0.25))
    for approximate in (False, True):
        f.op("GELU", [x], f.out(0.02), approximate=approximate)
    for source in (x, f.input(EVERY_CODE, f.pick(8, 16) / 32767)):
        f.op("LOGISTIC", [source], q15.like())
        f.op("TANH", [source], Tensor("int16", 1 / f.pick(32767, 32768)))
    for name in ("EXP", "LOG"):
        f.op(name, [x], f.out())
    positive = f.input(EVERY_CODE[:, 2**15 :], x.scale)
    for name in ("SQRT", "RSQRT"):
        f.op(name, [positive], f.out(0.02))


@case("int16")
def softmaxes(f):
    for length, near in [(7, 0.05), (300, 0.01), (2, 0.5)]:
        x = f.x(2000 // length, length, like=f.parameters(near))
        f.op("SOFTMAX", [x], Tensor("int16", 2.0**-15), beta=f.pick(1.0, 0.3))
    x = f.input(f.values((EXAMPLES, 90, 7), "int8"), f.scale(0.05), 3)
    f.op("SOFTMAX", [x], Tensor("int16", 2.0**-16, -(2**15)), beta=1.0)


@case("int16")
def wide_conversions(f):
    x = f.input(EVERY_CODE, f.scale(2e-4))
    f.op("DEQUANTIZE", [x], "float32")
    f.op("QUANTIZE", [x], f.out())
    narrow = f.op("QUANTIZE", [x], Tensor("int8", f.out().scale * 256, 7))
    f.op("QUANTIZE", [narrow], f.out())
    f.op("QUANTIZE", [f.op("QUANTIZE", [x], Tensor("int32", f.out().scale / 64))], f.out())
    out = f.out()
    f.op("QUANTIZE", [f.input(np.float32(np.arange(-70_000, 70_000)[None] / 2) * out.scale)], out)
    f.op(
        "MUL", [x, f.fixed(1, 2**16)], Tensor("int8", f.out(degree=2).scale * 2**10, 7), **f.fused()
    )
    f.op("CONCATENATION", [x, f.fixed(1, 9)], axis=-1)
    picture = f.input(f.values((1, 250, 200, 2)), f.scale(2e-4))
    f.op("MEAN", [picture, [1, 2]], f.out(0.001), keep_dims=False)
