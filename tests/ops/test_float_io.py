"""Contractions with weights of every format, against NumPy in float64."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import export, lax

import jqnn
from jqnn import QParams, QTensor, ops
from jqnn.core.qtensor import stacked
from jqnn.ops.products import float_io
from jqnn.ops.products.convolution import Geometry
from tests import reference
from tests.compiled import contraction_operands
from tests.operands import FLOATS, inputs, weight

thorough = pytest.mark.thorough


def assert_near(actual, expected):
    assert (actual.dtype, actual.shape) == (jnp.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.sampled(quick=2, thorough=14)
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "block", "depth"),
    [
        ("uint8", "int8", None, 70),
        ("int8", "int4", 128, 256),
        ("uint8", "uint4", 128, 192),
        (None, "int4", 32, 75),
        ("fp8", "fp8", None, 64),
        (None, "mxfp4", 32, 64),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ("int8", "uint8", None, 64),
                ("uint8", "int4", None, 65),
                ("uint8", "uint8", 64, 200),
                ("int8", "int2", 64, 130),
                ("int8", "uint2", 6, 31),
                ("int8", "int4", 1, 9),
                ("int8", "int8", 512, 700),
                ("int4", "int4", 16, 1280),
                ("int8", "nf4", 64, 128),
                (None, "int8", None, 576),
                (None, "int16", 16, 40),
                (None, "e5m2", 8, 24),
                (None, "mxfp8", 32, 96),
                (None, "mxfp4", 3, 10),
                (None, "float8_e4m3fnuz", None, 16),
            ]
        ),
    ],
)
def test_project_matches_numpy(rng, x_dtype, dtype, block, depth, tokens):
    (x, x_reals), (rows, reals) = (
        inputs(rng, (tokens, depth), x_dtype),
        weight(rng, (7, depth), dtype, block),
    )
    assert_near(float_io.project(x, rows), x_reals @ reals.T)


@pytest.mark.parametrize("x_dtype", [None, "uint8"])
def test_a_weight_of_several_tiles(rng, x_dtype):
    x, x_reals = inputs(rng, (9, 1024), x_dtype)
    rows, reals = weight(rng, (1101, 1024), "int4", 128)
    assert_near(float_io.project(x, rows), x_reals @ reals.T)


@pytest.mark.parametrize("dtype", ["fp8", "e5m2", "mxfp4"])
def test_every_small_float_is_decoded_exactly(dtype):
    every = np.arange(2 ** ml_dtypes.finfo(FLOATS[dtype]).bits, dtype=np.uint8).view(FLOATS[dtype])
    rows = QTensor(np.stack([every, np.zeros_like(every)], 1), QParams(1.0, dtype=dtype))
    y = float_io.project(np.float32([1, 0]), rows)
    np.testing.assert_array_equal(y, every.astype(np.float32))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(("dtype", "block", "depth"), [("int8", None, 40_000), ("int4", 128, 256)])
def test_the_largest_sums_do_not_overflow(dtype, block, depth, tokens):
    info = ml_dtypes.iinfo(np.dtype(dtype))
    scale = np.ones((2, depth // block)) if block else 1.0
    qparams = QParams(scale, info.min, dtype, axis=1, block_size=block)
    rows = QTensor(np.full((2, depth), info.max), qparams)
    x = QTensor(np.full((tokens, depth), 255), QParams(1.0, 0, "uint8"))
    expected = np.full((tokens, 2), 255.0 * (info.max - info.min) * depth)
    assert_near(float_io.project(x, rows), expected)


@pytest.mark.sampled(thorough=2)
@pytest.mark.parametrize("tokens", [4, pytest.param(12, marks=thorough)])
@pytest.mark.parametrize(
    ("dtype", "symmetric"),
    [("int8", True), pytest.param("uint8", False, marks=thorough), ("fp8", True), (None, None)],
)
def test_tokens_do_not_affect_each_other(rng, dtype, symmetric, tokens):
    rows, reals = weight(rng, (5, 64), "uint4", 32)
    x = rng.normal(size=(tokens, 64)).astype(np.float32)
    x[0], x[1, 3], x[2, 60], x[3] = 0, np.nan, -np.inf, x[3] * 1e-20

    @jax.jit
    def layer(x):
        codes = x if dtype is None else float_io.per_token(x, dtype, symmetric=symmetric)
        return float_io.project(codes, rows)

    y = np.asarray(layer(x))
    assert not y[0].any()
    assert not np.isfinite(y[1:3]).any()
    expected = x[3:].astype(np.float64) @ reals.T
    assert (np.abs(y[3:] - expected).max(1) < 0.1 * np.abs(expected).max(1)).all()


@pytest.mark.parametrize("symmetric", [True, False])
def test_per_token_covers_each_range(rng, symmetric):
    x = (rng.normal(size=(2, 3, 16)) * [[1e-3], [1], [50]] + 0.5).astype(np.float32)
    low, high = np.minimum(x.min(-1), 0), np.maximum(x.max(-1), 0)
    step = (np.maximum(-low, high) / 31 if symmetric else (high - low) / 63)[..., None]
    q = float_io.per_token(x, "int8", symmetric=symmetric, bits=6)
    np.testing.assert_allclose(q.qparams.scale, step, rtol=1e-6)
    assert (np.abs(jqnn.dequantize(q) - x) <= 0.501 * step).all()


@pytest.mark.sampled(thorough=3)
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "block", "tokens"),
    [
        ("int8", "int8", None, 1),
        ("int8", "int4", 128, 1),
        (None, "int4", 128, 1),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                (None, "int8", None, 1),
                (None, "nf4", 64, 1),
                (None, "mxfp4", 32, 1),
                ("fp8", "fp8", None, 1),
                (None, "int4", 128, 2),
                (None, "int4", 128, 16),
                ("int8", "int4", 128, 16),
            ]
        ),
    ],
)
def test_decoding_builds_no_wide_copy_of_a_weight(x_dtype, dtype, block, tokens):
    def quantized(w):
        axis = 1 if block else 0
        return jqnn.quantize(w, jqnn.choose_qparams(w, dtype, axis=axis, block_size=block))

    def decode(x, rows):
        def step(x, _):
            codes = x if x_dtype is None else float_io.per_token(x, x_dtype, symmetric=True)
            return jnp.tanh(float_io.project(codes, rows)).reshape(tokens, 8, 576).sum(1), None

        return lax.scan(step, x, length=3)[0]

    rows = jax.eval_shape(quantized, jax.ShapeDtypeStruct((4608, 576), jnp.float32))
    compiled = jax.jit(decode).lower(jnp.zeros((tokens, 576), jnp.float32), rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.4 * 4 * rows.size


@thorough
@pytest.mark.parametrize(("dtype", "block"), [("int8", None), ("int4", 128)])
def test_linear_builds_no_wide_copy_of_a_weight(rng, dtype, block):
    w, _ = weight(rng, (512, 4096), dtype, block, axis=0, channel=1)
    compiled = jax.jit(ops.linear).lower(jnp.zeros((1, 512), jnp.float32), w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.4 * 4 * w.size


def test_vmap_adds_rows_before_the_kernel_is_chosen(rng):
    (x, x_reals), (rows, reals) = inputs(rng, (20, 64), "int8"), weight(rng, (9, 64), "int4", 32)

    def mapped(x, rows):
        return jax.vmap(lambda x: float_io.project(x, rows))(x)

    assert_near(jax.jit(mapped)(stacked(x), rows), x_reals @ reals.T)
    assert contraction_operands(mapped, stacked(x), rows) == [("s8", "s8")]


def test_vmap_over_weights(rng):
    x, x_reals = inputs(rng, (2, 64), None)
    pairs = [weight(rng, (3, 64), "int4", 32) for _ in range(2)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(rows for rows, _ in pairs))
    y = jax.vmap(lambda rows: float_io.project(x, rows))(stack)
    assert_near(y, np.stack([x_reals @ reals.T for _, reals in pairs]))


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=thorough), 10])
def test_a_float_input_has_its_gradient(rng, tokens):
    w, reals = weight(rng, (64, 6), "int4", 32, axis=0)
    gradient = jax.jit(jax.grad(lambda x: ops.linear(x, w).sum()))(np.zeros((tokens, 64), "f"))
    assert_near(gradient, np.tile(reals.sum(1), (tokens, 1)))


@thorough
@pytest.mark.parametrize("x_dtype", ["int8", None])
def test_export_for_every_platform_and_length(rng, x_dtype):
    rows, reals = weight(rng, (1100, 512), "int4", 128)

    def layer(x, rows):
        return float_io.project(x if x_dtype is None else QTensor(x, QParams(0.5, 3)), rows)

    x = jax.ShapeDtypeStruct(export.symbolic_shape("b, t, 512"), x_dtype or jnp.float32)
    exported = export.export(jax.jit(layer), platforms=["cpu", "cuda", "tpu"])(x, rows)
    for shape in [(1, 1, 512), (2, 7, 512)]:
        codes = rng.integers(-128, 128, shape).astype(x.dtype)
        x_reals = codes if x_dtype is None else (codes.astype(np.float64) - 3) * 0.5
        assert_near(exported.call(codes, rows), x_reals @ reals.T)


@pytest.mark.sampled(thorough=4)
@pytest.mark.parametrize("tokens", [2, pytest.param(10, marks=thorough)])
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "block", "axis"),
    [
        (None, "int4", 32, 0),
        ("uint8", "uint4", 32, 0),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                (None, "int8", None, 0),
                ("int8", "int8", 16, 0),
                ("int8", "uint2", 7, 0),
                (None, "mxfp4", 32, 1),
                ("fp8", "fp8", None, 0),
            ]
        ),
    ],
)
def test_linear_takes_any_weight(rng, x_dtype, dtype, block, axis, tokens):
    x, x_reals = inputs(rng, (tokens, 80), x_dtype)
    w, reals = weight(rng, (80, 37), dtype, block, axis, channel=1)
    bias = rng.normal(size=37).astype(np.float32)
    expected = np.maximum(x_reals @ reals + bias, 0)
    out = QParams(expected.max() / 200, 0, "uint8")

    @jax.jit
    def both(x, w):
        return [ops.linear(x, w, bias, activation="relu", out_qparams=o) for o in (None, out)]

    floats, codes = both(x, w)
    assert_near(floats, expected)
    assert np.abs(reference.reals(codes) - expected).max() <= 0.51 * out.scale


@pytest.mark.parametrize("dtype", [pytest.param("int4", marks=thorough), "uint4"])
def test_packed_weights_give_the_integers_of_narrow_bytes(rng, dtype):
    x, w = (
        reference.random_qtensor(rng, (3, 20), np.uint8),
        weight(rng, (20, 5), dtype, channel=1)[0],
    )
    scale, zero = w.qparams.scale, w.qparams.zero_point
    wide = QTensor(w.values, QParams(scale, zero, w.values.dtype, axis=1, bits=4))
    packed, plain = (ops.linear(x, each, out_qparams=QParams(0.02)) for each in (w, wide))
    np.testing.assert_array_equal(packed.values, plain.values)
    zeroed = QTensor(w.values, QParams(scale, 0, dtype, axis=1))
    assert_near(ops.linear(x, zeroed), reference.reals(x) @ reference.reals(zeroed))


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(
    ("subscripts", "x_shape", "w_shape", "axis"),
    [
        ("bi,oi->ob", (3, 40), (5, 40), 1),
        ("thd,hdo->to", (2, 3, 24), (3, 24, 5), 1),
        ("eti,eio->teo", (2, 3, 32), (2, 32, 6), 1),
        pytest.param("thd,hdo->to", (2, 20, 3), (20, 3, 5), 0, marks=thorough),
        pytest.param("ti,hid->thd", (12, 32), (2, 32, 3), 1, marks=thorough),
        pytest.param("ti,i->t", (2, 32), (32,), 0, marks=thorough),
    ],
)
def test_einsum_keeps_blocks_apart(rng, subscripts, x_shape, w_shape, axis):
    x_dtype = "int8" if subscripts.startswith("t") else None
    (x, x_reals), (w, reals) = inputs(rng, x_shape, x_dtype), weight(rng, w_shape, "int4", 16, axis)
    assert_near(ops.einsum(subscripts, x, w), np.einsum(subscripts, x_reals, reals))


def test_floats_meet_codes_of_an_open_length(rng):
    def scores(queries, keys):
        return ops.einsum("td,sd->ts", queries, QTensor(keys, QParams(0.5)))

    (queries, reals), keys = inputs(rng, (2, 8), None), reference.random_codes(rng, (5, 8))
    open_keys = jax.ShapeDtypeStruct(export.symbolic_shape("s, 8"), jnp.int8)
    exported = export.export(jax.jit(scores))(queries, open_keys)
    assert_near(exported.call(queries, keys), reals @ keys.T / 2)


def test_dot_general_rounds_to_a_float_format(rng):
    (a, a_reals), (b, reals) = inputs(rng, (3, 16), "int8"), weight(rng, (4, 16), "int8")
    y = ops.dot_general(a, b, (((1,), (1,)), ((), ())), out_qparams=QParams(1.0, dtype="fp8"))
    expected = (a_reals @ reals.T).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(np.asarray(y.values).astype("f"), expected.astype("f"))


@pytest.mark.parametrize(
    ("x_dtype", "dtype", "block", "groups", "size"),
    [
        ("uint8", "int8", None, 2, 6),
        ("uint8", "int4", 16, 1, 6),
        (None, "int4", 16, 1, 9),
        pytest.param("int8", "uint4", 16, 2, 6, marks=thorough),
        pytest.param(None, "nf4", 16, 1, 3, marks=thorough),
        pytest.param("fp8", "fp8", None, 2, 6, marks=thorough),
    ],
)
def test_convolve_matches_numpy(rng, x_dtype, dtype, block, groups, size):
    x, x_reals = inputs(rng, (2, size, size, 4 * groups), x_dtype)
    rows, reals = weight(rng, (6, 24), dtype, block)
    settings = {"strides": (2, 1), "padding": ((1, 0), (1, 2)), "dilation": (1, 2)}
    geometry = Geometry(**settings, input_dilation=(1, 1), groups=groups)
    y = jax.jit(lambda x, rows: float_io.convolve(x, rows, (3, 2), geometry))(x, rows)
    assert_near(y, reference.conv(x_reals, reals.T.reshape(3, 2, 4, 6), **settings, groups=groups))


@pytest.mark.parametrize("x_dtype", [None, pytest.param("uint8", marks=thorough)])
def test_convolutions_take_blocks_along_the_channels(rng, x_dtype):
    (x, x_reals), bias = inputs(rng, (2, 9, 24), x_dtype), np.float32([1, 2, 3, 4])
    w, reals = weight(rng, (3, 24, 4), "int4", 16, axis=1)
    plain = {"strides": (1,), "dilation": (1,), "groups": 1}

    turned = x.transpose(0, 2, 1), w.transpose(2, 1, 0)
    y = ops.conv(*turned, bias, padding=1, padding_mode="circular", channels_first=True)
    wrapped = np.pad(x_reals, ((0, 0), (1, 1), (0, 0)), "wrap")
    assert_near(y.swapaxes(1, 2), reference.conv(wrapped, reals, padding=[(0, 0)], **plain) + bias)

    spread = np.zeros((2, 17, 24))
    spread[:, ::2] = x_reals
    expected = reference.conv(spread, reals, padding=[(2, 2)], **plain)
    assert_near(ops.conv_transpose(x, w, strides=2), expected)


def test_a_traced_function_keeps_its_weight_only_layer(rng):
    (x, x_reals), (w, reals) = inputs(rng, (2, 32), None), weight(rng, (32, 5), "int4", 16, 0)
    assert_near(jqnn.integerize(lambda x: ops.linear(x, w))(x), x_reals @ reals)


def test_bad_operands_are_named(rng):
    rows, _ = weight(rng, (3, 8), "int4", 4)
    with pytest.raises(ValueError, match=r"x must have shape \(..., 8\), got \(2, 7\)"):
        float_io.project(np.ones((2, 7)), rows)
    with pytest.raises(TypeError, match="x must be a QTensor or floats, got array int8"):
        ops.linear(np.ones((2, 8), np.int8), rows.T)
    with pytest.raises(ValueError, match="x must have the same parameters all along axis 1"):
        float_io.project(rows, rows)
    with pytest.raises(TypeError, match="w must have codes of at most 16 bits, got int32"):
        float_io.project(
            inputs(rng, (2, 8), "int8")[0],
            jqnn.QTensor(np.ones((3, 8), "int32"), jqnn.QParams(1, dtype="int32")),
        )


@pytest.mark.parametrize("op", ["linear", "conv"])
def test_float_products_take_all_of_float32_unless_told_otherwise(rng, op):
    """A CPU always does, but a GPU would round the operands to TF32."""
    x, _ = inputs(rng, (2, 20, 16), None)
    w, _ = weight(rng, (16, 4) if op == "linear" else (3, 16, 4), "int8", channel=-1)

    def precisions():
        text = jax.jit(getattr(ops, op)).lower(x, w).as_text()
        return set(re.findall("DEFAULT|HIGHEST", text))

    assert precisions() == {"HIGHEST"}
    with jax.default_matmul_precision("default"):
        assert precisions() == {"DEFAULT"}
