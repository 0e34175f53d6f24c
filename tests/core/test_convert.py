import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor


def codes(x, *args, **kwargs):
    return jqnn.quantize(x, QParams(*args, **kwargs)).values.tolist()


def test_infinities_saturate_and_nan_is_the_lowest_code(both_widths):
    assert codes([np.inf, 1e10, -np.inf, np.nan], 1.0, 3, "uint8") == [255, 255, 0, 0]


def test_fake_and_real_quantization_agree_on_ties(both_widths):
    x, qparams = [0.5, 1.5, 2.5], QParams(1.0, 1)
    assert jqnn.quantize(x, qparams).values.tolist() == [1, 3, 3]
    assert jqnn.fake_quantize(x, qparams).tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"narrow": True}, [-127, 127]),
        ({"bits": 4}, [-8, 7]),
        ({"bits": 2, "dtype": "uint8"}, [0, 3]),
        ({"dtype": "int16"}, [-32768, 32767]),
        ({"dtype": "int32", "zero_point": 5}, [-(2**31), 2**31 - 1]),
    ],
)
def test_code_ranges(settings, expected):
    assert codes([-1e20, 1e20], 1.0, **settings) == expected


def test_bits_can_be_swept_with_vmap():
    highest = jax.vmap(lambda bits: jqnn.quantize(1e9, QParams(1.0, bits=bits)).values)
    assert highest(jnp.arange(2, 9)).tolist() == [1, 3, 7, 15, 31, 63, 127]


def test_per_axis_round_trip(both_widths):
    x, qparams = [[0, 2, 4, 6], [0, 1, 2, 3]], QParams([2, 1], [4, 5], axis=0)
    q = jqnn.quantize(x, qparams)
    assert q.values.tolist() == [[4, 5, 6, 7], [5, 6, 7, 8]]
    assert jqnn.dequantize(q).tolist() == x


def test_int32_codes_do_not_wrap_around_their_zero_point():
    assert jqnn.dequantize(QTensor([2**31 - 1], QParams(1.0, -(2**31), "int32"))) == 2.0**32


def test_float16_results_stay_finite():
    q = QTensor([127, -128], QParams(1000.0))
    assert jqnn.dequantize(q, jnp.float16).tolist() == [65504, -65504]


def test_a_short_last_block():
    x = [1, -3, 7, 2, 0.5]
    qparams = jqnn.choose_qparams(x, symmetric=True, axis=0, block_size=4, bits=4)
    np.testing.assert_allclose(qparams.scale, [1, 1 / 14], rtol=1e-7)
    assert jqnn.quantize(x, qparams).values.tolist() == [1, -3, 7, 2, 7]


@pytest.mark.parametrize("symmetric", [False, True])
def test_an_all_zero_channel_has_a_usable_scale(symmetric):
    x = [[0.0, 0.0], [1.0, -1.0]]
    qparams = jqnn.choose_qparams(x, axis=0, symmetric=symmetric)
    assert np.all(qparams.scale > 0)
    assert jqnn.fake_quantize(x, qparams)[0].tolist() == [0, 0]


@pytest.mark.sampled(quick=7)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_chosen_parameters_cover_the_data_tightly(rng, both_widths, dtype, symmetric):
    x = (rng.standard_t(2, size=(5, 200)) + 1).astype(np.float32)
    x[:, 0] = 0
    qparams = jqnn.choose_qparams(x, dtype, symmetric=symmetric, axis=0)
    y, steps = np.asarray(jqnn.fake_quantize(x, qparams)), 2 ** np.iinfo(dtype).bits - 1
    scale = 2 * abs(x).max(1) / (steps - 1) if symmetric else np.ptp(x, axis=1) / steps
    np.testing.assert_allclose(qparams.scale, scale, rtol=1e-6)
    assert np.all(abs(y - x) <= 0.51 * scale[:, None])
    assert not y[:, 0].any()


def test_choosing_refuses_infinity():
    with pytest.raises(ValueError, match="x must be finite, got -inf at index 0"):
        jqnn.choose_qparams([-np.inf, 1, 2])


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_gradients(differentiate):
    def fake(x, scale, zero_point):
        return jqnn.fake_quantize(x, QParams(scale, zero_point, bits=4))

    dx, dscale, dzero = differentiate(fake, (0, 1, 2))(jnp.array([0.6, 9.0, -9.0]), 0.5, 1.0)
    np.testing.assert_array_equal(dx, np.diag([1, 0, 0]))
    np.testing.assert_allclose(dscale, [1 - 1.2, 7 - 1, -8 - 1], rtol=1e-6)
    np.testing.assert_array_equal(dzero, [0, -0.5, -0.5])


def test_compare():
    found = jqnn.compare({"y": np.array([3.0, 4.0])}, {"y": QTensor([6, 9], QParams(0.5))})
    assert found == jqnn.Comparison(0.5, 0.25, 0.5, 20.0)
    assert jqnn.compare([np.inf, 0.0], [np.inf, 0.0]) == jqnn.Comparison(0, 0, 1, np.inf)
    with pytest.raises(ValueError, match=r"same shapes, got \(2,\) and \(2, 1\)"):
        jqnn.compare(np.zeros(2), np.zeros((2, 1)))


def test_a_float16_scale_divides_in_float16(rng):
    x, scale = np.float16(rng.normal(size=4096) * 9), np.float16(0.1)
    expected = np.clip(np.round(x / scale), -128, 127)
    assert np.any(expected != np.clip(np.round(np.float32(x) / np.float32(scale)), -128, 127))
    np.testing.assert_array_equal(jax.jit(jqnn.quantize)(x, QParams(scale)).values, expected)


def test_a_zero_point_of_another_integer_type():
    assert codes(jnp.bfloat16([1.0]), 0.5, np.int8(100), "uint8") == [102]


@pytest.mark.parametrize(("numerics", "code"), [("onnx", 0), ("torch-x86", 255)])
def test_nan_goes_where_the_runtime_puts_it(numerics, code):
    assert jqnn.quantize(np.nan, QParams(1.0, 3, "uint8"), numerics=numerics).values == code


def test_requantizing_between_granularities_and_widths():
    q = QTensor([[100, -50], [8, 6]], QParams([0.5, 4.0], axis=0))
    blocks = QParams([[0.25], [0.125]], 0, "int16", axis=1, block_size=2)
    assert jqnn.requantize(q, blocks).values.tolist() == [[200, -100], [256, 192]]
    assert jqnn.requantize(q, QParams(2.0**-20, 0, "int32")).values[0, 0] == 50 * 2**20
