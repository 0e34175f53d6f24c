import ml_dtypes
import numpy as np
import pytest

import jqnn
from jqnn.calibration import slabs
from jqnn.spec.specs import Spec
from tests.models import spec_of


def nearest(rows, spec):
    return slabs.joined(list(slabs.quantized_slabs(rows, spec)))


def heavy_tailed(*shape):
    return np.random.default_rng(0).standard_t(4, shape).astype(np.float32)


def errors(rows, **settings):
    return np.square(np.asarray(jqnn.dequantize(nearest(rows, spec_of(**settings)))) - rows)


def test_blocks_with_a_short_last_one_are_clipped_and_rounded_as_in_numpy():
    rows = heavy_tailed(5, 21)
    q = nearest(rows, spec_of("int4", granularity="block", block_size=8, clip=0.75))
    scale = np.stack([abs(rows[:, at : at + 8]).max(1) for at in (0, 8, 16)], 1) * 0.75 / 7
    np.testing.assert_allclose(q.qparams.scale, scale, rtol=1e-6)
    steps = rows / np.repeat(scale, 8, 1)[:, :21]
    np.testing.assert_array_equal(q.values, np.clip(np.round(steps), -7, 7))


def test_float8_codes_are_those_of_ml_dtypes():
    rows = heavy_tailed(5, 21)
    q = nearest(rows.astype(ml_dtypes.bfloat16), spec_of("fp8"))
    rows = rows.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_allclose(q.qparams.scale, abs(rows).max(1) / 448, rtol=1e-6)
    expected = (rows / np.asarray(q.qparams.scale)[:, None]).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(np.float32(q.values), np.float32(expected))


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "int4", "symmetric": False},
        pytest.param({"dtype": "int8", "bits": 3}, marks=pytest.mark.thorough),
        pytest.param({"dtype": "uint2", "symmetric": False}, marks=pytest.mark.thorough),
        pytest.param({"dtype": "nf4"}, marks=pytest.mark.thorough),
        pytest.param({"dtype": "mxfp4"}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_mse_lowers_the_error_and_raises_it_in_no_block(settings):
    rows = heavy_tailed(24, 80)
    plain, best = (
        np.add.reduceat(errors(rows, granularity="block", block_size=32, **more), [0, 32, 64], 1)
        for more in (settings, settings | {"observer": "mse"})
    )
    assert (best <= plain * 1.001).all()
    assert best.sum() < 0.97 * plain.sum()


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
def test_slabs_give_what_one_piece_gives(monkeypatch, granularity):
    rows = heavy_tailed(11, 21)
    settings = spec_of("int4", granularity=granularity, block_size=8, observer="mse")
    whole = nearest(rows, settings)
    monkeypatch.setattr(slabs, "SLAB", 90)
    assert len(list(slabs.quantized_slabs(rows, settings))) == 3
    pieced = nearest(rows, settings)
    np.testing.assert_array_equal(pieced.values, whole.values)
    np.testing.assert_allclose(pieced.qparams.scale, whole.qparams.scale, rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_mse_does_not_depend_on_the_size_of_the_weights(size):
    rows, settings = heavy_tailed(8, 200), spec_of("int4", observer="mse")
    expected = nearest(rows, settings).values
    np.testing.assert_array_equal(nearest(rows * size, settings).values, expected)


def test_a_weight_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match="got nan for output 1 and input 0"):
        nearest(np.float32([[1, 2], [np.nan, 0]]), Spec())
