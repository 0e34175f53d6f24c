"""Whatever quantizes also saves, or is named while it is quantized."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import pytest
from flax import nnx
from jax import lax, random

import jqnn
from tests.models import normal, weight

X, W = normal(0, 8, 16), weight(1, 16, 16)
KEY = random.key(7)


def reloaded(qmodel, tmp_path):
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    return jqnn.load(tmp_path / "model.jqnn")


def plain(tree):
    return [
        random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(tree)
    ]


def assert_steps_survive(step, tmp_path, *extra):
    """The step reads the input, not the layer, so that float's results are the reference."""

    def model(x, *extra):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return x @ W, step(x, *extra)

    loaded = reloaded(jqnn.quantize_model(model, [(X, *extra)], "w8a8"), tmp_path)
    x = normal(2, 5, 16)
    pairs = zip(plain(loaded(x, *extra)[1]), plain(jax.jit(model)(x, *extra)[1]), strict=True)
    for found, expected in pairs:
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_attention(dtype, tmp_path):
    model = nnx.MultiHeadAttention(2, 16, dtype=dtype, decode=False, rngs=nnx.Rngs(0))
    x = normal(0, 4, 6, 16)
    with jax.numpy_dtype_promotion("standard"):
        qmodel, expected = jqnn.quantize_model(model, [x], "w8a8"), model(x)
    np.testing.assert_array_equal(reloaded(qmodel, tmp_path)(x), qmodel(x))
    assert jqnn.compare(expected, qmodel(x)).sqnr_db > 28


def square(x):
    m = x.reshape(-1, 4, 4)
    return m @ m.mT + jnp.eye(4)


STEPS = {
    "fft": lambda x: (jnp.fft.irfft(jnp.fft.rfft(x) * 1j), jnp.fft.ifft(jnp.fft.fft(x).conj())),
    "complex": lambda x: (
        jnp.angle(lax.complex(x, x * x) * np.exp(1j * np.arange(16, dtype="float32"))),
        jnp.take(x + 1j, np.array([3, 1, 99]), axis=1),
        ((x + 2j) @ (W + 1j * W.T)).imag,
    ),
    "solve": lambda x: (jnp.linalg.inv(square(x)), jnp.linalg.cholesky(square(x))),
    "searchsorted": lambda x: jnp.searchsorted(np.sort(W[0]), x),
    "newer primitives": lambda x: (
        jnp.sinc(3 * x),
        jnp.log2(x * x),
        jnp.diagonal(square(x), 0, 1, 2),
    ),
}
SLOWER = {
    "factors": lambda x: [f(square(x)) for f in (jnp.linalg.qr, jnp.linalg.eigh, jnp.linalg.svd)],
    "spectra": lambda x: (jnp.linalg.eigvals(square(x)), jnp.linalg.norm(square(x), 2, (1, 2))),
    "special": lambda x: (
        *(f(x) for f in (jsp.special.i0e, jsp.special.i1e)),
        *(f(2 + x * x, 2.0) for f in (jsp.special.gammainc, jsp.special.zeta)),
        jsp.special.betainc(2.0, 3.0, jax.nn.sigmoid(x)),
        jnp.bitwise_count((8 * x).astype(int)),
    ),
    "selection": lambda x: (lax.approx_max_k(x, 3), x.at[:, np.array([1, 4])].subtract(1)),
}


@pytest.mark.sampled(quick=1, thorough=4)
@pytest.mark.parametrize(
    "name", [*STEPS, *(pytest.param(name, marks=pytest.mark.thorough) for name in SLOWER)]
)
def test_float_steps(name, tmp_path):
    assert_steps_survive((STEPS | SLOWER)[name], tmp_path)


FORMULAS = ("sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "exp2m1", "log2p1")


@pytest.mark.thorough
def test_primitives_of_this_jax_alone(tmp_path):
    def step(x):
        found = [getattr(lax, name)(jnp.tanh(x) / 3) for name in FORMULAS if hasattr(lax, name)]
        return *found, jnp.polyval(np.float32([1, -2, 3]), x), jnp.ldexp(x, 3), jnp.sinc(9 * x)

    assert_steps_survive(step, tmp_path)


def sample(x, key):
    first, second = random.split(random.fold_in(key, 3))
    return random.categorical(first, x), x + random.normal(second, x.shape), second


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("key", [KEY, random.PRNGKey(7), random.key(7, impl="rbg")], ids=str)
def test_sampling_with_a_key(key, tmp_path):
    assert_steps_survive(sample, tmp_path, key)


@pytest.mark.exhaustive
def test_other_ways_to_sample(tmp_path):
    def step(x, key):
        seeds = jnp.argmax(x, -1)
        keys = jax.vmap(random.fold_in, (None, 0))(KEY, seeds)
        return (
            jax.vmap(lambda key, row: random.gamma(key, 1 + row * row))(keys, x),
            jax.vmap(lambda seed: random.uniform(random.key(seed), (3,)))(seeds),
            random.loggamma(key, 1 + x[0] ** 2),
            random.poisson(key, 1 + x[0] ** 2),
            random.choice(key, 16, (3,), p=jax.nn.softmax(x[0])),
        )

    assert_steps_survive(step, tmp_path, KEY)


def test_complex_inputs(tmp_path):
    z = (X + 1j * X[::-1]).astype("complex64")
    loaded = reloaded(jqnn.quantize_model(lambda z: abs(z) @ W, [z], "w8a8"), tmp_path)
    assert jqnn.compare(abs(z) @ W, loaded(z.astype("complex128"))).sqnr_db > 35


def test_a_ragged_product(tmp_path):
    experts, sizes = weight(2, 3, 16, 4), np.int32([3, 0, 5])

    def model(x, experts):
        return x @ W, lax.ragged_dot(x, experts, sizes)

    qmodel = jqnn.quantize_model(model, [(X, experts)], "w8a8", shapes=("8, 16", "3, 16, 4"))
    found = reloaded(qmodel, tmp_path)(X, experts)[1]
    np.testing.assert_allclose(
        found, np.concatenate([X[:3] @ experts[0], X[3:] @ experts[2]]), 1e-4
    )


@pytest.mark.parametrize("make", [jqnn.quantize_model, jqnn.prepare_qat])
def test_a_step_that_cannot_be_saved_is_named_at_once(make):
    def model(w, x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((8, 16), x.dtype), x) @ w

    with pytest.warns(UserWarning, match="jqnn.save will refuse.*'pure_callback'"):
        make(model, [X], variables=W, shapes="8, 16")


def test_a_choice_by_platform_is_not_blamed_on_cond(tmp_path):
    def model(x):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos) @ W

    with pytest.warns(UserWarning, match="jqnn.save will refuse.*by platform"):
        qmodel = jqnn.quantize_model(model, [X], "w8a8", shapes="8, 16")
    with pytest.raises(ValueError, match="chooses its code by platform"):
        jqnn.save(qmodel, tmp_path / "model.jqnn")
