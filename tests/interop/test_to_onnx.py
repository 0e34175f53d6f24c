"""Quantized models, exported and run in ONNX Runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import jqnn
from jqnn.interop import from_onnx, to_onnx
from jqnn.interop.building import build
from tests import models
from tests.interop.exporting import Exported
from tests.models import normal, weight

thorough = pytest.mark.thorough
PICTURES = (8, 8, 8, 3)


def conv(x, seed, features, window=3, strides=1, groups=1, padding="SAME", **options):
    rank = x.ndim - 2
    layout = (f"N{'DHW'[-rank:]}C", f"{'DHW'[-rank:]}IO", f"N{'DHW'[-rank:]}C")
    kernel = weight(seed, *[window] * rank, x.shape[-1] // groups, features)
    options |= {"dimension_numbers": layout, "feature_group_count": groups}
    y = lax.conv_general_dilated(x, kernel, (strides,) * rank, padding, **options)
    return y + normal(seed, *[1] * (rank + 1), features)


def dense(x, seed, features):
    return x @ weight(seed, x.shape[-1], features) + normal(seed, *[1] * (x.ndim - 1), features)


def small_cnn(x):
    x = jax.nn.relu6(conv(x, 0, 8))
    x = jax.nn.relu(conv(x, 1, 8, strides=2))
    return dense(x.reshape(x.shape[0], -1), 2, 5)


def leaky_stack(x):
    for seed in range(3):
        x = jax.nn.leaky_relu(conv(x, seed, 8), 0.1)
    return x


def quantized(model, shape=PICTURES, recipe="w8a8", **options):
    return jqnn.quantize_model(model, [normal(0, *shape)], models.unchecked(recipe), **options)


def listed(exported):
    return [(step.name, step.op) for step in exported.result.float_ops]


@pytest.fixture(scope="module")
def small():
    return quantized(small_cnn)


def test_a_residual_network_runs_wholly_on_integers_at_another_batch_size(tmp_path):
    exported = Exported(quantized(models.nnx_net()), tmp_path)
    exported.assert_identical(normal(1, 5, 8, 8, 3))
    kernels = {"QuantizeLinear": 1, "QLinearConv": 2, "QLinearAdd": 1, "NhwcMaxPool": 1, "QGemm": 1}
    nan_check = {"Abs": 1, "Less": 1, "Not": 1, "Cast": 1, "ReduceMax": 1, "Greater": 1, "Where": 1}
    assert exported.kernels == {**kernels, **nan_check, "Reshape": 2}
    assert (exported.result.float_ops, exported.warnings) == ((), [])
    assert "all of it on integers" in str(exported.result)
    assert not any("Integer" in node.op_type for node in exported.file.graph.node)
    assert Exported(exported.qmodel, tmp_path, exact=False).kernels == exported.kernels


def test_a_leaky_relu_stack_runs_on_integer_kernels(tmp_path):
    exported = Exported(quantized(leaky_stack), tmp_path)
    exported.assert_identical(normal(1, *PICTURES))
    counts = [exported.kernels[op] for op in ("QLinearConv", "QLinearLeakyRelu", "ConvInteger")]
    assert (counts, exported.float_layer_count) == ([2, 2, 1], 0)
    assert (listed(exported), exported.warnings) == ([("conv_2", "activation")], [])


def test_a_deep_model_prints_one_row_for_each_op_and_reason(tmp_path):
    def model(x):
        return dense(dense(dense(x, 0, 8), 1, 8), 2, 8)

    exported = to_onnx(quantized(model, (8, 8), "w8"), tmp_path / "model.onnx")
    assert exported.float_layers == ("linear_0", "linear_1", "linear_2")
    (row,) = (line for line in str(exported).splitlines() if "only its weights" in line)
    assert row.split()[:4] == ["linear_0,", "...", "linear", "3"]


@thorough
def test_activations_fused_before_rounding_are_float_layers_only_in_the_quick_file(tmp_path):
    qmodel = quantized(leaky_stack, recipe={"fuse_activations": "all"})
    exported = Exported(qmodel, tmp_path)
    exported.assert_identical(normal(1, *PICTURES))
    assert (exported.float_layer_count, exported.warnings) == (0, [])
    exported = Exported(qmodel, tmp_path, exact=False)
    assert exported.result.float_layers == ("conv_0", "conv_1")
    assert exported.float_layer_count == 2
    (warning,) = exported.warnings
    assert "in float: conv_0, conv_1" in warning
    assert "fuse_activations" in str(exported.result)
    exported.assert_close(normal(1, 2, 8, 8, 3))


@pytest.mark.thorough
def test_a_skipped_layer_keeps_its_float_weights(tmp_path):
    def model(x):
        x = jax.nn.relu(conv(x, 0, 8))
        return conv(conv(x, 1, 8), 2, 4) + conv(x, 3, 4)

    recipe = {"rules": [{"match": "conv_1", "skip": True}]}
    exported = Exported(quantized(model, recipe=recipe), tmp_path)
    assert (exported.result.float_layers, exported.float_layer_count) == (("conv_1",), 1)
    assert "float in jqnn too" in str(exported.result)
    assert not exported.warnings
    exported.assert_close(normal(1, 2, 8, 8, 3))


RECIPES = {
    "narrow": {
        "default": {"weights": {"granularity": "tensor"}, "activations": {"symmetric": True}},
        "rules": [{"match": "conv_1", "weights": {"bits": 4}, "activations": {"bits": 5}}],
    },
    "unsigned": {
        "default": {"weights": {"dtype": "uint8"}, "activations": {"dtype": "uint8"}},
        "rules": [{"match": "conv_1", "weights": {"symmetric": False, "granularity": "tensor"}}],
    },
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["narrow", pytest.param("unsigned", marks=thorough)])
def test_each_kind_of_codes_gives_identical_results(name, tmp_path):
    exported = Exported(quantized(small_cnn, recipe=RECIPES[name]), tmp_path)
    exported.assert_identical(3 * normal(1, *PICTURES))  # past the calibrated range
    assert (exported.result.float_ops, exported.float_layer_count) == ((), 0)


@thorough
def test_convolutions_with_a_zero_point_for_each_channel(tmp_path):
    for bits, kernel in ((4, "QLinearConv"), (8, "ConvInteger")):
        recipe = {"default": {"weights": {"symmetric": False, "bits": bits}}}
        exported = Exported(quantized(small_cnn, recipe=recipe), tmp_path)
        exported.assert_identical(normal(1, *PICTURES))
        assert (exported.float_layer_count, kernel in exported.kernels) == (0, True)
    exported = Exported(exported.qmodel, tmp_path, exact=False, weight_dtype="uint8")
    assert (exported.result.float_layers, exported.float_layer_count) == (("conv_0", "conv_1"), 2)
    assert "zero points" in exported.warnings[0]
    exported.assert_close(normal(1, 2, 8, 8, 3))


def branching(x):
    x = jax.nn.relu(conv(x, 0, 8))
    x = conv(conv(x, 1, 8, groups=8), 2, 8, groups=2, rhs_dilation=(2,) * (x.ndim - 2))
    window = (1, *[2] * (x.ndim - 2), 1)
    low = lax.reduce_window(x, 0.0, lax.add, window, window, "VALID") / 2 ** (x.ndim - 2)
    for axis in range(1, x.ndim - 1):
        low = jnp.repeat(low, 2, axis)
    x = jnp.concatenate([jax.nn.sigmoid(low), x[..., 2:6]], -1)
    x = conv(jnp.pad(x, [(0, 0), *[(1, 0)] * (x.ndim - 2), (0, 0)]), 3, 8, strides=2)
    return dense(x.mean(range(1, x.ndim - 1)), 4, 3)


@thorough
@pytest.mark.parametrize("space", [(8,), (4, 4, 4)], ids=["1-D", "3-D"])
def test_convolutions_pools_and_moves_of_each_rank(space, tmp_path):
    exported = Exported(quantized(branching, (4, *space, 2)), tmp_path)
    exported.assert_identical(normal(1, 3, *space, 2))
    assert exported.result.float_ops == ()
    assert exported.kernels["QLinearConv"] == 4
    assert (exported.kernels["QuantizeLinear"], exported.kernels["DequantizeLinear"]) == (1, 0)


@thorough
def test_a_channels_first_model_needs_no_transposes(tmp_path):
    exported = Exported(quantized(models.residual_cnn(True), (4, 3, 8, 8)), tmp_path)
    exported.assert_identical(normal(1, 3, 3, 8, 8))
    assert "Transpose" not in {node.op_type for node in exported.file.graph.node}
    assert (exported.result.float_ops, exported.kernels["DequantizeLinear"]) == ((), 0)


@thorough
def test_open_picture_sizes_and_a_transposed_convolution(tmp_path):
    def model(x):
        x = jax.nn.relu(conv(x, 0, 8, strides=2))
        x = lax.conv_transpose(x, weight(1, 3, 3, 8, 8), (2, 2), "SAME")
        x = conv(x, 2, 8, groups=2, padding=[(1, 1)] * 2, lhs_dilation=(2, 2))
        return dense(jax.nn.relu(x).mean((1, 2)), 3, 4)

    exported = Exported(quantized(model, shapes="b, h, w, 3"), tmp_path)
    exported.assert_identical(normal(1, 2, 7, 10, 3))
    assert exported.float_layer_count == 0
    exported = Exported(exported.qmodel, tmp_path, exact=False, weight_dtype="uint8")
    assert (exported.result.float_layers, exported.float_layer_count) == (("conv_1",), 1)
    assert "ConvTranspose" in exported.warnings[0]
    exported.assert_close(normal(1, 2, 7, 10, 3))


def transformer(ids):
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    batch, length = ids.shape
    x = jnp.take(normal(0, 50, 16), ids, 0) + jnp.asarray(normal(1, 12, 16))[None, :length]
    q, k, v = (dense(norm(x), seed, 16).reshape(batch, length, 2, 8) for seed in (2, 3, 4))
    x += dense(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), 5, 16)
    x += dense(jax.nn.gelu(dense(norm(x), 6, 32), approximate=False), 7, 16)
    logits = dense(norm(x)[:, -1], 8, 50)
    return {"logits": logits, "best": lax.top_k(logits, 3)[1]}


@thorough
def test_a_transformer_at_several_lengths(rng, tmp_path):
    ids = rng.integers(50, size=(8, 12), dtype=np.int32)
    qmodel = jqnn.quantize_model(transformer, [ids], "w8a8", shapes="b, t", constraints=["t <= 12"])
    exported = Exported(qmodel, tmp_path)
    assert exported.result.output_names == ("best", "logits")
    assert (exported.result.float_layers, exported.kernels["QGemm"]) == ((), 7)
    assert [op for _, op in listed(exported)].count("dot") == exported.float_layer_count == 2
    for shape in ((1, 12), (3, 5)):
        exported.assert_close(ids[: shape[0], : shape[1]])


@thorough
def test_a_table_that_is_also_the_output_head(rng, tmp_path):
    ids = rng.integers(500, size=(4, 6), dtype=np.int32)
    exported = Exported(jqnn.quantize_model(models.TiedNet(), [ids], "w8a8"), tmp_path)
    exported.assert_close(ids[:3])
    assert exported.float_layer_count == 0
    assert exported.result.nbytes < 500 * 16 * 4


@thorough
def test_bfloat16_rounds_where_the_model_does(tmp_path):
    dtype = jnp.bfloat16

    def model(x):
        x = jax.nn.relu(x.astype(dtype) @ weight(0, 16, 8).astype(dtype))
        return (x @ weight(1, 8, 4).astype(dtype)).astype(jnp.float32)

    Exported(quantized(model, (32, 16)), tmp_path).assert_identical(normal(1, 32, 16))


def test_half_float_inputs_and_outputs_keep_their_type(tmp_path):
    x = normal(0, 4, 3).astype(np.float16)
    Exported(build(lambda x: x * x, (x,), metadata={}), tmp_path).assert_identical(x)


@pytest.mark.sampled(quick=1, thorough=1)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["uint8"] * 3),
        ({"exact": False}, ["uint8", "int8", "int8"]),
        ({"weight_dtype": "int8"}, ["int8"] * 3),
        ({"weight_dtype": "uint8", "exact": False}, ["uint8"] * 3),
    ],
)
def test_the_type_of_the_weights_can_be_chosen(small, options, expected, tmp_path):
    exported, x = Exported(small, tmp_path, **options), normal(1, *PICTURES)
    arrays = map(onnx.numpy_helper.to_array, exported.file.graph.initializer)
    assert [array.dtype.name for array in arrays if array.ndim > 1] == expected
    assert len(exported.saturating) == expected.count("int8")
    # What a session gives for int8 weights depends on the CPU. What the file means does not.
    np.testing.assert_array_equal(from_onnx(exported.path)(x), small(x))


def test_a_file_imports_back_as_the_same_integer_model(small, tmp_path):
    imported, x = from_onnx(to_onnx(small, tmp_path / "model.onnx").path), normal(1, *PICTURES)
    np.testing.assert_array_equal(imported(x), small(x))
    in_float = {op.name.partition("/")[0] for op in imported.summary().float_ops}
    assert (len(imported.layers), in_float) == (3, {"is_finite", "nan_where"})
    Exported(imported, tmp_path).assert_identical(x)


def test_an_index_that_follows_from_an_open_size_imports_back(tmp_path):
    x = normal(0, 2, 3)
    last = build(lambda x: x[:, -1], (x,), ("b, t",), metadata={})
    np.testing.assert_array_equal(from_onnx(to_onnx(last, tmp_path / "m.onnx").path)(x), x[:, -1])


def test_weights_too_large_for_one_file_lie_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("jqnn.interop.onnx_out.protos._LARGEST_INLINE", 9000)
    table = normal(0, 40, 30)
    model = build(lambda x: (x @ table, x @ -table), (normal(1, 2, 40),), metadata={})
    exported = Exported(model, tmp_path)
    exported.assert_close(normal(2, 2, 40))
    assert exported.path.stat().st_size < table.nbytes < exported.result.nbytes / 2
    assert (tmp_path / "model.onnx.data").exists()
    with pytest.raises(ValueError, match="external_data=False, but one ONNX file cannot hold"):
        to_onnx(model, exported.path, external_data=False)


def test_names_come_from_the_caller_the_original_file_or_the_structure(tmp_path):
    def names(metadata=None, **options):
        args = ({"ids": normal(0, 2), "cache": normal(0, 2)},)
        model = build(
            lambda d: {"cache": -d["cache"], "y": d["ids"]}, args, metadata=metadata or {}
        )
        exported = Exported(model, tmp_path, **options)
        exported.assert_identical(*args)
        return [port.name for port in (*exported.file.graph.input, *exported.file.graph.output)]

    assert names() == ["cache", "ids", "output_cache", "output_y"]
    assert names({"inputs": '[{"name": "a"}, {"name": "b"}]'}) == ["a", "b", "cache", "y"]
    assert names(input_names=["p", "q"], output_names=("r", "s")) == ["p", "q", "r", "s"]


def test_one_error_lists_every_op_that_cannot_be_written(tmp_path):
    def model(x):
        with jax.named_scope("memory"):
            x = lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x)
        with jax.named_scope("head"):
            return lax.lgamma(x) + 1, lax.bitcast_convert_type(x, jnp.int8), jnp.linalg.qr(x)

    with pytest.raises(ValueError, match="cannot write") as error:
        to_onnx(build(model, (normal(0, 3, 3),), metadata={}), tmp_path / "model.onnx")
    for line in ("while: memory", "lgamma: head", "bits of float32 as int8): head", "qr: head"):
        assert line in str(error.value)
    assert not list(tmp_path.iterdir())


def test_keys_and_complex_numbers_are_refused_by_name(tmp_path):
    def model(x, key, z):
        return x + jax.random.uniform(key, x.shape), z

    args = (normal(0, 3), jax.random.key(0), normal(1, 3).astype("complex64"))
    with pytest.raises(
        ValueError, match=r"no type key<fry>\): input_1\n.*complex numbers\): input_2"
    ):
        to_onnx(build(model, args, metadata={}), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qmodel": small_cnn}, TypeError, "qmodel must be a QModel"),
        ({"path": "no/such/model.onnx"}, FileNotFoundError, "its folder does not exist"),
        ({"input_names": ["a", "b"]}, ValueError, r"input_names=\['a', 'b'\] must give"),
        ({"output_names": ["input"]}, ValueError, "no other input or output"),
        ({"weight_dtype": "int4"}, ValueError, "weight_dtype='int4' is not one of"),
        ({"exact": "no"}, TypeError, "exact must be True or False, got 'no'"),
        ({"external_data": "w.bin"}, TypeError, "external_data must be True, False or None"),
    ],
)
def test_bad_arguments_are_named(small, change, error, message, tmp_path):
    with pytest.raises(error, match=message):
        to_onnx(**{"qmodel": small, "path": tmp_path / "model.onnx", **change})
