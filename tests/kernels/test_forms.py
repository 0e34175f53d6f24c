import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jqnn.kernels import conv, matmul, pool
from tests import reference
from tests.reference import random_codes

seeds = st.integers(0, 2**32 - 1)


def assert_forms_agree(x, w, sliding, forms):
    strides, dilation, groups = sliding
    expected = reference.conv(x.astype(int), w.astype(int), strides, None, dilation, groups)
    for found in jax.jit(lambda x, w: [form(x, w, sliding) for form in forms])(x, w):
        assert found.dtype == np.int32
        np.testing.assert_array_equal(found, expected)


@given(seeds)
@settings(max_examples=40)
def test_every_convolution_form_gives_the_same_integers(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4), int(rng.choice([1, 1, 2, 3]))
    window, strides, dilation = (tuple(rng.integers(1, n, rank).tolist()) for n in (4, 3, 3))
    depth, width = rng.choice([1, 3, 4, 18]), rng.choice([1, 2, 17])
    space = [(k - 1) * d + rng.integers(1, 5) for k, d in zip(window, dilation, strict=True)]
    x = random_codes(rng, (rng.integers(1, 3), *space, depth * groups))
    w = random_codes(rng, (*window, depth, width * groups))
    forms = (conv.conv, conv.plain_conv, conv.as_matmul, conv.on_cpu)
    assert_forms_agree(x, w, conv.Sliding(strides, dilation, groups), forms)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((0, 4, 4, 2), (3, 3, 2, 2)),
        ((1, 2, 4, 2), (3, 3, 2, 2)),
        ((1, 4, 4, 0), (3, 3, 0, 2)),
        ((1, 4, 3, 384), (3, 3, 384, 300)),
    ],
    ids=["no examples", "window too large", "no channels", "large weights"],
)
def test_extreme_convolutions(rng, x, w):
    sliding = conv.Sliding((1, 1), (1, 1), 1)
    assert_forms_agree(random_codes(rng, x), random_codes(rng, w), sliding, [conv.conv])


@pytest.mark.parametrize("x", [(40,), (1, 40), (0, 40), (3, 5, 40), (2, 0)])
@pytest.mark.parametrize("columns", [1, 7])
def test_matmul(rng, x, columns):
    x, w = random_codes(rng, x), random_codes(rng, (x[-1], columns))
    for form in (matmul.matmul, matmul.plain_matmul):
        np.testing.assert_array_equal(jax.jit(form)(x, w), x.astype(int) @ w.astype(int))


def test_extreme_codes_do_not_saturate():
    x = np.full((4, 512), -128, np.int8)
    np.testing.assert_array_equal(matmul.matmul(x, x.T), np.full((4, 4), 512 * 128 * 128))


@given(seeds, st.sampled_from([3, 12]))
def test_pooling_forms_agree(seed, widest):
    rng = np.random.default_rng(seed)
    window, strides = rng.integers(widest - 2, widest + 1, 2), rng.integers(1, 4, 2)
    padding = ((0, 0), *map(tuple, rng.integers(0, 2, (2, 2)).tolist()), (0, 0))
    pooling = pool.Pooling((1, *window.tolist(), 1), (1, *strides.tolist(), 1), padding, (1,) * 4)
    x = random_codes(rng, (2, *(window + rng.integers(-1, 5, 2)), 3))

    @jax.jit
    def pairs(x, reals):
        return [
            (pool.window_max(x, pooling), pool.plain_window_max(x, pooling)),
            (pool.window_sum(reals, pooling), pool.plain_window_sum(reals, pooling)),
        ]

    for tuned, plain in pairs(x, x.astype(np.float32)):
        np.testing.assert_array_equal(tuned, plain)
