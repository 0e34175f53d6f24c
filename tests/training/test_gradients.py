"""What a model says about its own gradient holds in QAT, and the 8-bit backward pass."""

import functools
import re

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jqnn
from tests import experts, models, transformers
from tests.models import normal, weight
from tests.training.loops import trained
from tests.training.test_recipes import TOKENS, language_model

BLOCKS = {"up": normal(0, 8, 32, 256) / 6, "down": normal(1, 8, 256, 32) / 16}


def block(x, w):
    return x + checkpoint_name(jax.nn.gelu(x @ w["up"]), "hidden") @ w["down"], None


def deep(wrap, is_scanned, p, x):
    if is_scanned:
        return lax.scan(wrap(block), x, p)[0]
    for at in range(8):
        x, _ = wrap(block)(x, jax.tree.map(lambda w, at=at: w[at], p))
    return x


def gradient_of(qat, x):
    def loss(params):
        outputs, state = qat.apply(params, qat.state, x, train=True)
        return jnp.square(outputs).mean(), state["ranges"]

    return jax.grad(loss, has_aux=True)


def kept_bytes(qat, x):
    """Of what the backward pass needs from the forward one."""
    pull_back = jax.eval_shape(
        lambda p: jax.vjp(lambda p: qat.apply(p, qat.state, x, train=True)[0], p)[1], qat.params
    )
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back))


@pytest.mark.thorough
@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize("recipe", ["w8a8", "w4"])
@pytest.mark.parametrize("is_scanned", [True, False])
def test_remat_keeps_only_what_its_policy_says_and_changes_no_gradient(is_scanned, recipe):
    x, policy = normal(2, 2048, 32), jax.checkpoint_policies.save_only_these_names("hidden")
    wraps = (lambda f: f), jax.checkpoint, functools.partial(jax.checkpoint, policy=policy)
    plain, bare, named = (
        jqnn.prepare_qat(
            functools.partial(deep, wrap, is_scanned), [x[:64]], recipe, variables=BLOCKS
        )
        for wrap in wraps
    )
    hidden = 8 * 2048 * 256 * 4
    assert kept_bytes(bare, x) < hidden / 2 < 2 * hidden < kept_bytes(plain, x)
    assert kept_bytes(named, x) - kept_bytes(bare, x) == pytest.approx(hidden, rel=0.05)
    expected, found = (gradient_of(qat, x[:64])(qat.params) for qat in (plain, bare))
    assert jqnn.compare(expected, found).sqnr_db > 40


@pytest.mark.thorough
def test_custom_gradients_survive_in_a_scan():
    @jax.custom_vjp
    def flipped(x):
        return x

    flipped.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def model(p, x):
        def step(x, w):
            return flipped(x @ w["a"]) + x @ lax.stop_gradient(w["b"]), None

        return lax.scan(step, x, p)[0]

    params, x = {"a": normal(0, 3, 8, 8) / 3, "b": normal(1, 3, 8, 8) / 3}, normal(2, 64, 8)
    qat = jqnn.prepare_qat(model, [x], "w8", variables=params)
    found, _ = gradient_of(qat, x)(qat.params)
    assert not np.any(found["model"]["b"])
    expected = jax.grad(lambda p: jnp.square(model(p, x)).mean())(params)
    assert jqnn.compare(expected, found["model"]).sqnr_db > 30


def test_each_step_of_a_scan_follows_its_own_range():
    recipe = {"default": {"activations": {"momentum": 0.75}, "correct_bias": False}}
    params, x = (
        {"w": np.float32([2, 3])[:, None, None] * np.eye(2, dtype=np.float32)},
        np.float32([[-1, 2]]),
    )

    def model(p, x):
        return lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0]

    qat = jqnn.prepare_qat(model, [x], recipe, variables=params)
    _, state = qat.apply(qat.params, qat.state, x / 2, train=True)
    np.testing.assert_allclose(
        state["ranges"]["w/input"], np.float32([[-1, 2], [-2, 4]]) * 0.875, 0.01
    )


