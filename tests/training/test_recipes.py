"""QAT with each preset and format, in loops and experts, and where it starts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import jqnn
from tests import experts, methods, models, transformers
from tests.models import normal, weight
from tests.training.loops import trained

PRESETS = (
    *("w4-accurate", "w8a8", "w8a8-dynamic", "w8a8-accurate", "w8", "w4", "nf4", "fp8"),
    *("w4a8", "w4a8-dynamic", "auto"),
)
TOKENS, UNSEEN = transformers.tokens(16, 12), transformers.tokens(5, 9, seed=2)


def language_model(tied=True):
    params = transformers.weights(tied=tied)
    # Adam's steps would swamp the block whose weights are tiny.
    sizes = np.float32([1e-3, 1, 1e3])[:, None, None]
    blocks = params["blocks"]
    return params | {
        "blocks": blocks | {"up": blocks["up"] / sizes, "down": blocks["down"] * sizes}
    }


def agreement(qat, params, state, *args):
    return jqnn.compare(
        qat.convert(params, state)(*args), qat.apply(params, state, *args)[0]
    ).sqnr_db


def check(model, params, x, recipe, unseen=None, least_db=40):
    """It starts as `quantize_model` ends, trains every weight, and converts as it simulates."""
    unseen = x if unseen is None else unseen
    qat = jqnn.prepare_qat(model, [x], recipe, variables=params)
    calibrated = jqnn.quantize_model(model, [x], recipe, variables=params)
    first = qat.convert(qat.params, qat.state)
    assert first.layers.keys() == calibrated.layers.keys()
    for name, layer in calibrated.layers.items():
        if isinstance(layer.weight, jqnn.QTensor):
            is_same = np.asarray(layer.weight.values == first.layers[name].weight.values)
            assert is_same.mean() > 0.999, name
    assert jqnn.compare(calibrated(unseen), first(unseen)).sqnr_db > least_db + 5

    params, state, losses = trained(qat, x, 0, 6, rate=1e-3)
    assert losses[-1] < losses[0]
    moved = jax.tree.map(lambda a, b: bool((a != b).any()), params, qat.params)
    assert all(jax.tree.leaves(moved["model"])), moved
    assert agreement(qat, params, state, unseen) > least_db
    return qat, params, state


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_a_scanned_transformer(preset):
    qat, params, state = check(transformers.scanned, language_model(), TOKENS, preset, UNSEEN)
    layers = qat.convert(params, state).layers
    assert len(layers) >= 4
    assert all(isinstance(layer.weight, jqnn.QTensor) for layer in layers.values())
    assert all(np.any(np.asarray(clip) != 0) for clip in params["clips"].values())


def weights_only(**settings):
    return {"weights": settings, "activations": {"mode": "float"}}


SETTINGS = {
    "uneven": {
        "default": weights_only(dtype="int4", block_size=16),
        "rules": [
            {
                "match": "blocks/up@1",
                "weights": {"dtype": "int8"},
                "activations": {"mode": "static"},
            },
            {"match": "blocks/down@2", "skip": True},
        ],
    },
    "bits by step": {"rules": [{"match": "blocks/up@1", "weights": {"bits": 5}}]},
    "products": {"default": {"products": True}},
    "dynamic products": {"default": {"products": True, "activations": {"mode": "dynamic"}}},
    "mxfp4": {"default": weights_only(dtype="mxfp4", observer="mse")},
    "int2": {"default": weights_only(dtype="int2", symmetric=False, block_size=12, observer="mse")},
    "int16": {"default": {"weights": {"dtype": "int16"}, "activations": {"dtype": "int16"}}},
    "one scale": {"default": weights_only(bits=5, granularity="tensor", rounding="gptq")},
    "static fp8": {"default": {"activations": {"dtype": "fp8", "symmetric": True}}},
    "channel ranges": {"default": {"rescale": "channel", "weights": {"rounding": "gptq"}}},
    "nvfp4": {"default": {"weights": {"dtype": "nvfp4"}, "activations": {"dtype": "mxfp8"}}},
    "affine": {"default": weights_only(dtype="affine4", block_size=8, scale_dtype="float16")},
    "2-D blocks": {"default": weights_only(dtype="fp8", block_size=(4, 8))},
    "ternary": {"default": weights_only(dtype="ternary")},
    "learned": {"default": weights_only(bits=4, rounding=jqnn.calibration.Learned(steps=4))},
}


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("name", SETTINGS)
def test_other_formats_and_settings(name):
    recipe = SETTINGS[name] | {"check": False}
    check(transformers.scanned, language_model(tied=False), TOKENS, recipe, UNSEEN)


@pytest.mark.thorough
def test_a_users_own_format_observer_rule_and_transform():
    own = {"dtype": methods.LEVELS, "observer": methods.Sigmas(), "rounding": methods.carried}
    default = {"weights": own, "activations": {"observer": methods.Sigmas(4.0)}}
    recipe = {"default": default | {"transform": methods.balanced}, "check": False}
    check(transformers.scanned, language_model(tied=False), TOKENS, recipe, UNSEEN)


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("preset", ["w4-accurate", "w8a8", "w8a8-dynamic"])
@pytest.mark.parametrize("way", ["gathered", "stacked", "mapped", "ragged"])
def test_experts(way, preset):
    recipe = jqnn.Recipe.load(preset).to_dict() | {"check": False}
    params, model = dict(experts.PARAMS), getattr(experts, way)
    if way in ("mapped", "ragged"):  # no gradient reaches a router that only picks
        model, params = functools.partial(_with_router, model, params.pop("router")), params
    qat, params, state = check(model, params, experts.TOKENS, recipe, experts.UNSEEN[:37])
    assert qat.convert(params, state).summary().integer_share > 0.99 or preset == "w4-accurate"
    assert params["clips"]["down/weight"].shape[:2] == (experts.EXPERTS, experts.WIDTH)


def _with_router(model, router, params, x):
    return model(params | {"router": router}, x)


def nested(p, x):
    def inner(x, w):
        return jnp.tanh(x @ w), None

    return lax.scan(
        lambda x, w: (lax.scan(inner, x, w, reverse=True)[0] @ p["b"], None), x, p["a"]
    )[0]


def counted(p, x):
    return lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ p["a"][1, i]), x @ p["b"])


def branching(p, x):
    return lax.cond(x.sum() < 1e6, lambda: jnp.tanh(x @ p["a"][0, 0]), lambda: x) @ p["b"]


def queries(p, x):
    """Nothing in the first layer's input depends on the data, but for its size."""
    own = jnp.broadcast_to(p["a"][0, :1, 0], x.shape) @ p["a"][1, 1]
    return (x * jnp.tanh(own)) @ p["b"]


