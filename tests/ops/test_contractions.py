import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jqnn
from jqnn import QParams, QTensor, ops
from tests import reference
from tests.compiled import contraction_operands
from tests.reference import assert_rounds, random_qtensor, reals

dtypes = st.sampled_from([np.int8, np.uint8])


def bias_on_grid(rng, x, w):
    """A bias that int32 codes hold exactly, so that the reference need not round it."""
    step = np.asarray(x.qparams.scale) * np.asarray(w.qparams.scale)
    return (rng.integers(-5000, 5000, w.shape[-1]) * step).astype(np.float32)


@pytest.mark.thorough
@given(st.integers(0, 2**32 - 1), dtypes, dtypes, st.sampled_from([None, -1]))
def test_conv_matches_the_reference(seed, x_dtype, w_dtype, axis):
    rng = np.random.default_rng(seed)
    rank, groups, depth = (int(n) for n in rng.integers(1, 4, 3))
    window, strides, dilation = (rng.integers(1, n, rank).tolist() for n in (4, 3, 3))
    padding = rng.integers(0, 3, (rank, 2)).tolist()
    x = random_qtensor(rng, (2, *rng.integers(3, 7, rank), depth * groups), x_dtype)
    w = random_qtensor(rng, (*window, depth, 2 * groups), w_dtype, axis)
    bias, out = bias_on_grid(rng, x, w), QParams(1.7, 3)
    settings = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    expected = reference.conv(reals(x), reals(w), **settings) + bias

    @jax.jit
    def both(x, w, out):
        return ops.conv(x, w, bias, **settings), ops.conv(x, w, bias, out_qparams=out, **settings)

    floats, codes = both(x, w, out)
    np.testing.assert_allclose(floats, expected, rtol=1e-5, atol=1e-4)
    assert_rounds(codes, expected)


@pytest.mark.sampled(quick=4, thorough=2)
@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (None, lambda y: y),
        ("relu", lambda y: np.maximum(y, 0)),
        ("relu6", lambda y: np.clip(y, 0, 6)),
        ("leaky_relu", lambda y: np.where(y > 0, y, 0.01 * y)),
        (jnp.sin, np.sin),
    ],
)
def test_linear_rounds_once_after_its_activation(rng, both_widths, activation, function):
    x, w = (
        random_qtensor(rng, (3, 5, 16), scale=0.02),
        random_qtensor(rng, (16, 9), axis=1, scale=0.01),
    )
    bias = bias_on_grid(rng, x, w)
    found = ops.linear(x, w, bias, out_qparams=QParams(0.11, -7), activation=activation)
    assert_rounds(found, function(reals(x) @ reals(w) + bias))


def test_linear_with_parameters_per_row_and_an_int32_bias(rng):
    x, w = random_qtensor(rng, (4, 16), axis=0), random_qtensor(rng, (16, 3), axis=1)
    np.testing.assert_allclose(ops.linear(x, w), reals(x) @ reals(w), rtol=1e-5)
    x, w = QTensor([[2]], QParams(0.5)), QTensor([[3]], QParams(0.5))
    for scale, expected in ((0.25, 1.5 + 2), (1.0, 1.5 + 8)):
        assert ops.linear(x, w, QTensor([8], QParams(scale, 0, "int32"))) == expected


def test_padding_holds_the_zero_point(both_widths):
    x, w = QTensor([[[11], [12], [13]]], QParams(1.0, 10)), QTensor([[[1]]] * 3, QParams(1.0))
    assert ops.conv(x, w, padding=1).ravel().tolist() == [3, 6, 5]
    assert ops.conv(x, w, padding="SAME").ravel().tolist() == [3, 6, 5]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_bias_too_large_for_int32_survives(wrap):
    def layer(x, w):
        return ops.linear(x, w, [3.0], out_qparams=QParams(0.1))

    y = wrap(layer)(QTensor([[1]], QParams(0.1)), QTensor([[127]], QParams(1e-9 / 127)))
    assert y.values.tolist() == [[30]]


def test_pairs_of_products_do_not_saturate():
    x, w = QTensor([[250, 250]], QParams(1.0, 0, "uint8")), QTensor([[100], [100]], QParams(1.0))
    assert ops.linear(x, w) == 50000


def test_groups_keep_their_channels():
    x = QTensor([[[1, 2, 3, 4]]], QParams(1.0))
    w = QTensor(np.arange(1, 9).reshape(4, 2).T[None], QParams(1.0))
    assert ops.conv(x, w, groups=2).ravel().tolist() == [5, 11, 39, 53]


def test_a_long_contraction_is_right_or_refused():
    x = QTensor(np.full((1, 70_000), 127), QParams(1.0, -128))
    assert ops.linear(x, QTensor(np.ones((70_000, 1), int), QParams(1.0))) == 255 * 70_000
    with pytest.raises(ValueError, match="70000 products could overflow int32"):
        ops.linear(x, QTensor(np.full((70_000, 1), 127), QParams(1.0)))


def test_uint8_runs_on_the_int8_kernel(rng):
    x, w = random_qtensor(rng, (1, 9, 9, 3), np.uint8), random_qtensor(rng, (3, 3, 3, 32), np.uint8)
    assert set(contraction_operands(lambda x: ops.conv(x, w), x)) == {("s8", "s8")}