@pytest.mark.thorough
def test_weights_that_only_start_equal_are_trained_and_converted_apart():
    params = language_model()
    params["head"] = params["table"].T.copy()
    qat = jqnn.prepare_qat(transformers.scanned, [TOKENS], "w8", variables=params)
    params, state, _ = trained(qat, TOKENS, 0, 5, rate=0.1)
    assert (
        jqnn.compare(
            qat.apply(params, state, TOKENS)[0], qat.convert(params, state)(TOKENS)
        ).sqnr_db
        > 60
    )


BACKWARD = {
    "transformer": lambda: (transformers.scanned, language_model(), TOKENS, "w8a8-dynamic"),
    "static": lambda: (models.nnx_net(), None, normal(0, 32, 8, 8, 3), "w8a8"),
    "experts": lambda: (experts.gathered, experts.PARAMS, experts.TOKENS, "w4"),
    "products": lambda: (
        transformers.scanned,
        language_model(),
        TOKENS,
        {"default": {"products": True}},
    ),
}


@pytest.mark.thorough
@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(("backward", "least_db"), [("int8", 25), ("fp8", 10)])
@pytest.mark.parametrize("name", BACKWARD)
def test_the_backward_pass_in_8_bits(name, backward, least_db):
    model, variables, x, recipe = BACKWARD[name]()
    exact, qat = (
        jqnn.prepare_qat(model, [x], recipe, variables=variables, backward=own)
        for own in (None, backward)
    )
    outputs = (own.apply(own.params, own.state, x)[0] for own in (exact, qat))
    assert jqnn.compare(*outputs).sqnr_db > 40
    expected, found = (gradient_of(own, x)(own.params)[0]["model"] for own in (exact, qat))
    assert (
        least_db
        < jqnn.compare(*(jax.flatten_util.ravel_pytree(g)[0] for g in (expected, found))).sqnr_db
        < 60
    )


def test_no_float_product_is_left_with_int8_in_both_directions():
    x, params = normal(0, 64, 32), {"a": weight(1, 32, 48), "b": weight(2, 48, 16)}

    def model(p, x):
        return jnp.tanh(x @ p["a"]) @ p["b"]

    qat = jqnn.prepare_qat(model, [x], "w8a8-dynamic", variables=params, backward="int8")
    text = jax.jit(gradient_of(qat, x)).lower(qat.params).compile().as_text()
    results = re.findall(r"= (\w+)\[.* dot\(", text)
    assert results == ["s32"] * 5
    with pytest.raises(ValueError, match=r"backward.*'int4'"):
        jqnn.prepare_qat(model, [x], variables=params, backward="int4")


@pytest.mark.parametrize(("dtype", "is_transposed"), [("int4", False), ("nf4", True)])
def test_weights_and_clips_get_the_gradients_of_fake_quantize(dtype, is_transposed):
    def model(w, x):
        return x @ (w.T if is_transposed else w)

    rows, x = normal(0, 6, 20), normal(1, 8, 20)
    settings = {"weights": {"dtype": dtype, "block_size": 8, "clip": 0.7}, "correct_bias": False}
    recipe = {"default": settings | {"activations": {"mode": "float"}}}
    qat = jqnn.prepare_qat(model, [x], recipe, variables=rows if is_transposed else rows.T.copy())
    found, _ = gradient_of(qat, x)(qat.params)
    start = jqnn.choose_qparams(rows * 0.7, dtype, symmetric=True, axis=1, block_size=8)

    def reference(rows, clips):
        own = jqnn.QParams(
            start.scale * jnp.exp(clips), 0, dtype, axis=1, block_size=8, narrow=True
        )
        return jnp.square(x @ jqnn.fake_quantize(rows, own).T).mean()

    by_rows, by_clips = jax.grad(reference, (0, 1))(rows, jnp.zeros((6, 3)))
    assert 0.1 < np.mean(np.asarray(by_rows) == 0) < 0.4
    assert jqnn.compare(by_rows if is_transposed else by_rows.T, found["model"]).sqnr_db > 90
    assert jqnn.compare(by_clips, *found["clips"].values()).sqnr_db > 90
