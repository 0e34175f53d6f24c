import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jqnn
from jqnn import QParams, QTensor, ops
from tests import reference
from tests.reference import assert_rounds, random_qtensor, reals


@pytest.mark.thorough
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


def test_what_ceil_mode_adds_is_not_padding():
    q = QTensor([[[6]] * 4], QParams(1.0))
    assert ops.avg_pool(q, 3, strides=2, padding=1, ceil_mode=True).ravel().tolist() == [4, 6, 3]


def test_max_pooling_never_meets_a_negative_scale():
    with pytest.raises(ValueError, match=r"scale must be positive.*got -1"):
        ops.max_pool(QTensor([[[1], [5]]], QParams(-1.0)), 2)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 9)])
def test_adaptive_pools(rng, size):
    q = random_qtensor(rng, (2, 6, 7, 3), axis=-1)
    rows, columns = (
        [slice(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]
        for n, m in zip((6, 7), size, strict=True)
    )

    def expected(reduce):
        cells = [[reduce(reals(q)[:, r, c], (1, 2)) for c in columns] for r in rows]
        return np.transpose(cells, (2, 0, 1, 3))

    np.testing.assert_array_equal(reals(ops.adaptive_max_pool(q, size)), expected(np.max))
    assert_rounds(ops.adaptive_avg_pool(q, size, out_qparams=QParams(0.1)), expected(np.mean))


def test_global_pools_channels_first(rng):
    q = random_qtensor(rng, (2, 3, 4, 5, 2), axis=1)
    largest = ops.global_max_pool(q, channels_first=True)
    np.testing.assert_array_equal(reals(largest), reals(q).max((2, 3, 4)))
    means = ops.global_avg_pool(q, channels_first=True)
    np.testing.assert_allclose(means, reals(q).mean((2, 3, 4)), rtol=1e-5)
