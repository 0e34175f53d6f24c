"""Models of the recipe "litert", and of jqnn's layers, give jqnn's integers in LiteRT."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jqnn
from jqnn import nnx as qnn
from jqnn import zoo
from tests import models
from tests.interop.litert_running import Written
from tests.models import normal, weight

pytestmark = pytest.mark.oracles

PICTURES, UNSEEN = normal(0, 16, 8, 8, 3), 1.2 * normal(1, 5, 8, 8, 3)
LITERT = {"numerics": "litert", "target": "litert", "check": False}
WIDE = LITERT | {"default": {"activations": {"dtype": "int16"}}}
BOTH = pytest.mark.parametrize("recipe", [LITERT, WIDE], ids=["int8", "16x8"])


def conv(x, seed, features, window=(3, 3), strides=1, padding="SAME", **options):
    rank, groups = len(window), options.get("feature_group_count", 1)
    space = "DHW"[-rank:]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"
    kernel = weight(seed, *window, x.shape[-1] // groups, features)
    y = lax.conv_general_dilated(
        x, kernel, (strides,) * rank, padding, dimension_numbers=layout, **options
    )
    return y + normal(seed, *[1] * (rank + 1), features) / 4


def exact(model, x, unseen, recipe, folder, **options):
    written = Written(jqnn.quantize_model(model, [x], recipe, **options), folder)
    written.assert_identical(unseen)
    return written


def assert_on_integers(written):
    assert not written.result.float_ops
    assert written.operators.count("DEQUANTIZE") == len(written.result.output_names)


def excited(x):
    """A block of MobileNetV3, and then of EfficientNet."""
    for seed, activation, gate in (
        (0, jax.nn.hard_swish, jax.nn.hard_sigmoid),
        (4, jax.nn.silu, jax.nn.sigmoid),
    ):
        x = activation(conv(x, seed, 8))
        y = activation(conv(x, seed + 1, 8, (5, 5), feature_group_count=8))
        squeezed = jax.nn.relu(conv(y.mean((1, 2), keepdims=True), seed + 2, 4, (1, 1)))
        x = x + y * gate(conv(squeezed, seed + 3, 8, (1, 1)))
    return jax.nn.softmax(x.mean((1, 2)) @ weight(9, 8, 10))


def dense_block(x):
    """Each normalization follows a join, where no layer can take it in."""
    x = conv(x, 0, 4)
    for seed in (1, 2):
        gain, offset = normal(seed, 2, 1, 1, 1, x.shape[-1])
        y = conv(jax.nn.relu(x * gain + offset), seed, 4)
        x = jnp.concatenate([x, jnp.tanh(y) - x[..., :4]], -1)
    means = lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") / 9
    x = means + nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
    return x[:, 1:].max((1, 2)) @ weight(3, 12, 5)


@BOTH
@pytest.mark.parametrize(
    "model", [models.residual_cnn(False), excited, dense_block], ids=["residual", "gated", "dense"]
)
def test_networks_run_on_integers_alone(model, recipe, tmp_path):
    written = exact(model, PICTURES, UNSEEN, recipe, tmp_path)
    assert_on_integers(written)
    assert "GATHER" not in written.operators
    assert jqnn.compare(model(PICTURES), written.qmodel(PICTURES)).sqnr_db > 25


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("wide", ["conv_0", "conv_1", "conv_3", "conv_5", "linear_0"])
def test_layers_of_eight_and_sixteen_bits_mix(wide, tmp_path):
    recipe = LITERT | {"rules": [{"match": wide, "activations": {"dtype": "int16"}}]}
    written = exact(excited, PICTURES, UNSEEN, recipe, tmp_path)
    assert_on_integers(written)
    assert written.operators.count("QUANTIZE") > 1


ACTIVATIONS = {
    "GELU": jax.nn.gelu,
    "ELU": jax.nn.elu,
    "TANH": jnp.tanh,
    "LOGISTIC": jax.nn.sigmoid,
    "HARD_SWISH": lambda x: x * jnp.clip(x / 6 + 0.5, 0, 1),
    "LEAKY_RELU": jax.nn.leaky_relu,
    "GATHER": jax.nn.mish,
    "MAXIMUM": lambda x: jnp.maximum(x, 0.3),
}


@BOTH
def test_activations_take_their_kernel_or_a_table(recipe, tmp_path):
    def model(x):
        y = x @ (3 * weight(0, 3, 8))
        return [activation(y) @ weight(1, 8, 2) for activation in ACTIVATIONS.values()]

    written = exact(model, PICTURES, UNSEEN, recipe, tmp_path)
    assert_on_integers(written)
    lacking = {"GELU", "ELU", "HARD_SWISH"} if recipe is WIDE else set()
    assert set(ACTIVATIONS) - set(written.operators) == lacking


GEOMETRIES = {
    "strided": {"strides": 2, "padding": [(1, 1), (1, 1)]},
    "dilated": {"rhs_dilation": (2, 1), "padding": [(3, 0), (-1, 1)]},
    "grouped": {"feature_group_count": 2},
    "multiplied": {"feature_group_count": 4, "strides": 2, "rhs_dilation": (1, 2)},
    "transposed": {"lhs_dilation": (2, 2), "padding": [(2, 1), (1, 1)]},
    "spread": {"lhs_dilation": (2, 3), "padding": [(3, 3), (0, 4)], "feature_group_count": 2},
    "line": {"window": (3,), "strides": 2},
    "volume": {"window": (3, 2, 2), "strides": 2, "feature_group_count": 2},
}


@BOTH
def test_every_kind_of_convolution(recipe, tmp_path):
    def model(x):
        shapes = {1: (-1, 64, 4), 2: (-1, 8, 8, 4), 3: (-1, 4, 4, 4, 4)}
        x = conv(x, 0, 4)
        return [
            jax.nn.relu6(conv(x.reshape(shapes[len(own.get("window", "hw"))]), 1, 8, **own))
            for own in GEOMETRIES.values()
        ]

    written = Written(jqnn.quantize_model(model, [PICTURES], recipe), tmp_path, sizes={"batch": 5})
    written.assert_identical(UNSEEN)
    assert_on_integers(written)
    assert written.operators.count("TRANSPOSE_CONV") == 1


@pytest.mark.thorough
def test_models_of_each_library(tmp_path):
    module, variables = models.linen_net()
    assert_on_integers(exact(module, PICTURES, UNSEEN, "litert", tmp_path, variables=variables))
    assert_on_integers(exact(models.nnx_net(), PICTURES, UNSEEN, "litert", tmp_path))
    first = (x.transpose(0, 3, 1, 2) for x in (PICTURES, UNSEEN))
    assert_on_integers(exact(jax.vmap(models.equinox_net()), *first, "litert", tmp_path))


def test_float_arithmetic_before_the_first_layer_is_exact_too(tmp_path):
    def model(pixels):
        x = (pixels.astype(jnp.float32) / 255 - np.float32([[[[0.5, 0.4, 0.3]]]])) * 3 + 0.1
        return conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect"), 0, 4)

    pixels = np.arange(768).astype(np.uint8).reshape(4, 8, 8, 3)
    written = exact(model, pixels, pixels[:, ::-1], LITERT, tmp_path)
    assert [step.op for step in written.result.float_ops][:1] == ["elementwise"]


def test_a_scan_of_layers_is_unrolled_and_passes_codes(tmp_path):
    def model(x):
        stacks = weight(0, 3, 16, 16) * 2, normal(1, 3, 1, 16)
        y = lax.scan(lambda x, w: (x + jax.nn.relu(x @ w[0] + w[1]), None), x, stacks)[0]
        return y @ weight(2, 16, 4) + normal(3, 1, 4)

    written = exact(model, normal(0, 32, 16), normal(1, 4, 16), LITERT, tmp_path)
    assert_on_integers(written)
    assert written.operators[1:-2] == ["FULLY_CONNECTED", "ADD"] * 3
    report = jqnn.report(model, written.qmodel, [normal(0, 32, 16)])
    assert min(layer.sqnr_accumulated_db for layer in report.layers) > 25


def test_a_normalization_beside_an_activation_is_a_step_of_its_own(tmp_path):
    gain, offset = normal(0, 2, 1, 4)
    gain[0, 1] = 0

    def model(x):
        y = jax.nn.relu(jnp.tanh(x @ weight(0, 16, 4)) * gain + offset)
        y = y + y @ weight(1, 4, 4)
        return jax.nn.silu(y * offset - gain) @ weight(2, 4, 4)

    x = normal(0, 64, 16)
    written = exact(model, x, normal(1, 8, 16), LITERT, tmp_path)
    assert_on_integers(written)
    assert written.operators.count("DEPTHWISE_CONV_2D") == 2
    assert jqnn.compare(model(x), written.qmodel(x)).sqnr_db > 25


def test_a_softmax_of_many_even_scores_has_sixteen_bits(tmp_path):
    def model(x):
        return jax.nn.softmax(x @ weight(0, 16, 1000))

    blank = np.zeros((1, 16), np.float32)
    written = exact(model, normal(0, 8, 16), blank, LITERT, tmp_path)
    assert_on_integers(written)
    np.testing.assert_allclose(written.run(blank)[0], 0.001, rtol=0.02)


def test_a_mean_of_more_sixteen_bit_codes_than_int32_can_sum(tmp_path):
    def model(x):
        return (conv(x, 0, 2, (1, 1)) + 9).mean((1, 2))

    x = normal(0, 2, 300, 300, 1)
    written = exact(model, x, x, WIDE, tmp_path)
    assert_on_integers(written)
    assert jqnn.compare(model(x), written.run(x)[0]).sqnr_db > 60


def test_a_pruned_filter_suits_the_default_delegate(tmp_path):
    w, x = weight(0, 16, 4) / 1000, abs(normal(0, 32, 16)) * 100
    w[:, 2] = 0
    assert_on_integers(
        exact(lambda x: x @ w, x, x, LITERT | {"default": {"correct_bias": False}}, tmp_path)
    )


def test_a_layer_that_would_overflow_its_kernel_runs_in_float(tmp_path):
    w, bias, x = weight(0, 16, 4), np.float32([[0, -1e9, 0, 0]]), normal(0, 32, 16)
    qmodel = jqnn.quantize_model(lambda x: jax.nn.relu(x @ w + bias), [x], LITERT)
    with pytest.warns(UserWarning, match="integer layers in float: linear_0$"):
        written = Written(qmodel, tmp_path)
    for kernels in ("BUILTIN_REF", "AUTO"):
        assert jqnn.compare(qmodel(x), written.run(x, kernels=kernels)[0]).sqnr_db > 50


def test_examples_that_affect_each_other_import_as_they_run(tmp_path):
    def model(x, gain):
        y = x @ weight(0, 16, 4)
        return (y - y.mean(0, keepdims=True)) @ weight(1, 4, 4) * gain[:, None]

    args = normal(0, 8, 16), normal(1, 8)
    with pytest.warns(UserWarning, match="averages over its batch"):
        qmodel = jqnn.quantize_model(model, [args], LITERT)
    Written(qmodel, tmp_path).assert_identical(*args)
    assert jqnn.interop.verify(tmp_path / "model.tflite", *args).first_difference is None


def test_hard_swish_has_its_slope_at_zero():
    qmodel = jqnn.quantize_model(
        lambda x: jax.nn.hard_swish(x @ np.float32([[1]])), [normal(0, 64, 1)], LITERT
    )
    assert jax.grad(lambda x: qmodel(x).sum())(jnp.zeros((1, 1))).item() == pytest.approx(0.5, 0.01)


def test_four_bit_training_gives_a_packed_file(tmp_path):
    model = models.nnx_net()
    recipe = LITERT | {"default": {"weights": {"bits": 4}}}
    qat = jqnn.prepare_qat(model, [PICTURES], recipe)
    target = model(PICTURES)

    def loss(params):
        y, state = qat.apply(params, qat.state, PICTURES)
        return jnp.square(y - target).mean(), state

    slopes, state = jax.jit(jax.grad(loss, has_aux=True))(qat.params)
    params = jax.tree.map(lambda x, slope: x - 1e-3 * slope, qat.params, slopes)
    written = Written(qat.convert(params, state), tmp_path)
    written.assert_identical(UNSEEN)
    assert_on_integers(written)
    count = sum(layer.weight.size for layer in written.qmodel.layers.values())
    held = sum(written.root.Buffers(i).DataLength() for i in range(written.root.BuffersLength()))
    assert count / 2 < held < count * 0.55


class Layers(nnx.Module):
    def __init__(self, activation, outputs, **options):
        rngs = {"rngs": nnx.Rngs(0), **options}
        norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
        self.quantize = qnn.Quantize(**options)
        self.stem = qnn.Conv(3, 8, (3, 3), batch_norm=norm, activation=activation, **rngs)
        self.body = qnn.Conv(8, 8, (3, 3), feature_group_count=8, **rngs)
        self.add, self.pool = qnn.Add(activation="relu", **options), qnn.MaxPool((2, 2), (2, 2))
        self.average = qnn.AvgPool((2, 2), **options)
        self.mean = qnn.GlobalAvgPool(**options)
        self.head = qnn.Linear(8, 10, **outputs, **rngs)

    def __call__(self, x):
        x = self.stem(self.quantize(x))
        y = self.head(self.mean(self.average(self.pool(self.add(x, self.body(x))))))
        return y if isinstance(y, jax.Array) else qnn.Dequantize()(y)


def calibrated(model):
    model(PICTURES)
    model.eval()
    return model


def test_layers_with_litert_numerics(tmp_path):
    model = calibrated(Layers("relu6", {}, numerics="litert"))
    written = Written(qnn.to_integer(model, PICTURES), tmp_path)
    written.assert_identical(UNSEEN)
    assert_on_integers(written)
    np.testing.assert_array_equal(written.run(UNSEEN)[0], model(UNSEEN))


def test_the_preset_gives_layers_litert_numerics(tmp_path):
    model = qnn.to_integer(calibrated(Layers("relu", {})))
    assert_on_integers(exact(model, PICTURES, UNSEEN, "litert", tmp_path))


def test_layers_without_an_integer_kernel_are_exact_in_floats(tmp_path):
    model = calibrated(Layers(("leaky_relu", 0.1), {"outputs": None}, numerics="litert"))
    with pytest.warns(UserWarning, match="integer layers in float: stem, head"):
        written = Written(qnn.to_integer(model, PICTURES), tmp_path)
    written.assert_identical(UNSEEN)
    assert written.result.float_layers == ("stem", "head")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_inputs_and_outputs_may_be_codes(dtype, tmp_path):
    model, x = models.residual_cnn(True), UNSEEN.transpose(0, 3, 1, 2)
    recipe = WIDE if dtype == "int16" else LITERT
    qmodel = jqnn.quantize_model(model, [PICTURES.transpose(0, 3, 1, 2)], recipe)
    written = Written(qmodel, tmp_path, input_dtype=dtype, output_dtype=np.dtype(dtype))
    interpreter = written.interpreter()
    source, result = (
        jqnn.QParams(*side[0]["quantization"], dtype)
        for side in (interpreter.get_input_details(), interpreter.get_output_details())
    )
    (y,) = written.run(np.asarray(jqnn.quantize(x, source, numerics="litert").values))
    np.testing.assert_array_equal(jqnn.dequantize(jqnn.QTensor(y, result)), qmodel(x))
    assert "DEQUANTIZE" not in written.operators


def test_codes_of_another_width_cover_the_same_range(tmp_path):
    qmodel = jqnn.quantize_model(models.mlp, [x := normal(0, 32, 16)], WIDE)
    written = Written(qmodel, tmp_path, input_dtype="uint8", output_dtype="uint8")
    assert written.run(np.zeros((1, 16), np.uint8))[0].dtype == np.uint8
    imported = jqnn.interop.from_tflite(written.path, float_io=True)
    assert jqnn.compare(qmodel(x), imported(x)).sqnr_db > 35


def test_entry_points_become_signatures_that_share_their_weights(tmp_path):
    w = weight(0, 64, 256)
    functions = {"encode": lambda x: x @ w, "both": lambda x, y: {"sum": jax.nn.relu(x @ w) + y}}
    x, y = normal(0, 8, 64), normal(1, 8, 256)
    entries = jqnn.quantize_model(functions, {"encode": [x], "both": [(x, y)]}, LITERT)
    written = Written(entries, tmp_path)
    run = written.interpreter().get_signature_runner
    np.testing.assert_array_equal(run("encode")(input=x)["output"], entries["encode"](x))
    found = run("both")(input_0=x, input_1=y)["sum"]
    np.testing.assert_array_equal(found, entries["both"](x, y)["sum"])
    assert written.result.nbytes < 2 * w.size
    assert written.result.output_names == ("encode:output", "both:sum")


@pytest.mark.thorough
def test_a_transformer_keeps_its_layers_on_integers(tmp_path):
    bert = zoo.BERT(vocabulary=600, width=32, hidden=64, depth=1, heads=2, rngs=nnx.Rngs(0))
    ids = np.random.default_rng(0).integers(600, size=(8, 6), dtype=np.int32)
    qmodel = jqnn.quantize_model(bert, [ids], "litert")
    written = Written(qmodel, tmp_path, sizes={"length": 6})
    assert not written.result.float_layers
    assert jqnn.compare(qmodel(ids), written.run(ids)[0]).sqnr_db > 50


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize(
    "name",
    [
        "mlperf_kws_int8",
        "mlperf_resnet8_int8",
        "tflm_hello_world_int8",
        "st_mobilenet_v1_0.5_128_uint8",
        "coral_mobilenet_v2_224_ptq",
    ],
)
def test_a_published_file_is_written_again(name, shared_data, tmp_path, rng):
    qmodel = jqnn.interop.from_tflite(shared_data / "models" / f"{name}.tflite")
    written = Written(qmodel, tmp_path)
    (port,) = written.interpreter().get_input_details()
    x = rng.integers(256, size=(2, *port["shape"][1:])).astype(port["dtype"])
    for y, wanted in written.pairs(x):
        np.testing.assert_array_equal(y, wanted, strict=True)
    assert not written.result.float_ops
    assert port["quantization"][0] > 0