def scaled_picks(p, x):
    w = p["a"][0][(x[:, 0] > 0).astype(jnp.int32)][:, :, 4:12] / jnp.sqrt(2.0)
    return jnp.einsum("td,tdf->tf", x @ p["b"], w)


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("preset", ["w8a8", "w4"])
@pytest.mark.parametrize("model", [nested, counted, branching, queries, scaled_picks])
def test_loops_branches_and_picks(model, preset):
    params, x = {"a": normal(0, 2, 3, 16, 16) / 4, "b": weight(1, 16, 16)}, normal(2, 64, 16)
    recipe = jqnn.Recipe.load(preset).to_dict() | {"check": False}
    check(model, params, x, recipe, normal(3, 7, 16))


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("preset", ["w4-accurate", "w8a8-dynamic", "w4a8", "fp8"])
def test_convolutions_with_batch_norm(preset):
    model, x = models.nnx_net(), normal(0, 32, 8, 8, 3)
    check(model, None, x, jqnn.Recipe.load(preset).to_dict() | {"check": False})


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        loud = nn.initializers.constant(6.0 * (np.arange(64) % 16 == 0))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm(bias_init=loud)(x))
        return x + nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))), None


class Deep(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=8)
        return nn.Dense(96)(nn.LayerNorm()(blocks()(nn.Embed(96, 64)(tokens), None)[0]))


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("preset", ["fp8", "w8a8", "w8a8-dynamic", "w4a8-dynamic"])
def test_last_bits_do_not_grow_apart_in_a_deep_model(preset):
    tokens, unseen = transformers.tokens(2, 8, 64)
    with jax.numpy_dtype_promotion("standard"):
        variables = Deep().init(jax.random.key(0), tokens)
        qat = jqnn.prepare_qat(Deep(), [tokens], preset, variables=variables)
        assert agreement(qat, qat.params, qat.state, unseen) > 60


def test_codes_that_gptq_has_chosen_follow_a_small_update_on_average():
    x, w = normal(0, 512, 16) @ normal(1, 16, 128) + normal(2, 512, 128), weight(3, 128, 256)
    recipe = {"default": weights_only(bits=4, rounding="gptq") | {"correct_bias": False}}
    qat = jqnn.prepare_qat(lambda w, x: x @ w, [x], recipe, variables=w)
    change, rows = normal(4, 128, 256) * abs(w).max() / 100, np.eye(128, dtype=np.float32)
    before, after = (
        qat.apply(qat.params | {"model": own}, qat.state, rows)[0] for own in (w, w + change)
    )
    assert np.vdot(after - before, change) / np.vdot(change, change) == pytest.approx(1, abs=0.15)
