"""Whole NNX models: training, conversion, transformations and checkpoints."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jqnn
from jqnn import QParams
from jqnn import nnx as qnn
from jqnn.calibration import MinMax, Percentile

X = np.random.default_rng(0).normal(size=(16, 6, 6, 2)).astype(np.float32)
ROWS = X.reshape(-1, 4)[:32]
call = nnx.jit(lambda model, *inputs: model(*inputs))


def numpy_init(key, shape, dtype):
    """Quicker to compile than JAX's initializers."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.4, shape), dtype)


class Net(nnx.Module):
    def __init__(self, numerics="onnx"):
        rngs, four = nnx.Rngs(0), qnn.Outputs(bits=4, learn=True)
        weighted = {"weights": qnn.Weights(bits=4, learn=True), "numerics": numerics}
        weighted |= {"kernel_init": numpy_init, "bias_init": numpy_init, "rngs": rngs}
        norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.quantize = qnn.Quantize(numerics=numerics)
        self.conv = qnn.Conv(
            2, 4, (3, 3), batch_norm=norm, activation=("leaky_relu", 0.1), outputs=four, **weighted
        )
        self.pool = qnn.MaxPool((2, 2), (2, 2))
        self.head = qnn.Linear(36, 3, **weighted)
        self.dequantize = qnn.Dequantize()

    def __call__(self, x):
        x = self.pool(self.conv(self.quantize(x)))
        return self.dequantize(self.head(x.reshape(len(x), -1)))


@pytest.fixture(scope="module")
def training():
    model, labels = Net(), np.arange(len(X), dtype=np.int32) % 3
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(X), labels).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        with jax.numpy_dtype_promotion("standard"):
            optimizer.update(model, gradients)
        return value

    losses = [float(step(model, optimizer)) for _ in range(60)]
    model.eval()
    return model, losses


@pytest.fixture(scope="module")
def trained(training):
    return training[0]


@pytest.fixture(scope="module")
def integer(trained):
    return qnn.to_integer(trained)


def test_training_lowers_the_loss_and_moves_every_scale(training):
    model, losses = training
    assert losses[-1] < 0.1 * losses[0]
    for factor in (model.conv.weight_log_factor, model.conv.output_log_factor):
        assert np.all(factor[...] != 0)


@pytest.mark.thorough
def test_the_integer_form_equals_evaluation_mode_which_changes_nothing(trained, integer):
    before = jax.tree.map(np.array, nnx.state(trained))
    np.testing.assert_array_equal(call(integer, 2 * X), call(trained, 2 * X))
    chex.assert_trees_all_equal(nnx.state(trained), before)
    assert integer.conv.is_integer
    assert not trained.conv.is_integer


def test_the_integer_form_holds_codes_and_runs_on_them(integer):
    conv = nnx.to_pure_dict(nnx.state(integer.conv))
    assert {name: (x.dtype.name, x.shape) for name, x in conv.items()} == {
        "kernel": ("int8", (3, 3, 2, 4)),
        "weight_scale": ("float32", (4,)),
        "weight_zero_point": ("int8", (4,)),
        "bias": ("float32", (4,)),
        "output_scale": ("float32", ()),
        "output_zero_point": ("int8", ()),
    }
    assert np.abs(conv["kernel"]).max() == 7
    assert not nnx.state(integer, nnx.Param)
    jqnn.testing.assert_runs_on_integers(integer, X)


@pytest.mark.parametrize("form", ["trained", "integer"])
@pytest.mark.parametrize("way", ["msgpack", pytest.param("orbax", marks=pytest.mark.thorough)])
def test_state_round_trips_into_an_abstract_model(request, tmp_path, form, way):
    model = request.getfixturevalue(form)
    empty = nnx.eval_shape(lambda: qnn.to_integer(Net()) if form == "integer" else Net())
    empty.eval()
    graph, state = nnx.split(empty)
    if way == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", nnx.state(model))
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / "state", state)
    else:
        data = serialization.to_bytes(nnx.to_pure_dict(nnx.state(model)))
        nnx.replace_by_pure_dict(state, serialization.msgpack_restore(data))
    assert graph == nnx.graphdef(model)
    np.testing.assert_array_equal(call(nnx.merge(graph, state), 2 * X), call(model, 2 * X))


