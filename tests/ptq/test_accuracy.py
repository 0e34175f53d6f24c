"""What recipes do for accuracy without training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn.calibration import MSE, MinMax, MovingAverage, Percentile
from tests import models
from tests.models import normal, weight

MIXING = normal(7, 16, 16) * (0.7 ** np.arange(16, dtype=np.float32))[:, None]
ROWS, UNSEEN = normal(0, 256, 16) @ MIXING, normal(1, 256, 16) @ MIXING


def deep(x):
    x = jax.nn.relu(x @ weight(0, 16, 16))
    return jax.nn.relu(x @ weight(1, 16, 16)) @ weight(2, 16, 16)


def sqnr_db(model, settings, x=ROWS, unseen=UNSEEN):
    qmodel = jqnn.quantize_model(model, [x], {"default": settings, "check": False})
    return jqnn.compare(model(unseen), qmodel(unseen)).sqnr_db


@pytest.mark.parametrize(
    ("settings", "observer", "clip"),
    [
        ({"clip": 0.5}, MinMax(), 0.5),
        ({"observer": "moving_average", "momentum": 0.5}, MovingAverage(0.5), 1),
        ({"observer": "percentile", "percentile": 99}, Percentile(99), 1),
        ({"observer": "mse"}, MSE(4), 1),
    ],
)
def test_a_recipe_gives_the_range_of_its_observer(settings, observer, clip):
    batches, state = np.split(ROWS, 4), observer.init()
    for x in batches:
        state = observer.update(state, x)
    qparams = jax.tree.map(lambda end: clip * end, observer.finish(state)).qparams(bits=4)
    recipe = {"default": {"activations": {"bits": 4, **settings}}}
    qmodel = jqnn.quantize_model(lambda x: x @ np.eye(16, dtype=np.float32), batches, recipe)
    np.testing.assert_allclose(qmodel(ROWS), jqnn.fake_quantize(ROWS, qparams), atol=1e-4)


@pytest.mark.thorough
def test_gptq_and_a_searched_range_each_beat_rounding_to_nearest():
    nearest, searched, compensated = (
        sqnr_db(deep, {"weights": {"bits": 2, **settings}})
        for settings in ({}, {"observer": "mse"}, {"observer": "mse", "rounding": "gptq"})
    )
    assert nearest + 1 < searched < compensated - 2


@pytest.mark.thorough
@pytest.mark.parametrize("correct_bias", [False, True])
def test_gptq_takes_other_codes_and_dead_channels(correct_bias):
    gains = np.array([[0, 1e-9, *[1] * 14]], np.float32)

    def model(x):
        return deep(x) * gains + 0.5

    weights = {"bits": 4, "dtype": "uint8", "symmetric": False, "granularity": "tensor"}
    nearest, compensated = (
        sqnr_db(model, {"weights": {**weights, "rounding": rounding}, "correct_bias": correct_bias})
        for rounding in ("nearest", "gptq")
    )
    assert compensated > nearest + 2
    for x in (ROWS, ROWS[:1]):
        found = jqnn.quantize_model(model, [x], "w8a8-accurate")(ROWS)
        np.testing.assert_allclose(found[:, :2], 0.5, atol=1e-4)


@pytest.mark.thorough
def test_what_a_relu_hides_after_an_add_takes_no_codes():
    def model(x):
        x = jax.nn.relu(x @ weight(0, 16, 16))
        sunk = np.array([[-300, *[0] * 15]], np.float32)
        return jax.nn.relu(x + (x @ weight(1, 16, 16) + sunk)) @ weight(2, 16, 16)

    assert sqnr_db(model, {"activations": {"observer": "mse"}}) > sqnr_db(model, {}) + 10


@pytest.mark.thorough
def test_w4a8_keeps_its_ends_at_8_bits_and_is_packed_on_disk(tmp_path):
    qmodel = jqnn.quantize_model(deep, [ROWS], "w4a8")
    assert [int(x.weight.qparams.bits[0]) for x in qmodel.layers.values()] == [8, 4, 8]
    assert repr(qmodel.summary()).count("4 bits") == 1
    assert qmodel.nbytes - qmodel.packed_nbytes == 16 * 16 // 2
    jqnn.save(qmodel, tmp_path / "m.jqnn")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "m.jqnn")(ROWS), qmodel(ROWS))


def test_gptq_keeps_a_bounded_number_of_examples_from_the_whole_stream():
    from jqnn.frontend.models import traceable
    from jqnn.frontend.shapes import Tracer
    from jqnn.ptq.calibrate import Calibrator

    recipe = jqnn.Recipe.from_dict({"samples": 100, "default": {"weights": {"rounding": "gptq"}}})
    calibrator = Calibrator(Tracer(traceable(models.mlp, None), None, ()), [recipe])
    (found,) = calibrator((np.full((8, 16), index, np.float32) for index in range(1000)), None)
    kept = [int(x[0, 0]) for (x,) in found.samples.fitting]
    assert len(kept) == 13
    assert min(kept) < 300
    assert max(kept) > 700


@pytest.mark.thorough
def test_equalization_saves_a_model_whose_channels_differ_in_size(tmp_path):
    rngs, sizes = nnx.Rngs(0), np.logspace(-1.5, 1.5, 8, dtype=np.float32)
    model = nnx.Sequential(
        *(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.relu, lambda x: nnx.max_pool(x, (2, 2), (2, 2))),
        *(nnx.Conv(8, 8, (3, 3), feature_group_count=2, rngs=rngs), nnx.leaky_relu),
        *(lambda x: x.reshape(x.shape[0], -1), nnx.Linear(32, 8, rngs=rngs), nnx.relu6),
        nnx.Linear(8, 4, rngs=rngs),
    )
    nnx.update(model, models.unsettled(nnx.state(model)))
    first, second = model.layers[0], model.layers[3]
    first.kernel[...] *= sizes[None, None, None]
    first.bias[...] *= sizes
    second.kernel[...] /= np.repeat(sizes.reshape(2, 4).T, 4, 1)[None, None]
    x, unseen, plain = (
        normal(0, 64, 4, 4, 3),
        normal(1, 64, 4, 4, 3),
        {"weights": {"granularity": "tensor"}},
    )
    assert sqnr_db(model, plain, x, unseen) < 25

    qmodel = jqnn.quantize_model(model, [x], {"default": {**plain, "equalize": True}})
    assert jqnn.compare(model(unseen), qmodel(unseen)).sqnr_db > 35
    jqnn.save(qmodel, tmp_path / "m.jqnn")
    loaded = jqnn.load(tmp_path / "m.jqnn")
    # ReLU6 would notice a gain.
    assert [layer.gain is not None for layer in loaded.layers.values()] == [
        True,
        True,
        False,
        False,
    ]
    assert min(layer.sqnr_accumulated_db for layer in jqnn.report(model, loaded, [x]).layers) > 30


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["w8a8", pytest.param("w4a8", marks=pytest.mark.thorough)])
def test_a_tied_embedding_and_head_are_one_quantized_copy(recipe, tmp_path):
    model, ids = models.TiedNet(), np.arange(480).reshape(80, 6)
    jqnn.save(jqnn.quantize_model(model, [ids], recipe), tmp_path / "m.jqnn")
    qmodel = jqnn.load(tmp_path / "m.jqnn")
    assert [x.dtype for x in jax.tree.leaves(qmodel) if x.size >= 500 * 16] == [jnp.int8]
    assert jqnn.compare(model(ids), qmodel(ids)).sqnr_db > 30
