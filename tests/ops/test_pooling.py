import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jqnn
from jqnn import QParams, QTensor, ops
from tests import reference
from tests.reference import assert_rounds, random_qtensor, reals


@given(st.integers(0, 2**32 - 1), st.booleans(), st.sampled_from([None, -1]))
def test_pools_match_the_reference(seed, counts_padding, axis):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    window, strides = rng.integers(2, 4, rank).tolist(), rng.integers(1, 3, rank).tolist()
    settings = {"strides": strides, "padding": rng.integers(0, 2, (rank, 2)).tolist()}
    q = random_qtensor(rng, (2, *rng.integers(3, 6, rank), 3), rng.choice(["int8", "uint8"]), axis)

    @jax.jit
    def pools(q):
        counted = {"count_include_pad": counts_padding, **settings}
        codes = ops.avg_pool(q, window, out_qparams=QParams(0.07, 4), **counted)
        return ops.max_pool(q, window, **settings), ops.avg_pool(q, window, **counted), codes

    def average(patch, axes):
        return np.nanmean(np.nan_to_num(patch) if counts_padding else patch, axes)

    largest, floats, codes = pools(q)
    np.testing.assert_array_equal(
        reals(largest), reference.pool(reals(q), np.nanmax, window, **settings)
    )
    expected = reference.pool(reals(q), average, window, **settings)
    np.testing.assert_allclose(floats, expected, atol=1e-5)
    assert_rounds(codes, expected)


@pytest.mark.parametrize(("counted", "expected"), [(True, [16, 16]), (False, [19, 19])])
def test_the_divisor_of_a_padded_window(both_widths, counted, expected):
    q = QTensor([[[16], [22]]], QParams(1.0, 10))
    y = ops.avg_pool(q, 3, strides=1, padding=1, count_include_pad=counted, out_qparams=q.qparams)
    assert y.values.ravel().tolist() == expected


@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), ((1, 2), False), (-1, True)])
def test_mean(rng, both_widths, axis, keepdims):
    q = random_qtensor(rng, (2, 5, 7, 3))
    expected = reals(q).mean(axis, keepdims=keepdims)
    np.testing.assert_allclose(ops.mean(q, axis, keepdims=keepdims), expected, atol=1e-5)
    assert_rounds(ops.mean(q, axis, keepdims=keepdims, out_qparams=QParams(0.09)), expected)


def test_a_mean_that_could_overflow_is_refused():
    with pytest.raises(ValueError, match="could overflow int32"):
        ops.mean(jqnn.quantize(np.ones(40_000), QParams(1e-4, 0, "int16")))
