"""The forms that GPUs and TPUs take, run on this device, against NumPy in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor, ops
from jqnn.core.qtensor import stacked
from jqnn.ops.products import convolution, float_io
from jqnn.ops.products.experts import by_expert
from tests import reference
from tests.compiled import as_on_accelerators, lowered, on_the_cpu
from tests.operands import inputs, weight

WEIGHTS = [
    *((dtype, None) for dtype in ("int8", "uint8", "int4", "fp8", "e5m2", "int16")),
    *(("int4", 32), ("uint4", 7), ("int2", 16), ("nf4", 64), ("mxfp4", 32), ("int8", 24)),
]


def assert_near(found, x, reals, error):
    """Each result may be off by a share of the sum of its terms' sizes."""
    assert found.dtype == np.float32
    assert np.all(abs(found - x @ reals) <= error * (abs(x) @ abs(reals)))


def product_and_weight(rng, shape, dtype, block, is_transposed):
    """`x @ w` for a weight `(depth, out)`, which is stored that way or as models store it."""
    if is_transposed:
        return ops.linear, *weight(rng, shape, dtype, block, axis=0, channel=1)
    w, reals = weight(rng, shape[::-1], dtype, block)
    return float_io.project, w, reals.T


@pytest.mark.sampled(quick=7, thorough=24)
@pytest.mark.parametrize("rows", [1, 5, 20])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("dtype", "block"), WEIGHTS)
def test_floats_and_their_gradient(rng, dtype, block, is_transposed, rows):
    depth = 96 if rows == 1 else 75
    product, w, reals = product_and_weight(rng, (depth, 33), dtype, block, is_transposed)
    (x, _), (g, _) = inputs(rng, (rows, depth), None), inputs(rng, (rows, 33), None)

    def both(x, w, g):
        y, backward = jax.vjp(lambda x: product(x, w), x)
        return y, *backward(g)

    for y, dx in as_on_accelerators(both, x, w, g):
        # A zero point that is taken off after the sum leaves the rounding of the codes' sum.
        assert_near(y, np.float64(x), reals, 1e-5)
        assert_near(dx, np.float64(g), reals.T, 1e-5)


@pytest.mark.sampled(quick=2, thorough=6)
@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("dtype", "block"), [("int4", 96), ("nf4", 64), ("int8", None)])
def test_half_floats_meet_a_large_weight(rng, dtype, block, is_transposed, half):
    product, w, reals = product_and_weight(rng, (1101, 1001), dtype, block, is_transposed)
    x = rng.normal(size=(24, 1101)).astype(half)
    for y in as_on_accelerators(product, x, w):
        # The weight, each half's sums and their total are rounded to bfloat16.
        assert jqnn.compare(np.float64(x) @ reals, y).sqnr_db > (45 if block else 110)
    operands = re.findall(
        r"dot_general.*: \(.*x(\w+)>, .*x(\w+)>\)", lowered("cuda", product, x, w)
    )
    name = "f16" if half == jnp.float16 and not block else "bf16"
    assert operands == [(name, name)] * (2 if block else 1)


def test_tiny_and_huge_scales_survive_float16(rng):
    w = QTensor(
        rng.integers(-8, 8, (64, 2)), QParams([[1e-9, 1e9]] * 2, 0, "int4", axis=0, block_size=32)
    )
    x = rng.normal(size=(20, 64)).astype(np.float16)
    for y in as_on_accelerators(ops.linear, x, w):
        assert_near(y, np.float64(x), reference.reals(w), 2.0**-7)


@pytest.mark.sampled(quick=3, thorough=12)
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("x_dtype", ["int8", "uint8", "int4"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint4"])
def test_sums_of_codes_are_exact(rng, dtype, x_dtype, rows):
    """The scales are powers of two, so only the sum's conversion to float32 rounds."""
    (x, x_reals), (w, reals) = inputs(rng, (rows, 2051), x_dtype), weight(rng, (9, 2051), dtype)

    def both(x, w):
        by_row = jax.vmap(lambda x: float_io.project(x, w))(stacked(x))
        return float_io.project(x, w), by_row

    for results in as_on_accelerators(both, x, w):
        for y in results:
            np.testing.assert_array_equal(y, np.float32(x_reals @ reals.T))


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "block"),
    [("int8", "int4", 32), ("fp8", "fp8", None), ("int16", "int8", None)],
)
def test_other_codes(rng, x_dtype, dtype, block, rows):
    (x, x_reals), (w, reals) = inputs(rng, (rows, 75), x_dtype), weight(rng, (9, 75), dtype, block)
    for y in as_on_accelerators(float_io.project, x, w):
        assert_near(y, x_reals, reals.T, 1e-5)


