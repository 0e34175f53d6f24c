"""Calls of ops whose results lie on and beside rounding ties, where runtimes differ.

Scales are short decimals whose ratios are simple fractions. Many exact results are then ties,
and the last bit of each float32 step decides the code.
"""

import dataclasses
import itertools
import zlib
from typing import NamedTuple

import numpy as np

import jqnn

RUNTIMES = ("onnx", "torch-x86", "torch-fbgemm", "torch-qnnpack", "litert")
_OWN_KERNELS = {
    "torch-x86": ("linear", "conv"),
    "torch-qnnpack": (
        *("linear", "conv", "conv_transpose", "add", "hardswish", "sigmoid", "tanh"),
        *("avg_pool", "global_avg_pool", "mean"),
    ),
}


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

    @property
    def is_exact(self):
        """Whether jqnn reproduces the kernel. The others sum floats in an order of their own."""
        if self.op == "mean":
            return self.numerics in ("onnx", "litert")
        if self.op == "softmax":
            return self.numerics == "litert"
        return self.op not in ("resize", "layer_norm")

    def arguments(self):
        return [_to_jqnn(x) for x in (*self.inputs, self.out)]

    def run(self, *arguments):
        *inputs, out = arguments
        if self.op in ("quantize", "requantize"):
            return getattr(jqnn, self.op)(*inputs, out, numerics=self.numerics).values
        op = getattr(jqnn.ops, self.op)
        return op(*inputs, out_qparams=out, numerics=self.numerics, **self.options).values


def _to_jqnn(x):
    if isinstance(x, Q):
        return jqnn.QTensor(x.codes, _to_jqnn(x.p))
    if isinstance(x, list):
        return list(map(_to_jqnn, x))
    if isinstance(x, P):
        return jqnn.QParams(x.scale, x.zero_point, x.zero_point.dtype, axis=x.axis)
    return x


def params(scale, zero_point, dtype, axis=None):
    scale = np.asarray(scale, np.float32)
    return P(scale, np.broadcast_to(zero_point, scale.shape).astype(dtype), axis)


