"""Products of 16-bit codes under LiteRT's arithmetic, beside Python's own integers."""

import math

import jax
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor, ops
from jqnn.numerics import wide
from jqnn.numerics.fixed_point import Multiplier, WideMultiplier
from tests import reference

f32 = np.float32


def by_15_bits(total, factor):
    fraction, shift = math.frexp(factor)
    mantissa = min(math.floor(fraction * 2**31 + 0.5) + 2**15 >> 16, 2**15 - 1)
    return int(total) * mantissa + (1 << 14 - shift) >> 15 - shift


def in_float64(total, factor):
    size = abs(float(total) * factor)
    return int(math.copysign(math.floor(size) + (size % 1 >= 0.5), total))


def expected(rule, sums, x, w, out, low=-(2**15)):
    scales = [np.float64(p.scale) for p in (x.qparams, w.qparams, out)]
    steps = np.vectorize(rule)(sums, scales[0] * scales[1] / scales[2])
    return np.clip(steps + int(out.zero_point), low, 2**15 - 1).astype(np.int16)


def steps_of(q):
    return np.asarray(q.values).astype(np.int64) - np.asarray(q.qparams.zero_point)


def drawn(rng, shape, qparams):
    info = np.iinfo(qparams.dtype)
    return QTensor(rng.integers(info.min, info.max, shape, qparams.dtype, True), qparams)


def words(values):
    return np.uint32(values.view(np.uint64) >> 32), values.astype(np.uint32)


def test_multipliers_of_int64_round_as_the_runtimes(both_widths):
    rng = np.random.default_rng(0)
    a, b = (f32(rng.choice([1, 1.5, 1.1, 1.9999999], 20_000)) for _ in range(2))
    over = f32(rng.choice([1, 3, 1.7], 20_000) * 2.0 ** rng.integers(-10, 30, 20_000))
    factors = np.float64(a) * b / over
    ties = (rng.integers(-40_000, 40_000, 20_000) + 0.5) / factors
    sums = np.int64(ties) + rng.integers(-1, 2, 20_000)
    sums[:200] = rng.integers(-(2**47), 2**47, 200) >> rng.integers(0, 48, 200)

    @jax.jit
    def both(sums, *scales):
        narrowed = WideMultiplier.of(Multiplier.of(*scales))
        return narrowed(sums), wide.wide_times(sums, wide.quotient(*scales))

    for found, rule in zip(both(words(sums), a, b, over), (by_15_bits, in_float64), strict=True):
        wanted = [
            max(min(rule(*pair), 2**20), -(2**20)) for pair in zip(sums, factors, strict=True)
        ]
        np.testing.assert_array_equal(np.clip(found, -(2**20), 2**20), wanted)


@pytest.mark.parametrize("zero_point", [0, pytest.param(-301, marks=pytest.mark.thorough)])
def test_layers_round_exact_sums_with_a_bias_past_int32(zero_point):
    rng = np.random.default_rng(1)
    x = drawn(rng, (2, 5, 4, 6), QParams(3e-4, zero_point, "int16"))
    scales = f32([1e-3, 2e-3, 1e-8, 7e-4, 3e-9])
    w, out = drawn(rng, (3, 3, 6, 5), QParams(scales, axis=-1)), QParams(1e-3, zero_point, "int16")
    dense, bias = drawn(rng, (6, 5), w.qparams), f32([0.3, -2, 9, 1e-3, 4.7])
    whole = np.vectorize(in_float64)(1, np.float64(abs(bias) / (f32(3e-4) * scales))) * np.sign(
        bias
    )
    assert whole.max() > 2**40

    def run(x, w, dense, bias, out):
        options = {"out_qparams": out, "numerics": "litert"}
        y = ops.conv(x, w, bias, padding=1, activation="relu", **options)
        return y.values, ops.linear(x, dense, bias, **options).values

    sums = reference.conv(steps_of(x), steps_of(w), (1, 1), [(1, 1)] * 2) + np.int64(whole)
    wanted = (
        expected(by_15_bits, sums, x, w, out, low=zero_point),
        expected(in_float64, steps_of(x) @ steps_of(dense) + np.int64(whole), x, dense, out),
    )
    assert all(len(np.unique(each)) > 40 for each in wanted)
    for function in (run, jax.jit(run)):
        jax.tree.map(np.testing.assert_array_equal, function(x, w, dense, bias, out), wanted)


