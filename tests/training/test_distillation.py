import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jqnn
from tests import transformers
from tests.models import normal, weight
from tests.training.test_recipes import TOKENS, language_model

PARAMS, X = {"a": weight(0, 16, 32), "b": weight(1, 32, 5)}, normal(2, 64, 16)
TWO_BITS = {"default": {"weights": {"bits": 2}, "activations": {"mode": "float"}}}


def mlp(p, x):
    return jnp.tanh(x @ p["a"]) @ p["b"]


def divergence(logits, target):
    p, q = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in np.float64([target, logits]))
    return (p * np.log(p / q)).sum(-1)


@pytest.fixture(scope="module")
def qat():
    return jqnn.prepare_qat(mlp, [X], TWO_BITS, variables=PARAMS)


def test_the_losses_are_those_of_their_formulas(qat):
    y, target = np.asarray(qat.apply(qat.params, qat.state, X)[0]), np.asarray(mlp(PARAMS, X))

    def loss(**options):
        return float(qat.distill(qat.params, qat.state, X, **options)[0])

    assert loss() == pytest.approx(np.square(y - target).sum() / np.square(target).sum(), 1e-4)
    assert loss(kind="kl") == pytest.approx(divergence(y, target).mean(), 1e-4)
    kept = np.arange(64) < 10
    expected = 9 * divergence(y / 3, target / 3)[kept].mean()
    assert loss(temperature=3, where=kept) == pytest.approx(expected, 1e-3)
    other = jax.tree.map(lambda x: 2 * x, qat.params)
    expected = divergence(y, mlp(other["model"], X)).mean()
    assert loss(kind="kl", teacher=other) == pytest.approx(expected, 1e-4)
    for options, message in (
        ({"kind": "l2"}, r"kind.*'l2'"),
        ({"temperature": 0}, "temperature must be positive, got 0"),
        ({"kind": "mse", "temperature": 2}, "has no effect"),
        ({"where": np.ones(3)}, r"where has shape \(3,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            loss(**options)


def test_it_draws_the_converted_model_to_float(qat):
    optimizer = optax.adam(3e-3)

    @jax.jit
    def step(params, state, moments, x):
        gradients, state = jax.grad(qat.distill, has_aux=True)(params, state, x)
        with jax.numpy_dtype_promotion("standard"):
            updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), state, moments

    params, state, moments = qat.params, qat.state, optimizer.init(qat.params)
    for seed in range(300):
        params, state, moments = step(params, state, moments, normal(10 + seed, 64, 16))
    before, after = (
        jqnn.compare(mlp(PARAMS, X), qat.convert(*own)(X)).sqnr_db
        for own in ((qat.params, qat.state), (params, state))
    )
    assert after > before + 3


@pytest.mark.thorough
def test_the_logits_of_a_language_model_are_compared_as_distributions():
    params = language_model()
    qat = jqnn.prepare_qat(transformers.scanned, [TOKENS], "w4", variables=params)
    logits, _ = qat.apply(qat.params, qat.state, TOKENS)
    expected = divergence(logits, transformers.scanned(params, TOKENS)).mean()
    assert float(qat.distill(qat.params, qat.state, TOKENS)[0]) == pytest.approx(expected, 1e-3)
