"""Canaries: each fails if XLA learns to see through a defence."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn.numerics import exact, runtime
from jqnn.numerics.base import Grid
from tests.compiled import as_on_accelerators

f32 = np.float32
CONTEXTS = {
    "jit": jax.jit,
    "vmap": lambda f: jax.jit(jax.vmap(f)),
    "scan": lambda f: lambda x: jax.lax.map(f, x),
}


@pytest.fixture(params=CONTEXTS)
def compile_(request):
    return CONTEXTS[request.param]


@pytest.fixture
def x(rng):
    return rng.normal(size=(8, 512)).astype(f32)


def test_divide_is_not_a_product_with_the_reciprocal(compile_, x):
    assert np.any(x / f32(0.3) != x * (1 / f32(0.3)))
    found = compile_(lambda x: exact.divide(x, jnp.float32(0.3)))(x)
    np.testing.assert_array_equal(found, x / f32(0.3))


def test_divide_holds_when_both_sides_are_broadcast(x):
    spread = jax.jit(lambda a, b: exact.ratio(jnp.full((4, 8), a), b))
    pairs = list(zip(*x[:2, :50], strict=True))
    assert [spread(a, b)[0, 0] for a, b in pairs] == [a / b for a, b in pairs]
    for row in (x[:1], x[:, :1]):
        found = jax.jit(lambda row: exact.ratio(jnp.broadcast_to(row, x.shape), f32(0.3)))(row)
        np.testing.assert_array_equal(found, np.broadcast_to(row / f32(0.3), x.shape))


def test_an_approximate_division_is_corrected(rng, approximate_division):
    a, b = rng.integers(0, 2**32, (2, 200_000), np.uint32).view(f32)
    # Quotients as near to a tie as can be: a * 2**24 is 1 from an odd multiple of b.
    odd = 2 * rng.integers(2**22, 2**23, 2000) + 1
    hard = [(sign * pow(2, -24, int(n)) % int(n) + int(n), n) for n in odd for sign in (1, -1)]
    edges = f32([0, -0.0, 1, -3, 2 - 2.0**-23, 2.0**-126, 2.0**127, np.inf, -np.inf, np.nan])
    a, b = np.concatenate([[a, b], f32(hard).T, np.reshape(np.meshgrid(edges, edges), (2, -1))], 1)
    with np.errstate(all="ignore"):
        expected, unrounded = a / b, np.float64(a) / b
    # Devices differ in whether they keep subnormal numbers.
    is_normal = ~np.any([(x != 0) & (abs(x) < 2.0**-126) for x in (a, b, unrounded)], 0)
    a, b, expected = a[is_normal], b[is_normal], expected[is_normal]
    assert np.mean(jnp.asarray(a) / b != expected) > 0.5
    for found in as_on_accelerators(exact.quotient, a, b):
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(
            np.signbit(found[expected == 0]), np.signbit(expected[expected == 0])
        )


def test_a_corrected_division_has_a_derivative():
    slopes = jax.grad(exact.quotient, (0, 1))
    for found in as_on_accelerators(slopes, f32(3), f32(2)):
        assert found == (0.5, -0.75)


def test_a_code_is_not_the_low_byte_of_a_float():
    """NVIDIA's assembler miscompiles the store of one, so an integer step has to remain."""
    rounded = jax.jit(lambda x: exact.round_between(x, jnp.int32(-9), jnp.int32(9)).astype("int8"))
    assert rounded(f32([-2.5, 3.5])).tolist() == [-2, 4]
    last = jax.make_jaxpr(exact.round_between)(f32(0), 0, 1).eqns[-2:]
    assert [step.primitive.name for step in last] == ["bitcast_convert_type", "sub"]
    assert last[1].invars[1] is last[0].outvars[0]


def test_pin_keeps_a_product_out_of_an_fma(compile_, x):
    assert np.any(x * f32(0.3) + f32(0.7) != (x * np.float64(f32(0.3)) + f32(0.7)).astype(f32))
    found = compile_(lambda x: exact.pin(x * f32(0.3)) + f32(0.7))(x)
    np.testing.assert_array_equal(found, x * f32(0.3) + f32(0.7))


