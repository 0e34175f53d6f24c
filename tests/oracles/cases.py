"""Calls of ops whose results lie on and beside rounding ties, where runtimes differ.

Scales are short decimals whose ratios are simple fractions. Many exact results are then ties,
and the last bit of each float32 step decides the code.
"""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

import jqnn


class P(NamedTuple):
    """Quantization parameters, free of jqnn."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None


class Q(NamedTuple):
    codes: np.ndarray
    p: P


@dataclasses.dataclass
class Case:
    name: str
    numerics: str
    op: str
    inputs: tuple
    out: P | None
    options: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return f"{self.numerics}-{self.op}-{self.name}"

    def arguments(self):
        return [_to_jqnn(x) for x in (*self.inputs, self.out)]

    def run(self, *arguments):
        *inputs, out = arguments
        if self.op == "quantize":
            return jqnn.quantize(*inputs, out, numerics=self.numerics).values
        op = getattr(jqnn.ops, self.op)
        return op(*inputs, out_qparams=out, numerics=self.numerics, **self.options).values


def _to_jqnn(x):
    if isinstance(x, Q):
        return jqnn.QTensor(x.codes, _to_jqnn(x.p))
    if isinstance(x, P):
        return jqnn.QParams(x.scale, x.zero_point, x.zero_point.dtype, axis=x.axis)
    return x


def params(scale, zero_point, dtype, axis=None):
    scale = np.asarray(scale, np.float32)
    return P(scale, np.broadcast_to(zero_point, scale.shape).astype(dtype), axis)


def middle(dtype):
    return 128 if np.dtype(dtype) == np.uint8 else 0


def stream(*key):
    """NumPy's frozen generator: stored results need the same inputs for good."""
    return np.random.RandomState(zlib.crc32(repr(key).encode()))


def tensor(random, shape, p, reach=127):
    steps = random.randint(-reach, reach + 1, shape)
    return Q((middle(p.zero_point.dtype) + steps).astype(p.zero_point.dtype), p)


def every_code(p):
    info = np.iinfo(p.zero_point.dtype)
    return Q(np.arange(info.min, info.max + 1).astype(info.dtype), p)


def quantize_cases(numerics, dtype):
    for scale in (0.1, 0.3, 0.007):
        ties = (np.arange(-128, 128) + 0.5).astype(np.float32) * np.float32(scale)
        x = np.stack([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
        out = params(scale, middle(dtype) + 3, dtype)
        yield Case(f"{dtype}-{scale}", numerics, "quantize", (x,), out)


def layer(key, x_shape, w_shape, dtype, per_channel, weight_zero=0):
    """Codes of 7 bits, so that CPUs without VNNI do not saturate."""
    random, features = stream(*key), w_shape[-1]
    x = tensor(random, x_shape, params(0.1, middle(dtype) - 2, dtype), 12)
    scales = 0.3 * (1 + np.arange(features) % 3) if per_channel else 0.3
    w = tensor(
        random, w_shape, params(scales, weight_zero, "int8", -1 if per_channel else None), 12
    )
    bias = (random.randint(-300, 300, features) * (x.p.scale * w.p.scale)).astype(np.float32)
    return (x, w, bias), params(0.36, middle(dtype) + 5, dtype)


def layer_cases(numerics, dtype):
    shapes = {
        "linear": ("linear", (48, 16), (16, 32), {}),
        "1d": ("conv", (2, 40, 4), (3, 4, 16), {"padding": 1}),
        "2d": ("conv", (2, 11, 11, 3), (3, 3, 3, 24), {"padding": 1, "strides": 2}),
        "groups": ("conv", (1, 9, 9, 8), (3, 3, 4, 16), {"groups": 2}),
        "depthwise": ("conv", (1, 9, 9, 16), (3, 3, 1, 16), {"groups": 16, "padding": 1}),
        "3d": ("conv", (1, 5, 5, 5, 2), (3, 3, 3, 2, 16), {"padding": 1}),
    }
    for name, (op, x_shape, w_shape, options) in shapes.items():
        for per_channel in (False, True):
            label = f"{name}-{dtype}-{'channel' if per_channel else 'tensor'}"
            inputs, out = layer((label,), x_shape, w_shape, dtype, per_channel)
            yield Case(label, numerics, op, inputs, out, options)


def add_cases(numerics, dtype):
    for scales in ((0.1, 0.3, 0.2), (0.07, 0.21, 0.42), (0.0003, 0.9, 0.6)):
        a, b, out = (
            params(s, middle(dtype) + z, dtype) for s, z in zip(scales, (3, -8, 5), strict=True)
        )
        random = stream(scales)
        inputs = tensor(random, (2048,), a), tensor(random, (2048,), b)
        yield Case(f"{dtype}-{scales[0]}", numerics, "add", inputs, out)


def leaky_relu_cases(numerics, dtype):
    q = every_code(params(0.3, middle(dtype) + 9, dtype))
    for slope, scale in ((0.01, 0.006), (0.1, 0.06), (0.1, 0.2), (2.0, 1.2)):
        out = params(scale, middle(dtype) - 3, dtype)
        options = {"negative_slope": slope}
        yield Case(f"{dtype}-{slope}-{scale}", numerics, "leaky_relu", (q,), out, options)


def onnx_pool_cases(dtype):
    p, out = params(0.3, middle(dtype) + 3, dtype), params(0.1, middle(dtype) - 5, dtype)
    q = tensor(stream("pool"), (2, 12, 12, 8), p, 40)
    for window, padding, counted in ((2, 0, True), (3, 1, True), (3, 1, False), (10, 0, True)):
        options = {"window": window, "strides": 1, "padding": padding, "count_include_pad": counted}
        yield Case(f"{dtype}-{window}-{counted}", "onnx", "avg_pool", (q,), out, options)
    q = tensor(stream("mean"), (16, 2, 3, 64), p, 40)
    yield Case(dtype, "onnx", "mean", (q,), out, {"axis": (1, 2), "keepdims": True})


def all_cases():
    for dtype in ("int8", "uint8"):
        for family in (quantize_cases, layer_cases, add_cases, leaky_relu_cases):
            yield from family("onnx", dtype)
        yield from onnx_pool_cases(dtype)
