import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jqnn.kernels import conv, conv_forms, decoding, lanes, matmul, pool
from jqnn.kernels.conv_forms import Sliding
from jqnn.kernels.cpu import winograd
from tests import reference
from tests.compiled import as_on_accelerators, on_the_cpu
from tests.reference import random_codes

seeds = st.integers(0, 2**32 - 1)


def assert_forms_agree(x, w, sliding, forms):
    strides, dilation, groups = sliding
    expected = reference.conv(x.astype(int), w.astype(int), strides, None, dilation, groups)
    for found in jax.jit(lambda x, w: [form(x, w, sliding) for form in forms])(x, w):
        assert found.dtype == np.int32
        np.testing.assert_array_equal(found, expected)


@pytest.mark.thorough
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
    suits = {
        conv_forms.with_groups_joined: groups > 1,
        conv_forms.with_whole_words: groups == 1,
        conv_forms.with_pixels_joined: groups == 1,
        conv_forms.as_one_row: groups == rank == 1,
        conv_forms.with_depth_in_channels: groups == 1 < rank,
        conv_forms.with_rows_joined: groups == 1 < rank and strides[-2] == 1,
        conv_forms.with_strides_in_channels: groups == 1 and dilation == (1, 1),
    }
    forms = [conv.conv, conv_forms.as_matmul]
    forms += [functools.partial(form, conv_forms.as_matmul) for form in suits if suits[form]]
    forms += [conv_forms.by_taps] * bool(depth == 1 or (groups == 1 and w.size // width <= 36))
    assert_forms_agree(x, w, Sliding(strides, dilation, groups), forms)
    with on_the_cpu():  # a GPU has no int8 convolution with int32 sums
        own = [conv.on_cpu, conv_forms.plain_conv]
        assert_forms_agree(x, w, Sliding(strides, dilation, groups), own)


@pytest.mark.parametrize(
    ("window", "strides"), [((7, 7), (2, 2)), ((4, 4), (4, 4)), ((3, 7), (1, 4)), ((2, 1), (3, 2))]
)
def test_strides_over_few_channels(rng, window, strides):
    x, w = random_codes(rng, (2, 14, 17, 3)), random_codes(rng, (*window, 3, 20))
    blocks = functools.partial(conv_forms.with_strides_in_channels, conv_forms.plain_conv)
    assert_forms_agree(x, w, Sliding(strides, (1, 1), 1), [conv.conv])
    with on_the_cpu():
        assert_forms_agree(x, w, Sliding(strides, (1, 1), 1), [blocks])


def test_a_flag_of_one_example_counts_for_all():
    for flags, expected in (([[0, 0], [0, 1]], [True] * 2), ([[0, 0], [0, 0]], [False] * 2)):
        assert jax.vmap(lanes.any_in_batch)(np.bool_(flags)).tolist() == expected


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_a_mapped_convolution_keeps_its_groups(rng, axes):
    run = jax.vmap(functools.partial(conv.on_cpu, sliding=Sliding((1, 2), (1, 1), 1)), axes)
    x, w = random_codes(rng, (3, 2, 5, 6, 20)), random_codes(rng, (3, 2, 3, 20, 6))
    given = [own if axis == 0 else own[0] for own, axis in zip((x, w), axes, strict=True)]
    pairs = zip(*map(np.broadcast_to, given, (x.shape, w.shape)), strict=True)
    expected = [
        reference.conv(a.astype(int), b.astype(int), (1, 2), None, (1, 1), 1) for a, b in pairs
    ]
    with on_the_cpu():
        np.testing.assert_array_equal(jax.jit(run)(*given), expected)
    assert "feature_group_count = 3" not in jax.jit(run).lower(*given).as_text()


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
    sliding = Sliding((1, 1), (1, 1), 1)
    assert_forms_agree(random_codes(rng, x), random_codes(rng, w), sliding, [conv.conv])


@pytest.mark.parametrize("x", [(40,), (1, 40), (0, 40), (3, 5, 40), (2, 0)])
@pytest.mark.parametrize("columns", [1, 7])
def test_matmul(rng, x, columns):
    x, w = random_codes(rng, x), random_codes(rng, (x[-1], columns))
    for form in (matmul.matmul, matmul.plain_matmul):
        np.testing.assert_array_equal(jax.jit(form)(x, w), x.astype(int) @ w.astype(int))


@pytest.mark.parametrize(
    ("subscripts", "a", "b", "axes"),
    [
        ("mk,kn->mn", (3, 77), (77, 9), (((1,), (0,)), ((), ()))),
        ("mk,kn->mn", (2, 0), (0, 3), (((1,), (0,)), ((), ()))),
        ("bmk,bkn->bmn", (2, 3, 27), (2, 27, 4), matmul.BATCHED),
        ("jmbk,knjb->bmn", (7, 3, 2, 6), (6, 5, 7, 2), (((0, 3), (2, 0)), ((2,), (3,)))),
    ],
)
def test_products_of_codes_are_exact_on_every_platform(rng, subscripts, a, b, axes):
    a, b = random_codes(rng, a), random_codes(rng, b)
    expected = np.einsum(subscripts, a.astype(int), b.astype(int))
    run = functools.partial(matmul.int8_dot, axes=axes)
    for found in (run(a, b), *as_on_accelerators(run, a, b)):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("platform", "depth"), [("cpu", "77"), ("cuda", "80")])
def test_a_gpu_multiplies_whole_words(rng, platform, depth):
    """At other depths, XLA may pick a kernel that doubles the sums."""
    traced = jax.jit(matmul.matmul).trace(random_codes(rng, (3, 77)), random_codes(rng, (77, 9)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert re.findall(r"dot_general.*tensor<3x(\d+)xi8>", text) == [depth]


@pytest.mark.parametrize("axes", [(0, 0, None), (0, None, None), (None, 0, None), (0, None, 0)])
def test_vectors_less_a_zero_point(rng, axes):
    stacks = random_codes(rng, (3, 1, 77)), np.int32([-128, 5, 127]), random_codes(rng, (3, 77, 9))
    given = [own if axis == 0 else own[0] for own, axis in zip(stacks, axes, strict=True)]
    x, zero, w = (
        np.broadcast_to(a, b.shape).astype(int) for a, b in zip(given, stacks, strict=True)
    )
    found = jax.jit(jax.vmap(matmul.of_vector, axes))(*given)
    np.testing.assert_array_equal(found, (x - zero[:, None, None]) @ w)


@pytest.mark.parametrize("depth", [1, 7, 8, 15, 16, 203])
@pytest.mark.parametrize("is_wide", [False, True])
def test_column_sums(rng, depth, is_wide):
    x = rng.integers(-999, 999, (2, depth, 5), np.int32)
    found = jax.jit(lambda x: lanes.column_sums(lambda take: take(x), depth, is_wide))(x)
    np.testing.assert_array_equal(found, x.sum(1))


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 1, 1), (2, 1, 3)])
def test_few_channels_keep_their_own_parameters(rng, shape):
    x, gain = rng.integers(-99, 99, (2, 700, 3), np.int32), rng.integers(1, 99, shape, np.int32)
    found = jax.jit(functools.partial(lanes.per_channel, jax.numpy.multiply))(x, gain)
    np.testing.assert_array_equal(found, x * gain)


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


