"""The gradients of `fake_quantize`, and stochastic rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams
from tests.layers import pytorch_gradients as cases

f32 = np.float32
KEY = jax.random.key(0)

# How parameters lie over a (3, 14) tensor: the options, their shape, and each value's own.
LAYOUTS = {
    "channel": ({"axis": 0}, (3,), lambda p: p[:, None]),
    "block": ({"axis": 1, "block_size": 4}, (3, 4), lambda p: p[:, np.arange(14) // 4]),
}


@pytest.mark.parametrize("name", cases.LEARNABLE)
def test_against_pytorchs_learnable_fake_quantize(name):
    def run(*arrays):
        y, backward = jax.vjp(
            lambda x, *leaves: jqnn.fake_quantize(x, QParams(*leaves, axis=0, bits=4)), *arrays
        )
        return y, *backward(cases.cotangent(y.shape))

    results = jax.jit(run)(cases.VALUES, *cases.LEARNABLE[name])
    for found, expected in zip(results, cases.stored(name), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        pytest.param("channel", None, id="channel"),
        pytest.param("block", None, id="block"),
        pytest.param("block", KEY, id="block-stochastic", marks=pytest.mark.thorough),
    ],
)
def test_both_modes_under_jit_and_vmap(rng, layout, key):
    options, shape, spread = LAYOUTS[layout]
    primals = [3 * rng.normal(size=(2, 3, 14)), rng.uniform(0.3, 0.6, (2, *shape))]
    primals = [*map(f32, primals), f32(rng.uniform(-2, 2, (2, *shape)))]
    tangents = [f32(rng.normal(size=p.shape)) for p in primals]
    cotangent = f32(rng.normal(size=(2, 3, 14)))

    @jax.vmap
    def fake(x, scale, zero_point):
        return jqnn.fake_quantize(x, QParams(scale, zero_point, bits=4, **options), key=key)

    (y, dy), gradients = jax.jit(
        lambda p, t: (jax.jvp(fake, p, t), jax.vjp(fake, *p)[1](cotangent))
    )(primals, tangents)
    (x, s, z), (dx, ds, dz) = (
        [first, *(np.stack([np.broadcast_to(spread(p), (3, 14)) for p in leaf]) for leaf in rest)]
        for first, *rest in (primals, tangents)
    )
    code = np.round(x / s) + np.round(z)
    inside = (code >= -8) & (code <= 7)
    assert 0.1 < inside.mean() < 0.9
    steps = np.round(np.asarray(y) / s)
    assert np.any(steps != np.clip(code, -8, 7) - np.round(z)) == (key is not None)
    parts = [inside * dx, (steps - inside * x / s) * ds, ~inside * -s * dz]
    np.testing.assert_allclose(dy, sum(parts), atol=1e-5)
    for gradient, tangent, part in zip(gradients, tangents, parts, strict=True):
        np.testing.assert_allclose(np.vdot(gradient, tangent), np.vdot(cotangent, part), rtol=1e-4)


def test_a_scale_gets_its_gradient_from_codes_that_bfloat16_cannot_hold():
    def fake(scale):
        return jqnn.fake_quantize(jnp.bfloat16(100), QParams(scale, 0, "int16"))

    assert jax.jit(jax.grad(fake))(f32(0.3)) == pytest.approx(333 - 100 / 0.3, abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["int8", pytest.param("int32", marks=pytest.mark.thorough)])
def test_stochastic_rounding_is_unbiased(dtype):
    count, steps = 40_000, f32([-100.75, -0.5, 0.02, 0.3, 7, 120.9])
    qparams, x = QParams(0.25, 3, dtype), np.tile(steps / 4, (count, 1))
    codes = np.asarray(jqnn.quantize(x, qparams, key=KEY).values) - 3
    assert np.all((codes == np.floor(steps)) | (codes == np.ceil(steps)))
    deviation = np.sqrt(steps % 1 * (1 - steps % 1) / count)
    assert np.all(abs(codes.mean(0) - steps) <= 4 * deviation)
    np.testing.assert_array_equal(jqnn.fake_quantize(x, qparams, key=KEY), codes / 4)


def test_stochastic_rounding_follows_its_key_and_saturates():
    x = f32([np.inf, 1e10, -np.inf, np.nan, *[0.5] * 40])
    rounded = jax.vmap(lambda key: jqnn.quantize(x, QParams(1.0, 3, "uint8"), key=key).values)
    first, again, other = jax.jit(lambda seeds: rounded(jax.vmap(jax.random.key)(seeds)))(
        np.uint32([0, 0, 1])
    ).tolist()
    assert first == again != other
    assert first[:4] == [255, 255, 0, 0]
    with pytest.raises(TypeError, match="key must be one PRNG key, got 0"):
        jqnn.fake_quantize(x, QParams(1.0), key=0)


@pytest.mark.thorough
def test_integerize_leaves_stochastic_rounding_alone():
    def fake(x):
        return jqnn.fake_quantize(x, QParams(1.0), key=KEY)

    x = np.full(40, 0.5, f32)
    np.testing.assert_array_equal(jax.jit(jqnn.integerize(fake))(x), jax.jit(fake)(x))


@pytest.mark.parametrize("key", [None, KEY], ids=["nearest", "stochastic"])
def test_a_gradient_through_codes_warns(key):
    def through(x, stop):
        q = jqnn.quantize(stop(x), QParams(0.5), key=key)
        return (jqnn.ops.leaky_relu(q) + x).sum()

    # JAX caches derivatives by shape, so no other test may use this one.
    x = np.ones((1, 11, 13), f32)
    jax.eval_shape(jax.grad(lambda x: through(x, jax.lax.stop_gradient)), x)
    with pytest.warns(UserWarning, match=r"float32\[1, 11, 13\].*zero.*fake_quantize"):
        jax.eval_shape(jax.grad(lambda x: through(x, lambda x: x)), x)
