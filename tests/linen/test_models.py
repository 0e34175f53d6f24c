"""Whole Linen models: training, conversion, transformations and checkpoints."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import serialization

import jqnn
from jqnn import linen as qnn
from jqnn.calibration import MinMax

X = np.random.default_rng(0).normal(size=(16, 6, 6, 2)).astype(np.float32)
ROWS = X.reshape(-1, 4)[:32]
KEY = jax.random.key(0)


class FloatNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3))(x))
        return nn.LayerNorm()(nn.Dense(3)(nn.elu(x).mean((1, 2))))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm, outputs = nn.BatchNorm(use_running_average=True), qnn.Outputs(observer=MinMax())
        x = qnn.Quantize(outputs)(x)
        x = qnn.Conv(4, (3, 3), batch_norm=norm, activation="elu", outputs=outputs)(x)
        x = qnn.Dense(3, outputs=None)(qnn.GlobalAvgPool(outputs=outputs)(x))
        return nn.LayerNorm()(x)


apply = jax.jit(Net().apply, static_argnames="mutable")


def random_variables(model, *inputs):
    rng = np.random.default_rng(1)
    return jax.tree.map_with_path(
        lambda path, x: np.float32(rng.uniform(0.2 if "var" in str(path) else -1, 1, x.shape)),
        jax.eval_shape(model.init, KEY, *inputs),
    )


@pytest.fixture(scope="module")
def floats():
    return random_variables(FloatNet(), X)


@pytest.fixture(scope="module")
def calibrated(floats):
    return floats | apply(floats, X, mutable="ranges")[1]


@pytest.fixture(scope="module")
def integer(calibrated):
    return qnn.to_integer(Net(), calibrated, X)


@pytest.mark.thorough
def test_a_float_checkpoint_calibrates_and_converts(floats, calibrated, integer):
    found = apply(integer, X)
    assert jqnn.compare(jax.jit(FloatNet().apply)(floats, X), found).sqnr_db > 30
    np.testing.assert_array_equal(apply(calibrated, X), found)
    jqnn.testing.assert_runs_on_integers(functools.partial(Net().apply, integer), X)


@pytest.mark.thorough
def test_conversion_drops_only_what_it_replaces(integer):
    assert {collection: set(layers) for collection, layers in integer.items()} == {
        "integer": {"Quantize_0", "Conv_0", "GlobalAvgPool_0", "Dense_0"},
        "params": {"LayerNorm_0"},
    }


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["calibrated", "integer"])
def test_variables_round_trip(request, tmp_path, form):
    variables = request.getfixturevalue(form)
    restored = serialization.msgpack_restore(serialization.to_bytes(variables))
    np.testing.assert_array_equal(apply(restored, X), apply(variables, X))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", variables)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "state"), variables)


class Small(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        outputs = qnn.Outputs(bits=5, learn=True)
        dense = qnn.Dense(3, batch_norm=nn.BatchNorm(momentum=0.5), outputs=outputs)
        x = qnn.Quantize(jqnn.QParams(0.03))(x.reshape(len(x), -1))
        return qnn.Dequantize()(dense(x, use_running_average=not train))


@pytest.mark.thorough
def test_training_from_init():
    model, labels = Small(), np.arange(len(X), dtype=np.int32) % 3
    variables = jax.jit(model.init)(KEY, X)
    with pytest.raises(ValueError, match="layer 'Dense_0' has no finite range"):
        qnn.to_integer(model, variables, X)  # `init` observes nothing
    optimizer = optax.adam(0.03)

    @jax.jit
    def step(params, stats, state):
        def loss(params):
            y, new = model.apply({"params": params, **stats}, X, True, mutable=list(stats))
            return optax.softmax_cross_entropy_with_integer_labels(y, labels).mean(), new

        (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        with jax.numpy_dtype_promotion("standard"):
            updates, state = optimizer.update(gradients, state)
        return value, optax.apply_updates(params, updates), stats, state

    params = variables.pop("params")
    carry, losses = (params, variables, optimizer.init(params)), []
    for _ in range(150):
        value, *carry = step(*carry)
        losses.append(value)
    assert losses[-1] < 0.3 * losses[0]
    assert carry[0]["Dense_0"]["output_log_factor"] != 0
    assert np.all(carry[1]["batch_stats"]["BatchNorm_0"]["mean"] != 0)
    trained, run = {"params": carry[0], **carry[1]}, jax.jit(model.apply)
    np.testing.assert_array_equal(run(qnn.to_integer(model, trained, X), X), run(trained, X))


def observed(model, variables):
    return jax.jit(functools.partial(model.apply, mutable="ranges"))(variables, ROWS)[1]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        y = qnn.Dense(4, batch_norm=nn.BatchNorm(True), activation="relu")(x)
        return qnn.Add()(x, y), None


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes = dict.fromkeys(("params", "batch_stats", "ranges", "integer"), 0)
        scanned = nn.scan(nn.jit(Block), variable_axes=axes, split_rngs={"params": True}, length=3)
        return qnn.Dequantize()(scanned(name="blocks")(qnn.Quantize(name="first")(x), None)[0])


@pytest.mark.thorough
def test_scan_and_jit_equal_a_loop():
    variables = jax.jit(Deep().init)(KEY, ROWS)
    variables |= observed(Deep(), variables)
    integer = qnn.to_integer(Deep(), variables, ROWS)
    assert set(integer) == {"integer"}
    q = qnn.Quantize().apply({"integer": integer["integer"]["first"]}, ROWS)
    for index in range(3):
        block = jax.tree.map(lambda x, i=index: x[i], integer["integer"]["blocks"])
        q, _ = jax.jit(Block().apply)({"integer": block}, q, None)
    for form in (variables, integer):
        np.testing.assert_array_equal(jax.jit(Deep().apply)(form, ROWS), jqnn.dequantize(q))


class Ensemble(nn.Module):
    collections: tuple = ("params", "ranges", "integer")

    @nn.compact
    def __call__(self, x):
        axes = dict.fromkeys(self.collections, 0)
        heads = nn.vmap(qnn.Dense, axes, {"params": True}, in_axes=None, axis_size=2)
        return qnn.Dequantize()(heads(3, name="heads")(qnn.Quantize(name="first")(x)))


@pytest.mark.thorough
def test_vmap_equals_each_member():
    variables = jax.jit(Ensemble().init)(KEY, ROWS)
    variables |= observed(Ensemble(), variables)
    integer = qnn.to_integer(Ensemble(), variables, ROWS)["integer"]
    q = qnn.Quantize().apply({"integer": integer["first"]}, ROWS)
    members = (jax.tree.map(lambda x, i=i: x[i], integer["heads"]) for i in range(2))
    expected = [jqnn.dequantize(qnn.Dense(3).apply({"integer": m}, q)) for m in members]
    for form in (variables, {"integer": integer}):
        np.testing.assert_array_equal(jax.jit(Ensemble().apply)(form, ROWS), jnp.stack(expected))
    with pytest.raises(ValueError, match=r"'heads' was not converted.*variable_axes"):
        qnn.to_integer(Ensemble(("params", "ranges")), variables, ROWS)


@pytest.mark.thorough
def test_only_to_integer_converts(calibrated):
    run = functools.partial(Net().apply, mutable=nn.DenyList(["params", "ranges"]))
    assert set(jax.eval_shape(run, calibrated, X)[1]) == {"batch_stats"}


def test_missing_variables_are_named(floats):
    with pytest.raises(ValueError, match=r"'BatchNorm_0' lacks \['mean', 'var'\]"):
        apply({"params": floats["params"]}, X, mutable="ranges")
    with pytest.raises(ValueError, match=r"layer has no variables: pass layer.bind"):
        qnn.Dense.from_float(nn.Dense(3))
    with pytest.raises(ValueError, match=r"no jqnn.linen layer"):
        qnn.to_integer(qnn.Dequantize(), {}, jqnn.QTensor([1], jqnn.QParams(1.0)))
