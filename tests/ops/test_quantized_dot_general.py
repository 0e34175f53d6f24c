"""`quantized_dot_general` by itself, and inside Flax's layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jqnn
from jqnn import ops
from jqnn.ops.products import float_io
from tests.compiled import contraction_operands
from tests.ops.test_backward import LEAST_DB, MATMUL, PRODUCTS, decibels, formats, gradients, normal

INT8 = ops.quantized_dot_general(forward="int8", backward="int8")


def by_rows(x, kind):
    """The reals of each row's codes."""
    x = x.astype(np.float64)
    low, high = np.minimum(x.min(1, keepdims=True), 0), np.maximum(x.max(1, keepdims=True), 0)
    if kind == "affine":
        scale = (high - low) / 255
        zero = np.round(-low / scale)
        return (np.clip(np.round(x / scale) + zero, 0, 255) - zero) * scale
    scale = np.maximum(-low, high) / (127 if kind == "int8" else 448)
    codes = np.round(x / scale) if kind == "int8" else (x / scale).astype(jnp.float8_e4m3fn)
    return codes.astype(np.float64) * scale


@formats
def test_forward_is_numpys_and_the_dynamic_layers(rng, format):
    x, w = normal(rng, (9, 75), (75, 21))
    x[1], x[2], x[3] = abs(x[1]), -abs(x[2]), x[3] * 1e4
    got = ops.quantized_dot_general(forward=format)(x, w, MATMUL)
    expected = by_rows(x, "affine" if format == "int8" else format) @ by_rows(w.T, format).T
    rows = jqnn.quantize(w.T, jqnn.choose_qparams(w.T, format, symmetric=True, axis=0))
    in_layer = float_io.project(float_io.per_token(x, format, symmetric=format == "fp8"), rows)
    for reference in (expected, in_layer):
        assert min(map(decibels, reference, np.asarray(got))) > 120


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize("formula", PRODUCTS)
def test_any_dimension_numbers(rng, formula):
    *shapes, numbers = PRODUCTS[formula]
    a, b = (x + 0.5 for x in normal(rng, *shapes))  # so that no single sum is near 0
    assert decibels(np.einsum(formula, a, b), INT8(a, b, numbers)) > LEAST_DB["int8"]


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize("forward", ["int8", None])
@pytest.mark.parametrize("backward", ["int8", None])
def test_each_pass_has_its_own_type(rng, forward, backward):
    dot = ops.quantized_dot_general(forward=forward, backward=backward)
    x, w, g = normal(rng, (64, 48), (48, 56), (64, 56))

    def both(x, w, g):
        y, pull = jax.vjp(lambda x, w: dot(x, w, MATMUL, "highest"), x, w)
        return y, *pull(g)

    passes = (forward, backward, backward)
    types = [("s8", "s8") if each else ("f32", "f32") for each in passes]
    assert sorted(contraction_operands(both, x, w, g)) == sorted(types)
    exact = (x @ w, g @ w.T, x.T @ g)
    for got, expected, format in zip(jax.jit(both)(x, w, g), exact, passes, strict=True):
        assert decibels(expected, got) > (LEAST_DB[format] if format else 120)


def test_long_sums_with_a_zero_point_do_not_overflow():
    x = np.ones((2, 140_000), np.float32)
    np.testing.assert_allclose(INT8(x, x.T, MATMUL), 140_000, rtol=1e-5)


@pytest.mark.sampled(quick=1)
@formats
def test_nan_and_infinity_reach_their_own_rows_and_columns(rng, format):
    x, w = normal(rng, (9, 75), (75, 21))
    x[0, 74], x[1, 3], x[2, 40], x[3, 0], w[70, 5] = np.nan, -np.nan, np.inf, -np.inf, np.nan
    x[4] = 0
    got = np.asarray(ops.quantized_dot_general(forward=format)(x, w, MATMUL))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(x @ w))
    assert not got[4, 6:].any()


@pytest.mark.parametrize("shapes", [((0, 3), (3, 4)), ((2, 0), (0, 4)), ((2, 3), (3, 0))])
def test_empty_axes(shapes):
    x, w = (np.ones(shape, np.float32) for shape in shapes)
    np.testing.assert_array_equal(INT8(x, w, MATMUL), x @ w, strict=True)