def test_modes_decide_whether_ranges_change():
    layer = qnn.Quantize(qnn.Outputs(observer=MinMax()))

    def high_after(model, value):
        model(np.float32([value]))
        return float(layer.ranges["high"][...])

    assert high_after(layer, 1) == 1
    assert high_after(nnx.view(layer, use_running_average=True), 2) == 1
    assert high_after(nnx.view(layer, update_ranges=False), 3) == 1
    layer.eval()
    assert high_after(layer, 4) == 1
    assert high_after(nnx.view(layer, update_ranges=True), 5) == 5
    assert high_after(layer, 6) == 5
    layer.train()
    assert high_after(layer, 7) == 7


@pytest.mark.thorough
def test_a_layer_finds_its_observers_range():
    observer = Percentile(90)
    layer, state = qnn.Quantize(qnn.Outputs("uint8", bits=4, observer=observer)), observer.init()
    for batch in X[:3]:
        layer(batch)
        state = observer.update(state, batch)
    expected = jqnn.quantize(X, observer.finish(state).qparams("uint8", bits=4))
    found = qnn.to_integer(layer)(X)
    np.testing.assert_allclose(found.qparams.scale, expected.qparams.scale, rtol=1e-6)
    np.testing.assert_array_equal(found.values, expected.values)


@pytest.mark.thorough
def test_the_forms_agree_in_fixed_point_arithmetic():
    model = Net("litert")
    call(model, X)
    model.eval()
    expected = call(qnn.to_integer(model), X)
    assert len(np.unique(expected)) > 20
    # As constants, the arrays meet another part of XLA.
    np.testing.assert_array_equal(jax.jit(lambda x: model(x))(X), expected)


@pytest.mark.thorough
def test_vmap_over_examples(trained, integer):
    for model in (trained, integer):
        mapped = nnx.jit(nnx.vmap(lambda model, x: model(x[None])[0], in_axes=(None, 0)))
        np.testing.assert_array_equal(mapped(model, 2 * X), call(integer, 2 * X))


@pytest.mark.thorough
def test_stacked_layers_scan_and_convert():
    outputs = qnn.Outputs(learn=True)

    @nnx.vmap
    def stacked(key):
        return qnn.Linear(4, 4, activation="elu", outputs=outputs, rngs=nnx.Rngs(key))

    @nnx.jit
    def scanned(first, stack):
        return qnn.Dequantize()(nnx.scan(lambda x, f: f(x), out_axes=nnx.Carry)(first(ROWS), stack))

    first, stack = qnn.Quantize(), stacked(jax.random.split(jax.random.key(0), 3))
    gradients = nnx.grad(lambda *parts: scanned(*parts).sum(), argnums=1)(first, stack)
    assert np.all(np.any(gradients["kernel"][...], (1, 2)))
    first.eval()
    stack.eval()
    expected = qnn.to_integer(first)(ROWS)
    for index in range(3):
        expected = qnn.to_integer(jax.tree.map(lambda x, i=index: x[i], stack))(expected)
    for parts in ((first, stack), map(qnn.to_integer, (first, stack))):
        np.testing.assert_array_equal(scanned(*parts), jqnn.dequantize(expected))


def test_fixed_parameters_stack_too():
    stacked = nnx.vmap(lambda _: qnn.Quantize(QParams(0.05, -3)))
    assert nnx.eval_shape(lambda: qnn.to_integer(stacked(ROWS))).output_scale.shape == (32,)


def test_an_unobserved_layer_never_gives_numbers():
    model = nnx.Sequential(qnn.Quantize(), qnn.Dequantize())
    model.eval()
    with pytest.raises(ValueError, match="layer 'layers/0' has no finite range"):
        qnn.to_integer(model)
    with pytest.raises(ValueError, match="observed no data"):
        model(ROWS)
    assert np.isnan(call(model, ROWS)).all()


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_a_spoiled_range_is_refused(value):
    layer = qnn.Quantize()
    layer(np.float32([value, 1, 2]))
    with pytest.raises(ValueError, match="layer 'Quantize' has no finite range"):
        qnn.to_integer(layer)


def test_forms_do_not_mix_where_a_gradient_would_be_lost(trained, integer):
    with pytest.raises(TypeError, match="Convert the whole model"):
        nnx.eval_shape(lambda first, second: second(first(X)), trained.quantize, integer.conv)
    with pytest.raises(ValueError, match=r"no jqnn.nnx layer"):
        qnn.to_integer(nnx.Dropout(0.5))
