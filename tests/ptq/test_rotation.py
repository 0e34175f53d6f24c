"""`transform: hadamard`, folded into the weights or computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from jqnn.calibration import hadamard
from tests import language
from tests.interop.exporting import Exported
from tests.models import normal, unsettled, weight

TOKENS = np.random.default_rng(0).integers(len(language.CHARACTERS), size=(4, 16))


def recipe(transform="hadamard", activations=(), **weights):
    own = {"weights": weights, "activations": {"mode": "float", **dict(activations)}}
    return {"default": own | {"transform": transform, "correct_bias": False}, "check": False}


def computed(qmodel):
    return [name for name, layer in qmodel.layers.items() if layer.input_rotation is not None]


def with_gains(model):
    nnx.update(model, unsettled(nnx.state(model, nnx.Param)))
    return model


@pytest.mark.parametrize("channels", [2, 16, 37, 96, 576, 1000])
def test_a_rotation_is_orthogonal_and_spreads_each_channel(channels):
    matrix = hadamard(np.zeros((channels, 1)), None).rotation
    assert channels % len(matrix) == 0
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-5)
    assert abs(matrix).max() <= 1.001 * np.sqrt(2 / len(matrix))


@pytest.mark.parametrize("channels", [1, 131])
def test_a_rotation_that_fits_no_layer_is_refused(channels):
    with pytest.raises(ValueError, match=f"has no effect: .* reads {channels} channel"):
        jqnn.quantize_model(
            lambda x: x @ weight(1, channels, 8), [normal(0, 4, channels)], recipe()
        )


def test_a_loud_channel_no_longer_sets_the_range():
    x, w = normal(0, 256, 64) * np.where(np.arange(64) == 3, np.float32(40), 1), weight(1, 64, 8)
    plain, turned = (
        jqnn.compare(x @ w, jqnn.quantize_model(lambda x: x @ w, [x], own)(x)).sqnr_db
        for own in (recipe(t, {"mode": "dynamic", "bits": 4}) for t in ("none", "hadamard"))
    )
    assert turned > plain + 6


@pytest.mark.thorough
def test_a_stream_with_rms_norms_stays_rotated(tmp_path):
    model = with_gains(language.llama())
    qmodel = jqnn.quantize_model(model, [TOKENS], recipe(dtype="int16"))
    # Only the layers that write to the stream are left, since their inputs lie outside it.
    assert len(computed(qmodel)) == 2 * 2
    found = qmodel(TOKENS)
    assert jqnn.compare(model(TOKENS), found).sqnr_db > 70
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    loaded = jqnn.load(tmp_path / "model.jqnn")
    np.testing.assert_array_equal(loaded(TOKENS), found)
    assert min(row.sqnr_accumulated_db for row in jqnn.report(model, loaded, [TOKENS]).layers) > 60
    np.testing.assert_allclose(Exported(qmodel, tmp_path)(np.int32(TOKENS))[0], found, atol=1e-4)


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("make", [language.llama, language.gpt2])
def test_both_entry_points_share_the_rotated_weights(make):
    model = with_gains(make())
    entries = zoo.quantize(model, TOKENS, recipe(dtype="int16"))
    found, _ = entries["step"](TOKENS, model.cache(4, 16))
    assert jqnn.compare(model.step(TOKENS, model.cache(4, 16))[0], found).sqnr_db > 70
    assert entries.nbytes < 1.1 * entries["score"].nbytes


def norm(x):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * normal(5, 1, 32)


OTHER_STEPS = {
    "none": lambda h: h,
    "a channel is read": lambda h: h * jnp.tanh(h[:, :1]),
    "a constant is added": lambda h: h + normal(6, 1, 32),
    "a number is added": lambda h: h + 1,
    "the mean is taken away": lambda h: h - h.mean(-1, keepdims=True),
    "the squares are read": lambda h: h + jnp.square(h),
    "the largest square": lambda h: h / jnp.square(h).max(-1, keepdims=True),
}


@pytest.mark.sampled(quick=2, thorough=2)
@pytest.mark.parametrize("name", OTHER_STEPS)
def test_folding_keeps_the_function_whatever_else_meets_the_stream(name):
    def model(x):
        h = OTHER_STEPS[name](x @ weight(0, 16, 32) + normal(1, 1, 32))
        for seed in (10, 20):
            a, b = (norm(h) @ weight(seed + each, 32, 16) for each in (0, 1))
            h += (a * jnp.tanh(b)) @ weight(seed + 2, 16, 32)
        return h

    qmodel = jqnn.quantize_model(model, [x := normal(2, 64, 16)], recipe(dtype="int16"))
    assert len(computed(qmodel)) == 3
    assert jqnn.compare(model(x), qmodel(x)).sqnr_db > 70