@pytest.mark.thorough
@pytest.mark.parametrize("backward", ["int8", None])
def test_types_are_those_of_lax(rng, backward, both_widths):
    dot = ops.quantized_dot_general(backward=backward)
    x, w = (each.astype(jnp.bfloat16) for each in normal(rng, (4, 8), (8, 4)))
    for rhs, preferred in ((w, None), (w, jnp.float32), (w.astype(np.float32), None)):
        given = {"dimension_numbers": MATMUL, "preferred_element_type": preferred}
        y = jax.lax.dot_general(x, rhs, **given)
        assert jax.eval_shape(functools.partial(dot, **given), x, rhs).dtype == y.dtype
        types = jax.eval_shape(gradients(functools.partial(dot, **given)), x, rhs, y)
        assert [each.dtype for each in types] == [x.dtype, rhs.dtype]


def _linen(make):
    def build(dot, x):
        layer = make(dot)
        return layer.apply, layer.init(jax.random.key(0), x)

    return build


def _nnx(make):
    def build(dot, x):
        graph, state = nnx.split(make(dot, nnx.Rngs(0)))
        return lambda state, x: nnx.merge(graph, state)(x), state

    return build


def _einsum(dot, x):
    w = jax.random.normal(jax.random.key(0), (4, 32, 8))
    return lambda w, x: jnp.einsum("btk,hkd->bhtd", x, w, _dot_general=dot), w


def _attention(dot):
    return {"qkv_dot_general": dot, "out_dot_general": dot, "use_bias": False}


LAYERS = {  # and how many products each has
    "nnx.Linear": (_nnx(lambda dot, rngs: nnx.Linear(32, 24, dot_general=dot, rngs=rngs)), 1),
    "linen.Dense": (_linen(lambda dot: linen.Dense(24, dot_general=dot)), 1),
    "linen.DenseGeneral": (
        _linen(lambda dot: linen.DenseGeneral((3, 8), (1, 2), dot_general=dot)),
        1,
    ),
    "einsum": (_einsum, 1),
    "linen attention": (_linen(lambda dot: linen.MultiHeadAttention(2, **_attention(dot))), 4),
    "nnx attention": (
        _nnx(
            lambda dot, rngs: nnx.MultiHeadAttention(
                2, 32, decode=False, rngs=rngs, **_attention(dot)
            )
        ),
        4,
    ),
}


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize("name", LAYERS)
def test_flax_layers_train_on_int8(rng, name):
    (build, count), (x,) = LAYERS[name], normal(rng, (8, 12, 32))

    def step(dot):
        apply, params = build(dot, x)
        return jax.grad(lambda *args: (apply(*args) ** 2).sum(), (0, 1)), params, x

    (run, *args), (plain, *same) = step(INT8), step(jax.lax.dot_general)
    assert contraction_operands(run, *args).count(("s8", "s8")) == 3 * count
    got, expected = jax.tree.leaves(jax.jit(run)(*args)), jax.tree.leaves(jax.jit(plain)(*same))
    assert min(map(decibels, expected, got)) > 30  # up to four rounded products lie in a row


def test_equal_settings_compile_nothing_again():
    traces = []
    run = nnx.jit(lambda layer: traces.append(layer.dot_general))
    for backward in ("int8", "int8", "fp8"):
        dot = ops.quantized_dot_general(backward=backward)
        run(nnx.Linear(2, 2, dot_general=dot, rngs=nnx.Rngs(0)))
    assert [dot.backward for dot in traces] == ["int8", "fp8"]


@pytest.mark.thorough
def test_the_number_of_rows_may_be_symbolic_but_not_the_depth(rng):
    x, w = normal(rng, (9, 75), (75, 21))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 75"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: INT8(x, w, MATMUL)))(rows)
    np.testing.assert_allclose(exported.call(x), INT8(x, w, MATMUL), rtol=1e-6)
    with pytest.raises(ValueError, match="sums of a fixed length, got n"):
        jax.eval_shape(lambda x: INT8(x.T, x, MATMUL), rows)


def test_bad_arguments_are_named():
    for name in ("forward", "backward"):
        with pytest.raises(ValueError, match=f"{name}='int4' is not one of 'int8', 'fp8'"):
            ops.quantized_dot_general(**{name: "int4"})
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match="pairs axes of unequal lengths"):
        INT8(x, x, MATMUL)
    with pytest.raises(TypeError, match="lhs must hold real numbers"):
        INT8(x.astype(np.complex64), x.T, MATMUL)
    with pytest.raises(TypeError, match="preferred_element_type"):
        INT8(x, x.T, MATMUL, preferred_element_type=jnp.int32)