class Maker:
    """The cases of one runtime and type. Each `draw` gives other scales and codes."""

    def __init__(self, numerics, dtype, draw):
        self.numerics, self.dtype, self.draw = numerics, dtype, draw
        self.is_torch, self.is_litert = numerics.startswith("torch"), numerics == "litert"
        self.middle = 128 if dtype == "uint8" else 0

    def cases(self):
        for family in (self.conversions, self.layers, self.pairs, self.functions, self.windows):
            # NumPy's frozen generator: stored results need the same inputs for good.
            key = repr((family.__name__, self.dtype, self.draw))
            self.random = np.random.RandomState(zlib.crc32(key.encode()))
            for op, name, inputs, out, options in family():
                yield Case(f"{self.dtype}-{name}", self.numerics, op, inputs, out, options)

    def unit(self):
        return self.random.choice([3, 7, 9, 11, 13, 17, 19, 23]) / 1000

    def grid(self, scale):
        return params(scale, self.middle + self.random.randint(-9, 10), self.dtype)

    def tensor(self, shape, p, reach=127):
        middle = 128 if p.zero_point.dtype == np.uint8 else 0
        steps = self.random.randint(-reach, reach + 1, shape)
        return Q((middle + steps).astype(p.zero_point.dtype), p)

    def every_code(self, p):
        return Q((np.arange(-128, 128) + self.middle).astype(self.dtype), p)

    def conversions(self):
        scales = np.float32([10 * self.unit(), self.unit(), 100 * self.unit()])
        ties = (np.arange(-128, 128, dtype=np.float32) + 0.5) * scales[:, None]
        x = np.hstack([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
        yield "quantize", "tensor", (x[0],), self.grid(scales[0]), {}
        if not self.is_litert:
            yield (
                "quantize",
                "axis",
                (x,),
                params(scales, self.middle + np.array([3, -4, 7]), self.dtype, 0),
                {},
            )
        unit = self.unit()
        yield (
            "requantize",
            "codes",
            (self.every_code(self.grid(3 * unit)),),
            self.grid(2 * unit),
            {},
        )

    def layer(self, x_shape, w_shape, per_channel):
        """Small codes, so that CPUs without VNNI do not saturate."""
        features, is_old = w_shape[-1], self.is_litert and self.dtype == "uint8"
        x_scale, w_scale, spread = 10 * self.unit(), 10 * self.unit(), 1 + np.arange(features) % 3
        if self.numerics == "torch-x86" and len(w_shape) > 2:
            # oneDNN groups its product by CPU. With powers of two, that makes no difference.
            w_scale, spread = 0.125, 2 ** (np.arange(features) % 3)
        x = self.tensor(x_shape, params(x_scale, self.middle - 2, self.dtype), 12)
        scales = w_scale * spread if per_channel else w_scale
        p = (
            params(scales, 131, "uint8")
            if is_old
            else params(scales, 0, "int8", -1 if per_channel else None)
        )
        w = self.tensor(w_shape, p, 12)
        bias = (self.random.randint(-300, 300, features) * (x.p.scale * p.scale)).astype(np.float32)
        return (x, w, bias), self.grid(12 * x_scale * w_scale)

    def layers(self):
        if self.is_torch and self.dtype == "int8":
            return
        shapes = {
            "plain": ("linear", (48, 16), (16, 32), {}),
            "2d": ("conv", (2, 11, 11, 3), (3, 3, 3, 24), {"padding": 1, "strides": 2}),
            "groups": ("conv", (1, 9, 9, 8), (3, 3, 4, 16), {"groups": 2, "activation": "relu"}),
            "depthwise": ("conv", (1, 9, 9, 16), (3, 3, 1, 16), {"groups": 16, "padding": 1}),
        }
        if not self.is_litert:
            shapes["1d"] = ("conv", (2, 40, 4), (3, 4, 16), {"padding": 1})
            shapes["3d"] = ("conv", (1, 5, 5, 5, 2), (3, 3, 3, 2, 16), {"padding": 1})
        if self.numerics == "torch-x86":  # oneDNN's kernels for these differ by CPU
            del shapes["groups"], shapes["depthwise"]
        elif not self.is_litert:
            shapes["depthwise-3d"] = ("conv", (1, 6, 6, 6, 16), (3, 3, 3, 1, 16), {"groups": 16})
        if self.numerics in ("torch-fbgemm", "torch-qnnpack"):
            shapes["2d-up"] = ("conv_transpose", (1, 4, 4, 4), (3, 3, 4, 16), {"strides": 2})
        for name, (op, x_shape, w_shape, options) in shapes.items():
            has_channels = op != "conv_transpose" and not (self.is_litert and self.dtype == "uint8")
            for per_channel in (False, True)[: 1 + has_channels]:
                label = f"{name}-{'channel' if per_channel else 'tensor'}"
                yield op, label, *self.layer(x_shape, w_shape, per_channel), options

    def pairs(self):
        def pair(*scales, reach=127):
            return tuple(self.tensor((2048,), self.grid(scale), reach) for scale in scales)

        unit = self.unit()
        yield "add", "near", pair(unit, 3 * unit), self.grid(2 * unit), {}
        yield "add", "relu", pair(7 * unit, unit), self.grid(6 * unit), {"activation": "relu"}
        yield "add", "far", pair(unit / 100, 30 * unit), self.grid(20 * unit), {}
        if not self.is_torch:
            yield "subtract", "near", pair(unit, 3 * unit), self.grid(2 * unit), {}
        yield "multiply", "near", pair(unit, 0.3, reach=40), self.grid(3 * unit), {}
        parts = [self.every_code(self.grid(scale)) for scale in (unit, 3 * unit)]
        yield "concatenate", "two", (parts,), self.grid(2 * unit), {"axis": 0}

    def functions(self):
        unit = 3 * self.unit()
        q = self.every_code(self.grid(unit))
        yield "relu", "codes", (q,), self.grid(2 * unit), {}
        for slope, ratio in ((0.01, 0.02), (0.1, 2 / 3), (2.0, 4)):
            yield "leaky_relu", slope, (q,), self.grid(ratio * unit), {"negative_slope": slope}
        if self.dtype == "int8" or not self.is_litert:
            yield "elu", "codes", (q,), self.grid(2 * unit), {}
        yield "hardswish", "codes", (q,), self.grid(2 * unit), {}
        yield "gelu", "codes", (q,), q.p, {}
        shares = params(1 / 256, self.middle - 128, self.dtype)
        yield "sigmoid", "codes", (q,), shares, {}
        yield "tanh", "codes", (q,), params(1 / 128, self.middle, self.dtype), {}
        rows = self.tensor((128, 16), q.p)
        yield "softmax", "rows", (rows,), shares, {}
        if not self.is_litert:
            affine = np.float32(self.random.normal(size=(2, 16)))
            yield "layer_norm", "rows", (rows, *affine), self.grid(0.05), {"epsilon": 1e-5}

    def windows(self):
        p = self.grid(10 * self.unit())
        # The pools of the other runtimes keep their input's parameters.
        out = self.grid(p.scale / 3) if self.numerics == "onnx" else p
        for name, shape in {"2d": (1, 6, 6, 69), "3d": (1, 4, 4, 4, 69)}.items():
            q = self.tensor(shape, p, 40)
            if self.is_litert and name == "3d":
                continue
            for window, padding, counted in ((2, 0, True), (3, 1, True), (3, 1, False)):
                options = {"window": window, "strides": 1, "padding": padding}
                # LiteRT never counts padding, and qnnpack counts it even if told not to.
                is_qnnpack = (self.numerics, self.dtype, name) == ("torch-qnnpack", "uint8", "2d")
                if not padding or not (self.is_litert if counted else is_qnnpack):
                    yield (
                        "avg_pool",
                        f"{name}-{window}-{counted}",
                        (q,),
                        out,
                        options | {"count_include_pad": counted},
                    )
            if self.is_torch:
                yield "adaptive_avg_pool", name, (q,), out, {"size": 4 if name == "2d" else 3}
        q = self.tensor((16, 2, 3, 69), p, 40)
        yield "global_avg_pool", "2d", (q,), out, {"keepdims": True}
        mean_out = p if self.is_torch else self.grid(p.scale / 3)
        yield "mean", "2d", (q,), mean_out, {"axis": (1, 2), "keepdims": True}
        yield (
            "resize",
            "linear",
            (self.tensor((1, 4, 4, 32), p),),
            p,
            {"size": 8, "method": "linear"},
        )


def conv3d_cases():
    """Groups, strides and a weight zero point at once, with small codes and with tie-rich ones."""
    for numerics, codes, has_bias, activation, granularity in itertools.product(
        ("torch-fbgemm", "torch-qnnpack"),
        ("small", "rich"),
        (False, True),
        (None, "relu"),
        ("tensor", "channel"),
    ):
        random = np.random.RandomState(0)
        x, w = random.randint(0, 5, (2, 8, 8, 8, 6)), random.randint(-2, 9, (3, 3, 3, 2, 6))
        if codes == "rich":
            # A group's two channels nearly cancel, so that full-range codes do not saturate.
            # What is left is a multiple of 50, and every other one of those is a tie.
            x, w = random.randint(5, 256, x.shape), 3 + 10 * random.randint(-12, 13, w.shape)
            x[..., 1::2] = x[..., ::2] - 5 * (random.rand(2, 8, 8, 8, 3) < 0.2)
            w[..., 1, :] = 6 - w[..., 0, :]
        p = params([0.5] * 6, 3, "int8", -1) if granularity == "channel" else params(0.5, 3, "int8")
        bias = np.float32(32.5 * random.randint(0, 20, 6)) if has_bias else None
        inputs = (Q(x.astype(np.uint8), params(1.3, 2, "uint8")), Q(w.astype(np.int8), p), bias)
        options = {"strides": 2, "padding": 1, "groups": 3, "activation": activation}
        name = f"3d-{codes}-{has_bias}-{activation}-{granularity}"
        yield Case(name, numerics, "conv", inputs, params(5.0, 4, "uint8"), options)


def picture_cases():
    codes = np.random.RandomState(0).randint(0, 256, (1, 3, 224, 224)).astype(np.uint8)
    q, out = Q(codes, params(0.03, 117, "uint8")), params(0.02, 90, "uint8")
    yield Case("picture", "torch-x86", "relu", (q,), out)
    for slope in (0.01, 0.1, 2.0):
        yield Case(
            f"picture-{slope}", "torch-x86", "leaky_relu", (q,), out, {"negative_slope": slope}
        )


def all_cases(draw=0):
    """Draw 0 is the stored one. PyTorch's engines share most kernels, so it tries those once."""
    for numerics, dtype in itertools.product(RUNTIMES, ("int8", "uint8")):
        for case in Maker(numerics, dtype, draw).cases():
            is_shared = case.op not in _OWN_KERNELS.get(numerics, [case.op])
            if draw or not (is_shared or (numerics in _OWN_KERNELS and dtype == "int8")):
                yield case
    if draw < 2:
        yield from picture_cases() if draw else conv3d_cases()