@pytest.mark.sampled(quick=2, thorough=5)
@pytest.mark.parametrize(
    ("window", "channels", "options"),
    [
        ((3, 3), 250, {}),
        ((3, 3), 5, {"strides": 2, "padding": "SAME"}),
        ((7, 7), 30, {"padding": 3}),
        ((5,), 300, {}),
        ((3, 3), 8, {"dilation": 2, "groups": 2}),
        ((3, 3), 40, {"input_dilation": 2, "padding": 1}),
        ((2, 2, 2), 6, {}),
    ],
)
def test_convolutions_give_the_cpus_sums(rng, window, channels, options):
    """The first example and channel have the largest sum that there can be, and an odd one."""
    x = reference.random_codes(rng, (2, *[7] * len(window), channels))
    w = reference.random_codes(rng, (*window, channels // options.get("groups", 1), 4))
    x[0], w[..., 0], x[0, ..., 0], w.flat[0] = -128, -128, -127, -127
    x, w = (
        QTensor(x, QParams(1.0, -128)),
        QTensor(w, QParams([1.0] * 4, [-128, 0, 5, 127], axis=-1)),
    )
    conv = functools.partial(ops.conv, **options)
    with on_the_cpu():
        expected = conv(*jax.device_get((x, w)))
    for y in as_on_accelerators(conv, x, w):
        np.testing.assert_array_equal(y, expected)


def test_a_large_batch_is_convolved_in_chunks(rng, monkeypatch):
    monkeypatch.setattr(convolution, "_MOST_SUMS", 3 * 6 * 6 * 8)
    x = reference.random_qtensor(rng, (7, 8, 8, 4))
    w = reference.random_qtensor(rng, (3, 3, 4, 8), axis=3)
    conv = functools.partial(ops.conv, out_qparams=QParams(3.0, 5))
    assert "stablehlo.while" in lowered("cuda", conv, x, w)
    for y in as_on_accelerators(conv, x, w):
        reference.assert_rounds(y, reference.conv(reference.reals(x), reference.reals(w)))


@pytest.mark.parametrize("rows", [2, pytest.param(30, marks=pytest.mark.thorough)])
def test_experts_take_no_branch(rng, rows, monkeypatch):
    # A CPU cannot compile the cumulative sum that JAX writes for CUDA.
    monkeypatch.setattr(jax.lax, "cumsum", functools.partial(jax.lax.associative_scan, jnp.add))
    (w, reals), (x, _) = weight(rng, (4, 9, 64), "int4", 32), inputs(rng, (rows, 64), None)
    route = rng.choice([0, 3], rows)

    def run(x, w, route):
        return by_expert(float_io.project, x, (w,), route)

    for y in as_on_accelerators(run, x, w, route):
        np.testing.assert_allclose(y, np.einsum("td,tod->to", x, reals[route]), atol=1e-5)
    usual = jax.jit(lambda x, route: run(x, w, route))
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    cuda = jax.export.export(usual, platforms=["cuda"], disabled_checks=anywhere)(x, route).call
    with on_the_cpu():
        programs = [jax.jit(f).lower(x, route).compile().as_text() for f in (usual, cuda)]
    assert [" conditional(" in text for text in programs] == [True, False]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_small_floats_pass_through_no_float16(dtype):
    """Its subnormal numbers would be flushed to zero on a TPU."""
    codes = np.arange(2 ** jnp.finfo(dtype).bits, dtype=np.uint8).view(jnp.dtype(dtype))
    levels = np.float32(codes[np.isfinite(np.float32(codes))])[None]

    def round_trip(levels):
        q = jqnn.quantize(levels, QParams(1.0, dtype=dtype))
        return jqnn.dequantize(q), ops.linear(jnp.ones((1, 1), jnp.float32), q)

    assert "xf16>" not in lowered("tpu", round_trip, levels)
    for results in as_on_accelerators(round_trip, levels):
        for found in results:
            np.testing.assert_array_equal(found, levels)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_products_of_float32_ask_for_all_of_it(rng, platform):
    (x, _), (q, _) = inputs(rng, (20, 64), None), inputs(rng, (20, 64), "int8")
    w, kernel = (
        weight(rng, (64, 9), "int4", 32, axis=0)[0],
        weight(rng, (3, 64, 9), "int8", channel=2)[0],
    )
    cache = jqnn.KVCache.create(1, 8, 1, 64, "int8")

    def run(x, q, w, kernel, cache):
        floats = ops.linear(x, w).sum() + ops.conv(x[None], kernel).sum()
        return floats + ops.linear(q, w).sum() + cache.attend(x[None, :2, None]).sum()

    text = lowered(platform, jax.value_and_grad(run), x, q, w, kernel, cache)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*xf32>\) ->", text)
    assert len(products) >= 8
    assert all(line.count("HIGHEST") == 2 for line in products)


def test_a_setting_for_floats_leaves_integer_sums_exact(rng):
    x, w = reference.random_qtensor(rng, (4, 3000)), reference.random_qtensor(rng, (3000, 5))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert "algorithm" not in lowered("cuda", ops.linear, x, w)


def test_a_traced_function_keeps_its_exact_divisions(rng, request):
    def scales(x):
        return jqnn.choose_qparams(x, symmetric=True, axis=0).scale

    x, w = rng.uniform(1, 2, (100, 1)).astype(np.float32), np.ones((1, 4), np.float32)
    qmodel = jqnn.quantize_model(lambda x: (scales(x), x @ w), [x], "w8")
    request.getfixturevalue("approximate_division")
    for found, _ in as_on_accelerators(lambda qmodel, x: qmodel(x), qmodel, x):
        np.testing.assert_array_equal(found, x[:, 0] / np.float32(127))


@pytest.mark.parametrize("rows", [1, 3, pytest.param(20, marks=pytest.mark.thorough)])
def test_scales_have_their_gradient(rng, rows):
    (x, _), codes = inputs(rng, (rows, 64), None), rng.integers(-8, 8, (9, 64))

    def total(scale, x):
        w = QTensor(codes, QParams(scale, 0, "int4", axis=1, block_size=32))
        return float_io.project(x, w).sum()

    expected = (codes * x.sum(0, np.float64)).reshape(9, 2, 32).sum(2)
    run, scale = jax.grad(total), np.ones((9, 2), np.float32)
    for found in (run(scale, x), *as_on_accelerators(run, scale, x)):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_small_gradient_survives_float16():
    w = QTensor(np.ones((64, 8), np.int8), QParams(np.full(64, 1e3), 0, axis=0))
    run = jax.grad(lambda x, w: (ops.linear(x, w) * 1e-9).sum())
    for found in as_on_accelerators(run, np.ones((4, 64), np.float16), w):
        np.testing.assert_allclose(np.float32(found), 8e-6, rtol=0.01)


def test_an_infinite_input_stays_infinite():
    w, x = QTensor(np.ones((8, 3), np.int8), QParams(0.5)), np.full((4, 8), np.inf, np.float32)
    for found in as_on_accelerators(ops.linear, x, w):
        assert np.all(found == np.inf)


def test_a_users_own_choice_of_platform_is_no_exact_division():
    def run(a, b):
        y = jax.lax.platform_dependent(a, b, default=lambda a, b: b / a, metal=jnp.add)
        return jqnn.fake_quantize(y, QParams(0.25))

    assert jqnn.integerize(run)(np.float32(1), np.float32(0.25)) == 0.25


def test_a_model_that_convolves_half_floats_is_saved(rng, tmp_path):
    kernel, (x, _) = (
        weight(rng, (3, 3, 4, 8), "int4", channel=3)[0],
        inputs(rng, (2, 6, 6, 4), None),
    )
    last = rng.normal(size=(8, 8)).astype(np.float32)
    qmodel = jqnn.quantize_model(
        lambda x: ops.conv(x.astype(jnp.bfloat16), kernel) @ last, [x], "w8"
    )
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model.jqnn")(x), qmodel(x))


def test_a_rotation_in_half_precision(rng):
    x, _ = inputs(rng, (5, 32), None)
    matrix = jqnn.calibration.hadamard(np.eye(32), None).rotation
    turned = functools.partial(float_io.rotated, half="bfloat16")
    for found in as_on_accelerators(turned, x, matrix):
        assert_near(found, np.float64(x), np.float64(matrix), 2**-7)
    with on_the_cpu():
        assert_near(turned(x, matrix), np.float64(x), np.float64(matrix), 1e-5)
