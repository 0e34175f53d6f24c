"""The 8-bit backward pass, against float64 NumPy and JAX's own float gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jqnn.kernels.conv_forms import channels_last
from jqnn.ops.products.backward.gradients import checked_backward, with_backward, with_conv_backward
from jqnn.ops.products.convolution import Geometry
from tests.compiled import as_on_accelerators, contraction_operands

MATMUL = (((1,), (0,)), ((), ()))
# A step of 3 / 127 deviations, with errors of step² / 6 and step² / 12, gives 38.6 dB.
# e4m3 rounded to the nearest has 31.5 dB, and three times that noise gives 26.8.
LEAST_DB = {"int8": 35, "fp8": 24}
formats = pytest.mark.parametrize("format", LEAST_DB)


def decibels(expected, got):
    expected, got = np.asarray(expected, np.float64), np.asarray(got, np.float64)
    assert expected.shape == got.shape
    return 10 * np.log10((expected**2).sum() / max(((expected - got) ** 2).sum(), 1e-200))


def normal(rng, *shapes):
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def dot(format, numbers=MATMUL):
    return lambda a, b: with_backward(lax.dot_general(a, b, numbers), a, b, numbers, format)


def gradients(function):
    return jax.jit(lambda a, b, g: jax.vjp(function, a, b)[1](g))


PRODUCTS = {
    "mk,kn->mn": ((33, 50), (50, 21), MATMUL),
    "kbml,lnbk->bmn": ((6, 3, 9, 5), (5, 11, 3, 6), (((0, 3), (3, 0)), ((1,), (2,)))),
    "btk,khd->bthd": ((3, 9, 20), (20, 4, 6), (((2,), (0,)), ((), ()))),
    "mk,nk->mn": ((1, 40), (30, 40), (((1,), (1,)), ((), ()))),
    "mk,k->m": ((40, 30), (30,), MATMUL),
    "m,n->mn": ((40,), (30,), (((), ()), ((), ()))),
    "k,k->": ((60,), (60,), (((0,), (0,)), ((), ()))),
}


@pytest.mark.sampled(quick=3, thorough=4)
@formats
@pytest.mark.parametrize("formula", PRODUCTS)
def test_gradients_are_near_numpys(rng, formula, format):
    *shapes, numbers = PRODUCTS[formula]
    left, right, out = formula.replace("->", ",").split(",")
    a, b = normal(rng, *shapes)
    (g,) = normal(rng, np.einsum(formula, a, b).shape)
    by_a, by_b = gradients(dot(format, numbers))(a, b, g)
    assert decibels(np.einsum(f"{out},{right}->{left}", g, b), by_a) > LEAST_DB[format]
    assert decibels(np.einsum(f"{out},{left}->{right}", g, a), by_b) > LEAST_DB[format]


def test_y_is_unchanged_and_gets_no_gradient(rng):
    y, a, b = normal(rng, (4, 6), (4, 5), (5, 6))
    got, pull = jax.vjp(lambda y: with_backward(y, a, b, MATMUL, "int8"), y)
    np.testing.assert_array_equal(got, y)
    np.testing.assert_array_equal(pull(y)[0], 0)


@formats
def test_each_row_and_column_has_its_own_scale(rng, format):
    a, b, g = normal(rng, (64, 48), (48, 56), (64, 56))
    rows, depths, columns = (np.logspace(-12, 12, n, dtype=np.float32) for n in (64, 48, 56))
    run = gradients(dot(format))
    by_a = run(a, b * depths[:, None], g * rows[:, None])[0] / np.outer(rows, depths)
    by_b = run(a * depths, b, g * columns)[1] / np.outer(depths, columns)
    assert min(decibels(g @ b.T, by_a), decibels(a.T @ g, by_b)) > LEAST_DB[format]


@formats
def test_rounding_has_no_bias(format):
    """Equal rows times the identity show each code. Some values are far below the least code."""
    row = np.float32([1, 0, 0.7391, -0.3, 0.05, -0.011, 1e-3, -1e-4, 1e-6, -0.999])
    count, eye = 100_000, np.eye(len(row), dtype=np.float32)
    g = np.tile(row, (count, 1))
    rounded = np.asarray(gradients(dot(format))(g, eye, g)[0], np.float64)
    binade = np.floor(np.log2(np.maximum(abs(row) * 448, 2.0**-6)))
    step = 1 / 127 if format == "int8" else 2 ** (binade - 3) / 448
    assert (abs(rounded - row) <= step * 1.0001).all()
    assert (abs(rounded.mean(0) - row) < 4 * step / 2 / np.sqrt(count)).all()
    errors = rounded[:, 2:6] - row[2:6]
    neighbours = np.corrcoef(np.hstack([errors[1:], errors[:-1]]).T)
    assert abs(neighbours - np.eye(8)).max() < 4 / np.sqrt(count)


def test_noise_changes_with_the_last_bits_of_the_cotangent(rng):
    (g,), eye = normal(rng, (2000, 16)), np.eye(16, dtype=np.float32)
    others = (g, g + np.float32(1e-6))
    errors = [np.ravel(gradients(dot("int8"))(g, eye, own)[0] - own) for own in others]
    assert abs(np.corrcoef(errors)[0, 1]) < 0.03


def test_long_sums_do_not_overflow():
    a = np.ones((300_000, 2), np.float32)
    np.testing.assert_allclose(gradients(dot("int8"))(a, a[:2], a)[1], 300_000, rtol=1e-5)


@formats
def test_zeros_stay_and_nan_and_infinity_arrive(rng, format):
    a, b, g = normal(rng, (64, 48), (48, 56), (64, 56))
    run = gradients(dot(format))
    assert not any(np.any(each) for each in run(a, b, 0 * g))
    for value in (np.nan, np.inf, -np.inf):
        for index in range(3):
            operands = [a.copy(), b.copy(), g.copy()]
            operands[index][3, 5] = value
            expected = gradients(jnp.matmul)(*operands)
            for got, own in zip(run(*operands), expected, strict=True):
                np.testing.assert_array_equal(np.isfinite(got), np.isfinite(own))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (1, 1, 1)])
def test_empty_axes_and_single_values(m, k, n):
    a, b, g = (np.full(shape, 3, np.float32) for shape in ((m, k), (k, n), (m, n)))
    by_a, by_b = gradients(dot("int8"))(a, b, g)
    np.testing.assert_allclose(by_a, g @ b.T, rtol=1e-6, strict=True)
    np.testing.assert_allclose(by_b, a.T @ g, rtol=1e-6, strict=True)


@pytest.mark.thorough
@formats
def test_bfloat16(rng, format, both_widths):
    a, b, g = (x.astype(jnp.bfloat16) for x in normal(rng, (33, 50), (50, 21), (33, 21)))
    by_a, by_b = gradients(dot(format))(a, b, g)
    assert by_a.dtype == by_b.dtype == jnp.bfloat16
    assert decibels(a.astype(float).T @ g.astype(float), by_b) > LEAST_DB[format]


@pytest.mark.parametrize("rows", [1, 64])
def test_compiled_products_take_int8_and_unused_ones_are_dropped(rng, rows):
    a, b, g = normal(rng, (rows, 48), (48, 56), (rows, 56))
    run = gradients(dot("int8"))
    assert contraction_operands(lambda *args: run(*args)[0], a, b, g) == [("s8", "s8")]
    if rows > 1:  # else the other is an outer product, which sums nothing
        assert contraction_operands(run, a, b, g) == [("s8", "s8")] * 2


def test_fp8_products_take_float8(rng):
    text = gradients(dot("fp8")).lower(*normal(rng, (64, 48), (48, 56), (64, 56))).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert [line.count("xf8E4M3FN>") for line in products] == [2, 2]


@pytest.mark.thorough
def test_accelerators_get_the_same_gradients(rng):
    operands, run = normal(rng, (33, 50), (50, 21), (33, 21)), gradients(dot("int8"))
    for results in as_on_accelerators(run, *operands):
        for got, expected in zip(results, run(*operands), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-6)


def _scanned(layer, x, ws):
    return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]


TRANSFORMED = {
    "scan and remat": lambda f, x, ws: _scanned(jax.checkpoint(f), x, ws),
    "vmap of weights": lambda f, x, ws: jax.vmap(f, (None, 0))(x, ws),
    "vmap of inputs": lambda f, x, ws: jax.vmap(f, (0, None))(ws, x),
    "second derivative": lambda f, x, ws: jax.grad(lambda x: (f(x, ws[0]) ** 2).sum())(x),
}


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations(rng, name):
    x, ws = normal(rng, (32, 32), (2, 32, 32))

    def through(f):
        return jax.jit(jax.grad(lambda *args: (TRANSFORMED[name](f, *args) ** 2).sum(), (0, 1)))

    for got, expected in zip(through(dot("int8"))(x, ws), through(jnp.matmul)(x, ws), strict=True):
        assert 32 < decibels(expected, got) < 60  # two products in a row have twice the noise


CONVOLUTIONS = [
    ((2, 9, 8, 6), (3, 2, 3, 8), Geometry((2, 1), ((1, 0), (2, 1)), (1, 2), (1, 1), 2)),
    ((2, 8, 8, 5), (3, 3, 5, 7), Geometry((1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1), 1)),
    ((3, 17, 6), (4, 1, 6), Geometry((3,), ((-1, 2),), (1,), (1,), 6)),
    ((2, 5, 6, 4), (3, 3, 4, 5), Geometry((1, 1), ((2, 1), (1, 1)), (1, 1), (2, 3), 1)),
    ((1, 5, 4, 6, 3), (2, 1, 2, 1, 6), Geometry((1, 2, 2), ((0, 0),) * 3, (2, 1, 1), (1,) * 3, 3)),
    ((6, 48, 48, 32), (3, 3, 32, 8), Geometry((1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1), 1)),
]


@pytest.mark.sampled(quick=1, thorough=6)
@formats
@pytest.mark.parametrize(("shape", "kernel_shape", "geometry"), CONVOLUTIONS)
def test_convolutions(rng, shape, kernel_shape, geometry, format):
    strides, padding, dilation, gaps, groups = geometry

    def plain(x, w):
        numbers = channels_last(x.ndim)
        return lax.conv_general_dilated(x, w, strides, padding, gaps, dilation, numbers, groups)

    x, w = normal(rng, shape, kernel_shape)
    (g,) = normal(rng, jax.eval_shape(plain, x, w).shape)
    run = gradients(lambda x, w: with_conv_backward(plain(x, w), x, w, geometry, format))
    for got, expected in zip(run(x, w, g), gradients(plain)(x, w, g), strict=True):
        assert decibels(expected, got) > LEAST_DB[format]
    if format == "int8":
        assert set(contraction_operands(run, x, w, g)) == {("s8", "s8")}


def test_bad_arguments_are_named():
    assert [checked_backward(each) for each in (None, "int8", "fp8")] == [None, "int8", "fp8"]
    for bad in ("int4", True, ["int8"]):
        with pytest.raises(ValueError, match=r"backward=.* is not one of 'int8', 'fp8'"):
            checked_backward(bad)
    with pytest.raises(ValueError, match=r"y must have shape \(2, 4\), got \(4, 2\)"):
        with_backward(jnp.ones((4, 2)), jnp.ones((2, 3)), jnp.ones((3, 4)), MATMUL, "int8")