def test_hold_does_what_pin_does_and_leaves_zeros_alone(compile_, x):
    found = compile_(lambda x: exact.hold(exact.hold(x * f32(0.3)) * f32(0.9)) + f32(0.7))(x)
    np.testing.assert_array_equal(found, x * f32(0.3) * f32(0.9) + f32(0.7))
    assert np.signbit(exact.hold(jnp.float32(-0.0)))
    assert jax.grad(exact.hold)(0.0) == 1


def test_pin_keeps_constants_apart(compile_, x):
    found = compile_(lambda x: exact.pin(x * f32(0.3)) * f32(0.7))(x)
    np.testing.assert_array_equal(found, x * f32(0.3) * f32(0.7))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_really_rounds(x, dtype):
    found = jax.jit(lambda x: exact.narrow(x, dtype).astype(f32))(x)
    np.testing.assert_array_equal(found, x.astype(dtype).astype(f32))


def test_round_between_rounds_half_to_even_and_clamps(compile_):
    x = np.concatenate([np.arange(-600, 600) / 4, [np.inf, -np.inf]]).astype(f32)[None]
    found = compile_(lambda x: exact.round_between(x, jnp.int32(-128), jnp.int32(127)))(x)
    np.testing.assert_array_equal(found, np.clip(np.round(x), -128, 127))


def rational_fma(a, b, c):
    value = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    near = f32(float(value))
    options = (near, np.nextafter(near, f32(np.inf)), np.nextafter(near, f32(-np.inf)))
    return min(options, key=lambda y: (abs(Fraction(float(y)) - value), y.view(np.int32) & 1))


def test_fma_rounds_once(rng):
    a, b, c = rng.normal(size=(3, 3000)).astype(f32)
    c[:1000] = -a[:1000] * b[:1000]  # cancellation
    # Products a hair from half a step of c, where rounding twice goes wrong even in float64.
    hair = rng.integers(1, 200, 1000) * 2.0**-23
    a[2000:], b[2000:], c[2000:] = 1 + hair, 1 - hair, 2**24 + 2 * rng.integers(0, 99, 1000)
    expected = list(map(rational_fma, a, b, c))
    assert np.any((a.astype(np.float64) * b + c).astype(f32) != expected)
    np.testing.assert_array_equal(exact.fma(a, b, c), expected)


def test_fma_survives_constant_operands(x):
    found = jax.jit(lambda x: exact.fma(x, jnp.float32(0.3), jnp.float32(0.7)))(x[0])
    np.testing.assert_array_equal(found, [rational_fma(v, f32(0.3), f32(0.7)) for v in x[0]])


def test_the_quick_add_equals_the_general_one_on_every_pair_of_codes(rng):
    onnx = runtime("onnx")
    a, b = (x.astype(np.int8) for x in np.mgrid[-128:128, -128:128])

    @jax.jit
    def both(scales, zero_points):
        bounds = jnp.int32(-128), jnp.int32(127)
        grids = [
            Grid(s, z, *bounds, np.dtype(np.int8)) for s, z in zip(scales, zero_points, strict=True)
        ]
        plan = onnx.prepare_add(*grids)
        plans = (plan, plan._replace(splits=False))
        return plan.splits, *(p.codes(a, b, grids[2]) for p in plans)

    quick_runs = 0
    for _ in range(300):
        scales = (rng.integers(1, 40, 3) * 10.0 ** rng.integers(-2, 0, 3)).astype(f32)
        splits, chosen, general = both(scales, rng.integers(-128, 128, 3, dtype=np.int32))
        np.testing.assert_array_equal(chosen, general)
        quick_runs += bool(splits)
    assert 100 < quick_runs < 300


@pytest.mark.parametrize("dtype", ["int8", "fp8", "float4_e2m1fn"])
def test_transposed_constants_keep_their_order(rng, dtype):
    """XLA folds a bitcast of such a constant with its values in the order of their storage."""
    x, qparams = f32(rng.normal(size=(4, 6, 2))), jqnn.QParams(0.3, dtype=dtype)
    q = jqnn.quantize(x, qparams)
    codes, expected = np.asarray(q.values), np.asarray(jqnn.dequantize(q))[::-1].swapaxes(1, 2)

    def run():
        floats, given = (jnp.flip(own, 0).swapaxes(1, 2) for own in (x, codes))
        return list(
            map(jqnn.dequantize, (jqnn.quantize(floats, qparams), jqnn.QTensor(given, qparams)))
        )

    for results in (jax.jit(run)(), *as_on_accelerators(run)):
        for found in results:
            np.testing.assert_array_equal(found, expected)