@pytest.mark.sampled(quick=1, thorough=2)
@pytest.mark.parametrize("shape", [(2, 7, 8, 160), (1, 6, 6, 32), (1, 3, 5, 256)])
def test_winograds_form_is_exact_up_to_its_bound_and_declines_beyond(rng, shape):
    @jax.jit
    def both(x, w):
        declined = np.zeros((shape[0], shape[1] - 2, shape[2] - 2, 8), np.int32)
        return winograd.conv(x, w, lambda: declined)

    depth = min(shape[-1], 128)
    most = min(2**24 // (512 * 9 * depth), 127)
    window = (3, 3, shape[-1], 8)
    odd = np.full(window, most - 1 + most % 2, np.int8)  # odd sums show a lost bit
    for x in (
        random_codes(rng, shape),
        np.full(shape, -128, np.int8),
        np.full(shape, 127, np.int8),
    ):
        for w in (rng.integers(-60, 61, window, np.int8), odd, -odd):
            expected = reference.conv(x.astype(int), w.astype(int), (1, 1), None, (1, 1), 1)
            np.testing.assert_array_equal(both(x, w), expected)
    assert not np.asarray(both(x, np.full(window, 127, np.int8))).any()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float8_level_and_its_code(dtype):
    codes = np.arange(256, dtype=np.uint8).view(jax.numpy.dtype(dtype))
    levels = np.asarray(decoding.float8_levels(codes.view(np.int8), codes.dtype))
    np.testing.assert_array_equal(levels, codes.astype(np.float32))
    back, is_nan = np.asarray(decoding.float8_codes(levels, codes.dtype)), np.isnan(levels)
    np.testing.assert_array_equal(back.view(np.uint8)[~is_nan], codes.view(np.uint8)[~is_nan])
    assert np.isnan(back.astype(np.float32)[is_nan]).all()