def test_a_bias_that_the_runtime_would_lose_is_added_in_floats():
    x, w = QTensor(np.int16([[[9]]]), QParams(1e-4, 0, "int16")), QTensor([[[1]]], QParams(1e-20))
    y = ops.conv(x, w, f32([2.5]), out_qparams=QParams(1e-3, 0, "int16"), numerics="litert")
    assert y.values.tolist() == [[[2500]]]


@pytest.mark.thorough
def test_two_tensors_of_16_bits_meet_under_vmap():
    rng = np.random.default_rng(2)
    a = drawn(rng, (3, 2, 4, 50), QParams(3e-4, 77, "int16"))
    b = drawn(rng, (2, 50, 7), QParams(1e-4, 40_000, "uint16"))
    out, axes = QParams(1e-2, 0, "int16"), (((2,), (1,)), ((0,), (0,)))

    def run(codes, b):
        own = QTensor(codes, a.qparams)
        return ops.dot_general(own, b, axes, out_qparams=out, numerics="litert").values

    wanted = expected(by_15_bits, steps_of(a) @ steps_of(b), a, b, out)
    np.testing.assert_array_equal(jax.jit(jax.vmap(run, (0, None)))(a.values, b), wanted)


@pytest.mark.sampled(quick=0, thorough=3)
@pytest.mark.parametrize(
    ("x", "w", "out"),
    [
        (QParams([1e-4, 2e-4], [0, 9], "int16", axis=0), QParams(0.01), QParams(1e-3, 0, "int16")),
        (QParams(1e-4, 700.3, "int16"), QParams(0.01, 3), QParams([0.1, 0.2] * 2, axis=-1)),
        (QParams(1e-4, 0, "int16"), QParams(0.01), QParams(1e-3, 0, "int32")),
        (QParams(0.03, 5), QParams([4e-5, 3e-5] * 2, 80, "int16", axis=-1), QParams(0.1)),
        (QParams(1e-4, 30_000, "uint16"), QParams(0.1, 0, "int4"), QParams(1e-3, 0, "int16")),
    ],
)
def test_other_parameters_give_the_real_result(x, w, out):
    rng = np.random.default_rng(3)
    a, bias = jqnn.quantize(f32(rng.normal(size=(2, 3, 6))), x), f32([1, -1, 0, 2])
    b = jqnn.quantize(f32(rng.normal(size=(6, 4))) / 3, w)
    wanted = jqnn.quantize(jqnn.dequantize(a) @ jqnn.dequantize(b) + bias[None, None], out)
    for op, weight in [(ops.linear, b), (ops.conv, b.reshape(1, 6, 4))]:
        y = op(a, weight, bias, out_qparams=out, numerics="litert")
        np.testing.assert_allclose(y.values, np.int32(wanted.values), atol=1)


def test_a_product_past_int32_does_not_wrap():
    q = QTensor(np.int16([32767, -32768, -29990]), QParams(1e-4, -30000, "int16"))
    y = ops.multiply(q, q, out_qparams=QParams(2e-3, 0, "int16"), numerics="litert")
    np.testing.assert_allclose(y.values, jqnn.dequantize(q) ** 2 / 2e-3, atol=0.51)


def test_a_mean_whose_sum_passes_int32_does_not_wrap():
    q = QTensor(np.full(70_000, 32_000, np.int16), QParams(1e-4, 0, "int16"))
    assert ops.mean(q, out_qparams=q.qparams, numerics="litert").values == 32_000