@pytest.mark.thorough
def test_vmap_over_output_scales(rng):
    x, w = random_qtensor(rng, (1, 5, 4)), random_qtensor(rng, (3, 4, 2))
    scales = np.array([0.5, 1.0, 3.0], np.float32)
    found = jax.vmap(lambda s: ops.conv(x, w, out_qparams=QParams(s)))(scales)
    expected = [jqnn.dequantize(ops.conv(x, w, out_qparams=QParams(s))) for s in scales]
    np.testing.assert_array_equal(jqnn.dequantize(found), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": 3}, "groups=3 must divide 4 input and 2 output channels"),
        ({"groups": 2}, "reads 8 channels"),
        ({"strides": 0}, "strides must be at least 1, got 0"),
        ({"strides": (1, 1)}, r"strides=\(1, 1\) needs one entry for each of 1"),
        ({"padding": "SAMEE"}, "padding='SAMEE' .* Did you mean 'SAME'"),
        ({"activation": "rleu"}, "activation='rleu' .* Did you mean 'relu'"),
        ({"numerics": "onxx"}, "numerics='onxx' .* Did you mean 'onnx'"),
        ({"bias": [1.0]}, r"bias must have shape \(2,\), got \(1,\)"),
    ],
)
def test_bad_arguments_are_named(rng, settings, message):
    with pytest.raises(ValueError, match=message):
        ops.conv(random_qtensor(rng, (1, 5, 4)), random_qtensor(rng, (3, 4, 2)), **settings)


def test_an_inputs_parameters_may_not_vary_along_the_contraction(rng):
    with pytest.raises(ValueError, match="x must have the same parameters all along axis -1"):
        ops.linear(random_qtensor(rng, (2, 4), axis=1), random_qtensor(rng, (4, 4)))
    with pytest.raises(TypeError, match=r"w must be a QTensor, got array float64\[4, 4\]"):
        ops.linear(random_qtensor(rng, (2, 4)), np.zeros((4, 4)))


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize(("mode", "name"), [("reflect",) * 2, ("edge",) * 2, ("circular", "wrap")])
def test_padding_modes_channels_first(rng, mode, name):
    x, w = random_qtensor(rng, (1, 4, 5, 2), np.uint8), random_qtensor(rng, (3, 2, 2, 3), axis=-1)
    settings = {"padding": [(2, 1), (0, 3)], "padding_mode": mode, "channels_first": True}
    found = ops.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), **settings)
    expected = reference.conv(np.pad(reals(x), [(0, 0), (2, 1), (0, 3), (0, 0)], name), reals(w))
    np.testing.assert_allclose(found.transpose(0, 2, 3, 1), expected, rtol=1e-5)


@pytest.mark.thorough
@given(st.integers(0, 2**32 - 1), st.sampled_from(["SAME", "VALID", None]), st.booleans())
def test_conv_transpose_matches_jax(seed, padding, flips):
    rng = np.random.default_rng(seed)
    rank = rng.choice([1, 1, 2, 3])
    window, strides, dilation = (rng.integers(1, n, rank).tolist() for n in (5, 6 - rank, 3))
    padding = padding or rng.integers(3, 5, (rank, 2)).tolist()
    x = random_qtensor(rng, (2, *rng.integers(1, 4, rank), 3), rng.choice(["int8", "uint8"]))
    w = random_qtensor(rng, (*window, *((2, 3) if flips else (3, 2))), axis=-2 if flips else -1)
    settings = {"strides": strides, "padding": padding, "transpose_kernel": flips}
    found = jax.jit(lambda x, w: ops.conv_transpose(x, w, dilation=dilation, **settings))(x, w)
    floats = (np.float32(reals(q)) for q in (x, w))
    expected = jax.lax.conv_transpose(*floats, rhs_dilation=dilation, **settings)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_conv_transpose_with_a_stride_of_thousands(rng):
    x, w = random_qtensor(rng, (1, 3, 2), np.uint8), random_qtensor(rng, (3, 2, 2), axis=-1)
    expected = jax.lax.conv_transpose(*(np.float32(reals(q)) for q in (x, w)), [5000], "VALID")
    np.testing.assert_allclose(ops.conv_transpose(x, w, strides=5000), expected, atol=1e-3)


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("...ij,...jk", (3, 2, 4, 5), (1, 5, 6)),
        ("aij,bji->ba", (2, 3, 4), (5, 4, 3)),
        ("aii,bj->ba", (2, 3, 3), (4, 5)),
        ("ai,bi", (3, 0), (2, 0)),
    ],
)
def test_einsum_of_two_activations(rng, subscripts, a, b):
    a, b = random_qtensor(rng, a, np.uint8, axis=0), random_qtensor(rng, b, axis=0)
    expected = np.einsum(subscripts, reals(a), reals(b))
    np.testing.assert_allclose(ops.einsum(subscripts, a, b), expected, rtol=1e-5)
    assert_rounds(ops.einsum(subscripts, a, b, out_qparams=QParams(1.3)), expected)


@pytest.mark.thorough
def test_dot_general_with_a_batch_runs_on_int8(rng):
    a, b = random_qtensor(rng, (4, 2, 8), axis=0), random_qtensor(rng, (8, 5, 2), np.uint8)
    numbers = (((2,), (0,)), ((1,), (2,)))
    expected = np.einsum("ibk,kjb->bij", reals(a), reals(b))
    np.testing.assert_allclose(ops.dot_general(a, b, numbers), expected, rtol=1e-5)
    assert set(contraction_operands(lambda a, b: ops.dot_general(a, b, numbers), a, b)) == {
        ("s8", "s8")
    }


def test_a_symbolic_contraction_that_turns_out_long_does_not_wrap():
    def square(codes):
        q = QTensor(codes, QParams(1.0, -128))
        return ops.einsum("i,i", q, q), ops.mean(q)

    codes = np.full(70_000, 127, np.int8)
    exported = jax.export.export(jax.jit(square))(*jax.export.symbolic_args_specs((codes,), "n"))
    np.testing.assert_allclose(exported.call(codes), [255**2 * 70_000, 255], rtol=1e-6)
