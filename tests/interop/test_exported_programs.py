"""Random programs, exported and run as a user would run them, against jqnn."""

import jax
import numpy as np
import pytest

import jqnn
from jqnn.interop import to_stablehlo
from tests.interop.exporting import Exported
from tests.interop.random_programs import program
from tests.models import unchecked

# A random program may well compute a constant, and that must export too.
pytestmark = pytest.mark.filterwarnings("ignore:a tensor after .* is constant")


def quantized(seed):
    drawn = program(seed)
    given = drawn.function, [drawn.calibration], unchecked(drawn.recipe)
    return jqnn.quantize_model(*given, shapes=drawn.shapes), drawn


def assert_matches(run, qmodel, inputs, has_floats):
    """Equal to float32 rounding. If a float step feeds a quantizer, that can decide a rare tie."""
    moved = 0
    for x in inputs:
        found, expected = np.asarray(run(x)), np.asarray(qmodel(x))
        np.testing.assert_array_equal(np.isnan(found), np.isnan(expected), strict=True)
        found, expected = np.nan_to_num(found), np.nan_to_num(expected)
        errors = abs(found - expected).reshape(len(x), -1).max(1)
        assert errors.max() <= 0.03 * abs(expected).max()
        moved += np.sum(errors > 1e-5 * abs(expected).max())
    assert moved <= has_floats


@pytest.mark.sampled(quick=0, thorough=6)
@pytest.mark.parametrize("seed", range(100))
def test_a_default_session_gives_jqnns_results(seed, tmp_path):
    qmodel, drawn = quantized(seed)
    if drawn.refused:
        with pytest.raises(ValueError, match=f"cannot write these ops:\n  {drawn.refused}: "):
            Exported(qmodel, tmp_path)
        return
    exported = Exported(qmodel, tmp_path)
    assert exported.saturating == []
    assert "MatMulNBits" not in exported.kernels
    has_floats = bool(exported.result.float_ops) or "DequantizeLinear" in exported.kernels
    assert_matches(lambda x: exported(x)[0], qmodel, drawn.inputs, has_floats)


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("seed", range(12))
def test_stablehlo_gives_jqnns_results(seed):
    qmodel, drawn = quantized(seed)
    restored = jax.export.deserialize(to_stablehlo(qmodel).serialize())
    assert_matches(restored.call, qmodel, drawn.inputs, has_floats=True)
