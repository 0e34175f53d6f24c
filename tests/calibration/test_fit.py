import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqnn
from jqnn.calibration import moments, slabs
from jqnn.calibration.fit import Sample, fit
from jqnn.ops.products.convolution import Geometry
from jqnn.spec.specs import LayerSpec, Spec
from tests.models import normal, spec_of, weight

INT8 = spec_of()
INT4 = spec_of("int4", granularity="block", block_size=32)
W = weight(1, 80, 24)


def per_token(x):
    scale = jnp.maximum(abs(x).max(-1, keepdims=True), 1e-30) / 127
    return jnp.round(x / scale) * scale


def correlated(seed, *shape):
    mixing = normal(7, shape[-1], shape[-1]) * (0.9 ** np.arange(shape[-1]))[:, None]
    return (normal(seed, *shape) @ mixing + 1).astype(np.float32)


def with_outliers(seed, *shape):
    x = np.array(normal(seed, *shape))
    x[..., 3] *= 60
    return x


def fitted_to(inputs, w, settings, rounding="nearest", activations=None, is_table=False, **more):
    own = Spec(mode="dynamic" if activations else "float")
    more = {"correct_bias": False, "weights": settings.replace(rounding=rounding), **more}
    return fit(w, inputs, LayerSpec(activations=own, **more), is_table=is_table)


def linear(x, settings, w=W, **options):
    return fitted_to([Sample(x)], w, settings, **options)


def outputs(fitted, x, activations=lambda x: x, apply=np.matmul):
    x = x if fitted.input_shift is None else x - np.asarray(fitted.input_shift)
    x = x if fitted.input_gain is None else x / np.asarray(fitted.input_gain)
    x = np.asarray(activations(x.reshape(len(x), -1))).reshape(x.shape)
    y = np.asarray(apply(x, np.asarray(jqnn.dequantize(fitted.weight)).T))
    return y if fitted.bias is None else y + np.asarray(fitted.bias)


def error(fitted, x, *more, w=W):
    return np.square(outputs(fitted, x, *more) - x @ w).mean()


@pytest.mark.thorough
def test_the_codes_are_those_of_textbook_gptq_with_blocks_of_scales():
    """Optimal brain surgeon with an explicit inverse. The last block is short."""
    x = correlated(0, 512, 80)
    found = linear(x, INT4, rounding="gptq").weight
    products = np.float64(x).T @ x
    variance = np.diag(products)  # the layer pads its depth to 128
    hessian = products + np.diag(0.25 * 128 / 512 * variance + 0.01 * variance.sum() / 128)
    scale = np.repeat([abs(W[at : at + 32]).max(0) / 7 for at in (0, 32, 64)], 32, 0)
    left, rest, expected = list(np.argsort(-variance)), np.float64(W), np.zeros(W.shape)
    while left:
        column, at = np.linalg.inv(hessian[np.ix_(left, left)])[0], left[0]
        expected[at] = np.clip(np.round(rest[at] / scale[at]), -7, 7)
        rest[left] -= np.outer(column / column[0], rest[at] - expected[at] * scale[at])
        left.pop(0)
    # One tie that float32 breaks the other way changes the rest of its column.
    assert (expected == np.asarray(found.values).T).all(0).sum() >= 22


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        spec_of("uint4", symmetric=False, granularity="block", block_size=32, observer="mse"),
        spec_of("int8", bits=3, granularity="tensor"),
        spec_of("nf4", granularity="block", block_size=32),
        spec_of("mxfp4", granularity="block", block_size=32),
        spec_of("fp8"),
    ],
    ids=lambda settings: settings.dtype,
)
def test_gptq_halves_the_error_in_every_format(settings):
    x, unseen = correlated(0, 512, 80), correlated(1, 512, 80)
    plain = error(linear(x, settings), unseen)
    assert error(linear(x, settings, rounding="gptq"), unseen) < plain / 2


