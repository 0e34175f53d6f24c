import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jqnn
from tests import models
from tests.models import normal, weight

PICTURES, ROWS = normal(0, 4, 8, 8, 3), normal(0, 8, 16)


def spoiled(value):
    rows = ROWS.astype(np.float64)
    rows[2, 3] = value
    return rows


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "batches is empty"),
        ([ROWS[:0]], ValueError, "batches is empty"),
        (ROWS, TypeError, r"got one array float32\[8, 16\]. For a single batch, pass \[batch\]"),
        (None, TypeError, "batches must be an iterable of batches, got None"),
        ([ROWS, spoiled(np.nan)], ValueError, r"batch 1, input 0 .* got nan at index \(2, 3\)"),
        ([spoiled(-np.inf)], ValueError, "batch 0, input 0 must be finite.* got -inf"),
        ([spoiled(1e300)], ValueError, r"batch 0, input 0 must be finite.* got 1e\+300"),
        ([ROWS[:, :15]], ValueError, r"fails on batch 0, which has input 0 of shape \(8, 15\)"),
        ([ROWS, ROWS[:, :15]], ValueError, r"batch 1.*\(8, 15\), unlike batch 0 with \(8, 16\)"),
        ([ROWS, ROWS[0]], ValueError, r"batch 1 has shape \(16,\), but batch 0 has \(8, 16\)"),
        ([(ROWS, np.arange(8))], ValueError, "To drop labels, pass inputs="),
        ([(ROWS, "cat")], TypeError, "batch 0, input 1 is 'cat', not an array of numbers"),
    ],
)
def test_bad_batches(batches, error, message):
    with pytest.raises(error, match=message):
        jqnn.quantize_model(models.mlp, batches)


def test_inputs_drops_labels():
    qmodel = jqnn.quantize_model(models.mlp, [(ROWS, "cat")], inputs=lambda batch: batch[0])
    assert qmodel(ROWS).shape == (8, 4)


def test_nan_inside_the_model_names_the_place():
    def model(x):
        return jnp.log(x @ weight(0, 16, 4)) @ weight(1, 4, 4)

    with pytest.raises(ValueError, match=r"batch 0 .* NaN or infinity, first in .* 'linear_0'"):
        jqnn.quantize_model(model, [ROWS])
    with pytest.raises(ValueError, match="layer 'linear_0' has NaN or infinity in its weights"):
        jqnn.quantize_model(lambda x: x @ jnp.full((16, 2), np.nan), [ROWS])


@pytest.mark.parametrize("value", [0, 2.5])
def test_constant_data_warns(value):
    with pytest.warns(UserWarning, match=rf"input 0 is constant \({value}\)"):
        jqnn.quantize_model(models.mlp, [np.full_like(ROWS, value)])


def nnx_with_dropout():
    model = models.NnxNet(dropout=0.5)
    model.norm.use_running_average = True
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: (models.NnxNet(), None),
        lambda: (nnx_with_dropout(), None),
        lambda: ((lambda model: lambda x: model(x))(models.NnxNet()), None),
        lambda: (models.LinenNet(train=True), models.linen_net()[1]),
        lambda: (nn.Dropout(0.5, deterministic=False), {}),
        lambda: (eqx.nn.Dropout(0.5), None),
    ],
    ids=["nnx", "nnx dropout", "nnx in a lambda", "linen", "linen dropout", "equinox"],
)
def test_training_mode_is_refused(make):
    model, variables = make()
    with pytest.raises(ValueError, match="the model is in training mode"):
        jqnn.quantize_model(model, [PICTURES], variables=variables)


@pytest.mark.thorough
def test_training_that_a_function_hides_is_noticed():
    def normalizing(x):
        return models.LinenNet(train=True).apply(variables, x, mutable=True)[0]

    def dropping(x):
        return models.mlp(jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0))

    variables = models.linen_net()[1]
    for model, x in ((normalizing, PICTURES), (dropping, ROWS)):
        with pytest.warns(UserWarning, match="as in training mode"):
            jqnn.quantize_model(model, [x])


def test_bad_models():
    with pytest.raises(ValueError, match="a Linen module needs its weights: pass variables="):
        jqnn.quantize_model(models.LinenNet(), [PICTURES])
    with pytest.raises(TypeError, match="model must be a function or a callable module, got 'r18'"):
        jqnn.quantize_model("r18", [PICTURES])


def test_bad_calls():
    qmodel = jqnn.quantize_model(models.mlp, [ROWS])
    with pytest.raises(ValueError, match=r"shape \(8, 3\), but the model takes \(batch, 16\)"):
        qmodel(ROWS[:, :3])
    with pytest.raises(TypeError, match="input 0 is uint8, but the model takes float32"):
        qmodel(np.zeros((8, 16), np.uint8))
    with pytest.raises(TypeError, match=r"takes the arrays \['input 0'\]"):
        qmodel(ROWS, ROWS)
