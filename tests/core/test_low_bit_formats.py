"""Codebooks, small floats, coded scales and 2-D blocks, against NumPy and ml_dtypes."""

import pickle

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jqnn
from jqnn import Codebook, QParams, float_type

W = np.random.default_rng(0).standard_t(4, (12, 64)).astype(np.float32)
LEVELS = Codebook([0.9, -1, -0.3, 0.1, 0.4])


def coded(dtype, x=W, **options):
    return jqnn.quantize(x, jqnn.choose_qparams(x, dtype, **options))


def reals(q):
    return np.asarray(jqnn.dequantize(q))


def test_a_codebook_takes_the_nearest_level_and_covers_both_ends():
    q, levels = coded(LEVELS, axis=0), np.float32(LEVELS.levels)
    scale = np.maximum(W.min(1) / levels[0], W.max(1) / levels[-1])[:, None]
    index = abs(W[..., None] / scale[..., None] - levels).argmin(-1)
    np.testing.assert_array_equal(q.values, index)
    np.testing.assert_allclose(reals(q), levels[index] * scale, rtol=1e-6)


def test_a_codebook_is_its_levels_in_any_order_and_after_pickling():
    assert Codebook(np.float64([0.4, 0.1, -0.3, -1, 0.9])) == LEVELS
    assert pickle.loads(pickle.dumps(LEVELS)).levels == LEVELS.levels
    assert eval(repr(LEVELS)) == LEVELS


@pytest.mark.parametrize(
    ("exponent", "mantissa", "reference"),
    [(2, 3, ml_dtypes.float6_e2m3fn), (3, 2, ml_dtypes.float6_e3m2fn)],
)
def test_fp6_rounds_as_ml_dtypes_does_ties_included(exponent, mantissa, reference):
    top = float(ml_dtypes.finfo(reference).max)
    x = np.arange(-top, top, 1 / 64, dtype=np.float32)
    q = jqnn.quantize(x, QParams(1.0, dtype=float_type(exponent, mantissa)))
    np.testing.assert_array_equal(reals(q), x.astype(reference).astype(np.float32))


def test_a_float_type_has_the_levels_of_its_fields():
    q = jqnn.quantize(np.linspace(0, 9, 200), QParams(1.0, dtype=float_type(2, 0)))
    assert np.unique(reals(q)).tolist() == [0, 1, 2, 4]
    assert float_type(4, 3) == "float8_e4m3fn"


def test_nvfp4_follows_its_definition():
    unit = abs(W).max() / np.float32(6 * 448)
    peaks = abs(W).reshape(12, 4, 16).max(2)
    scale = (peaks / 6 / unit).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * unit
    q = coded("nvfp4")
    np.testing.assert_allclose(q.qparams.scale, scale, rtol=1e-6)
    steps = np.clip(W / np.asarray(q.qparams.scale).repeat(16, 1), -6, 6)
    np.testing.assert_array_equal(
        np.float32(q.values), np.float32(steps.astype(ml_dtypes.float4_e2m1fn))
    )
    assert 8 * q.nbytes / q.size == 4.5


def test_two_and_three_levels_take_the_mean_magnitude():
    size = abs(W).mean(1, keepdims=True)
    np.testing.assert_allclose(reals(coded("binary", axis=0)), np.sign(W) * size, rtol=1e-5)
    expected = np.clip(np.round(W / size), -1, 1) * size
    np.testing.assert_allclose(reals(coded("ternary", axis=0)), expected, rtol=1e-5)


def test_a_fractional_zero_point_meets_both_extremes():
    q, low, high = coded("affine3", axis=0), W.min(1, keepdims=True), W.max(1, keepdims=True)
    step = (high - low) / 7
    np.testing.assert_allclose(reals(q), np.round((W - low) / step) * step + low, atol=1e-5)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_half_scale_is_the_nearest_to_the_full_one(half):
    options = {"symmetric": True, "axis": 1, "block_size": 16}
    full, own = (
        jqnn.choose_qparams(W, "int4", **options, scale_dtype=t) for t in ("float32", half)
    )
    np.testing.assert_array_equal(own.scale, np.asarray(full.scale).astype(half), strict=True)


def test_2d_blocks_share_a_scale_with_short_ones_at_the_ends():
    q = coded("fp8", block_size=(8, 24))
    peaks = np.maximum.reduceat(np.maximum.reduceat(abs(W), [0, 8], 0), [0, 24, 48], 1)
    scale = (peaks / 448).repeat(8, 0).repeat(24, 1)[:12, :64]
    expected = np.float32((W / scale).astype(ml_dtypes.float8_e4m3fn)) * scale
    np.testing.assert_allclose(reals(q), expected, rtol=1e-6)


# With the bytes of each tensor in a file: its codes, and its scales and zero points.
FILES = {
    "nvfp4": ({"dtype": "nvfp4"}, 384 + 48),
    "codebook": ({"dtype": LEVELS, "axis": 0}, 288 + 48),
    "fp6": ({"dtype": "fp6", "axis": 0}, 576 + 48),
    "mxfp6": ({"dtype": "mxfp6_e3m2"}, 576 + 24),
    "binary": ({"dtype": "binary", "axis": 0}, 96 + 48),
    "ternary": ({"dtype": "ternary", "axis": 0, "scale_dtype": "bfloat16"}, 192 + 24),
    "affine": ({"dtype": "affine4", "axis": 0, "scale_dtype": "float16"}, 384 + 24 + 24),
    "coded scales": ({"dtype": "nf4", "axis": 1, "block_size": 8, "scale_dtype": "fp8"}, 384 + 96),
    "2-D blocks": ({"dtype": "fp8", "block_size": (4, 32)}, 768 + 24),
}


@pytest.mark.sampled(quick=3)
@pytest.mark.parametrize("name", FILES)
def test_a_file_holds_the_same_values_at_their_true_size(name, tmp_path):
    (options, nbytes), path = FILES[name], tmp_path / "tree.jqnn"
    q = coded(**options)
    np.testing.assert_array_equal(reals(jax.jit(lambda x: coded(x=x, **options))(W)), reals(q))
    jqnn.save({"w": q}, path)
    np.testing.assert_array_equal(reals(jqnn.load(path)["w"]), reals(q))
    assert sum(x.nbytes for x in load_file(path).values() if x.size > 1) == nbytes


@pytest.mark.sampled(quick=1, thorough=2)
@pytest.mark.parametrize("name", FILES)
def test_zeros_stay_zeros(name):
    assert abs(reals(coded(x=0 * W, **FILES[name][0]))).max() < 1e-30


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Codebook([1]), r"levels must be a list of 2 to 256 .* got \[1\]"),
        (lambda: Codebook([1, 2, 1]), "different numbers"),
        (lambda: Codebook([0, np.nan]), "levels must be finite"),
        (lambda: float_type(5, 5), "exponent=5 and mantissa=5 make 11 bits"),
        (lambda: coded("mxfp4", scale_dtype="float16"), "'float16' does not fit mxfp4"),
        (lambda: coded("int4", scale_dtype="int8"), "scale_dtype='int8'"),
        (lambda: coded("int4", W * 1e9, scale_dtype="float16"), "cannot hold scales so large"),
        (lambda: coded("fp8", W[0], block_size=(4, 4)), r"block_size=\(4, 4\)"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_coded_scale_clips_no_block_of_wide_codes():
    x = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
    own = jqnn.choose_qparams(x, "int8", symmetric=True, axis=-1, block_size=16, scale_dtype="fp8")
    steps = np.repeat(own.scale, 16, -1)
    assert (abs(jqnn.fake_quantize(x, own) - x) <= 0.501 * steps).all()