@pytest.mark.thorough
def test_slabs_and_blocks_of_depth_keep_their_own_scales(monkeypatch):
    monkeypatch.setattr(moments, "MOST_DEPTH", 64)
    monkeypatch.setattr(slabs, "SLAB", 1000)
    w = weight(1, 150, 11) * np.float32(3 ** (np.arange(150) // 32))[:, None]
    x = correlated(0, 600, 150) / np.float32(3 ** (np.arange(150) // 32)) ** 0.5
    fitted = linear(x, INT4, w, rounding="gptq", correct_bias=True)
    plain = linear(x, INT4, w)
    np.testing.assert_array_equal(fitted.weight.qparams.scale, plain.weight.qparams.scale)
    assert error(fitted, x, w=w) < 0.7 * error(plain, x, w=w)
    np.testing.assert_allclose((outputs(fitted, x) - x @ w).mean(0), 0, atol=1e-3)


def test_a_few_huge_rows_do_not_decide_the_bias():
    x = correlated(0, 512, 80) + 2
    spoiled = x.copy()
    spoiled[0, 5] = 1e5
    fitted = linear(spoiled, INT4, correct_bias=True)
    before, after = ((outputs(f, x) - x @ W).mean(0) for f in (linear(x, INT4), fitted))
    assert abs(after).max() < 0.02 * abs(before).max()


@pytest.mark.parametrize(
    ("rescale", "settings", "activations"), [("smooth", INT8, per_token), ("awq", INT4, None)]
)
def test_a_gain_tames_a_loud_channel(rescale, settings, activations):
    x, unseen = with_outliers(0, 512, 80), with_outliers(1, 512, 80)
    fitted = linear(x, settings, rescale=rescale, activations=activations)
    assert fitted.input_shift is None
    assert np.argmax(fitted.input_gain) == 3
    rounds = activations or (lambda x: x)
    assert error(fitted, unseen, rounds) < error(linear(x, settings), unseen, rounds) / 3


def test_only_steady_outliers_are_shifted_and_a_table_stays_accurate():
    x, unseen = (normal(seed, 512, 80) + np.float32(0.5) for seed in (0, 1))
    for each in (x, unseen):
        each[:, [7, 9]] += np.float32([200, -90])
    fitted = linear(x, INT8, rescale="smooth", activations=per_token, is_table=True)
    assert np.flatnonzero(fitted.input_shift).tolist() == [7, 9]
    assert error(fitted, unseen, per_token) < error(linear(x, INT8), unseen, per_token) / 100
    table = np.asarray(jqnn.dequantize(fitted.weight)) / np.asarray(
        1 if fitted.input_gain is None else fitted.input_gain
    )
    assert jqnn.compare(W.T, table).sqnr_db > 40


@pytest.mark.parametrize(
    "x",
    [
        np.zeros((512, 80), np.float32),
        np.tile(with_outliers(0, 1, 80), (512, 1)) * (1 + 1e-6 * normal(1, 512, 80)),
        with_outliers(0, 1, 80) * np.geomspace(0.1, 10, 512, dtype=np.float32)[:, None],
        with_outliers(0, 512, 80) * np.float32(np.arange(512) < 40)[:, None],
        normal(0, 512, 80),
    ],
    ids=["zeros", "constant", "one direction", "few rows", "nothing to gain"],
)
def test_poor_data_leaves_the_layer_as_it_is(x):
    fitted = linear(x, INT8, rescale="smooth", activations=per_token)
    assert fitted[1:] == (None,) * 6
    np.testing.assert_array_equal(fitted.weight.values, linear(x, INT8).weight.values)


def test_gptq_on_zeros_rounds_to_nearest():
    fitted = linear(np.zeros((512, 80), np.float32), INT4, rounding="gptq")
    np.testing.assert_array_equal(fitted.weight.values, fitted_to([], W, INT4).weight.values)


def test_channels_that_were_quiet_are_not_boosted():
    x, unseen = with_outliers(0, 512, 80), with_outliers(1, 512, 80)
    x[:, 20:] *= 1e-4
    fitted = linear(x, INT8, rescale="smooth", activations=per_token)
    assert fitted.input_gain is not None
    assert error(fitted, unseen, per_token) < error(linear(x, INT8), unseen, per_token)


def test_small_rows_are_not_given_up_for_large_ones():
    x = np.array(normal(0, 512, 80))
    x[:, 7] += 200
    x[:100] = 1e-4 * normal(1, 100, 80)
    fitted = linear(x, INT8, rescale="smooth", activations=per_token)
    relative = np.linalg.norm(outputs(fitted, x, per_token) - x @ W, axis=1)
    assert (relative < 0.05 * np.linalg.norm(x @ W, axis=1)).all()


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("groups", [1, 2, 12])
def test_convolutions_are_rescaled_and_compensated(groups):
    w = weight(1, 3, 2, 12 // groups, 24)
    geometry = Geometry((1, 2), ((1, 1), (0, 1)), (1, 1), (1, 1), groups)

    def conv(x, kernel):
        layout, kernel = ("NHWC", "HWIO", "NHWC"), kernel.reshape(w.shape)
        return lax.conv_general_dilated(x, kernel, *geometry[:2], None, None, layout, groups)

    def errors(fitted, x, *rounds):
        return outputs(fitted, x, *rounds, apply=conv) - np.asarray(conv(x, w))

    x, unseen = (with_outliers(seed, 16, 7, 6, 12) for seed in (0, 1))
    inputs = [Sample(x[:8], geometry), Sample(x[8:], geometry)]
    fitted = fitted_to(inputs, w, INT8, rescale="smooth", activations=per_token)
    plain = fitted_to(inputs, w, INT8)
    assert fitted.input_shift is None
    before, after = (np.median(abs(errors(f, unseen, per_token))) for f in (plain, fitted))
    assert after < 0.7 * before

    x, coarse = correlated(0, 32, 7, 6, 12), spec_of("int4", observer="mse")
    fitted = fitted_to([Sample(x, geometry)], w, coarse, rounding="gptq", correct_bias=True)
    np.testing.assert_allclose(errors(fitted, x).mean((0, 1, 2)), 0, atol=1e-3)
    assert (
        np.square(errors(fitted, x)).mean() < np.square(errors(fitted_to([], w, coarse), x)).mean()
    )


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "window", "geometry"),
    [
        ((64, 30, 12), (3,), Geometry((2,), ((1, 0),), (2,), (1,), 1)),
        ((32, 4, 4, 12), (3, 3), Geometry((1, 1), ((2, 1), (2, 1)), (1, 1), (2, 2), 1)),
        ((32, 4, 5, 3, 12), (2, 2, 2), Geometry((1,) * 3, ((0, 1),) * 3, (1,) * 3, (1,) * 3, 1)),
    ],
    ids=["dilated", "transposed", "3-D"],
)
def test_every_kind_of_convolution_ends_nearer_than_with_nearest(shape, window, geometry):
    w, space, coarse = weight(1, *window, 12, 4), "DHW"[: len(window)], spec_of(bits=3)
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")

    def errors(fitted, x):
        (strides, padding, dilation, gaps, _), found = geometry, jqnn.dequantize(fitted.weight)
        change = found.T.reshape(w.shape) - w
        y = lax.conv_general_dilated(x, change, strides, padding, gaps, dilation, layout)
        return np.asarray(y).reshape(-1, 4) + np.asarray(0 if fitted.bias is None else fitted.bias)

    x, unseen = correlated(0, *shape), correlated(1, *shape)
    fitted = fitted_to([Sample(x, geometry)], w, coarse, rounding="gptq", correct_bias=True)
    np.testing.assert_allclose(errors(fitted, x).mean(0), 0, atol=1e-5)
    plain = errors(fitted_to([], w, coarse), unseen)
    assert np.square(errors(fitted, unseen)).mean() < 0.7 * plain.var(0).mean()


@pytest.mark.thorough
def test_a_deep_layer_in_blocks_undoes_the_error_in_its_input(monkeypatch):
    monkeypatch.setattr(moments, "MOST_DEPTH", 64)
    x, w = normal(0, 2, 25_000, 150), weight(1, 150, 4)
    inputs = [Sample(0.8 * part + 0.1, exact=part) for part in x]
    fitted = fitted_to(inputs, w, INT8, rounding="gptq", correct_bias=True)
    assert jqnn.compare(x @ w, outputs(fitted, 0.8 * x + 0.1)).sqnr_db > 35


@pytest.mark.thorough
def test_rows_that_come_in_another_order_are_not_taken_for_errors():
    x = normal(0, 20_000, 80)
    fitted = fitted_to([Sample(x, exact=x[::-1])], W, INT8, rounding="gptq")
    assert jqnn.compare(x @ W, outputs(fitted, x)).sqnr_db > 40


def test_no_inputs_are_named():
    with pytest.raises(ValueError, match="no inputs"):
        linear(np.ones((0, 80), np.float32), INT8, rounding="gptq")
