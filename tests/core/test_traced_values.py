"""A traced value that a concrete check would refuse gives NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams
from jqnn.calibration import MSE, MinMax, MovingAverage, Percentile

X = np.linspace(-1, 2, 32, dtype="float32")


def round_trips(x, qparams):
    return jnp.stack([jqnn.fake_quantize(x, qparams), jqnn.dequantize(jqnn.quantize(x, qparams))])


def assert_only_the_valid_count(make, valid, others):
    """`make` gives parameters for a value."""
    found = jax.jit(jax.vmap(lambda v: round_trips(X, make(v))))(np.array([*valid, *others]))
    np.testing.assert_array_equal(found[: len(valid)], [round_trips(X, make(v)) for v in valid])
    assert np.isnan(found[len(valid) :]).all()
    for value in others:
        with pytest.raises(ValueError, match="must be"):
            make(value)


@pytest.mark.sampled(quick=5)
@pytest.mark.parametrize("chosen", [False, True])
@pytest.mark.parametrize(
    ("dtype", "valid", "others"),
    [
        ("int8", [2, 8], [1, 12, 16, 0, -4]),
        ("uint4", [3.0], [8.0, 3.5, np.nan]),
        ("nf4", [4], [2, 3, 8]),
        ("fp8", [8], [4]),
    ],
)
def test_bits_that_the_type_does_not_have(dtype, valid, others, chosen):
    def make(bits):
        if chosen:
            return jqnn.choose_qparams(X, dtype, bits=bits, symmetric=dtype == "int8")
        return QParams(0.25, dtype=dtype, bits=bits)

    assert_only_the_valid_count(make, valid, others)


@pytest.mark.parametrize(
    ("make", "valid", "others"),
    [
        (QParams, [0.5], [0.0, -0.5, np.inf, np.nan]),
        (lambda scale: QParams(scale, dtype="mxfp4"), [0.5], [0.3]),
        (lambda zero: QParams(0.1, zero), [-128, 127], [-129, 128, 300]),
        (lambda zero: QParams(0.1, zero, "uint8", bits=4), [15], [16, -1]),
        (lambda zero: QParams(0.1, zero, "nf4"), [0], [1]),
        (lambda bits: QParams(0.1, 20, bits=bits), [6], [5]),
    ],
)
def test_scales_and_zero_points(make, valid, others):
    assert_only_the_valid_count(make, valid, others)


def test_a_learned_zero_point_may_drift_past_its_range():
    found = jax.jit(lambda zero: jqnn.fake_quantize(X, QParams(0.1, zero)))(-130.0)
    np.testing.assert_array_equal(found, jqnn.fake_quantize(X, QParams(0.1, -128)))


@pytest.mark.parametrize("dtype", ["int8", "nf4", "mxfp8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_data_that_is_not_finite_spoils_its_own_row(dtype, value):
    x = np.stack([X, np.where(np.arange(32) == 3, np.float32(value), X)])
    qparams = jax.jit(lambda x: jqnn.choose_qparams(x, dtype, axis=1, block_size=32))(x)
    assert np.isnan(qparams.scale).tolist() == [[False], [True]]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("observer", "values"),
    [(MSE, [4, 1, 17]), (Percentile, [99, 0.99, 101]), (MovingAverage, [0.5, -0.5, 2])],
)
def test_the_settings_of_observers(observer, values):
    def scale(value):
        own = observer(value)
        return own.finish(own.update(own.init(), X)).qparams().scale

    found = jax.vmap(scale)(np.array(values))
    np.testing.assert_allclose(found, [scale(values[0]), np.nan, np.nan], rtol=1e-3)


def test_a_range_of_no_data():
    assert np.isnan(jax.jit(lambda empty: empty.qparams().scale)(MinMax().init()))
