"""Layers that take and give floats, in ONNX Runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jqnn
from jqnn.interop import to_onnx
from tests import experts, language, transformers
from tests.interop.exporting import Exported

slow = pytest.mark.thorough
FLOAT, DYNAMIC = {"mode": "float"}, {"mode": "dynamic"}
BLOCKS = {"granularity": "block", "block_size": 16}


def recipe(weights, activations):
    settings = {"weights": weights, "activations": activations, "correct_bias": False}
    return jqnn.Recipe.from_dict({"default": settings, "check": False})


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def assert_agrees(exported, *args):
    """The codes are the same, so only the last bits of float sums differ."""
    for found, expected in exported.pairs(*args):
        assert np.std(expected) > 0.1
        np.testing.assert_allclose(found, expected, atol=2e-5 * abs(expected).max(), strict=True)


def case(weights, activations, kernel=None, marks=slow):
    name = "-".join(map(str, (*weights.values(), *activations.values()))) or "int8"
    return pytest.param(weights, activations, kernel, marks=marks, id=name)


CASES = [
    case({}, DYNAMIC, "Integer", ()),
    case({"dtype": "int4", "symmetric": False, **BLOCKS}, FLOAT, marks=()),
    case(
        {"dtype": "float8_e4m3fn"},
        {**DYNAMIC, "dtype": "float8_e4m3fn", "symmetric": True},
        marks=(),
    ),
    case({"dtype": "nf4", **BLOCKS}, FLOAT),
    case({"dtype": "uint2", "symmetric": False}, FLOAT),
    case({"dtype": "mxfp4", **BLOCKS}, FLOAT),
    case({"dtype": "mxfp8", **BLOCKS}, FLOAT),
    case({"granularity": "tensor"}, FLOAT),
    case({"dtype": "uint8", "granularity": "tensor"}, {**DYNAMIC, "symmetric": True}, "Integer"),
    case({"bits": 5}, {**DYNAMIC, "dtype": "uint8", "bits": 6}, "Integer"),
    case({"dtype": "int4", **BLOCKS}, DYNAMIC),
    case({"dtype": "int4", **BLOCKS}, {"mode": "static"}),
    case({"dtype": "nvfp4"}, FLOAT),
    case({"dtype": "affine3", "scale_dtype": "float16", **BLOCKS}, FLOAT),
    case({"dtype": "int4", "scale_dtype": "fp8", **BLOCKS}, FLOAT),
    case({"dtype": "int4", "scale_dtype": "bfloat16", "symmetric": False, **BLOCKS}, DYNAMIC),
    case({"dtype": "fp8", "block_size": (4, 16)}, FLOAT),
    case({"dtype": "fp6"}, FLOAT),
    case({"dtype": "binary"}, FLOAT),
    case({"dtype": jqnn.Codebook([-1, -0.2, 0.1, 0.5, 1])}, FLOAT),
    case({}, {**DYNAMIC, "dtype": "int4"}, "Integer"),
]


@pytest.mark.sampled(quick=0, thorough=6)
@pytest.mark.parametrize("op", ["MatMul", pytest.param("Conv", marks=slow)])
@pytest.mark.parametrize(("weights", "activations", "kernel"), CASES)
def test_a_layer_gives_jqnns_results(op, weights, activations, kernel, rng, tmp_path):
    shape, bias = (3, 5, 6, 37) if op == "MatMul" else (3, 5, 6, 5), normal(rng, 1, 1, 1, 7)
    w = normal(rng, 37, 7) if op == "MatMul" else normal(rng, 3, 3, 5, 7)

    def model(x):
        if op == "MatMul":
            return x @ w + bias
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=layout) + bias

    x = normal(rng, *shape) + np.float32(0.7)
    x[1] = 0
    qmodel = jqnn.quantize_model(model, [x], recipe(weights, activations))
    exported = Exported(qmodel, tmp_path)
    assert_agrees(exported, x)
    assert_agrees(exported, 3 * x[:1])
    assert (exported.kernels[f"{op}Integer"] > 0) == bool(kernel)
    assert exported.result.float_layers == (() if kernel else tuple(qmodel.layers))
    is_lost = not kernel and activations["mode"] != "float" and "dtype" not in activations
    assert bool(exported.warnings) == is_lost


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(
    "preset", ["w8a8-dynamic", *(pytest.param(p, marks=slow) for p in ("w8", "w4", "fp8"))]
)
def test_a_tied_table_is_written_once(preset, rng, tmp_path):
    table = normal(rng, 300, 64)
    ids = rng.integers(0, 300, (2, 9), "int32")

    def model(table, ids):
        return jnp.take(table, ids, axis=0) @ table.T

    qmodel = jqnn.quantize_model(jax.tree_util.Partial(model, jnp.asarray(table)), [ids], preset)
    exported = Exported(qmodel, tmp_path)
    assert_agrees(exported, ids)
    assert exported.result.nbytes < 1.7 * table.size


@pytest.mark.parametrize("dtype", ["int4", pytest.param("nf4", marks=slow)])
def test_a_look_up_reads_packed_rows_and_fills_as_jax_does(dtype, rng, tmp_path):
    table, ids = jnp.asarray(normal(rng, 900, 37)), np.int32([[0, 899, -2, 900]])
    weights = {
        "dtype": dtype,
        "symmetric": dtype == "nf4",
        "granularity": "block",
        "block_size": 32,
    }
    qmodel = jqnn.quantize_model(
        lambda ids: jnp.take(table, ids, axis=0),
        [ids % 900],
        recipe(weights, FLOAT),
    )
    exported = Exported(qmodel, tmp_path)
    exported.assert_identical(ids)
    assert np.isnan(exported(ids)[0][0, 3]).all()
    assert exported.result.nbytes < table.size


@pytest.mark.parametrize("preset", ["w4", "w8"])
def test_weight_only_layers_keep_their_size_and_their_float_input(preset, rng, tmp_path):
    w, x = normal(rng, 256, 64), normal(rng, 4, 256)
    exported = Exported(jqnn.quantize_model(lambda x: x @ w, [x], preset), tmp_path)
    assert_agrees(exported, x)
    assert exported.result.nbytes < w.size * int(preset[1]) / 8 + 6000


def test_the_quick_file_keeps_4_bit_weights_packed_in_external_data(rng, tmp_path):
    w, x = normal(rng, 256, 65), normal(rng, 4, 256)
    bias = normal(rng, 1, 65)
    qmodel = jqnn.quantize_model(lambda x: jax.nn.relu(x @ w + bias), [x], "w4")
    exported = Exported(qmodel, tmp_path, external_data=True, exact=False)
    assert jqnn.compare(qmodel(x), exported(x)[0]).sqnr_db > 35  # its input is rounded to int8
    assert exported.kernels["MatMulNBits"] == 1
    (codes,) = (each for each in exported.file.graph.initializer if list(each.dims) == [256, 65])
    assert (codes.data_type, len(codes.raw_data)) == (onnx.TensorProto.INT4, w.size // 2)


def test_a_value_that_is_not_finite_spoils_its_own_token(rng, tmp_path):
    w, x = normal(rng, 16, 4), normal(rng, 3, 16)
    exported = Exported(jqnn.quantize_model(lambda x: x @ w, [x], "w8a8-dynamic"), tmp_path)
    x[0, 3], x[1, 5] = np.nan, np.inf
    assert np.isnan(exported(x)[0]).all(1).tolist() == [True, True, False]


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize(
    ("make", "preset"), [(language.gpt2, "w8a8-dynamic"), (language.llama, "w4")]
)
def test_a_language_model_of_any_length(make, preset, rng, tmp_path):
    tokens = rng.integers(0, 31, (4, 12), "int32")
    exported = Exported(jqnn.quantize_model(make(), [tokens], preset, shapes="b, t"), tmp_path)
    for found, expected in exported.pairs(tokens[:3, :7]):
        # A last bit of a float step can move a later code by one.
        assert jqnn.compare(expected, found).sqnr_db > 35


def test_other_codes_are_refused_by_name(rng, tmp_path):
    def model(x):
        return jqnn.fake_quantize(x, jqnn.QParams(1.0, dtype="nf4")) @ np.eye(8, dtype="float32")

    qmodel = jqnn.quantize_model(model, [normal(rng, 4, 8)], "w8")
    with pytest.raises(ValueError, match="can be written as nf4"):
        to_onnx(qmodel, tmp_path / "model.onnx")


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"products": True, "activations": DYNAMIC}, marks=slow)]
)
def test_a_scanned_model(settings, tmp_path):
    batches = [transformers.tokens(8, 16), transformers.tokens(8, 9)]
    weights = transformers.weights()
    qmodel = jqnn.quantize_model(
        transformers.scanned, batches, {"default": settings}, variables=weights
    )
    exported = Exported(qmodel, tmp_path)
    assert not exported.warnings
    ((found, expected),) = exported.pairs(transformers.tokens(9, 5, seed=3))
    each = [jqnn.compare(*pair).sqnr_db for pair in zip(expected, found, strict=True)]
    # Where a float's last bit tips one code, that example's later layers round otherwise.
    assert np.median(each) > 100
    assert min(each) > 30


def test_a_recurrent_layer_is_written_once_and_a_branch_is_picked(rng, tmp_path):
    w, x = normal(rng, 64, 64) / 8, normal(rng, 3, 12, 64)

    def model(x):
        def step(h, row):
            return jax.lax.cond(row.sum() > 0, lambda: jnp.tanh(h @ w + row), lambda: h + row), h

        return jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=True)[1]

    exported = Exported(jqnn.quantize_model(model, [x], "w8"), tmp_path)
    assert sum(np.prod(each.dims) == w.size for each in exported.file.graph.initializer) == 1
    assert_agrees(exported, x)
    with pytest.raises(ValueError, match=r"scan \(it cannot be unrolled t times"):
        to_onnx(jqnn.quantize_model(model, [x], "w8", shapes="b, t, 64"), tmp_path / "open.onnx")


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "model",
    [experts.gathered, *(pytest.param(m, marks=slow) for m in (experts.stacked, experts.ragged))],
)
def test_experts(model, tmp_path):
    qmodel = jqnn.quantize_model(model, [experts.TOKENS], "w8", variables=experts.PARAMS)
    assert_agrees(Exported(qmodel, tmp_path), experts.UNSEEN[:9])
