import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqnn
from jqnn.calibration import rounding
from jqnn.ops.products.convolution import Geometry
from tests.models import normal, weight


def correlated(seed, *shape):
    mixing = normal(7, shape[-1], shape[-1]) * (0.8 ** np.arange(shape[-1]))[:, None]
    return (normal(seed, *shape) @ mixing + 1).astype(np.float32)


def three_bits(target):
    return [jqnn.choose_qparams(target, symmetric=True, axis=-1, bits=3)]


def test_the_codes_are_those_of_textbook_gptq():
    """Optimal brain surgeon, one weight at a time, with an explicit inverse."""
    x, w = correlated(0, 4000, 100).astype(np.float64), weight(1, 100, 6)
    hessian, scale = x.T @ x + 40 * np.eye(100), abs(w).max(0) / 3
    left, rest, expected = list(np.argsort(-np.diag(hessian))), w.astype(np.float64), 0 * w
    while left:
        column = np.linalg.inv(hessian[np.ix_(left, left)])[0]
        expected[left[0]] = np.clip(np.round(rest[left[0]] / scale), -3, 3)
        error = rest[left[0]] - expected[left[0]] * scale
        rest[left] -= np.outer(column / column[0], error)
        left.pop(0)

    padded = np.eye(128, dtype=np.float32)
    padded[:100, :100] = hessian
    bounds = (jnp.full((1, 6), bound, jnp.float32) for bound in (-3, 3))
    steps, _ = rounding._nearest_planes(jnp.pad(w, ((0, 28), (0, 0))), padded, scale[None], *bounds)
    np.testing.assert_array_equal(steps[:100, 0], expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "window", "geometry"),
    [
        ((64, 30, 12), (3,), Geometry((2,), ((1, 0),), (2,), (1,), 1)),
        ((32, 7, 6, 12), (3, 2), Geometry((1, 2), ((1, 1), (0, 1)), (1, 1), (1, 1), 2)),
        ((32, 4, 4, 12), (3, 3), Geometry((1, 1), ((2, 1), (2, 1)), (1, 1), (2, 2), 1)),
        ((32, 4, 5, 3, 12), (2, 2, 2), Geometry((1,) * 3, ((0, 1),) * 3, (1,) * 3, (1,) * 3, 1)),
    ],
    ids=["dilated", "grouped", "transposed", "3-D"],
)
def test_every_kind_of_convolution_ends_nearer_than_with_nearest(shape, window, geometry):
    w, space = weight(1, *window, 12 // geometry.groups, 4), "DHW"[: len(window)]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")

    def conv(x, w):
        strides, padding, dilation, gaps, groups = geometry
        return lax.conv_general_dilated(x, w, strides, padding, gaps, dilation, layout, groups)

    x, unseen = correlated(0, *shape), correlated(1, *shape)
    codes, shift = rounding.compensated(w, geometry.groups, [(x, x, geometry)], 1, three_bits, True)
    errors = [
        np.asarray(conv(y, jqnn.dequantize(codes) - w)) + np.asarray(shift) for y in (x, unseen)
    ]
    nearest = np.asarray(conv(unseen, jqnn.fake_quantize(w, *three_bits(w)) - w)).reshape(-1, 4)
    np.testing.assert_allclose(errors[0].reshape(-1, 4).mean(0), 0, atol=1e-5)
    assert np.square(errors[1]).mean() < 0.7 * nearest.var(0).mean()


@pytest.mark.thorough
def test_a_deep_layer_in_blocks_undoes_the_error_in_its_input(monkeypatch):
    monkeypatch.setattr(rounding, "MOST_DEPTH", 64)
    x, w = normal(0, 2, 25_000, 150), weight(1, 150, 4)
    inputs = [(part, 0.8 * part + 0.1, None) for part in x]
    codes, shift = rounding.compensated(w, 1, inputs, 2, lambda t: [jqnn.choose_qparams(t)], True)
    found = (0.8 * x + 0.1) @ np.asarray(jqnn.dequantize(codes)) + np.asarray(shift)
    assert jqnn.compare(x @ w, found).sqnr_db > 35
