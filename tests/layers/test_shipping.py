"""Models of jqnn's layers as `QModel`s: saved, reported on, and run by ONNX Runtime."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jqnn
from jqnn import linen as qlinen
from jqnn import nnx as qnn
from jqnn.calibration import fidelity
from tests.models import normal

thorough, exhaustive = pytest.mark.thorough, pytest.mark.exhaustive
X, OTHER, ROWS = normal(0, 16, 8, 8, 3), normal(1, 200, 8, 8, 3), normal(2, 6, 8)
IDS = np.random.default_rng(0).integers(0, 20, (3, 6), dtype=np.int32)
call = nnx.jit(lambda model, x: model(x))


def numpy_init(key, shape, dtype):
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.3, shape), dtype)


INITS = {"kernel_init": numpy_init, "bias_init": numpy_init}
FOUR = {"weights": {"dtype": "int4", "learn": True}, "outputs": {"bits": 4}, **INITS}
HEAD = {"weights": qnn.Weights(bits=4), **INITS}


def in_onnx_runtime(qmodel, folder, x):
    """Its results, what the export says, and the operators that the session really runs."""
    export = jqnn.interop.to_onnx(qmodel, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(folder / "run.onnx")
    session = onnxruntime.InferenceSession(export.path, options)
    operators = Counter(node.op_type for node in onnx.load(folder / "run.onnx").graph.node)
    return session.run(None, {export.input_names[0]: x}), export, operators


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.add = qnn.Quantize(), qnn.Add(activation="relu", outputs={"bits": 4})
        norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.conv = qnn.Conv(3, 8, (3, 3), batch_norm=norm, activation="relu", **FOUR, rngs=rngs)
        self.inner = qnn.Conv(8, 8, (1, 1), **FOUR, rngs=rngs)
        self.head = qnn.Linear(128, 10, **HEAD, rngs=rngs)

    def __call__(self, x):
        x = qnn.MaxPool((2, 2), (2, 2))(self.conv(self.first(x)))
        return self.head(self.add(x, self.inner(x)).reshape(x.shape[0], -1))


class Twin(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm = nn.BatchNorm(True, momentum=0.5, name="norm")
        conv = qlinen.Conv(8, (3, 3), batch_norm=norm, activation="relu", **FOUR, name="conv")
        x = qlinen.MaxPool((2, 2), (2, 2))(conv(qlinen.Quantize(name="first")(x)))
        add = qlinen.Add(activation="relu", outputs={"bits": 4}, name="add")
        x = add(x, qlinen.Conv(8, (1, 1), **FOUR, name="inner")(x))
        return qlinen.Dense(10, **HEAD, name="head")(x.reshape(x.shape[0], -1))


@pytest.fixture(scope="module")
def trained():
    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        gradients = nnx.grad(lambda model: jnp.square(model(X).reals - 1).mean())(model)
        with jax.numpy_dtype_promotion("standard"):
            optimizer.update(model, gradients)

    for _ in range(5):
        step(model, optimizer)
    model.eval()
    return model


def variables_of(model):
    params, stats = (
        nnx.to_pure_dict(nnx.state(model, kind)) for kind in (nnx.Param, nnx.BatchStat)
    )
    params["norm"], norm = params["conv"].pop("batch_norm"), stats["conv"].pop("batch_norm")
    ranges = {name: own["ranges"] for name, own in stats.items()}
    return {"params": params, "batch_stats": {"norm": norm}, "ranges": ranges}


@thorough
def test_a_4_bit_model_and_its_twin_give_the_same_integers_in_onnx_runtime(trained, tmp_path):
    integer = qnn.to_integer(trained)
    expected = call(integer, OTHER).values
    assert len(np.unique(expected)) > 100
    twin = qlinen.to_integer(Twin(), variables_of(trained), X)
    for qmodel in (
        jqnn.quantize_model(lambda x: integer(x).values, [X]),
        jqnn.quantize_model(lambda v, x: Twin().apply(v, x).values, [X], variables=twin),
    ):
        summary = qmodel.summary()
        assert (len(summary.layers), summary.integer_share, summary.float_ops) == (3, 1, ())
        (found,), export, operators = in_onnx_runtime(qmodel, tmp_path, OTHER)
        np.testing.assert_array_equal(found, expected, strict=True)
        assert not export.float_layers
        assert (operators["QLinearConv"], operators["QGemm"], operators["QLinearAdd"]) == (2, 1, 1)
        assert not operators.keys() & {"Conv", "FusedConv", "Gemm", "MatMul", "FusedMatMul"}


@thorough
def test_the_qmodel_holds_the_trained_codes_and_saves_them(trained, tmp_path):
    integer, twin = qnn.to_integer(trained), qlinen.to_integer(Twin(), variables_of(trained), X)
    expected = call(integer, X)
    for qmodel in (
        qnn.to_integer(trained, X[:1]),
        jqnn.quantize_model(Twin(), [X], variables=twin),
    ):
        assert list(qmodel.layers) == ["conv", "inner", "head"]
        for name, layer in qmodel.layers.items():
            np.testing.assert_array_equal(layer.weight.data, getattr(integer, name).kernel[...])
            np.testing.assert_array_equal(layer.bias, getattr(integer, name).bias[...])
        np.testing.assert_array_equal(qmodel(X).values, expected.values)
        jqnn.save(qmodel, tmp_path / "model.jqnn")
        found = jqnn.load(tmp_path / "model.jqnn")(X)
        np.testing.assert_array_equal(jqnn.dequantize(found), jqnn.dequantize(expected))
    found = jax.jit(jqnn.integerize(integer, strict=True))(X)
    np.testing.assert_array_equal(found.values, expected.values)


def small(**options):
    layers = (
        qnn.Linear(8, 8, **INITS, weights={"bits": 3}, activation="gelu", rngs=nnx.Rngs(0)),
        qnn.Linear(8, 4, **INITS, **options, rngs=nnx.Rngs(0)),
    )
    model = nnx.Sequential(qnn.Quantize(), *layers, qnn.Dequantize())
    call(model, ROWS)
    model.eval()
    return model


@thorough
def test_the_report_compares_with_the_same_model_without_rounding():
    model = small()
    first, second = ((own.kernel[...], own.bias[...][None]) for own in model.layers[1:3])
    floats = jax.nn.gelu(ROWS @ first[0] + first[1], approximate=False) @ second[0] + second[1]
    integer = qnn.to_integer(model)
    report = jqnn.report(model, integer, iter([ROWS]))
    assert [(each.name, each.weight_bits) for each in report.layers] == [
        ("layers/1", 3),
        ("layers/2", 8),
    ]
    assert report.layers[1].sqnr_alone_db > report.layers[0].sqnr_alone_db + 15
    expected = jqnn.compare(floats, call(integer, ROWS)).sqnr_db
    assert report.layers[1].sqnr_accumulated_db == pytest.approx(expected, abs=0.01)


class Pictures(nn.Module):
    @nn.compact
    def __call__(self, x):
        conv = qlinen.Conv(4, (3, 3), batch_norm=nn.BatchNorm(True), activation="relu", **INITS)
        x = qlinen.MaxPool((2, 2), (2, 2))(conv(qlinen.Quantize()(x)))

        def step(dense, x, _):
            return dense(x), None

        axes = dict.fromkeys(("params", "ranges", "integer"), 0)
        scanned = nn.scan(step, variable_axes=axes, split_rngs={"params": True}, length=2)
        x, _ = scanned(qlinen.Dense(4, activation="elu"), qlinen.GlobalAvgPool()(x), None)
        return qlinen.Dense(3, outputs=None)(x)


@exhaustive
def test_linen_layers_that_pass_codes_through_a_scan(tmp_path):
    model, variables = Pictures(), jax.jit(Pictures().init)(jax.random.key(0), X)
    variables |= jax.jit(functools.partial(model.apply, mutable="ranges"))(variables, X)[1]
    qmodel = jqnn.quantize_model(model, [X], variables=qlinen.to_integer(model, variables, X))
    assert list(qmodel.layers) == ["Conv_0", "Dense_0@0", "Dense_0@1", "Dense_1"]
    np.testing.assert_array_equal(qmodel(OTHER), y := jax.jit(model.apply)(variables, OTHER))
    (found,), export, _ = in_onnx_runtime(qmodel, tmp_path, OTHER)
    np.testing.assert_allclose(found, y, atol=1e-6)
    assert not export.float_layers
    report = jqnn.report(model, qmodel, [X], variables=variables)
    params = jax.tree.map(np.asarray, variables["params"])
    hidden = nn.Conv(4, (3, 3)).apply({"params": params["Conv_0"]}, X) / np.float32(1 + 1e-5) ** 0.5
    hidden = nn.max_pool(nn.relu(hidden), (2, 2), (2, 2)).mean((1, 2))
    for kernel, bias in zip(params["Dense_0"]["kernel"], params["Dense_0"]["bias"], strict=True):
        hidden = nn.elu(hidden @ kernel + bias[None])
    floats, meter = hidden @ params["Dense_1"]["kernel"], fidelity.Fidelity()  # its bias is 0
    meter.add(jax.device_get(fidelity.output_sums([floats], [qmodel(X)], None)))
    assert (len(report.layers), report.sqnr_db) == (4, pytest.approx(meter.sqnr_db, abs=0.01))


@exhaustive
def test_the_report_takes_flaxs_model_too():
    rngs = nnx.Rngs(0)
    floats = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    own = functools.partial(qnn.Linear.from_float, activations={"mode": "dynamic"})
    model = nnx.Sequential(own(floats.layers[0]), nnx.relu, own(floats.layers[2]))
    model.eval()
    a, b = (jqnn.report(each, qnn.to_integer(model), [ROWS]) for each in (floats, model))
    assert a.sqnr_db == pytest.approx(b.sqnr_db, abs=0.01)
    coded = own(floats.layers[0], outputs=jqnn.QParams(0.1))
    with pytest.raises(ValueError, match="End it with a Dequantize"):
        jqnn.report(floats, qnn.to_integer(coded), [ROWS])


def test_each_mistake_is_told_what_to_write(tmp_path):
    model = qnn.Linear(8, 2, activations={"mode": "float"}, **INITS, rngs=nnx.Rngs(0))
    integer = qnn.to_integer(model)
    for write in (jqnn.save, jqnn.interop.to_onnx):
        with pytest.raises(TypeError, match=r"pass jqnn.nnx.to_integer\(model, x\)"):
            write(integer, tmp_path / "model")
        with pytest.raises(TypeError, match=r"quantize_model\(module, \[x\], variables="):
            write(Twin(), tmp_path / "model")
    with pytest.raises(ValueError, match="Convert it with to_integer"):
        jqnn.quantize_model(model, [ROWS])
    with pytest.raises(ValueError, match="recipe has no effect"):
        jqnn.quantize_model(integer, [ROWS], {"default": {"weights": {"bits": 4}}})


class Block(nnx.Module):
    def __init__(self, rngs, settings):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = qnn.MultiHeadAttention(2, 8, **settings, rngs=rngs)
        self.up = qnn.Linear(8, 8, activation="silu", **settings, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x), is_causal=True)
        return x + self.up(x)


class Transformer(nnx.Module):
    def __init__(self, **settings):
        self.embed = qnn.Embed(20, 8, **settings, rngs=nnx.Rngs(0))
        keys = jax.random.split(jax.random.key(0), 2)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key), settings))(keys)

    def __call__(self, ids):
        scanned = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.embed.attend(scanned(self.embed(ids), self.blocks))


@exhaustive
@pytest.mark.parametrize(
    ("weights", "activations", "is_integer"),
    [
        ({"bits": 4}, {"mode": "dynamic"}, True),
        ({"dtype": "int4"}, {"mode": "static"}, False),  # ONNX multiplies no table of int4
        ({"dtype": "nf4", "block_size": 4}, {"mode": "float"}, False),
        # Unclipped, a value that attention copies would lie on a tie of the next rounding.
        ({"dtype": "fp8"}, {"dtype": "fp8", "clip": 1.013}, False),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:ONNX Runtime will run these integer layers in float. embed")
def test_a_scanned_transformer(weights, activations, is_integer, tmp_path):
    model = Transformer(weights=weights, activations=activations)
    call(model, IDS)
    model.eval()
    qmodel = qnn.to_integer(model, IDS)
    parts = ["query", "key", "value", "product", "product:1", "out"]
    parts = [p for p in parts if "product" not in p or activations.get("mode") != "float"]
    names = [*(f"attention/{part}" for part in parts), "up"]
    expected = [f"blocks/{name}@{step}" for step in range(2) for name in names]
    assert list(qmodel.layers) == [*expected, "embed/embedding"]
    assert qmodel.summary().integer_share == ("int" in weights.get("dtype", "int8"))
    tables = [x for x in jax.tree.leaves(qmodel) if x.shape[:1] == (20,) and x.size >= 20 * 4]
    assert len(tables) == 1

    ids = IDS[:2, :4]  # other sizes
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model.jqnn")(ids), y := qmodel(ids))
    np.testing.assert_allclose(y, call(model, ids), atol=1e-5)
    (found,), export, _ = in_onnx_runtime(qmodel, tmp_path, ids)
    np.testing.assert_allclose(found, y, atol=1e-5)
    assert (not export.float_layers) == is_integer
    report = jqnn.report(model, qmodel, [IDS])
    assert {each.name for each in report.layers} == set(qmodel.layers)
    assert min(each.sqnr_alone_db for each in report.layers) > 15


@exhaustive
@pytest.mark.parametrize("numerics", ["onnx", "litert"])
def test_every_other_layer_runs_alike_in_onnx_runtime(numerics, tmp_path):
    own, gain = {"numerics": numerics}, np.float32([[[[1, 2, 3, 4]]]])
    weighted = own | INITS | {"rngs": nnx.Rngs(0)}
    model = nnx.Sequential(
        qnn.Quantize(**own),
        qnn.Conv(3, 4, (3, 3), padding="REFLECT", activation=("leaky_relu", 0.2), **weighted),
        qnn.AvgPool((2, 2), (2, 2), **own),
        qnn.ConvTranspose(4, 4, (2, 2), (2, 2), activation=lambda x: x * gain, **weighted),
        qnn.Activation(("elu", 0.5), **own),
        qnn.Activation(jnp.abs, **own),
        qnn.GlobalAvgPool(**own),
        qnn.TopK(2, returns="values"),
        qnn.Activation("relu6", outputs=None),
    )
    call(model, X)
    qmodel, expected = qnn.to_integer(model, X), call(qnn.to_integer(model), OTHER)
    np.testing.assert_array_equal(qmodel(OTHER), expected)
    np.testing.assert_array_equal(in_onnx_runtime(qmodel, tmp_path, OTHER)[0][0], expected)


@exhaustive
def test_nan_stays_in_its_example():
    qmodel, spoiled = qnn.to_integer(small(), ROWS), ROWS.copy()
    spoiled[2, 1] = np.nan
    expected = np.where(np.arange(6)[:, None] == 2, np.nan, qmodel(ROWS))
    np.testing.assert_array_equal(qmodel(spoiled), expected)


@exhaustive
def test_what_is_not_integer_is_said():
    model = nnx.Sequential(small(), nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    with pytest.warns(UserWarning, match="these layers stay float: layers/1"):
        qmodel = qnn.to_integer(model, ROWS)
    assert qmodel.summary().integer_share == pytest.approx(96 / 104)
    assert len(jqnn.report(model, qmodel, [ROWS]).layers) == 3

    stack = jax.tree.map(lambda x: jnp.stack([x, x]), qnn.to_integer(small()))
    with pytest.raises(ValueError, match="over its weights or ranges with vmap"):
        jqnn.quantize_model(lambda x: jax.vmap(lambda model: model(x))(stack), [ROWS])


@exhaustive
def test_a_layer_in_a_loop_and_a_branch_is_held_once():
    options = {"weights": {"dtype": "nf4"}, "activations": {"mode": "float"}, **INITS}
    layer = qnn.to_integer(qnn.Linear(8, 8, **options, use_bias=False, rngs=nnx.Rngs(0)))

    def model(x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: layer(x), layer(x))
        return jax.lax.cond(x[0, 0] > 0, layer, jnp.abs, x)

    qmodel = jqnn.quantize_model(model, [ROWS])
    assert sum(x.shape == (8, 4) for x in jax.tree.leaves(qmodel)) == 1
    for x in (ROWS, -ROWS):
        np.testing.assert_array_equal(qmodel(x), jax.jit(model)(x))


@exhaustive
def test_entry_points_and_vmap_over_examples():
    integer = qnn.to_integer(small(weights={"block_size": 4}))
    models = {"batch": integer, "each": jax.vmap(integer)}
    entries = jqnn.quantize_model(models, dict.fromkeys(models, (ROWS,)))
    for qmodel in entries.values():
        assert qmodel.summary().integer_share == 1
        np.testing.assert_array_equal(qmodel(ROWS), call(integer, ROWS))
